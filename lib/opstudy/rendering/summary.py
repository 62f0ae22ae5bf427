"""Summarizes result rows: the verdict, and which runner is fastest by how much."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from opstudy.core.rows import FAILED_STATUSES, STATUSES
from opstudy.core.run_data import RunData
from opstudy.rendering.markup import format_count, format_number

BASELINE = "torch"
REPORT_COLUMNS = ["family", "dtype"]
CASE_COLUMNS = [*REPORT_COLUMNS, "suite", "case"]
# Two runners tie if their speed-ups differ by less than this factor, which is the run-to-run noise.
TIE_FACTOR = 1.02


@dataclass(frozen=True)
class Headline:
    """A verdict in words. The kind "none" means that nothing failed, but that the evidence is incomplete."""

    kind: Literal["pass", "fail", "none"]
    text: str


def summarize_statuses(results: RunData) -> Headline:
    """Return the verdict of `results`. Its kind is "pass" exactly when `results.passed` is true."""
    frame = results.build_frame()
    sentences = [
        describe_status_counts(frame, results.passed),
        *describe_unchecked_runners(frame, results.unchecked),
        *describe_phase_selection(frame),
    ]
    if frame.status.isin(FAILED_STATUSES).any():
        return Headline("fail", " ".join(sentences))
    return Headline("pass" if results.passed else "none", " ".join(sentences))


def describe_status_counts(frame: pd.DataFrame, passed: bool) -> str:
    """Return how many rows of `frame` passed or failed. `passed` is the verdict on all of them."""
    failures, pass_count = frame[frame.status.isin(FAILED_STATUSES)], int((frame.status == "pass").sum())
    if len(failures):
        counts = ", ".join(f"{runner} {count:,}" for runner, count in failures.runner.value_counts().items())
        return f"{len(failures):,} of {format_count(len(failures) + pass_count, 'check')} failed ({counts})."
    if not pass_count:
        return "Nothing was checked."
    if not passed:
        return f"Not passed: {format_count(pass_count, 'check')} succeeded, but some are missing."
    return f"All {pass_count:,} checks passed." if pass_count > 1 else "The one check passed."


def describe_unchecked_runners(frame: pd.DataFrame, unchecked: pd.DataFrame) -> Iterator[str]:
    """Yield a sentence for each runner in `unchecked`, and the remedy if it implements only some phases."""
    for runner, missing in unchecked.groupby("runner", sort=False):
        reports = missing[[*REPORT_COLUMNS, "runner"]].drop_duplicates()
        missing_phases = list(missing.phase.unique())
        location = locate_reports(reports, frame)
        yield f"{runner} was checked on no {' or '.join(missing_phases)} case{location}."
        passing_phases = frame[frame.status == "pass"].merge(reports).phase.unique()
        phases = [phase for phase in passing_phases if phase not in missing_phases]
        if phases and frame.merge(missing).status.eq("unsupported").any():
            argument, options = (
                f"phases={json.dumps(phases)}",
                " ".join(f"--phase {phase}" for phase in phases),
            )
            yield f"If it implements only {' and '.join(phases)}, pass {argument} or {options}."


def describe_phase_selection(frame: pd.DataFrame) -> Iterator[str]:
    """Yield a sentence for each phase that is the only one in some report."""
    only_phases = (
        frame[[*REPORT_COLUMNS, "phase"]].drop_duplicates().drop_duplicates(REPORT_COLUMNS, keep=False)
    )
    # An optimizer has no phase besides `step`, so nothing was omitted.
    for phase, reports in only_phases[only_phases.phase != "step"].groupby("phase", sort=False):
        yield f"Only the {phase} phase was run{locate_reports(reports, frame)}."


def locate_reports(reports: pd.DataFrame, frame: pd.DataFrame) -> str:
    """Return " in " and the families and dtypes of `reports`, or "" if they are all those of `frame`."""
    if len(reports) == frame.groupby(REPORT_COLUMNS).ngroups:
        return ""
    return f" in {', '.join(reports.family + ' ' + reports.dtype)}"


def describe_unchecked(frame: pd.DataFrame) -> str:
    """Return the counts of unsupported and skipped rows in `frame`, or "" if there are none."""
    reasons = {"unsupported": "declined by their runner", "skipped": "skipped for lack of memory"}
    counts = {status: int((frame.status == status).sum()) for status in reasons}
    return "; ".join(
        f"{format_count(count, 'row')} {reasons[status]}" for status, count in counts.items() if count
    )


def count_statuses(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the number of rows in `frame` by runner and status."""
    counts = pd.crosstab(frame.runner, frame.status)
    return counts.loc[frame.runner.unique(), [status for status in STATUSES if status in counts]]


