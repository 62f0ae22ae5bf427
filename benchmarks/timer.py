"""opstudy's timer beside do_bench and torch.utils.benchmark, on kernels that spin on the GPU's own clock.

python benchmarks/timer.py
"""

import time
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch.utils.benchmark import Timer
from triton.language.extra.cuda import globaltimer
from triton.testing import do_bench

from opstudy.core.device import resolve_device
from opstudy.measure.gpu_lock import lock_gpu
from opstudy.measure.timer import time_call, use_timing_stream


@triton.jit(do_not_specialize=["nanoseconds"])
def spin(timestamps: tl.tensor, nanoseconds: tl.tensor) -> None:
    start = globaltimer()
    now, poll_count = start, 0
    while (now - start < nanoseconds) & (poll_count < 10_000_000):
        now = globaltimer()
        poll_count += 1
    tl.store(timestamps, start)
    tl.store(timestamps + 1, now)


def make_spin_call(timestamps: torch.Tensor, us: float) -> Callable[[], None]:
    def call() -> None:
        for pair in pairs:
            spin[(1,)](pair, int(us * 1000), num_warps=1)

    pairs = timestamps.unbind()
    return call


def main() -> None:
    device = resolve_device("cuda")
    print("| Kernels | Own clock, µs | opstudy | do_bench | utils.benchmark | Cost, ms: opstudy, do_bench |")
    print("|---|---|---|---|---|---|")
    for count, us in [(1, 0), (1, 2), (1, 10), (1, 100), (1, 1000), (1, 5000), (100, 2)]:
        timestamps = torch.zeros(count, 2, dtype=torch.int64, device=device)
        call = make_spin_call(timestamps, us)
        with lock_gpu(device), use_timing_stream(device):
            call()
            start = time.perf_counter()
            event_us, middle = time_call(call, device)[0].device_us, time.perf_counter()
            # First instruction to last, in the last run that was timed.
            kernel_clock_us = (timestamps[-1, 1] - timestamps[0, 0]).item() / 1000
            bench, end = 1000 * do_bench(call, return_mode="median"), time.perf_counter()
            utils = 1e6 * Timer("call()", globals={"call": call}).blocked_autorange(min_run_time=0.1).median
        times = " | ".join(f"{value:.1f}" for value in (kernel_clock_us, event_us, bench, utils))
        print(f"| {count} × {us} µs | {times} | {1e3 * (middle - start):.0f}, {1e3 * (end - middle):.0f} |")


if __name__ == "__main__":
    main()
