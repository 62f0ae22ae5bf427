"""Helpers of the loop and tile kernels: counting a window's taps and reducing them to a maximum or a sum."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

import triton
import triton.language as tl


def specialize_only(parameter_names: Collection[str]) -> Callable[[Callable[..., None]], Any]:
    """Return a `triton.jit` decorator that specializes on no run-time parameter except `parameter_names`.

    By default, Triton recompiles when an argument becomes 1 or a multiple of 16. Run-time parameters are
    recognized by their lowercase names.
    """

    def decorate(kernel: Callable[..., None]) -> Any:
        names = [name for name in inspect.signature(kernel).parameters if name.islower()]
        return triton.jit(kernel, do_not_specialize=[name for name in names if name not in parameter_names])

    return decorate


@triton.jit
def is_in_range(position: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Return 0 <= position < size, in one unsigned comparison."""
    return tl.cast(position, tl.uint32) < tl.cast(size, tl.uint32)


@triton.jit
def count_taps_before(distance: tl.tensor, window: tl.tensor, dilation: tl.tensor) -> tl.tensor:
    """Return how many taps are less than `distance` positions after the window's start."""
    return tl.minimum((tl.maximum(distance, 0) + dilation - 1) // dilation, window)


@triton.jit
def compute_axis_divisor(
    start: tl.tensor, size: tl.tensor, counted_padding: tl.tensor, window: tl.tensor, dilation: tl.tensor
) -> tl.tensor:
    """Return how many taps of the window at `start` are in the input or its counted padding, at least 1."""
    skipped_count = count_taps_before(-counted_padding - start, window, dilation)
    tap_count = count_taps_before(size + counted_padding - start, window, dilation) - skipped_count
    return tl.maximum(tap_count, 1).to(tl.float32)


@triton.jit
def accumulate_tap(
    accumulator: tl.tensor, argmax: tl.tensor, value: tl.tensor, tap: tl.tensor, IS_MAX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Reduce `value` into a running maximum or sum. The argmax is the first maximum, or the last NaN.

    `argmax` must start at the first tap inside the input, so that it never selects padding, even if all
    values are −∞.
    """
    if IS_MAX:
        argmax = tl.where((value > accumulator) | (value != value), tap, argmax)
        accumulator = tl.maximum(accumulator, value, propagate_nan=tl.PropagateNan.ALL)
    else:
        accumulator += value
    return accumulator, argmax