def select_ranked_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the timed, passing rows of `frame`, except where the runner fails another phase of the case."""
    keys = [frame[column] for column in (*CASE_COLUMNS, "runner")]
    fails_case = frame.status.isin(FAILED_STATUSES).groupby(keys).transform("any")
    return frame[(frame.status == "pass") & ~fails_case & (frame.device_us > 0)]


def compute_geometric_mean(values: pd.Series) -> float:
    """Return the geometric mean of the positive `values`, or NaN if there are none."""
    values = values[values > 0]
    return float(np.exp(np.log(values).mean())) if len(values) else float("nan")


@dataclass(frozen=True)
class RunnerSummary:
    """The speed of one runner in one phase."""

    phase: str
    runner: str
    baseline: str
    case_count: int
    # The cases on which both this runner and the baseline are ranked.
    shared_case_count: int
    # The cases on which this runner is the fastest.
    win_count: int
    # Geometric means: the speed-ups over the shared cases, and the share of the floor over all cases.
    speed_up: float
    call_speed_up: float
    floor_share: float


def summarize_runners(frame: pd.DataFrame) -> list[RunnerSummary]:
    """Return a summary for each phase and runner that has a ranked row in `frame`."""
    summaries = []
    ranked_rows = select_ranked_rows(frame).drop_duplicates([*CASE_COLUMNS, "runner", "phase"])
    for phase, rows in ranked_rows.groupby("phase", sort=False):
        device_us, call_us, floor_share = (
            rows.pivot(index=CASE_COLUMNS, columns="runner", values=column)
            for column in ("device_us", "call_us", "floor_share")
        )
        baseline = BASELINE if BASELINE in device_us else rows.runner.iloc[0]
        for runner in rows.runner.unique():
            speed_ups = device_us[baseline] / device_us[runner]
            summaries.append(
                RunnerSummary(
                    phase=str(phase),
                    runner=runner,
                    baseline=baseline,
                    case_count=int(device_us[runner].count()),
                    shared_case_count=int(speed_ups.count()),
                    win_count=int((device_us.idxmin(axis=1) == runner).sum()),
                    speed_up=compute_geometric_mean(speed_ups),
                    call_speed_up=compute_geometric_mean(call_us[baseline] / call_us[runner]),
                    floor_share=compute_geometric_mean(floor_share[runner]),
                )
            )
    return summaries


def rank_runners(frame: pd.DataFrame) -> list[list[RunnerSummary]]:
    """Return, for each phase, the runners that share a case with the baseline, the fastest first."""
    by_phase: dict[str, list[RunnerSummary]] = {}
    for summary in summarize_runners(frame):
        if summary.shared_case_count:
            by_phase.setdefault(summary.phase, []).append(summary)
    return [sorted(summaries, key=lambda summary: -summary.speed_up) for summaries in by_phase.values()]


def describe_lead(first: RunnerSummary, second: RunnerSummary) -> str:
    """Return a predicate that compares the fastest runner, `first`, with the baseline or with `second`."""
    other, ratio, case_count = first.baseline, first.speed_up, first.shared_case_count
    if first.runner == first.baseline:
        other, ratio, case_count = second.runner, 1 / second.speed_up, second.shared_case_count
    speed_up = f"{format_number(ratio)}× as fast as {other} over {format_count(case_count, 'case')},"
    if first.speed_up >= TIE_FACTOR * second.speed_up:
        return f"is fastest, {speed_up}"
    tie = f"is level with {second.runner},"
    return tie if other == second.runner else f"{tie} {speed_up}"


def describe_ranking(first: RunnerSummary, *others: RunnerSummary) -> str:
    """Return a sentence on one phase, in which `first` is the fastest runner."""
    predicate = describe_lead(first, others[0]) if others else "runs"
    share = f"{format_number(100 * first.floor_share)}% of the hardware's limit"
    sentence = f"{first.phase.capitalize()}: {first.runner} {predicate} at {share}."
    # A few large speed-ups can dominate the mean.
    winner = max((first, *others), key=lambda summary: summary.win_count)
    if winner is first:
        return sentence
    return f"{sentence} But {winner.runner} wins the most cases: {winner.win_count} of {winner.case_count}."


def describe_speed(frame: pd.DataFrame) -> list[str]:
    """Return a sentence per phase of `frame` that names the fastest runner."""
    return [describe_ranking(*runners) for runners in rank_runners(frame)]
