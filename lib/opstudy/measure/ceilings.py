"""Measures a device's copy times and matmul rates."""

from functools import cache, partial

import numpy as np
import torch

from opstudy.core.ceilings import Ceilings
from opstudy.core.device import get_memory_capacity
from opstudy.core.dtypes import FLOAT_DTYPES
from opstudy.core.precision import disable_tf32
from opstudy.core.runner import Call
from opstudy.measure.timer import time_call, use_timing_stream

# Larger matmuls are not tried once one takes this long.
MAX_MATMUL_US = 2000


@cache
def measure_ceilings(device: torch.device) -> Ceilings:
    max_bytes = min(2**27 if device.type == "cpu" else 2**31, get_memory_capacity(device) // 8)
    exponent_step = 2 if device.type == "cpu" else 1
    sizes = [2**exponent for exponent in (10, 14, *range(17, max_bytes.bit_length(), exponent_step))]
    times = np.minimum.accumulate([measure_copy_us(size, device) for size in sizes][::-1])[::-1]
    return Ceilings(sizes, times.round(3).tolist(), measure_matmul_rates(device))


def measure_best_us(device: torch.device, *calls: Call) -> float:
    with use_timing_stream(device):
        return min(time_call(call, device)[0].device_us for call in calls)


def measure_copy_us(byte_count: int, device: torch.device) -> float:
    """Time an elementwise kernel that reads half of `byte_count` and writes half. It beats `copy_`."""
    buffer = torch.ones(2, byte_count // 8 or 1, dtype=torch.float32, device=device)
    source, target = buffer
    if device.type == "cpu":
        # A CPU reads each cache line before it writes it. In-place and read-only ops avoid that traffic.
        return measure_best_us(device, lambda: target.copy_(source), source.neg_, buffer.sum)
    return measure_best_us(device, lambda: torch.neg(source, out=target))


def measure_matmul_rate(dtype: str, device: torch.device) -> float:
    """Return the best TFLOP/s of square matmuls of growing size."""
    best_rate, generator = 0.0, torch.Generator(device).manual_seed(0)
    for size in (128, 256, 512, 1024) if device.type == "cpu" else (2048, 4096, 8192):
        a, b = torch.randn(2, size, size, device=device, generator=generator).to(getattr(torch, dtype))
        with disable_tf32(dtype):
            time_us = measure_best_us(device, partial(torch.mm, a, b.T))
        best_rate = max(best_rate, 2 * size**3 / time_us / 1e6)
        if time_us > MAX_MATMUL_US:
            break
    return best_rate


def measure_matmul_rates(device: torch.device) -> dict[str, float]:
    """Return the best rate that can pass the verdict, by dtype.

    A 16-bit matmul may run in float32, and a float32 one as three 16-bit matmuls on tensor cores.
    """
    rates = {dtype: measure_matmul_rate(dtype, device) for dtype in FLOAT_DTYPES}
    split_rate = 0 if device.type == "cpu" else rates["float16"] / 3
    return {dtype: round(max(rate, rates["float32"], split_rate), 4) for dtype, rate in rates.items()}
