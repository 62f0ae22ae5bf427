"""2-D pooling in float64."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from opstudy.core.noisy import Noisy, estimate_independent_errors
from opstudy.core.tensors import CHUNK_SIZE, Tensors, format_chunk, iter_chunks
from opstudy.families.pooling.case import PoolCase
from opstudy.families.pooling.indices import gather_values


def compute_max_pool(case: PoolCase, t: Tensors, phase: str) -> Tensors:
    """y = x[argmax], and each element of dy is added to dx[argmax]."""
    argmax = t.winners.raw

    def scatter_to_argmax(dy: Tensor) -> Tensor:
        # Index 0 collects the gradient of the windows that contain only padding, and is dropped.
        dx = dy.new_zeros(*dy.shape[:2], 1 + math.prod(case.shape[2:]))
        return dx.scatter_add_(2, argmax.flatten(2) + 1, dy.flatten(2))[..., 1:].reshape(t.x.shape)

    y = t.x.moved(lambda x: gather_values(x, argmax))
    if phase == "forward":
        return Tensors(y=y)
    dx_terms = scatter_to_argmax(torch.ones_like(t.dy.value))
    return Tensors(y=y, dx=t.dy.summed(scatter_to_argmax, dx_terms, stores=dx_terms.clamp_min(1)))


def compute_average_pool(case: PoolCase, t: Tensors, phase: str) -> Tensors:
    """y = Σ window / divisor, and dy / divisor is added to the dx of each element of the window."""
    (height, width), device = case.axes, t.x.raw.device

    def sum_windows(x: Tensor) -> Tensor:
        return height.unfold_windows(width.unfold_windows(x, 0).sum(-1), 0).sum(-1)

    def scatter_to_windows(dy: Tensor) -> Tensor:
        return height.scatter_add(width.scatter_add(dy))

    divisor = y_terms = (height.count_taps(device) * width.count_taps(device)).double()
    if case.mode == "avg_inclusive":
        divisor = height.count_taps(device, height.padding) * width.count_taps(device, width.padding)
    y = t.x.summed(sum_windows, y_terms) / divisor.clamp_min(1)
    # Overlapping windows have terms in common, as do the gradients of the elements of one window.
    window_size = math.prod(min(axis.window, axis.size) for axis in case.axes)
    overlap = height.windows_per_element * width.windows_per_element
    y.error_source_count = estimate_independent_errors(y.raw.numel(), overlap, y.dtype, terms=window_size)
    if phase == "forward":
        return Tensors(y=y)
    dx_terms = scatter_to_windows(torch.ones_like(y_terms))
    dx = (t.dy / divisor.clamp_min(1)).summed(scatter_to_windows, dx_terms, stores=dx_terms.clamp_min(1))
    dx.error_source_count = estimate_independent_errors(
        dx.raw.numel(), window_size, dx.dtype, terms=overlap, stores=overlap
    )
    return Tensors(y=y, dx=dx)


def compute_reference(case: PoolCase, t: Tensors, phase: str) -> Tensors:
    return compute_max_pool(case, t, phase) if case.mode == "max" else compute_average_pool(case, t, phase)


def iter_partitions(case: PoolCase, t: Tensors, tensors: Tensors) -> Iterator[tuple[str, Tensors]]:
    """Yield labelled chunks of `tensors` that consist of entire planes."""
    for chunk in iter_chunks(case.shape[:2], max(1, CHUNK_SIZE // math.prod(case.shape[2:]))):
        yield format_chunk(chunk), tensors.at(chunk)


def explain_ties(case: PoolCase, t: Tensors, outputs: Tensors, expected: Tensors) -> str | None:
    """Return the cause of a failure in which the gradient only went to other elements of equal value."""
    if case.mode != "max" or hasattr(outputs, "indices") or not hasattr(outputs, "dx"):
        return None
    dx: Noisy = expected.dx
    # The error of dx must sum to zero over each group of equal elements within a plane.
    value_ids = t.x.flatten(2).flatten(0, 1).double().nan_to_num().unique(return_inverse=True)[1]
    plane_ids = torch.arange(len(value_ids), device=value_ids.device)[:, None]
    group_ids = (value_ids * len(value_ids) + plane_ids).flatten().unique(return_inverse=True)[1]
    error = group_ids.bincount((outputs.dx - dx.value).flatten())
    variance = group_ids.bincount(
        (dx.get_variance() + (outputs.dx.double() * torch.finfo(dx.dtype).eps) ** 2).flatten()
    )
    if torch.equal(outputs.y, expected.y.raw) and (error.abs() <= 8 * variance.sqrt()).all():
        return (
            "ties alone explain it: without indices, the argmax must be the first maximum in row-major order"
        )
    return None
