"""A device's measured throughput limits, and the minimum time that they imply."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:  # Reading a results file does not load torch.
    from opstudy.core.phases import Work


@dataclass(frozen=True)
class Ceilings:
    """The measured copy times and matmul rates of one device. The field names are keys of results files."""

    # The time to move each number of bytes. One bandwidth would not describe it, since small copies are
    # latency-bound and medium ones benefit from the cache.
    copy_bytes: list[int]
    copy_us: list[float]
    # By dtype, the highest rate of a matmul that passes the verdict.
    tflop_per_s: dict[str, float]

    def get_memory_us(self, size: float) -> float:
        """Return the time to move `size` bytes, interpolated between the measured copies."""
        extrapolation_factor = max(1, size / self.copy_bytes[-1])
        return float(np.interp(size, self.copy_bytes, self.copy_us)) * extrapolation_factor if size else 0

    def get_peak_tflops(self, dtype: str) -> float:
        """Return the matmul rate of `dtype` in TFLOP/s, or that of float32 if `dtype` has none."""
        return self.tflop_per_s.get(dtype, self.tflop_per_s["float32"])

    def get_arithmetic_us(self, flops: int, dtype: str) -> float:
        """Return the time for `flops` operations at the matmul rate of `dtype`."""
        return flops / self.get_peak_tflops(dtype) / 1e6

    def get_floor_us(self, work: Work, dtype: str) -> float:
        """Return the longer of the memory time and the arithmetic time of `work`."""
        return max(self.get_memory_us(work.bytes), self.get_arithmetic_us(work.flops, dtype))
