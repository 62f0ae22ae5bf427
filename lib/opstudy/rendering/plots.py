"""The plots of a report. Each is a function of result rows or of an exhibit."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from opstudy.core.ceilings import Ceilings
from opstudy.rendering.figures import (
    MAX_LABEL_LENGTH,
    REFERENCE_LINE_STYLE,
    Plot,
    Styles,
    create_plot,
    truncate_middle,
)

SCORE_RANGE = (0.01, 1000)
# From this many points on, markers are smaller and more transparent.
DENSE_POINT_COUNT = 150


def draw_scatter(
    axes: Axes, x: pd.Series, y: pd.Series, series: pd.Series, styles: Styles, **overrides: Any
) -> None:
    """Draw `y` against `x`, with a style and a legend entry for each value in `series`.

    `overrides` are arguments of `Axes.plot`.
    """
    size = (
        {"markersize": 5, "alpha": 0.85} if len(x) < DENSE_POINT_COUNT else {"markersize": 3, "alpha": 0.45}
    )
    for name in series.unique():
        options: dict[str, Any] = {
            "linestyle": "",
            "markeredgewidth": 0,
            "label": name,
            **size,
            **styles[name],
        }
        axes.plot(x[series == name], y[series == name], **options | overrides)


def plot_scores(rows: pd.DataFrame, styles: Styles) -> Plot:
    """Return a strip plot of the scores of `rows`, with one strip per runner."""
    runners = list(rows.runner.unique())
    alt = f"Scores by runner. {(rows.score > 1).sum()} of {len(rows)} lie above the limit of 1."
    x_label = "Score: error over what rounding explains (exact results at the left edge)"
    height = 1.3 + 0.35 * len(runners)
    with create_plot("Scores against the limit", x_label, "", alt, "x", height, is_wide=True) as plot:
        y = rows.runner.map(runners.index) + np.random.default_rng(0).uniform(-0.25, 0.25, len(rows))
        draw_scatter(plot.axes, rows.score.clip(*SCORE_RANGE), y, rows.runner, styles, label=None)
        x_max = 1.5 * max(3, min(rows.score.max(), SCORE_RANGE[1]))
        plot.axes.axvspan(1, x_max, color="#fbe9e4", zorder=0)
        plot.axes.annotate(
            "fails", (1, 1), (4, -11), ("data", "axes fraction"), "offset points", color="#a3320b"
        )
        plot.axes.set_yticks(
            range(len(runners)), [truncate_middle(name, MAX_LABEL_LENGTH) for name in runners]
        )
        plot.axes.set(xlim=(0.8 * SCORE_RANGE[0], x_max), ylim=(len(runners) - 0.5, -0.5))
    return plot


def plot_error_map(error_map: dict[str, Any]) -> Plot:
    """Return a heat map of one entry of the `error_maps` exhibit."""
    name, (height, width) = error_map["tensor"], error_map["shape"]
    title = f"Errors in {truncate_middle(name, 32)}; above 8 σ fails"
    alt = f"The locations of the errors in {name}. Darker cells have larger errors."
    with create_plot(title, error_map["across"], error_map["down"], alt, height=2.6) as plot:
        z, extent = np.clip(error_map["z"], 0.5, None), (-0.5, width - 0.5, height - 0.5, -0.5)
        image = plot.axes.imshow(
            z, "magma_r", LogNorm(0.5, 500), aspect="auto", extent=extent, interpolation="nearest"
        )
        plot.axes.grid(False)
        plot.axes.locator_params(integer=True, min_n_ticks=1)
        plot.axes.figure.colorbar(image, label="Error (σ)", ticks=[1, 8, 100], format="%g").minorticks_off()
    return plot


def plot_throughput(rows: pd.DataFrame, ceilings: Ceilings, styles: Styles) -> Plot:
    """Return throughput against size for one phase: TFLOP/s if many `rows` are compute-bound, else GB/s."""
    phase, dtype = rows.phase.iloc[0], rows.dtype.iloc[0]
    is_compute_bound = [
        ceilings.get_arithmetic_us(flops, dtype) for flops in rows.flops
    ] >= rows.floor_us * 0.999
    if is_compute_bound.mean() > 0.3:
        x, y, labels = rows.flops / 1e9, rows.tflop_per_s, ("Work (GFLOP)", "TFLOP/s")
        sizes = np.array([x.min() / 2, x.max() * 2])
        limit, limit_label = np.full(2, ceilings.get_peak_tflops(dtype)), "best matmul"
    else:
        x, y, labels = rows.bytes / 1e6, rows.gb_per_s, ("Size (MB moved)", "GB/s")
        sizes = np.geomspace(x.min() / 2, x.max() * 2, 100)
        limit, limit_label = (
            sizes * 1e3 / [ceilings.get_memory_us(size) for size in sizes * 1e6],
            "plain copy",
        )
    alt = f"{labels[1]} against size, {phase} phase: from {y.min():.3g} to {y.max():.3g}."
    with create_plot(f"Throughput, {phase}", *labels, alt, "xy") as plot:
        draw_scatter(plot.axes, x, y, rows.runner, styles)
        plot.axes.plot(sizes, limit, label=limit_label, **REFERENCE_LINE_STYLE)
    return plot


def plot_roofline(rows: pd.DataFrame, ceilings: Ceilings, styles: Styles) -> Plot:
    """Return TFLOP/s against arithmetic intensity for `rows`, under the roofline of `ceilings`."""
    intensity, peak_tflops = rows.flops / rows.bytes, ceilings.get_peak_tflops(rows.dtype.iloc[0])
    tb_per_s = ceilings.copy_bytes[-1] / ceilings.copy_us[-1] / 1e6
    alt = f"Each row under a roofline of {tb_per_s * 1e3:.3g} GB/s and {peak_tflops:.3g} TFLOP/s."
    with create_plot("Roofline, all phases", "Intensity (flop per byte)", "TFLOP/s", alt, "xy") as plot:
        draw_scatter(plot.axes, intensity, rows.tflop_per_s, rows.runner, styles)
        ridge = peak_tflops / tb_per_s
        x = np.array([min(intensity.min(), ridge) / 2, ridge, max(intensity.max(), ridge) * 2])
        plot.axes.plot(
            x, np.minimum(x * tb_per_s, peak_tflops), label="measured ceilings", **REFERENCE_LINE_STYLE
        )
    return plot


def plot_call_overhead(rows: pd.DataFrame, styles: Styles) -> Plot:
    """Return `call_us` against `device_us` for `rows`."""
    launch_bound_count = (rows.bound == "launch").sum()
    alt = f"Call time against device time. {launch_bound_count} of {len(rows)} rows are launch-bound."
    labels = "Device time (µs)", "Call time from Python (µs)"
    with create_plot("Launch overhead, all phases", *labels, alt, "xy") as plot:
        draw_scatter(plot.axes, rows.device_us, rows.call_us, rows.runner, styles)
        diagonal = [rows.device_us.min() / 1.5, rows.device_us.max() * 1.5]
        plot.axes.plot(diagonal, diagonal, label="no overhead", **REFERENCE_LINE_STYLE)
    return plot


def plot_floor_shares(rows: pd.DataFrame, styles: Styles) -> Plot:
    """Return the `floor_share` of each case in `rows`, which are of one phase."""
    cases, phase = list(rows.case.unique()), rows.phase.iloc[0]
    percent = 100 * rows.floor_share
    alt = f"Each case's share of the limit, {phase} phase: from {percent.min():.0f}% to {percent.max():.0f}%."
    x_label, height = "Share of the hardware's limit (%)", 1.4 + 0.21 * len(cases)
    with create_plot(f"Case by case, {phase}", x_label, "", alt, height=height, is_wide=True) as plot:
        y = rows.case.map(cases.index)
        draw_scatter(plot.axes, percent, y, rows.runner, styles, markersize=6, clip_on=False)
        plot.axes.axvline(100, **REFERENCE_LINE_STYLE)
        plot.axes.set_yticks(range(len(cases)), [truncate_middle(case, 52) for case in cases], fontsize=8)
        plot.axes.set(xlim=(0, max(105, percent.max() + 3)), ylim=(len(cases) - 0.4, -0.6))
    return plot
