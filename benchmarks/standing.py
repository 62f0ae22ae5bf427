"""Tables that compare opstudy's kernels with the best passing peer, with the floor and with their goals."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from opstudy.core.tensors import get_storage_dtype
from opstudy.rendering.summary import compute_geometric_mean, select_ranked_rows

KEY_COLUMNS = ["suite", "family", "phase", "dtype", "case"]
LARGE_BYTES, SMALL_BYTES = 32e6, 1e6
WIDE_WINDOW = 30
# A case is lost if opstudy's time exceeds the best peer's by both of these.
LOSS_FRACTION, LOSS_US = 0.05, 0.5


def is_irregular_concat(row: Any) -> bool:
    """Return whether a concat mixes layouts, or a source's contiguous runs are not 16-byte aligned."""
    case = row.params
    if len({*case["layouts"], case["out_layout"]}) > 1:
        return True
    is_channels_last = case["out_layout"] == "nhwc" and case["axis"] == 1
    run_lengths = [
        shape[1] if is_channels_last else math.prod(shape[case["axis"] :]) for shape in case["shapes"]
    ]
    return any(length * get_storage_dtype(row.dtype).itemsize % 16 for length in run_lengths)


CASE_FILTERS: dict[str, Callable[[Any], bool]] = {
    "all": lambda row: True,
    "large": lambda row: row.bytes >= LARGE_BYTES,
    "small": lambda row: row.bytes < SMALL_BYTES,
    "wide": lambda row: max(row.params["window"]) >= WIDE_WINDOW,
    "irregular": is_irregular_concat,
}
# The numerator and denominator columns of each metric. The share of the floor is the minimum over the cases,
# and the other metrics are geometric means.
METRICS = {
    "× best peer": ("peer_device_us", "device_us"),
    "× `torch`": ("eager_us", "device_us"),
    "× best peer, called": ("peer_call_us", "call_us"),
    "× `torch`, called": ("eager_call_us", "call_us"),
    "minimum share of floor": ("floor_us", "device_us"),
}


@dataclass(frozen=True)
class Goal:
    """A `target` for one of METRICS, on the cases that one of CASE_FILTERS selects."""

    family: str
    phase: str
    case_filter: str
    metric: str
    target: float
    suites: Sequence[str] = ("models", "sample", "fresh")

    def format_result(self, rows: pd.DataFrame) -> str:
        """Return the metric over `rows`, in bold if it misses the target.

        If a kernel at the floor would miss the target too, that kernel's value follows in parentheses.
        """
        numerator, denominator = METRICS[self.metric]
        ratios = rows[numerator] / rows[denominator]
        value = ratios.min() if numerator == "floor_us" else compute_geometric_mean(ratios)
        if value >= self.target:
            return f"{value:.2f}"
        value_at_floor = compute_geometric_mean(rows[numerator] / rows.floor_us)
        return f"{value:.2f} ({value_at_floor:.2f})" if value_at_floor < self.target else f"**{value:.2f}**"


GOALS = [
    Goal("pooling", "train", "large", "× best peer", 2),
    Goal("pooling", "train", "large", "× `torch`", 5),
    *(Goal("pooling", phase, "wide", "× `torch`", 20) for phase in ("forward", "train")),
    *(Goal("pooling", phase, "large", "minimum share of floor", 0.8) for phase in ("forward", "train")),
    Goal("concat", "split", "all", "× best peer", 2),
    Goal("concat", "forward", "irregular", "× `torch`", 2),
    *(Goal("concat", phase, "large", "minimum share of floor", 0.85) for phase in ("forward", "split")),
    Goal("adam", "step", "all", "× `torch`", 3, ["sample"]),
    Goal("adam", "step", "small", "× best peer, called", 2),
    Goal("adam", "step", "large", "× best peer, called", 1),
    Goal("adam", "step", "large", "minimum share of floor", 0.95),
    *(Goal("rnn_cell", phase, "all", "× `torch`", 3, ["sample"]) for phase in ("forward", "train")),
    *(Goal("rnn_cell", phase, "all", "× best peer", 1.5, ["sample"]) for phase in ("forward", "train")),
    *(Goal("rnn_cell", phase, "all", "× best peer, called", 2) for phase in ("forward", "train")),
    Goal("lstm", "train", "all", "× `torch`", 2, ["models"]),
    Goal("lstm", "forward", "all", "× `torch`", 1.7, ["models"]),
    Goal("lstm", "train", "all", "× `torch`, called", 2.5, ["models"]),
    Goal("lstm", "train", "all", "× `torch`", 1.6, ["fresh"]),
]


def join_peer_times(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the ranked `triton` rows of `frame`, with the times of the best peer and of `torch`."""
    rows = select_ranked_rows(frame).set_index(KEY_COLUMNS)
    peer_times = rows[rows.runner != "triton"].groupby(KEY_COLUMNS)[["device_us", "call_us"]].min()
    eager_rows = rows[rows.runner == "torch"]
    joined = rows[rows.runner == "triton"].join(peer_times.add_prefix("peer_"), how="inner")
    return joined.assign(eager_us=eager_rows.device_us, eager_call_us=eager_rows.call_us).reset_index()


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def format_ratio_cells(rows: pd.DataFrame) -> list[str]:
    speed_ups = rows.peer_device_us / rows.device_us
    large_shares = rows.floor_share[rows.bytes >= LARGE_BYTES]
    is_lost = rows.device_us - rows.peer_device_us > (LOSS_FRACTION * rows.peer_device_us).clip(lower=LOSS_US)
    return [
        f"{compute_geometric_mean(rows.eager_us / rows.device_us):.2f}",
        f"{compute_geometric_mean(speed_ups):.2f}",
        f"{speed_ups.min():.2f}",
        f"{is_lost.sum()} of {len(rows)}",
        f"{compute_geometric_mean(rows.peer_call_us / rows.call_us):.2f}",
        f"{compute_geometric_mean(large_shares):.0%}, {large_shares.min():.0%}" if len(large_shares) else "",
    ]


def format_ratios_table(joined: pd.DataFrame) -> str:
    """Return a Markdown table of the speed-ups in `joined`, the result of `join_peer_times`."""
    header = ["Suite", "Family", "Phase", "dtype", "× `torch`", "× best peer", "Worst case", "Cases lost"]
    header += ["Called: × best peer", "Share of floor, large cases: mean, minimum"]
    groups = joined.groupby(KEY_COLUMNS[:-1])
    return format_markdown_table(header, ([*key, *format_ratio_cells(rows)] for key, rows in groups))


def format_goals_table(joined: pd.DataFrame) -> str:
    """Return a Markdown table of GOALS, evaluated on `joined`, the result of `join_peer_times`."""
    table = []
    for goal in GOALS:
        rows = joined[
            (joined.family == goal.family) & (joined.phase == goal.phase) & joined.suite.isin(goal.suites)
        ]
        rows = rows.loc[[row.Index for row in rows.itertuples() if CASE_FILTERS[goal.case_filter](row)]]
        labels = [goal.family, f"{goal.phase}, {goal.case_filter} cases", f"{goal.target:g} {goal.metric}"]
        for suite, suite_rows in rows.groupby("suite"):
            results = {dtype: goal.format_result(group) for dtype, group in suite_rows.groupby("dtype")}
            cells = [results.get(dtype, "") for dtype in ("float32", "float16", "bfloat16")]
            table.append([*labels, suite, *cells, results.get("amp", results.get("int8", ""))])
    header = ["Family", "Rows", "Goal", "Suite", "float32", "float16", "bfloat16", "amp or int8"]
    return format_markdown_table(header, table)
