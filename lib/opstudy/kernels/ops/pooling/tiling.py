"""The partition of dst into tiles, one per thread of the tile kernel, and of the tiles into programs."""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl
from triton import cdiv

from opstudy.kernels.ops.pooling.axis import PoolingAxis


class AxisConstants(NamedTuple):
    """The compile-time constants of one axis. A tile reads `src_size` positions and writes `dst_size`."""

    window: tl.constexpr
    stride: tl.constexpr
    dst_size: tl.constexpr
    src_size: tl.constexpr
    # The src positions at either end of a tile that may be out of bounds. The others need no mask.
    masked_count: tl.constexpr
    # The windows at either end of a tile whose divisor may be less than `window`.
    clipped_count: tl.constexpr
    # See `AxisTiling.first_tap_bounds`.
    min_first_tap: tl.constexpr
    max_first_tap: tl.constexpr
    # The positions per load and per store, and the offset of the first src position in its load.
    load_width: tl.constexpr
    store_width: tl.constexpr
    load_offset: tl.constexpr


@dataclass(frozen=True)
class AxisTiling:
    """One axis of dst, divided into tiles of `dst_size` positions."""

    axis: PoolingAxis
    backward: bool
    dst_size: int
    load_width: int = 1
    # Either 1, or `dst_size` if that divides the axis.
    store_width: int = 1

    @property
    def is_stride_aligned(self) -> bool:
        """Whether all tiles of dx have the same offset from the start of a window."""
        return self.backward and self.dst_size % self.axis.stride == 0

    @property
    def first_start(self) -> int:
        """The first tile's start. Backward, it is a window's start unless that would misalign the stores."""
        starts_with_window = self.is_stride_aligned and self.store_width == 1
        return -(self.axis.padding % self.axis.stride) if starts_with_window else 0

    @property
    def length(self) -> int:
        """The number of positions from `first_start` to the end of dst."""
        return (self.axis.size if self.backward else self.axis.output_size) - self.first_start

    @property
    def tile_count(self) -> int:
        return cdiv(self.length, self.dst_size)

    @property
    def last_start(self) -> int:
        """The last tile's start. It overlaps the previous tile and ends with dst, which saves load masks."""
        alignment = self.axis.stride if self.is_stride_aligned else 1
        return self.first_start + max(cdiv(self.length, alignment) * alignment - self.dst_size, 0)

    @property
    def first_tap_bounds(self) -> tuple[int, int]:
        """Backward, the minimum and maximum tap index of a tile's first position in its first window."""
        window, stride, padding = self.axis.window, self.axis.stride, self.axis.padding
        offset = (self.first_start + padding) % stride
        min_offset, max_offset = (offset, offset) if self.is_stride_aligned else (0, stride - 1)
        first_window_shift = (window - 1 - min_offset) // stride * stride
        return min_offset + first_window_shift, max_offset + first_window_shift

    @property
    def src_size(self) -> int:
        """The number of src positions that a tile reads."""
        if self.backward:
            return (self.first_tap_bounds[1] + self.dst_size - 1) // self.axis.stride + 1
        return (self.dst_size - 1) * self.axis.stride + self.axis.window

    def get_src_start(self, dst_start: int) -> int:
        """Return the first src position of the tile at `dst_start`."""
        stride, padding = self.axis.stride, self.axis.padding
        if self.backward:
            return (dst_start + padding) // stride - self.first_tap_bounds[0] // stride
        return dst_start * stride - padding

    def count_masked_positions(self) -> int:
        src_length = self.axis.output_size if self.backward else self.axis.size
        leading = -self.get_src_start(self.first_start)
        trailing = self.get_src_start(self.last_start) + self.src_size - src_length
        return min(max(leading, trailing, 0), self.src_size)

    def count_clipped_windows(self, counted_padding: int) -> int:
        axis = self.axis
        leading, trailing = (
            cdiv(max(overhang - counted_padding, 0), axis.stride)
            for overhang in (axis.padding, axis.overhang)
        )
        if self.backward and (leading or trailing):
            return min(max(leading, trailing) + self.count_masked_positions(), self.src_size)
        if trailing:
            trailing += self.last_start + self.dst_size - axis.output_size
        return min(max(leading, trailing), self.dst_size)

    def make_constants(self, counted_padding: int | None, is_size_generic: bool) -> AxisConstants:
        """`counted_padding` is None for a maximum. `is_size_generic` masks and clips every position."""
        masked_count = self.src_size if is_size_generic else self.count_masked_positions()
        clipped_count = 0
        if counted_padding is not None:
            clipped_count = self.src_size if is_size_generic else self.count_clipped_windows(counted_padding)
        fields = (
            *(self.axis.window, self.axis.stride, self.dst_size, self.src_size, masked_count, clipped_count),
            *(self.first_tap_bounds if self.backward else (0, 0)),
            *(self.load_width, self.store_width, self.get_src_start(self.first_start) % self.load_width),
        )
        return AxisConstants._make(map(tl.constexpr, fields))


@dataclass(frozen=True)
class StagedStoreLayout:
    """The tiles of a program that stages its stores in shared memory.

    A program takes either full rows of tiles or one segment of a row, with all their channels, so that it
    writes long contiguous ranges of dst.
    """

    width_tiling: AxisTiling
    block_size: int
    threads_per_tile: int

    @property
    def segments_per_row(self) -> int:
        """The number of programs that share a row of tiles."""
        return cdiv(self.width_tiling.tile_count, self.block_size // self.threads_per_tile)

    @property
    def tiles_per_row(self) -> int:
        """This count includes empty tiles that make the segments equal."""
        return cdiv(self.width_tiling.tile_count, self.segments_per_row) * self.segments_per_row

    @property
    def tiles_per_program(self) -> int:
        if self.segments_per_row > 1:
            return self.tiles_per_row // self.segments_per_row
        return self.block_size // self.threads_per_tile // self.tiles_per_row * self.tiles_per_row

    @property
    def utilization(self) -> float:
        """The fraction of the threads' tile columns that are columns of dst."""
        tiling = self.width_tiling
        row_utilization = (tiling.length + tiling.first_start) / (self.tiles_per_row * tiling.dst_size)
        return row_utilization * self.tiles_per_program * self.threads_per_tile / self.block_size
