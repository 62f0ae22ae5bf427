"""Totals a model's time in the studied operators, and what the fastest passing runners would save."""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from opstudy.core.run_data import RunData
from opstudy.rendering.markup import Html, render_template
from opstudy.rendering.summary import BASELINE, CASE_COLUMNS, select_ranked_rows

MAX_CASES_SHOWN = 8
CALL_COLUMNS = [*CASE_COLUMNS, "phase"]


@dataclass(frozen=True)
class PassTime:
    """The time of one pass through a model in one dtype, in microseconds over all calls."""

    title: str
    # Both have the columns calls, spent, saved and best_runner, and are sorted by descending `spent`.
    families: pd.DataFrame
    cases: pd.DataFrame
    # The number of cases that are in no total, because the baseline has no passing time for them.
    untimed: int

    @property
    def spent(self) -> float:
        return float(self.families.spent.sum())

    @property
    def saved(self) -> float:
        return float(self.families.saved.sum())


def select_model_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of the suites that describe a model, with each case's call count in `calls`."""
    frame = frame.assign(calls=[params.get("calls", 1) for params in frame.params])
    return frame[frame.suite.isin(["traced", *frame.suite[frame.calls > 1]])]


def compute_case_costs(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the time `spent` and `saved` per case and phase. Both are NaN without a ranked baseline."""
    ranked = select_ranked_rows(rows).sort_values("device_us", kind="stable")
    baseline = ranked[ranked.runner == BASELINE].drop_duplicates(CALL_COLUMNS).set_index(CALL_COLUMNS)
    best = ranked.drop_duplicates(CALL_COLUMNS).set_index(CALL_COLUMNS)
    # A params file may list one case twice, with different call counts.
    costs = rows.drop_duplicates([*CALL_COLUMNS, "calls"]).groupby(CALL_COLUMNS, sort=False)[["calls"]].sum()
    costs = costs.assign(baseline_us=baseline.device_us, best_us=best.device_us, best_runner=best.runner)
    saved = costs.calls * (costs.baseline_us - costs.best_us)
    return costs.assign(spent=costs.calls * costs.baseline_us, saved=saved).reset_index()


def split_passes(costs: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield the name and the `costs` of the forward pass and of the training step.

    `train` includes `forward`. A family without a `train` phase runs all of its phases in a training step.
    """
    yield "Forward pass", costs[costs.phase == "forward"]
    if (costs.phase != "forward").any():
        has_train = costs.family.isin(costs.family[costs.phase == "train"])
        yield "Training step", costs[(costs.phase == "train") | ~has_train]


def sum_pass(title: str, costs: pd.DataFrame) -> PassTime:
    timed = costs.dropna(subset="spent").sort_values("spent", ascending=False)
    families = timed.groupby(["family", "phase"], as_index=False).agg(
        calls=("calls", "sum"),
        spent=("spent", "sum"),
        saved=("saved", "sum"),
        best_runner=("best_runner", lambda runners: ", ".join(runners.unique())),
    )
    untimed_count = len(costs[costs.spent.isna()].drop_duplicates(CASE_COLUMNS))
    return PassTime(
        title, families.sort_values("spent", ascending=False), timed.head(MAX_CASES_SHOWN), untimed_count
    )


def compute_budgets(rows: pd.DataFrame) -> list[PassTime]:
    """Return the totals for each device, suite, dtype and pass. Times are never added across these."""
    totals = []
    for (device, suite, dtype), group in rows.groupby(["device", "suite", "dtype"], sort=False, dropna=False):
        suite_label = f", {suite}" if rows.suite.nunique() > 1 else ""
        device_label = f", on {device}" if rows.device.nunique() > 1 else ""
        totals += [
            sum_pass(f"{name} in {dtype}{suite_label}{device_label}", costs)
            for name, costs in split_passes(compute_case_costs(group))
            if len(costs)
        ]
    return totals


def render_model_time(results: RunData) -> Html:
    """Return the section on a model's time, which is empty unless a suite of `results` describes a model."""
    rows = select_model_rows(results.build_frame())
    if rows.empty:
        return Html("")
    totals = compute_budgets(rows)
    return render_template(
        "model_time", baseline=BASELINE, totals=totals if any(total.spent for total in totals) else []
    )
