"""Correct variants of pooling, and variants with one injected fault each."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opstudy.core.errors import Unsupported
from opstudy.core.family import Variants
from opstudy.core.tensors import Tensors
from opstudy.families import fault_helpers
from opstudy.families.fault_helpers import Cast, Transform, apply_fault, identity
from opstudy.families.pooling.case import PoolCase
from opstudy.families.pooling.indices import encode_indices, find_first_argmax, gather_values

MAX_GATHERED_COUNT = 2**24


def gather_windows(case: PoolCase, x: Tensor, fill: float) -> Tensor:
    """Return each window's values in row-major order on a fifth axis, with `fill` for the padding."""
    if math.prod(case.out_shape) * math.prod(case.window) > MAX_GATHERED_COUNT:
        raise Unsupported(f"the windows hold more than {MAX_GATHERED_COUNT:,} elements in total")
    height, width = case.axes
    return replace(width, dim=-2).unfold_windows(height.unfold_windows(x, fill), fill).flatten(-2)


def run_with_overrides(
    case: PoolCase,
    t: Tensors,
    max_padding_value: float = -math.inf,
    select_taps: Transform = identity,
    reduce_max: Transform = lambda windows: windows.max(-1).values,
    reduce_sum: Transform = lambda windows: windows.sum(-1),
    adjust_divisor: Transform = identity,
    cast_y: Cast = Tensor.to,
) -> Tensor:
    """Pool in float32 arithmetic. Each keyword argument replaces one part of the correct pooling."""
    if case.mode == "max":
        if case.data in ("nan", "infinite"):
            raise Unsupported("finite inputs only")
        y = reduce_max(select_taps(gather_windows(case, t.x.float(), max_padding_value)))
    else:
        is_inclusive = case.mode == "avg_inclusive"
        rows, columns = (
            axis.count_taps(t.x.device, axis.padding if is_inclusive else 0) for axis in case.axes
        )
        divisor = adjust_divisor(rows * columns).clamp_min(1)
        y = reduce_sum(select_taps(gather_windows(case, t.x.float(), 0))) / divisor
    return cast_y(y, t.x.dtype).contiguous(memory_format=case.memory_format)


def run_with_indices(
    case: PoolCase, t: Tensors, find_argmax: Callable[[PoolCase, Tensor], Tensor], index_offset: int = 0
) -> Any:
    """Pool, and for max pooling also return the encoded indices of `find_argmax` plus `index_offset`."""
    if case.mode != "max":
        return run_with_overrides(case, t)
    argmax = find_argmax(case, t.x.detach())
    y = gather_values(t.x.float(), argmax).to(t.x.dtype)
    return y.contiguous(memory_format=case.memory_format), encode_indices(case, argmax + index_offset)


def find_last_argmax(case: PoolCase, x: Tensor) -> Tensor:
    flat_indices = torch.arange(math.prod(case.shape[2:]), device=x.device).view(case.shape[2:])
    windows = gather_windows(case, x, -math.inf)
    is_maximum = (windows == windows.amax(-1, keepdim=True)) | windows.isnan()
    return gather_windows(case, flat_indices, -1).where(is_maximum, -1).amax(-1)


def accumulate_in_16_bits(case: PoolCase, t: Tensors) -> Tensor:
    def reduce_sum(windows: Tensor) -> Tensor:
        fault_helpers.check_iteration_count(windows.shape[-1])
        accumulator = torch.zeros_like(windows[..., 0])
        for tap in windows.unbind(-1):
            accumulator = fault_helpers.round_to_16_bits(accumulator + tap, t.x.dtype)
        return accumulator

    return run_with_overrides(case, t, reduce_sum=reduce_sum)


def replace_mode(case: PoolCase, t: Tensors, old: str, new: str) -> Tensor:
    return run_with_overrides(case.copy_with(mode=new) if case.mode == old else case, t)


def divide_by_window_size(case: PoolCase, t: Tensors) -> Tensor:
    min_divisor = math.prod(case.window) if case.mode == "avg_inclusive" else 0
    return run_with_overrides(case, t, adjust_divisor=lambda divisor: divisor.clamp_min(min_divisor))


def overwrite_gradient(case: PoolCase, t: Tensors) -> Tensor:
    """Keep one gradient where consecutive windows have the same argmax, as a scatter without add does."""
    if case.mode != "max":
        return run_with_overrides(case, t)
    argmax = find_first_argmax(case, t.x.detach()).flatten(2).clamp_min(0)
    is_repeated = argmax == argmax.roll(1, -1)

    def drop_repeated(dy: Tensor) -> Tensor:
        return dy.masked_fill(is_repeated.view(dy.shape), 0) if argmax.shape[-1] > 1 else dy

    return apply_fault(run_with_overrides(case, t), gradient=drop_repeated)


def ignore_dilation(case: PoolCase, t: Tensors) -> Tensor:
    y = run_with_overrides(case.copy_with(dilation=(1, 1)), t)[..., : case.out_shape[2], : case.out_shape[3]]
    return y.contiguous(memory_format=case.memory_format)


CORRECT_VARIANTS: Variants = {
    "float32 arithmetic, first maximum": run_with_overrides,
    "sequential sums in reverse order": partial(
        run_with_overrides, reduce_sum=lambda windows: windows.flip(-1).cumsum(-1)[..., -1]
    ),
    "narrow indices, first maximum": partial(run_with_indices, find_argmax=find_first_argmax),
    "narrow indices, last maximum": partial(run_with_indices, find_argmax=find_last_argmax),
}

FAULTS: Variants = {
    "max pooling padded with zeros": partial(run_with_overrides, max_padding_value=0),
    "running maximum initialized to zero": partial(
        run_with_overrides, reduce_max=lambda windows: windows.max(-1).values.relu()
    ),
    "last element of each window skipped": partial(
        run_with_overrides, select_taps=lambda windows: windows[..., : windows.shape[-1] - 1 or 1]
    ),
    "dilation ignored": ignore_dilation,
    "padding counted in the divisor": partial(replace_mode, old="avg", new="avg_inclusive"),
    "padding not counted in the divisor": partial(replace_mode, old="avg_inclusive", new="avg"),
    "ceil_mode's partial window divided by the full window size": divide_by_window_size,
    "sums accumulated in 16 bits": accumulate_in_16_bits,
    "average truncated instead of rounded": partial(
        run_with_overrides, cast_y=fault_helpers.cast_toward_zero
    ),
    "gradient divided among tied maxima": partial(
        run_with_overrides, reduce_max=lambda windows: windows.amax(-1)
    ),
    "gradient of overlapping windows overwritten instead of accumulated": overwrite_gradient,
    "indices too high by one": partial(run_with_indices, find_argmax=find_first_argmax, index_offset=1),
}
