"""The argmax of each max-pooling window, and its encodings as a mask index or an image index.

An argmax is a flat index into the window's plane: row · W + column.
"""

import math

import torch
from torch import Tensor

from opstudy.core.errors import GuardError
from opstudy.core.tensors import Tensors
from opstudy.families.pooling.case import PoolCase

# The argmax of a window that contains only padding.
NO_INDEX = -1


def find_first_argmax(case: PoolCase, x: Tensor) -> Tensor:
    """Return each window's argmax: its first maximum in row-major order, or its last NaN."""
    height, width = case.axes
    flat_indices = torch.arange(height.size * width.size, device=x.device).view(x.shape[2:])
    # In this sort key −inf exceeds the padding, and a NaN exceeds every number and every earlier NaN.
    key = x.double().clamp(-1e200, 1e200).where(~x.isnan(), 1e201 * (1 + flat_indices.double()))
    # Reducing the height axis first would give the first maximum in column-major order.
    key, window_column = width.unfold_windows(key, -math.inf).max(-1)
    key, window_row = height.unfold_windows(key, -math.inf).max(-1)
    row = (height.get_window_starts(x.device) + window_row * height.dilation).clamp_(0, height.size - 1)
    column = width.get_window_starts(x.device) + window_column.gather(2, row) * width.dilation
    return (row * width.size + column).masked_fill_(key == -math.inf, NO_INDEX)


def gather_values(x: Tensor, argmax: Tensor) -> Tensor:
    """Return the elements of `x` at `argmax`, and −inf where that is NO_INDEX."""
    values = x.flatten(2).gather(2, argmax.flatten(2).clamp_min(0)).view(argmax.shape)
    return values.masked_fill_(argmax == NO_INDEX, -math.inf)


def encode_indices(case: PoolCase, argmax: Tensor) -> Tensor:
    """Return `argmax` in the encoding that `case.index` and `case.index_dtype` specify."""
    indices = argmax
    if case.index == "mask":
        height, width = case.axes
        window_row = (argmax // width.size - height.get_window_starts(argmax.device)) // height.dilation
        window_column = (argmax % width.size - width.get_window_starts(argmax.device)) // width.dilation
        indices = window_row * width.window + window_column
    return indices.to(getattr(torch, case.index_dtype))


def decode_indices(case: PoolCase, indices: Tensor) -> Tensor:
    """Return the argmax that each of a runner's `indices` encodes, or NO_INDEX if it is outside its window.

    Raises GuardError unless `indices` has the case's `index_dtype`, or PyTorch's int64.
    """
    if indices.dtype not in (torch.int64, getattr(torch, case.index_dtype)):
        raise GuardError(
            f"wrong dtype: indices is {indices.dtype}, expected torch.int64 or torch.{case.index_dtype}"
        )
    height, width = case.axes
    is_mask_index, indices = indices.dtype != torch.int64 and case.index == "mask", indices.long()
    row_length = width.window if is_mask_index else width.size
    is_valid, positions = indices >= 0, []
    for axis, coordinate in ((height, indices // row_length), (width, indices % row_length)):
        start = axis.get_window_starts(indices.device)
        position = start + coordinate * axis.dilation if is_mask_index else coordinate
        is_valid &= (position >= start.clamp_min(0)) & (position < (start + axis.span).clamp_max(axis.size))
        is_valid &= (position - start) % axis.dilation == 0
        positions.append(position)
    row, column = positions
    return (row * width.size + column).masked_fill_(~is_valid, NO_INDEX)


def resolve_argmax(case: PoolCase, t: Tensors, outputs: Tensors) -> Tensors:
    """Return, as `winners`, the argmax that the reference uses: the runner's, or else the first maximum.

    Raises GuardError if one of `outputs.indices` does not point at a maximum of its window.
    """
    if case.mode != "max":
        return Tensors()
    first_argmax = find_first_argmax(case, t.x)
    if not hasattr(outputs, "indices"):
        return Tensors(winners=first_argmax)
    has_input = first_argmax != NO_INDEX
    argmax = decode_indices(case, outputs.indices).masked_fill_(~has_input, NO_INDEX)
    value, maximum = gather_values(t.x, argmax), gather_values(t.x, first_argmax)
    for is_wrong, message in (
        (has_input & (argmax == NO_INDEX), "lies outside its window"),
        ((value != maximum) & ~(value.isnan() & maximum.isnan()), "does not point at its window's maximum"),
    ):
        if is_wrong.any():
            positions = is_wrong.nonzero()
            raise GuardError(
                f"wrong index: indices{positions[0].tolist()} {message} ({len(positions):,} such indices)"
            )
    return Tensors(winners=argmax)
