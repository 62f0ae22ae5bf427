"""The sections of a comparison's page, each named as notebooks/compare.ipynb calls it."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import pandas as pd

from opstudy.compare import timing
from opstudy.compare.comparison import (
    CHANGES,
    NEW_ONLY,
    NEWLY_FAILING,
    NEWLY_PASSING,
    OLD_ONLY,
    UNCHECKED,
    Comparison,
)
from opstudy.compare.plots import plot_time_ratios
from opstudy.core.run_data import RunData
from opstudy.rendering.markup import Html, render_template
from opstudy.rendering.summary import compute_geometric_mean

Section = Callable[[Comparison], Html]
# Environment keys that describe neither the machine nor its software.
IGNORED_ENVIRONMENT_KEYS = ("date", "command", "dropped", "device_type")
NAME_COLUMNS = ["family", "dtype", "suite", "runner", "phase"]
# A case id can be very long, so it follows the short columns, which then stay visible.
STATUS_COLUMNS = [*NAME_COLUMNS, "old_status", "new_status", "case", "detail"]
TIME_COLUMNS = ["old_us", "new_us", "change_%", "margin_%"]
PAGE_SIZE = 10


def skip_if_empty(section: Section) -> Section:
    """Wrap `section` so that it renders nothing when there are no runs to compare."""

    @wraps(section)
    def render_section(comparison: Comparison) -> Html:
        return section(comparison) if comparison.old else Html("")

    return render_section


def build_table(comparison: Comparison, rows: pd.DataFrame, columns: Sequence[str]) -> dict[str, Any]:
    """Return the arguments of the table macros, without empty `columns` or a constant dtype or suite."""
    # Adding 0.0 turns -0.0 into 0.0.
    rows = rows.assign(**{"change_%": (100 * (rows.ratio - 1)).round(1) + 0.0, "margin_%": 100 * rows.margin})
    constant = [column for column in ("dtype", "suite") if comparison.rows(*CHANGES)[column].nunique() == 1]
    columns = [
        column
        for column in columns
        if column not in constant and rows[column].replace("", None).notna().any()
    ]
    return {
        "columns": columns,
        "is_numeric": [column in TIME_COLUMNS for column in columns],
        "rows": rows[columns].astype(object).where(rows[columns].notna(), None).to_dict("records"),
    }


def collect_settings(reports: Sequence[RunData]) -> dict[str, str]:
    """Return each scalar setting in the environments of `reports`, with its distinct values joined."""
    settings: dict[str, set[str]] = {}
    for report in reports:
        for key, value in report.environment.items():
            if key not in IGNORED_ENVIRONMENT_KEYS and isinstance(value, str | int | float):
                settings.setdefault(key, set()).add(str(value))
    return {key: ", ".join(sorted(values)) for key, values in settings.items()}


def describe_run(reports: Sequence[RunData]) -> str:
    """Return the devices of `reports`, and the times of the first and the last."""
    dates = sorted(str(report.environment["date"]) for report in reports if report.environment.get("date"))
    period = " to ".join(dict.fromkeys(date[:16].replace("T", " ") for date in dates[:1] + dates[-1:]))
    device = collect_settings(reports)["device"]
    return f"{device}, {period} UTC" if period else device


def headline(comparison: Comparison) -> Html:
    """Return the verdict and notes of `comparison`, with each run's device and date."""
    runs = {"Old": comparison.old, "New": comparison.new}
    captions = {name: describe_run(reports) for name, reports in runs.items() if reports}
    return render_template("compare/headline", captions=captions, comparison=comparison)


@skip_if_empty
def environment(comparison: Comparison) -> Html:
    """Return the settings in which the runs of `comparison` differ, and those that they share."""
    old, new = collect_settings(comparison.old), collect_settings(comparison.new)
    return render_template(
        "compare/environment",
        different={key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)},
        same=[f"{key} {value}" for key, value in old.items() if value == new.get(key)],
    )


@skip_if_empty
def correctness(comparison: Comparison) -> Html:
    """Return the rows of `comparison` that are newly failing, no longer checked or newly passing."""
    groups = {change: comparison.regressions[change] for change in (NEWLY_FAILING, UNCHECKED)}
    groups[NEWLY_PASSING] = comparison.rows(NEWLY_PASSING)
    tables = {change: build_table(comparison, rows, STATUS_COLUMNS) for change, rows in groups.items()}
    return render_template("compare/correctness", tables=tables, page_size=PAGE_SIZE)


@skip_if_empty
def speed(comparison: Comparison) -> Html:
    """Return the changes in time of `comparison`: a plot, counts per runner, and the changed rows."""
    timed = comparison.rows(*CHANGES).dropna(subset="timing")
    runners = [
        (
            key,
            rows.timing.value_counts().reindex(timing.TIMING_CLASSES, fill_value=0),
            compute_geometric_mean(rows.ratio),
        )
        for key, rows in timed.groupby(["family", "runner"])
    ]
    reports, columns = (*comparison.old, *comparison.new), [*NAME_COLUMNS, *TIME_COLUMNS, "case"]
    return render_template(
        "compare/speed",
        timing=timing,
        is_wall_clock=any(row.get("method") == "wall clock" for report in reports for row in report.rows),
        plot=plot_time_ratios(timed) if len(timed) else None,
        runners=runners,
        tables={
            change: build_table(comparison, comparison.rows(change), columns)
            for change in (timing.SLOWER, timing.FASTER)
        },
        page_size=PAGE_SIZE,
    )


@skip_if_empty
def one_sided(comparison: Comparison) -> Html:
    """Return the rows that only one run of `comparison` has."""
    tables = {
        change: build_table(comparison, comparison.rows(change), STATUS_COLUMNS)
        for change in (OLD_ONLY, NEW_ONLY)
    }
    return render_template(
        "compare/one_sided", tables=tables, page_size=PAGE_SIZE, common_rows=comparison.common_rows
    )


@skip_if_empty
def all_rows(comparison: Comparison) -> Html:
    """Return a sortable table of every row of `comparison`."""
    columns = ["change", *NAME_COLUMNS, *TIME_COLUMNS, "case", "old_status", "new_status"]
    return render_template("compare/rows", table=build_table(comparison, comparison.rows(*CHANGES), columns))
