"""What all plots share: a style per runner, the axes and legend, and the encoding as PNG."""

import base64
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator
from PIL import Image

# Matplotlib's `color` and `marker` arguments, by the name of a series.
Styles = dict[str, dict[str, Any]]

# Okabe and Ito's palette, distinguishable under colour blindness. The markers also work in greyscale.
COLORS_AND_MARKERS = [
    ("#0072B2", "o"),
    ("#D55E00", "D"),
    ("#009E73", "s"),
    ("#CC79A7", "P"),
    ("#E69F00", "^"),
    ("#56B4E9", "v"),
    ("#000000", "X"),
    ("#999999", "*"),
]
# These runners have the same style in every report.
FIXED_STYLE_RUNNERS = ("torch", "triton", "compile")
REFERENCE_LINE_STYLE: dict[str, Any] = {"color": "#444444", "linewidth": 1}
WIDTH_INCHES, DPI = 5.2, 150
MAX_LABEL_LENGTH = 24
RC_PARAMS = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    # A runner or case name with dollar signs must not be parsed as mathtext.
    "text.parse_math": False,
}


def assign_runner_styles(runners: Iterable[str]) -> Styles:
    """Return a colour and a marker for each of `runners`, and for FIXED_STYLE_RUNNERS."""
    names = dict.fromkeys([*FIXED_STYLE_RUNNERS, *runners])
    return {
        name: {"color": color, "marker": marker}
        for name, (color, marker) in zip(names, cycle(COLORS_AND_MARKERS))
    }


@dataclass
class Plot:
    """One figure of a page. Draw on `axes` inside `create_plot`; afterwards `png` holds the image."""

    axes: Axes
    alt: str
    is_wide: bool
    png: bytes = field(default=b"", repr=False)

    @property
    def data_url(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"


@contextmanager
def create_plot(
    title: str,
    x_label: str,
    y_label: str,
    alt: str,
    log: str = "",
    height: float = 3.4,
    is_wide: bool = False,
) -> Iterator[Plot]:
    """Yield a Plot to draw on, then add a legend of its labelled lines and encode it.

    `alt` is the image's alternative text, `log` names the logarithmic axes ("x", "y" or "xy"), and `height`
    is in inches. With `is_wide`, the figure takes the page's whole width.
    """
    with matplotlib.style.context(["default", RC_PARAMS]):
        figure = Figure((WIDTH_INCHES * (1.7 if is_wide else 1), height), DPI, layout="constrained")
        axes = figure.subplots()
        axes.set(title=title, xlabel=x_label, ylabel=y_label, **{f"{name}scale": "log" for name in log})
        plot = Plot(axes, alt, is_wide)
        yield plot
        for name in log:
            set_decimal_ticks(getattr(axes, f"{name}axis"))
        add_legend(figure, axes, column_count=5 if is_wide else 3)
        plot.png = encode_png(figure)


def add_legend(figure: Figure, axes: Axes, column_count: int) -> None:
    """Add a legend of the labelled lines below `axes`, in place of any that seaborn drew inside it."""
    if inner_legend := axes.get_legend():
        inner_legend.remove()
    # Matplotlib labels an unlabelled line "_child<n>", and omits every label that starts with an underscore.
    # The leading space keeps a runner with such a name in the legend.
    lines = {str(line.get_label()): line for line in axes.lines}
    lines = {label: line for label, line in lines.items() if not label.startswith("_child")}
    if lines:
        labels = [f" {truncate_middle(label, MAX_LABEL_LENGTH)}" for label in lines]
        legend = figure.legend(
            list(lines.values()), labels, loc="outside lower center", ncols=column_count, handletextpad=0
        )
        for handle in filter(None, legend.legend_handles):
            handle.set(alpha=1, markersize=5)


def set_decimal_ticks(axis: Any) -> None:
    """Label a logarithmic `axis` with decimal numbers instead of powers of ten."""
    low, high = sorted(axis.get_view_interval())
    multiples = (1,) if high > 200 * low else (1, 2, 5) if high > 4 * low else tuple(range(1, 10))
    axis.set_major_locator(LogLocator(subs=multiples, numticks=7))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(format_tick))


def format_tick(value: float, position: int) -> str:
    if 1e-3 <= value < 1e6:
        return f"{value:,.10g}"
    return np.format_float_scientific(value, 2, trim="-", exp_digits=1)


def encode_png(figure: Figure) -> bytes:
    """Return `figure` as a PNG with a 128-colour palette, which is a third of the size of an RGB one."""
    canvas, file = FigureCanvasAgg(figure), io.BytesIO()
    canvas.draw()
    image = Image.frombuffer("RGBA", canvas.get_width_height(), bytes(canvas.buffer_rgba())).convert("RGB")
    image.quantize(128, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(file, "png")
    return file.getvalue()


def truncate_middle(text: str, max_length: int) -> str:
    """Return `text`, with an ellipsis before its last 12 characters if it exceeds `max_length`."""
    return text if len(text) <= max_length else f"{text[: max_length - 13]}…{text[-12:]}"
