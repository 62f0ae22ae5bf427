"""The plot of a comparison."""

import pandas as pd

from opstudy.compare.timing import FASTER, SAME, SLOWER, TOO_NOISY
from opstudy.rendering.figures import REFERENCE_LINE_STYLE, Plot, Styles, create_plot
from opstudy.rendering.plots import draw_scatter

# In drawing order, so that the changed rows are on top.
STYLES: Styles = {
    SAME: {"color": "#999999", "marker": "o"},
    TOO_NOISY: {"color": "#E69F00", "marker": "s"},
    FASTER: {"color": "#0072B2", "marker": "v", "markersize": 7, "alpha": 0.9},
    SLOWER: {"color": "#D55E00", "marker": "^", "markersize": 7, "alpha": 0.9},
}
# The y axis spans at least this factor above and below 1, so that noise is not magnified.
MIN_RATIO_RANGE = 1.25


def plot_time_ratios(pairs: pd.DataFrame) -> Plot:
    """Return each row's new time over its old time, against its old time, for the timed `pairs`."""
    low, high = pairs.ratio.min(), pairs.ratio.max()
    alt = f"Each row's new time over its old time, from {low:.3g} to {high:.3g}, against its old time."
    log = "xy" if high > 2 or low < 0.5 else "x"
    pairs = pairs.sort_values("timing", key=lambda timing: timing.map(list(STYLES).index))
    with create_plot(
        "Change in time, row by row", "Old time (µs)", "New time over old (×)", alt, log
    ) as plot:
        draw_scatter(plot.axes, pairs.old_us, pairs.ratio, pairs.timing, STYLES)
        plot.axes.axhline(1, zorder=1, **REFERENCE_LINE_STYLE)
        plot.axes.set_ylim(min(low / 1.1, 1 / MIN_RATIO_RANGE), max(high * 1.1, MIN_RATIO_RANGE))
    return plot
