"""Derives rates, the bounding resource and caveats from a row's time."""

from dataclasses import replace

import torch

from opstudy.core.ceilings import Ceilings
from opstudy.core.phases import Work
from opstudy.core.rows import TimingResult
from opstudy.measure import sensors
from opstudy.measure.ceilings import measure_copy_us, measure_matmul_rates
from opstudy.measure.timer import STEADY_US

NOISY_SPREAD = 0.05
# A row that reaches this share of its floor is bound by memory or by arithmetic.
BOUND_SHARE = 0.6


def add_rates(
    timing: TimingResult,
    work: Work,
    dtype: str,
    ceilings: Ceilings,
    device: torch.device,
    exclusive_since: float,
) -> TimingResult:
    """Return `timing` with its remaining fields filled in, and rounded to five significant digits."""
    device_us, floor_us = timing.device_us, ceilings.get_floor_us(work, dtype)
    clock_mhz, is_throttled = sensors.read_clock(device)
    caveats = {
        "noisy": timing.spread > NOISY_SPREAD and timing.spread * device_us > STEADY_US,
        "throttled": is_throttled,
        "shared": sensors.is_shared(device, exclusive_since),
    }
    caveat = ", ".join(name for name, applies in caveats.items() if applies) or None
    timing = replace(timing, floor_us=floor_us, clock_mhz=clock_mhz, throttled=is_throttled, caveat=caveat)
    if floor_us:
        resource = "memory" if floor_us == ceilings.get_memory_us(work.bytes) else "arithmetic"
        device_bound = resource if floor_us > BOUND_SHARE * device_us else "none"
        timing = replace(
            timing,
            floor_share=floor_us / device_us,
            gb_per_s=work.bytes / device_us / 1e3,
            tflop_per_s=work.flops / device_us / 1e6 if work.flops else None,
            bound="launch" if timing.call_us > 2 * device_us else device_bound,
        )
    rounded = {
        name: float(f"{value:.5g}") for name, value in vars(timing).items() if isinstance(value, float)
    }
    return replace(timing, **rounded)  # type: ignore[arg-type]


def describe_impossible_time(timing: TimingResult, work: Work, device: torch.device) -> str | None:
    """Return a failure message if the call took less than half of its floor."""
    assert timing.floor_us is not None
    if timing.device_us >= timing.floor_us / 2:
        return None
    # The ceilings may have been measured on a busy machine, so the floor is measured again for this size.
    arithmetic_us = work.flops / max(measure_matmul_rates(device).values()) / 1e6 if work.flops else 0
    floor_us = min(timing.floor_us, max(measure_copy_us(work.bytes, device), arithmetic_us))
    if timing.device_us >= floor_us / 2:
        return None
    return (
        f"too fast: {timing.device_us:.3g} µs is under half the floor of {floor_us:.3g} µs, "
        "so some work escaped the timer"
    )
