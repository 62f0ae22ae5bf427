"""Measures a call's time on the device with a cold cache, and from Python back to back."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch

from opstudy.core.device import synchronize
from opstudy.core.rows import TimingResult
from opstudy.core.runner import Call
from opstudy.measure.cuda_driver import count_graph_nodes
from opstudy.measure.event_timer import EventTimer, call_repeatedly, get_event_timer
from opstudy.measure.graphs import capture_graph

# Sampling stops once the interquartile range is this small, relative to the median or in µs.
STEADY, STEADY_US = 0.02, 0.2
# It also stops after these batches, or once the time budget is spent.
BATCH_SIZES, TIME_BUDGET_US = (5, 10, 20), 30_000
MIN_SAMPLE_COUNT = 3
# Back-to-back calls are timed in two rounds of this length, and in a third unless those agree.
ROUND_US, ROUND_TOLERANCE = 500, 0.05
# No reading is reported as shorter than this, since subtracting the events' overhead can leave nothing.
MIN_DEVICE_US = 0.1

# Receives the return value of a timed call, outside the timed intervals.
Observer = Callable[[Any], object]


def time_call(
    call: Call, device: torch.device, use_graph: bool = True, observe: Observer | None = None
) -> tuple[TimingResult, Call]:
    """Return the timing of `call`, and the call that was timed, which is a graph replay if possible.

    On a GPU this must run inside `use_timing_stream`.
    """
    observe = observe or (lambda returned: None)
    observe(call())
    if device.type != "cuda":
        first_us = read_wall_clock(call, device, 1, observe)
        call_count = get_calls_per_round(first_us)
        samples = collect_samples(lambda: read_wall_clock(call, device, call_count, observe), first_us)
        return summarize_samples(samples, "wall clock"), call
    timer = get_event_timer(device)
    torch.cuda.reset_peak_memory_stats(device)
    allocated_bytes, peaks = get_allocated_bytes(device)["current"], []
    first_us = read_wall_clock(call, device, 1, lambda _: peaks.append(get_allocated_bytes(device)["peak"]))
    call_us = time_back_to_back(call, timer, first_us, observe)
    replay = capture_graph(call, device) if use_graph else None
    kernel_count = count_graph_nodes(replay.graph) if replay else None
    # The device waits until the host has queued everything, which closes the gaps between launches.
    timed_call, host_us = (replay, kernel_count or 50) if replay else (call, 2 * first_us)
    overhead_us = timer.overhead_us
    observe(timed_call())  # The first replay uploads the graph.
    synchronize(device)
    samples = collect_samples(
        lambda: max(timer.read_cold(timed_call, host_us)[0] - overhead_us, MIN_DEVICE_US), call_us
    )
    if replay:
        observe(replay.returned)
    method = "events, graph" if replay else "events, no graph"
    details = {"call_us": call_us, "kernels": kernel_count, "peak_bytes": peaks[0] - allocated_bytes}
    return summarize_samples(samples, method, **details), timed_call


@contextmanager
def use_timing_stream(device: torch.device) -> Iterator[None]:
    """Graphs cannot be captured on the default stream, and autograd runs on the stream of the set-up."""
    if device.type != "cuda":
        yield
        return
    stream = get_event_timer(device).stream
    synchronize(device)
    with torch.cuda.stream(stream):
        yield
    synchronize(device)


def get_allocated_bytes(device: torch.device) -> Any:
    return torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]


def read_wall_clock(call: Call, device: torch.device, call_count: int, observe: Observer) -> float:
    """Return the µs per call of `call_count` consecutive calls."""
    synchronize(device)
    start = time.perf_counter()
    returned = call_repeatedly(call, call_count)
    synchronize(device)
    elapsed_us = (time.perf_counter() - start) * 1e6
    observe(returned)
    return elapsed_us / call_count


def get_calls_per_round(call_us: float) -> int:
    return max(1, round(ROUND_US / call_us))


def time_back_to_back(call: Call, timer: EventTimer, first_us: float, observe: Observer) -> float:
    """Return the µs per call of the best round, since other processes can only slow the host down."""
    if first_us >= TIME_BUDGET_US:
        return first_us

    def read_rounds(round_count: int) -> list[float]:
        readings, returned = timer.read_back_to_back(call, get_calls_per_round(first_us), round_count)
        observe(returned)
        return readings

    rounds = read_rounds(2)
    if max(rounds) > (1 + ROUND_TOLERANCE) * min(rounds) and 2 * sum(rounds) < TIME_BUDGET_US:
        rounds += read_rounds(1)
    return min(rounds)


def collect_samples(read_sample: Callable[[], float], call_us: float) -> list[float]:
    samples: list[float] = []
    while count := get_next_sample_count(samples, call_us):
        samples += [read_sample() for _ in range(count)]
    return samples


def get_next_sample_count(samples: list[float], call_us: float) -> int:
    if call_us * BATCH_SIZES[0] >= TIME_BUDGET_US:
        return MIN_SAMPLE_COUNT - len(samples)
    if samples:
        low, median, high = statistics.quantiles(samples, method="inclusive")
        if high - low <= max(STEADY * median, STEADY_US) or len(samples) * call_us > TIME_BUDGET_US:
            return 0
    return next((total - len(samples) for total in accumulate(BATCH_SIZES) if total > len(samples)), 0)


def summarize_samples(samples: list[float], method: str, **details: Any) -> TimingResult:
    low, median, high = statistics.quantiles(samples, method="inclusive")
    fields: dict[str, Any] = {"call_us": median, "spread": (high - low) / median} | details
    return TimingResult(device_us=median, samples=len(samples), method=method, **fields)
