"""The rules of ops that select by value, where rounding may change which of two close values is selected."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opstudy.core.noisy import Noisy
from opstudy.core.reference.operation import Operation
from opstudy.core.reference.rules import (
    JUMP_VARIANCE,
    MARGIN_SIGMAS,
    mark_jumps,
    move_variance,
    propagate_monotonic,
    propagate_movement,
    propagate_scattered_sum,
)
from opstudy.core.reference.shadow_memory import NoisyIndices

# PyTorch does not specify which of several equal values these ops select.
UNORDERED_TIES = ("topk", "sort", "kthvalue", "median")


def find_ties(value: Tensor, margin: Tensor, include_exact: bool) -> Tensor:
    """Return which elements are within `margin` of their neighbour in sorted order along the last axis."""
    ordered, order = value.sort()
    margin = margin.gather(-1, order)
    gap, reach = ordered.diff(), margin[..., 1:] + margin[..., :-1]
    is_close = ordered[..., 1:] <= ordered[..., :-1] + reach if include_exact else gap < reach
    is_tied = F.pad(is_close, (1, 0)) | F.pad(is_close, (0, 1))
    return is_tied.scatter(-1, order, is_tied)


def propagate_selection(operation: Operation) -> list[Noisy]:
    """The rule of `max`, `argmax`, `topk` and the like. The index of a near tie may have any value."""
    operand, indices, axis = operation.arguments["self"], operation.values[-1], operation.arguments.get("dim")
    has_values = not operation.name.startswith("arg")
    values = propagate_monotonic(operation) if has_values else []
    if has_values and len(operation.values) == 1:
        return values
    include_exact = operation.name in UNORDERED_TIES and not operation.arguments.get("stable")
    if operand.raw.numel() < 2 or not (include_exact or operation.inexact):
        return [*values, Noisy(indices)]
    if axis is None:
        operand, axis = operand.moved(torch.flatten), 0
    value, margin = operand.value, MARGIN_SIGMAS * operand.get_variance().sqrt()
    is_tied = find_ties(value.movedim(axis, -1), margin.movedim(axis, -1), include_exact).movedim(-1, axis)
    shape = list(operand.shape)
    shape[axis] = -1
    selected = indices.reshape(shape)
    lower, upper = value - margin, value + margin
    is_in_range = (upper >= lower.gather(axis, selected).amin(axis, True)) & (
        lower <= upper.gather(axis, selected).amax(axis, True)
    )
    squared_jump = is_tied.gather(axis, selected).reshape(indices.shape) * value.shape[axis] ** 2
    return [
        *values,
        NoisyIndices(mark_jumps(operation, indices, squared_jump, indices.dtype), is_tied & is_in_range),
    ]


def propagate_indexing(operation: Operation) -> list[Noisy]:
    """The rule of `gather` and `scatter`. An index that may differ may point anywhere along its axis."""
    arguments = operation.arguments
    index, axis = arguments["index"], arguments["dim"]
    may_differ = index.get_variance() > 0
    if not may_differ.any() or not operation.floats or arguments.get("reduce"):
        return (propagate_scattered_sum if operation.name == "scatter_add" else propagate_movement)(operation)
    operation.inexact.remove(index)
    (result,) = (propagate_scattered_sum if operation.name == "scatter_add" else move_variance)(operation)
    if operation.name == "gather":
        source = arguments["self"].value
        squared_jump = may_differ * (source.amax(axis, True) - source.amin(axis, True)).square()
    else:
        source = Noisy.of(arguments["src" if "src" in arguments else "value"])
        squared_jump = (may_differ * source.squared).sum(axis, keepdim=True)
        if isinstance(index, NoisyIndices) and index.candidates.shape == result.shape:
            squared_jump = squared_jump * index.candidates
    return [Noisy(result.value, result.get_variance() + JUMP_VARIANCE * squared_jump, result.dtype)]


def find_window_ties(operation: Operation, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the flat input position of each tap of each window, and which taps tie for the maximum."""
    arguments, operand = operation.arguments, operation.arguments["self"]
    rank = 2 if "2d" in operation.name else 3
    positions, is_inside = indices.new_zeros(1, 1), indices.new_ones(1, 1, dtype=torch.bool)
    for axis in range(-rank, 0):
        window, stride, padding, dilation = (
            ((arguments[name] or arguments["kernel_size"]) * rank)[axis]
            for name in ("kernel_size", "stride", "padding", "dilation")
        )
        starts = torch.arange(indices.shape[axis], device=indices.device) * stride - padding
        taps = (starts[:, None] + dilation * torch.arange(window, device=indices.device))[None, :, None, :]
        size, shape = operand.shape[axis], (len(positions) * len(starts), -1)
        positions = (positions[:, None, :, None] * size + taps.clamp(0, size - 1)).reshape(shape)
        is_inside = (is_inside[:, None, :, None] & (taps >= 0) & (taps < size)).reshape(shape)
    value, margin = operand.value.flatten(-rank), MARGIN_SIGMAS * operand.get_variance().sqrt().flatten(-rank)
    lowest_maximum = (value - margin).gather(-1, indices.flatten(-rank))
    is_candidate = ((value + margin)[..., positions] > lowest_maximum[..., None]) & is_inside
    is_selected = positions == indices.flatten(-rank)[..., None]
    has_tie = (is_candidate & ~is_selected).any(-1, keepdim=True)
    return positions, (is_candidate | is_selected) & has_tie


def propagate_max_pool(operation: Operation) -> list[Noisy]:
    indices, squared_jump = operation.values[1], None
    if operation.inexact:
        may_differ = find_window_ties(operation, indices)[1].any(-1).reshape(indices.shape)
        squared_jump = may_differ * float(operation.arguments["self"].raw.numel()) ** 2
    return [*propagate_monotonic(operation), mark_jumps(operation, indices, squared_jump, indices.dtype)]


def propagate_max_pool_backward(operation: Operation) -> list[Noisy]:
    """Each input that ties for a window's maximum may or may not receive that window's gradient."""
    indices, upstream = operation.arguments["indices"], operation.arguments["grad_output"]
    operation.inexact = [operand for operand in operation.inexact if operand is not indices]
    (result,) = propagate_scattered_sum(operation)
    if indices.variance is None:
        return [result]
    positions, is_tied = find_window_ties(operation, indices.raw)
    squared_jumps = (is_tied * upstream.squared.reshape(*is_tied.shape[:-1], 1)).flatten(-2)
    variance = result.get_variance().reshape(*is_tied.shape[:-2], -1)
    variance = variance.index_add(-1, positions.flatten(), squared_jumps, alpha=JUMP_VARIANCE)
    return [Noisy(result.value, variance.reshape(result.shape), result.dtype)]
