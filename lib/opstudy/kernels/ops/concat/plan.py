"""Result allocation and kernel selection for a concat and the split that inverts it."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate

import torch
from torch import Tensor

from opstudy.kernels.ops.concat.geometry import ConcatGeometry
from opstudy.kernels.ops.concat.interleave import MAX_INTERLEAVED_WIDTH, InterleavedCopy
from opstudy.kernels.ops.concat.layouts import Shape, get_shape_and_strides
from opstudy.kernels.ops.concat.linear_copy import LinearCopy
from opstudy.kernels.ops.concat.part_search import SEARCH_CAPACITIES
from opstudy.kernels.ops.concat.regions import (
    CopyRegion,
    TensorSlice,
    get_matrix_widths,
    iter_copy_regions,
    iter_padding_regions,
)
from opstudy.kernels.ops.concat.strided_copy import StridedCopy
from opstudy.kernels.ops.concat.word_gather import WordGatherCopy, supports_word_gather


class ConcatPlan:
    """Runs the concat or the split of one geometry, for inputs with any strides."""

    def __init__(self, geometry: ConcatGeometry, dtype: torch.dtype, device: torch.device) -> None:
        if dtype.is_complex:
            raise ValueError(f"{dtype} is not supported; convert the tensors with torch.view_as_real")
        self.geometry, self.dtype, self.device = geometry, dtype, device
        # The shapes and strides of the results.
        self.concatenated_meta = get_shape_and_strides(geometry.shape, geometry.layout)
        self.part_metas = list(map(get_shape_and_strides, geometry.part_shapes, geometry.part_layouts))

    def run_concat(self, parts: Sequence[Tensor]) -> Tensor:
        concatenated = torch.empty_strided(*self.concatenated_meta, dtype=self.dtype, device=self.device)
        self._launch_copy(concatenated, parts, is_split=False)
        return concatenated

    def run_split(self, concatenated: Tensor) -> tuple[Tensor, ...]:
        parts = [torch.empty_strided(*meta, dtype=self.dtype, device=self.device) for meta in self.part_metas]
        self._launch_copy(concatenated, parts, is_split=True)
        return tuple(parts)

    def _launch_copy(self, concatenated: Tensor, parts: Sequence[Tensor], is_split: bool) -> None:
        part_addresses = [part.data_ptr() for part in parts]
        part_strides = tuple([part.stride() for part in parts])
        alignment = math.gcd(16, concatenated.data_ptr(), *part_addresses)
        if copy := select_copy(self, is_split, concatenated.stride(), part_strides, alignment):
            copy(concatenated, part_addresses)


@lru_cache(maxsize=1024)
def select_copy(
    plan: ConcatPlan,
    is_split: bool,
    concatenated_strides: Shape,
    part_strides: tuple[Shape, ...],
    alignment: int,
) -> StridedCopy | LinearCopy | InterleavedCopy | WordGatherCopy | None:
    """Return the copy for tensors whose addresses are multiples of `alignment`, or None if all are empty."""
    geometry, itemsize = plan.geometry, plan.dtype.itemsize
    all_regions = iter_regions(geometry, is_split, concatenated_strides, part_strides)
    regions = [region for region in all_regions if region.numel]
    if not regions:
        return None
    widths = get_matrix_widths(regions, is_split)
    if widths and len(widths) <= SEARCH_CAPACITIES[-1]:
        total_width = sum(widths)
        row_count = sum(region.numel for region in regions) // total_width
        byte_widths = {
            region.part_id: width * itemsize for region, width in zip(regions, widths, strict=True)
        }
        if (linear_copy := LinearCopy(row_count, byte_widths, is_split, alignment)).is_efficient:
            return linear_copy
        if total_width <= MAX_INTERLEAVED_WIDTH and len(widths) == len(part_strides) and alignment == 16:
            return InterleavedCopy(row_count, widths, is_split, itemsize)
        if itemsize == 1 and 2048 <= total_width / len(widths) < 8192:
            # Rows of a few KB are long enough for a shifted copy, but would leave most of four warps idle.
            return StridedCopy(regions, is_split, itemsize, alignment, plan.device, num_warps=1)
        if supports_word_gather(row_count, total_width, itemsize):
            return WordGatherCopy(row_count, byte_widths, is_split, alignment)
    return StridedCopy(regions, is_split, itemsize, alignment, plan.device)


def iter_regions(
    geometry: ConcatGeometry, is_split: bool, concatenated_strides: Shape, part_strides: tuple[Shape, ...]
) -> Iterator[CopyRegion]:
    """Yield regions that together write every element of the results once."""
    concatenated = TensorSlice(concatenated_strides, geometry.layout, geometry.axis)
    if not is_split:
        yield from iter_padding_regions(0, geometry.shape, concatenated)
    starts = accumulate(geometry.part_sizes, initial=0)
    parts = zip(geometry.part_shapes, part_strides, geometry.part_layouts, starts, strict=False)
    for part_id, (shape, strides, layout, start) in enumerate(parts, 1):
        part, concatenated_slice = TensorSlice(strides, layout), concatenated._replace(start=start)
        if is_split:
            yield from iter_copy_regions(part_id, shape, concatenated_slice, part)
            yield from iter_padding_regions(part_id, shape, part)
        else:
            yield from iter_copy_regions(part_id, shape, part, concatenated_slice)
