"""Pairs the rows of two runs, and decides whether the new run is worse."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from opstudy.compare import timing
from opstudy.core.rows import FAILED_STATUSES
from opstudy.core.run_data import CHECKED_STATUSES, KEY_COLUMNS, RunData
from opstudy.rendering.markup import format_count
from opstudy.rendering.summary import Headline, select_ranked_rows

NEWLY_FAILING, NEWLY_PASSING, STILL_FAILING = "newly failing", "newly passing", "still failing"
UNCHECKED, OLD_ONLY, NEW_ONLY, UNTIMED = "no longer checked", "only in old", "only in new", "not timed"
# The values of the `change` column, in the order in which rows are listed.
CHANGES = [
    *(NEWLY_FAILING, timing.SLOWER, UNCHECKED, NEWLY_PASSING, timing.FASTER, STILL_FAILING),
    *(NEW_ONLY, OLD_ONLY, timing.TOO_NOISY, timing.SAME, UNTIMED),
]
MAX_NAMED_ROWS = 5


@dataclass(frozen=True, repr=False)
class Comparison:
    """The reports of two runs. With `common_rows`, only rows that both runs checked are compared."""

    old: Sequence[RunData]
    new: Sequence[RunData]
    common_rows: bool = False

    @cached_property
    def frame(self) -> pd.DataFrame:
        """The compared rows, each classified in `change`. It is a copy: editing it changes no verdict."""
        return self.rows(*CHANGES).copy()

    def rows(self, *changes: str) -> pd.DataFrame:
        """Return the compared rows whose `change` is one of `changes`."""
        pairs = self._pairs[is_checked_in_both(self._pairs)] if self.common_rows else self._pairs
        return pairs[pairs.change.isin(changes)]

    @property
    def shared(self) -> pd.DataFrame:
        """The compared rows that both runs have."""
        return self.rows(*CHANGES).dropna(subset=["old_status", "new_status"])

    @property
    def regressions(self) -> dict[str, pd.DataFrame]:
        """The rows that make the new run worse, by kind."""
        failing, missing = self.rows(NEWLY_FAILING, NEW_ONLY), self.rows(UNCHECKED, OLD_ONLY)
        return {
            NEWLY_FAILING: failing[failing.new_status.isin(FAILED_STATUSES)],
            timing.SLOWER: self.rows(timing.SLOWER),
            UNCHECKED: missing[missing.old_status.isin(CHECKED_STATUSES)],
        }

    @property
    def got_worse(self) -> bool:
        """Whether a row is newly failing, slower or no longer checked: exit status 1 of the command."""
        return any(len(rows) for rows in self.regressions.values())

    @property
    def verdict(self) -> Headline:
        """The result in a sentence or two. Its kind is "fail" exactly when `got_worse` is true."""
        counts = {kind: len(rows) for kind, rows in self.regressions.items()}
        if self.got_worse:
            failures = format_count(counts[NEWLY_FAILING], "new failure")
            text = f"{failures} and {format_count(counts[timing.SLOWER], 'slowdown')}."
            if counts[UNCHECKED]:
                text += f" {format_count(counts[UNCHECKED], 'row')} no longer checked."
            return Headline("fail", text)
        shared = self.shared
        verb = "checked" if self.common_rows else "have"
        scope = f"the {format_count(len(shared), 'row')} that both runs {verb}"
        if reason := describe_inconclusive_timing(shared):
            return Headline("none", f"Inconclusive on speed: {reason}. No new failure in {scope}.")
        if shared.timing.isna().all():
            text = f"No new failure in {scope}. No time was compared."
        else:
            text = f"No new failure and no slowdown in {scope}."
        return Headline("pass" if shared.new_status.eq("pass").any() else "none", text)

    @property
    def remarks(self) -> list[str]:
        """The sentences that the command prints after the verdict: the regressions by name, then `notes`."""
        regressions = {kind: rows for kind, rows in self.regressions.items() if len(rows)}
        return [
            f"{kind.capitalize()}: {format_row_keys(rows)}." for kind, rows in regressions.items()
        ] + self.notes

    @property
    def notes(self) -> list[str]:
        """Sentences that count the timings and the other rows, and give remedies."""
        regressions, pairs = self.regressions, self.rows(*CHANGES)
        notes = []
        if len(regressions[UNCHECKED]):
            notes.append("To compare only the rows that both runs checked, pass --common-rows.")
        if len(timing_counts := pairs.timing.value_counts()):
            counts = [f"{timing_counts.get(kind, 0):,} {kind}" for kind in timing.TIMING_CLASSES]
            notes.append(f"Timings: {', '.join(counts)}.")
        others = self.rows(NEWLY_PASSING, STILL_FAILING, OLD_ONLY, NEW_ONLY)
        others = others.drop(pd.concat(regressions.values()).index, errors="ignore")
        if counts := [f"{count:,} {change}" for change, count in others.change.value_counts().items()]:
            notes.append(f"Other rows: {', '.join(counts)}.")
        if len(excluded := self._pairs.drop(pairs.index)):
            failure_count = int(excluded.new_status.isin(FAILED_STATUSES).sum())
            notes.append(
                f"Excluded by --common-rows: {format_count(len(excluded), 'row')}, "
                f"with {format_count(failure_count, 'failure')} in the new run."
            )
        if len(suspects := select_suspect_rows(pairs)):
            notes.append(
                f"{format_count(len(suspects), 'noisy row')} took over {timing.WALL_CLOCK_FACTOR} times "
                f"as long: {format_row_keys(suspects)}. "
                "Repeat both runs on an idle machine, with OMP_NUM_THREADS=1 on a CPU."
            )
        return notes

    @cached_property
    def _pairs(self) -> pd.DataFrame:
        """Every row of either run, whatever `common_rows` is."""
        return pair_rows(self.old, self.new)

    def __repr__(self) -> str:
        return f"Comparison({self.verdict.text})"


def pair_rows(old_reports: Sequence[RunData], new_reports: Sequence[RunData]) -> pd.DataFrame:
    """Return one row for each row of either run, sorted by `change` and then by the size of the change."""
    old, new = index_by_key(old_reports), index_by_key(new_reports)
    pairs = pd.concat([old[KEY_COLUMNS], new.loc[new.index.difference(old.index), KEY_COLUMNS]]).assign(
        old_status=old.status,
        new_status=new.status,
        old_us=old.device_us,
        new_us=new.device_us,
        detail=new.detail,
    )
    timed = select_ranked_rows(old).index.intersection(select_ranked_rows(new).index)
    environments = [report.environment for report in (*old_reports, *new_reports)]
    is_single_threaded = all(environment.get("threads") == 1 for environment in environments)
    pairs = pairs.join(
        timing.classify_timings(
            old.loc[timed], new.loc[timed], compute_copy_drift(environments), is_single_threaded
        )
    )
    pairs["change"] = classify_changes(pairs)
    order = pairs.assign(change=pairs.change.map(CHANGES.index), ratio=-np.log(pairs.ratio).abs())
    return pairs.loc[order.sort_values(["change", "ratio"], kind="stable").index].reset_index(drop=True)


def index_by_key(reports: Sequence[RunData]) -> pd.DataFrame:
    """Return the rows of `reports`, indexed by KEY_COLUMNS. Rows with equal keys are numbered in order."""
    frame = RunData({}, [row for report in reports for row in report.rows]).build_frame()
    keys = frame[KEY_COLUMNS].assign(occurrence=frame.groupby(KEY_COLUMNS).cumcount())
    return frame.set_axis([repr(key) for key in keys.itertuples(index=False, name=None)])


def compute_copy_drift(environments: Sequence[dict[str, Any]]) -> float | None:
    """Return the largest factor between copy times of one size, or None if they are not comparable."""
    devices = {(environment["device"], environment.get("threads")) for environment in environments}
    ceilings = [environment["ceilings"] for environment in environments if environment.get("ceilings")]
    if len(devices) > 1 or not ceilings:
        return None
    copy_us = pd.DataFrame(
        [dict(zip(entry["copy_bytes"], entry["copy_us"], strict=True)) for entry in ceilings]
    )
    return float((copy_us.max() / copy_us.min()).max())


def classify_changes(pairs: pd.DataFrame) -> pd.Series:
    """Return the `change` of each of `pairs`, from its two statuses and its `timing`."""
    old, new = pairs.old_status, pairs.new_status
    # The first condition that holds decides.
    conditions = {
        OLD_ONLY: new.isna(),
        NEW_ONLY: old.isna(),
        STILL_FAILING: old.isin(FAILED_STATUSES) & new.isin(FAILED_STATUSES),
        NEWLY_FAILING: new.isin(FAILED_STATUSES),
        NEWLY_PASSING: old.ne("pass") & new.eq("pass"),
        UNCHECKED: old.isin(CHECKED_STATUSES) & new.ne("pass"),
    }
    changes = np.select(list(conditions.values()), list(conditions), pairs.timing.fillna(UNTIMED))
    return pd.Series(changes, pairs.index)


def is_checked_in_both(pairs: pd.DataFrame) -> pd.Series:
    return pairs.old_status.isin(CHECKED_STATUSES) & pairs.new_status.isin(CHECKED_STATUSES)


def select_suspect_rows(pairs: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that took much longer, but are too noisy to count as slower."""
    return pairs[pairs.timing.eq(timing.TOO_NOISY) & (pairs.ratio > timing.WALL_CLOCK_FACTOR)]


def describe_inconclusive_timing(pairs: pd.DataFrame) -> str:
    """Return why the times of `pairs` cannot rule out a slowdown, or "" if they can."""
    timed_count, noisy_count = pairs.timing.count(), pairs.timing.eq(timing.TOO_NOISY).sum()
    if noisy_count > timed_count / 2:
        return f"the noise is too large in {noisy_count:,} of {format_count(timed_count, 'timed row')}"
    if suspect_count := len(select_suspect_rows(pairs)):
        return f"{format_count(suspect_count, 'noisy row')} may be slower"
    return ""


def format_row_keys(rows: pd.DataFrame) -> str:
    """Return the keys of the first MAX_NAMED_ROWS of `rows`, and a count of the rest."""
    names = [" ".join(key) for key in rows[KEY_COLUMNS].head(MAX_NAMED_ROWS).to_numpy()]
    if len(rows) > MAX_NAMED_ROWS:
        names.append(f"and {len(rows) - MAX_NAMED_ROWS:,} more")
    return "; ".join(names)
