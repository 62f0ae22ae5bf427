"""opstudy's timer beside Nsight Compute, on real kernels. It needs `ncu` and access to the counters.

python benchmarks/nsight.py
"""

import csv
import statistics
import subprocess
import sys
from functools import partial

import torch
import torch.nn.functional as F

from opstudy.core.device import resolve_device
from opstudy.core.runner import Call
from opstudy.measure.gpu_lock import lock_gpu
from opstudy.measure.timer import time_call, use_timing_stream

REPEATS = 5
NCU = "ncu --csv --clock-control none --profile-from-start off --metrics gpu__time_duration.sum"


def make_single_kernel_calls(device: torch.device) -> dict[str, Call]:
    normal = partial(torch.randn, device=device, dtype=torch.float16)
    return {
        "relu, 2 kB": normal(2**9).relu,
        "relu, 8 MB": normal(2**21).relu,
        "relu, 1 GB": normal(2**28).relu,
        "max_pool2d, 32×64×112×112": partial(F.max_pool2d, normal(32, 64, 112, 112), 3, 2, 1),
        "mm, 2048³": partial(torch.mm, *normal(2, 2048, 2048)),
    }


def run_under_nsight(calls: dict[str, Call]) -> None:
    for call in calls.values():
        call()
    with torch.cuda.profiler.profile():
        for call in calls.values():
            for _ in range(REPEATS):
                call()


def read_nsight_us() -> list[float]:
    """Nsight empties the caches before each kernel."""
    text = subprocess.check_output([*NCU.split(), sys.executable, __file__, "--under-nsight"], text=True)
    records = csv.DictReader(line for line in text.splitlines() if line.startswith('"'))
    times = [float(record["Metric Value"].replace(",", "")) / 1000 for record in records]
    return [statistics.median(times[start : start + REPEATS]) for start in range(0, len(times), REPEATS)]


def main() -> None:
    device = resolve_device("cuda")
    calls = make_single_kernel_calls(device)
    if "--under-nsight" in sys.argv:
        return run_under_nsight(calls)
    print("| Kernel | opstudy, µs | Nsight Compute |\n|---|---|---|")
    with lock_gpu(device), use_timing_stream(device):
        event_times = [time_call(call, device)[0].device_us for call in calls.values()]
        for name, event_us, nsight_us in zip(calls, event_times, read_nsight_us(), strict=True):
            print(f"| {name} | {event_us:.1f} | {nsight_us:.1f} |")
    return None


if __name__ == "__main__":
    main()
