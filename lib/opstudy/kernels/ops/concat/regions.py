"""The decomposition of a concat or a split into strided copies, which are independent of axis and layout."""

import math
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from opstudy.kernels.ops.concat.layouts import CHANNEL_BLOCK_SIZES, Shape


class CopyDim(NamedTuple):
    size: int
    src_stride: int
    dst_stride: int


class CopyRegion(NamedTuple):
    """A strided copy between a part and the concatenated tensor. Offsets and strides count elements."""

    # Parts are numbered from 1. The id 0 marks the padding of the concatenated tensor.
    part_id: int
    src_offset: int
    dst_offset: int
    # In order of increasing `src_stride`.
    dims: list[CopyDim]
    is_zero_fill: bool = False

    @property
    def numel(self) -> int:
        return math.prod(dim.size for dim in self.dims)


class TensorSlice(NamedTuple):
    """The elements of a tensor with `strides` and `layout`, from index `start` of the logical `axis` on."""

    strides: tuple[int, ...]
    layout: str
    axis: int = 0
    start: int = 0

    @property
    def block_size(self) -> int:
        return CHANNEL_BLOCK_SIZES.get(self.layout, 1)

    @property
    def first_channel(self) -> int:
        return self.start if self.axis == 1 else 0

    @property
    def channel_stride(self) -> int:
        return self.strides[4 if self.layout in CHANNEL_BLOCK_SIZES else 1]

    def merge_channel_blocks(self) -> "TensorSlice":
        """Return an unblocked slice if the blocks are adjacent in memory, as they are in a 1×1 image."""
        if self.block_size > 1 and self.strides[1] == self.block_size * self.channel_stride:
            return self._replace(
                strides=(self.strides[0], self.strides[4], *self.strides[2:4]), layout="nchw"
            )
        return self

    def get_channel_offset(self, channel: int) -> int:
        """Return the offset of the first element of the slice's `channel`."""
        block_index, index_in_block = divmod(self.first_channel + channel, self.block_size)
        start_offset = 0 if self.axis == 1 else self.start * self.strides[self.axis]
        return block_index * self.strides[1] + index_in_block * self.channel_stride + start_offset


def coalesce_dims(dims: Iterable[CopyDim]) -> list[CopyDim]:
    """Return the fewest dimensions that describe the same copy, sorted by stride."""
    coalesced: list[CopyDim] = []
    for dim in sorted(
        (dim for dim in dims if dim.size != 1), key=lambda dim: (dim.src_stride, dim.dst_stride)
    ):
        inner = coalesced[-1] if coalesced else None
        if inner and dim[1:] == (inner.size * inner.src_stride, inner.size * inner.dst_stride):
            coalesced[-1] = inner._replace(size=inner.size * dim.size)
        else:
            coalesced.append(dim)
    return coalesced or [CopyDim(1, 1, 1)]


def iter_copy_regions(part_id: int, shape: Shape, src: TensorSlice, dst: TensorSlice) -> Iterator[CopyRegion]:
    """Yield the regions that copy a part of logical `shape` from `src` to `dst`."""
    src, dst = src.merge_channel_blocks(), dst.merge_channel_blocks()
    dims = list(map(CopyDim, shape, src.strides, dst.strides))
    sides, period = (src, dst), max(src.block_size, dst.block_size)
    if period == 1:
        src_offset, dst_offset = (side.start * side.strides[side.axis] for side in sides)
        yield CopyRegion(part_id, src_offset, dst_offset, coalesce_dims(dims))
        return
    # The channel stride is constant only between block boundaries, which repeat every `period` channels.
    boundaries = {
        channel
        for side in sides
        for channel in range(period)
        if side.block_size > 1 and (side.first_channel + channel) % side.block_size == 0
    }
    period_count, remainder = divmod(shape[1], period)
    for base, repeat_count, length in (0, period_count, period), (period_count * period, 1, remainder):
        for start, end in pairwise(
            sorted({0, length} | {channel for channel in boundaries if channel < length})
        ):
            channel_dim = CopyDim(end - start, src.channel_stride, dst.channel_stride)
            dims[1] = CopyDim(repeat_count, *(side.strides[1] * period // side.block_size for side in sides))
            src_offset, dst_offset = (side.get_channel_offset(base + start) for side in sides)
            yield CopyRegion(part_id, src_offset, dst_offset, coalesce_dims([*dims, channel_dim]))


def iter_padding_regions(part_id: int, shape: Shape, dst: TensorSlice) -> Iterator[CopyRegion]:
    """If `dst` is blocked, yield the region that fills its padding channels with zeros."""
    if dst.block_size > 1:
        sizes = (shape[0], 1, *shape[2:], -shape[1] % dst.block_size)
        dims = coalesce_dims(map(CopyDim, sizes, dst.strides, dst.strides))
        yield CopyRegion(part_id, 0, dst.get_channel_offset(shape[1]), dims, is_zero_fill=True)


def get_matrix_widths(regions: list[CopyRegion], is_split: bool) -> list[int] | None:
    """Return each part's width if `regions` have the matrix layout (see the package), and otherwise None."""
    if len({region.part_id for region in regions}) < len(regions):
        return None
    # In the matrix layout, one offset of the second region is 0, and the other is the first part's width.
    first_width = regions[0].numel if len(regions) == 1 else regions[1].src_offset + regions[1].dst_offset
    row_count = max(regions[0].numel // max(first_width, 1), 1)
    widths = [region.numel // row_count for region in regions]
    for region, width, start in zip(regions, widths, accumulate(widths, initial=0), strict=False):
        offsets, row_strides = (0, start), (width, sum(widths))
        if is_split:
            offsets, row_strides = offsets[::-1], row_strides[::-1]
        dims = coalesce_dims([CopyDim(width, 1, 1), CopyDim(row_count, *row_strides)])
        if region != CopyRegion(region.part_id, *offsets, dims):
            return None
    return widths
