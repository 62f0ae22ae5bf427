"""Times calls on a GPU with CUDA events.

No profiler is used. Once attached, CUPTI adds about 3 µs to every launch for the rest of the process, and it
has one subscriber, so it would also take over the user's own trace.
"""

import itertools
import statistics
from functools import cache, cached_property
from typing import Any

import torch

from opstudy.core.device import synchronize
from opstudy.core.runner import Call
from opstudy.measure.cuda_driver import reset_persisting_l2
from opstudy.measure.graphs import capture_graph

# An MI300 has this much last-level cache behind its L2, which the device properties do not report.
ROCM_LAST_LEVEL_CACHE_BYTES = 256 * 2**20
# Before each sample the device spins while the host queues the call: at least and at most this long.
MIN_DELAY_US, MAX_DELAY_US = 50, 30_000
CYCLES_PER_US = 2000
CALIBRATION_SAMPLE_COUNT, CALIBRATION_KERNEL_COUNT = 25, 9


def get_flush_bytes(device: torch.device) -> int:
    l2_bytes: int = torch.cuda.get_device_properties(device).L2_cache_size
    return 2 * max(l2_bytes, ROCM_LAST_LEVEL_CACHE_BYTES if torch.version.hip else 0)


class EventTimer:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.flush_buffer = torch.zeros(get_flush_bytes(device) // 4, dtype=torch.float32, device=device)
        self.events = [torch.cuda.Event(enable_timing=True) for _ in range(3)]

    @cached_property
    def overhead_us(self) -> float:
        """What the events add to a reading: the reading of one empty kernel, less that kernel's own time."""

        def read_empty_kernels(count: int) -> float:
            replay = capture_graph(lambda: [torch.cuda._sleep(0) for _ in range(count)], self.device)
            assert replay
            return statistics.median(self.read_cold(replay, 0)[0] for _ in range(CALIBRATION_SAMPLE_COUNT))

        one, many = read_empty_kernels(1), read_empty_kernels(CALIBRATION_KERNEL_COUNT)
        return one - (many - one) / (CALIBRATION_KERNEL_COUNT - 1)

    def read_cold(self, call: Call, host_us: float) -> tuple[float, Any]:
        """Return the µs between events around `call` with a cold cache, and the call's return value.

        `host_us` is how long the host needs to queue the call.
        """
        stream, (start, end, _) = torch.cuda.current_stream(self.device), self.events
        reset_persisting_l2()
        # The flush reads, because a write would leave dirty lines for the timed kernel to evict.
        self.flush_buffer.sum()
        torch.cuda._sleep(int(CYCLES_PER_US * min(MIN_DELAY_US + host_us, MAX_DELAY_US)))
        start.record(stream)
        returned = call()
        end.record(stream)
        # With further samples queued behind it, a sample reads up to 1.5 µs longer.
        synchronize(self.device)
        return 1e3 * start.elapsed_time(end), returned

    def read_back_to_back(self, call: Call, call_count: int, round_count: int) -> tuple[list[float], Any]:
        """Return each round's µs from one call's end on the device to the next's, and the last return value.

        A lone call would take the sum of its host and device times, so an untimed call comes first.
        """
        stream, events = torch.cuda.current_stream(self.device), self.events[: 1 + round_count]
        for count, event in zip([1] + [call_count] * round_count, events, strict=True):
            returned = call_repeatedly(call, count, keep_result=event is events[-1])
            event.record(stream)
        events[-1].synchronize()
        return [
            1e3 * start.elapsed_time(end) / call_count for start, end in itertools.pairwise(events)
        ], returned


def call_repeatedly(call: Call, count: int, keep_result: bool = True) -> Any:
    """Return the last call's value. Each earlier one is freed at once, so that its memory is reused."""
    for _ in range(count - 1):
        call()
    returned = call()
    return returned if keep_result else None


@cache
def get_event_timer(device: torch.device) -> EventTimer:
    return EventTimer(device)
