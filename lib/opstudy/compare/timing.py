"""Decides whether a row's time changed by more than the run-to-run noise."""

import numpy as np
import pandas as pd

SLOWER, FASTER, SAME, TOO_NOISY = "slower", "faster", "same", "too noisy to say"
TIMING_CLASSES = (SLOWER, FASTER, SAME, TOO_NOISY)

# Between runs on an H100, large rows vary by up to 4% and kernels of a few microseconds by about 0.3 µs.
MIN_CHANGE = 0.06
JITTER_US = 0.7
# A throttled clock, or another program's load, varies while a row is being timed.
DISTURBED_CHANGE = 0.2
# The gaps of a long chain of kernels mostly average out, to within this much.
MAX_EVENTS_JITTER_US = 2
# Each gap between a graph's kernels varies between runs by up to this much, even if the kernels do not.
GAP_JITTER_US = 0.5
# Timing methods differ in their overhead, and in which gaps between launches they count.
OTHER_METHOD_US, OTHER_METHOD_CHANGE = 5, 0.25
# With fewer samples than this, the interquartile range understates the uncertainty of the median.
MIN_SAMPLE_COUNT = 16

# Wall-clock times vary by a factor of 2 between runs even on an idle machine, with a small spread in each.
WALL_CLOCK_FACTOR = 3
# A wall-clock row counts if more than this fraction of its runner's rows exceed their margins, in its report
# or in its phase. A phase needs at least MIN_PHASE_ROWS rows.
WALL_CLOCK_QUORUM, MIN_PHASE_ROWS = 0.9, 3
# It counts by itself from this factor, unless CPU contention can explain it. On a busy machine, single rows
# of equal single-threaded runs differ by a factor of up to 8.
SINGLE_ROW_FACTOR = 20


def classify_timings(
    old: pd.DataFrame, new: pd.DataFrame, copy_drift: float | None = None, is_single_threaded: bool = False
) -> pd.DataFrame:
    """Classify the change in `device_us` between the timed rows `old` and `new`, which share an index.

    `copy_drift` is the largest factor between the two runs' measured copy times, or None if they are not
    comparable. `is_single_threaded` says whether both runs used one CPU thread.

    Returns the columns `timing` (one of TIMING_CLASSES), `ratio` (new time over old) and `margin` (the
    relative change that the row must exceed).
    """
    ratio = new.device_us / old.device_us
    factor = np.maximum(ratio, 1 / ratio)
    is_wall_clock = old.method.eq("wall clock") | new.method.eq("wall clock")
    scatter = np.hypot(estimate_scatter(old), estimate_scatter(new))
    drift = copy_drift or 1
    margin = compute_device_margin(old, new).mask(
        is_wall_clock, WALL_CLOCK_FACTOR * drift * (1 + scatter) - 1
    )
    margin = np.maximum(margin, scatter)

    # If another process preempts one thread of a parallel region, the others wait for it at the barrier. That
    # can slow a multi-threaded row a thousandfold while it leaves the single-threaded rows unchanged.
    can_stall = not is_single_threaded and is_contended(
        ratio[is_wall_clock], scatter[is_wall_clock], copy_drift
    )
    counts_alone = ~is_wall_clock if can_stall else ~is_wall_clock | (factor > SINGLE_ROW_FACTOR * drift)
    exceeds_margin = factor - 1 > margin
    is_slower, is_faster = exceeds_margin & (ratio > 1), exceeds_margin & (ratio < 1)
    conditions = {
        SLOWER: is_slower & (counts_alone | has_quorum(is_slower, new)),
        FASTER: is_faster & (counts_alone | has_quorum(is_faster, new)),
        SAME: np.maximum(factor - 1, scatter) <= MIN_CHANGE,
    }
    timing = np.select(list(conditions.values()), list(conditions), TOO_NOISY)
    return pd.DataFrame({"timing": timing, "ratio": ratio, "margin": margin})


def is_contended(ratio: pd.Series, scatter: pd.Series, copy_drift: float | None) -> bool:
    """Return whether another process may have competed for the CPU during either run.

    The signs are a large change in the copy times, a row that became much faster, or a row whose samples
    scatter widely. Without `copy_drift`, contention cannot be ruled out.
    """
    return copy_drift is None or max([copy_drift, *(1 / ratio), *(1 + scatter)]) > WALL_CLOCK_FACTOR


def has_quorum(has_changed: pd.Series, rows: pd.DataFrame) -> pd.Series:
    """Return, for each of `rows`, whether `has_changed` holds for a quorum of its report or phase."""
    by_report = has_changed.groupby([rows.family, rows.dtype, rows.runner])
    by_phase = has_changed.groupby([rows.family, rows.dtype, rows.runner, rows.phase])
    phase_fraction = by_phase.transform("mean").where(by_phase.transform("size") >= MIN_PHASE_ROWS, 0)
    return np.maximum(by_report.transform("mean"), phase_fraction) > WALL_CLOCK_QUORUM


def estimate_scatter(rows: pd.DataFrame) -> pd.Series:
    """Return each row's `spread`, widened if it has fewer than MIN_SAMPLE_COUNT samples."""
    sample_count = rows.samples.fillna(MIN_SAMPLE_COUNT).clip(1, MIN_SAMPLE_COUNT)
    return rows.spread.fillna(0) * np.sqrt(MIN_SAMPLE_COUNT / sample_count)


def compute_device_margin(old: pd.DataFrame, new: pd.DataFrame) -> pd.Series:
    """Return the largest relative margin that applies to each pair of rows timed on a GPU."""
    shorter_us = np.minimum(old.device_us, new.device_us)
    methods_differ = old.method.fillna("").ne(new.method.fillna(""))
    uses_events = new.method.astype(str).str.startswith("events", na=False)
    # On one model of GPU, a change in the clock explains an equal change in the time.
    clock_ratio = (new.clock_mhz / old.clock_mhz).where(old.device.eq(new.device) & (old.clock_mhz > 0), 1)
    clock_change = (np.maximum(clock_ratio, 1 / clock_ratio) - 1).fillna(0)
    chain_jitter_us = JITTER_US + GAP_JITTER_US * (new.kernels - 1)
    # False where `kernel_us` is null, as it is unless a profiler timed the row.
    has_same_kernels = old.kernels.eq(new.kernels) & ((new.kernel_us / old.kernel_us - 1).abs() < MIN_CHANGE)
    margins = [
        MIN_CHANGE + clock_change,
        JITTER_US / shorter_us,
        (chain_jitter_us / shorter_us).where(has_same_kernels),
        pd.Series(DISTURBED_CHANGE, old.index).where(is_disturbed(old) | is_disturbed(new)),
        (np.fmin(chain_jitter_us, MAX_EVENTS_JITTER_US) / shorter_us).where(uses_events),
        np.maximum(OTHER_METHOD_CHANGE, OTHER_METHOD_US / shorter_us).where(methods_differ),
    ]
    return pd.concat(margins, axis=1).max(axis=1)


def is_disturbed(rows: pd.DataFrame) -> pd.Series:
    """Return whether the GPU was throttled or shared while each of `rows` was timed."""
    return rows.caveat.astype(str).str.contains("throttled|shared", na=False)
