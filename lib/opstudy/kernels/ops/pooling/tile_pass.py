"""The tile kernel's launch, and the heuristics that select its tile shape and memory accesses."""

import math
from dataclasses import replace

import triton.language as tl
from triton import cdiv

from opstudy.kernels.division import make_divisor_constants
from opstudy.kernels.launch import Launch
from opstudy.kernels.ops.pooling.pooling_pass import BLOCK_SIZE, LARGE_NUMEL, MEDIUM_NUMEL, PoolingPass
from opstudy.kernels.ops.pooling.tile_access import SECTOR_BYTES
from opstudy.kernels.ops.pooling.tile_kernel import tile_kernel
from opstudy.kernels.ops.pooling.tiling import AxisConstants, AxisTiling, StagedStoreLayout

# The largest windows that are unrolled along both axes, and along only one.
MAX_2D_WINDOW, MAX_1D_WINDOW = 7, 40
# Register budgets: the values that a thread reads, without and with channel vectors, and that it writes.
MAX_SCALAR_SRC_VALUES, MAX_VECTOR_SRC_VALUES, MAX_DST_VALUES = 84, 96, 32
# The side of an NHWC tile where, with smaller tiles, adjacent threads would reload too much from L2.
SQUARE_TILE_SIZE = 4
# The maximum distance between vertically adjacent tiles, in rows of x.
MAX_TILE_INPUT_ROWS = 16
PREFETCH_DISTANCE_BYTES = 3 * 2**19


class TilePass(PoolingPass):
    """Unrolled windows, with one thread per tile of dst.

    Below MEDIUM_NUMEL, one compiled kernel per window and stride serves all sizes. From LARGE_NUMEL on, the
    tile shape depends on the image size.
    """

    def make_launch(self, src_strides: tuple[int, ...], has_argmax: bool, backward: bool) -> Launch:
        height_axis, width_axis = self.axes
        block_c = self.select_block_c(src_strides)
        staging = self.select_staging(backward, block_c)
        width_tiling = staging.width_tiling if staging else self.select_width_tiling(backward, block_c)
        width_tiling = replace(width_tiling, load_width=self.select_load_width(width_tiling, src_strides))
        height_tiling = self.select_height_tiling(width_tiling, block_c)
        tiles_per_row = staging.tiles_per_row if staging else width_tiling.tile_count
        tile_counts = (self.channels // block_c, tiles_per_row, height_tiling.tile_count)
        thread_count = self.batch * math.prod(tile_counts)
        block_size = staging.block_size if staging else BLOCK_SIZE
        active_threads = staging.tiles_per_program * staging.threads_per_tile if staging else block_size
        program_count = cdiv(thread_count, active_threads)
        staging_arguments = (
            (staging.tiles_per_program, *self.plan_prefetch(src_strides, backward, program_count))
            if staging
            else (None, None, None)
        )
        row_numel = max(width_axis.size, width_axis.output_size) * (
            self.channels if self.channels_last else 1
        )
        offset_dtype = tl.int32 if max(*src_strides[2:], row_numel) < 2**24 else tl.int64
        return Launch(
            tile_kernel,
            (program_count,),
            *(thread_count, *staging_arguments),
            *(constant for count in tile_counts for constant in make_divisor_constants(count)),
            *(cdiv(stride, block_c * width_tiling.load_width) for stride in src_strides),
            *(height_tiling.first_start, height_tiling.last_start),
            *(width_tiling.first_start, width_tiling.last_start),
            *(*self.get_axis_arguments(height_axis), *self.get_axis_arguments(width_axis)),
            *(self.make_axis_constants(height_tiling), self.make_axis_constants(width_tiling)),
            *(block_c, self.channels_last, self.mode == "max", backward),
            has_argmax and not backward and self.should_pack_maxima(width_tiling),
            *(staging is not None and staging.segments_per_row == 1, offset_dtype, block_size),
            num_warps=block_size // 32,
        )

    def plan_prefetch(
        self, src_strides: tuple[int, ...], backward: bool, program_count: int
    ) -> tuple[int, int]:
        """Return the src elements per program, and the prefetch distance in programs.

        If src is not contiguous, the distance is `program_count`, which disables prefetching.
        """
        shape, contiguous_strides = self.get_dst_shape_and_strides(not backward)
        numel = math.prod(shape) // max(program_count, 1)
        is_contiguous = all(
            size == 1 or actual == expected
            for size, actual, expected in zip(shape, src_strides, contiguous_strides, strict=True)
        )
        if not numel or not is_contiguous:
            return 0, program_count
        return numel, PREFETCH_DISTANCE_BYTES // (numel * self.dtypes[backward].itemsize)

    def fits_int32_thread_index(self) -> bool:
        """Test the worst case: src strides that allow no channel vectors, which need the most threads."""
        launches = (
            self.make_launch((0, 0, 0, 0), self.mode == "max", backward) for backward in (False, True)
        )
        return all(launch.grid[0] * launch.options["num_warps"] * 32 < 2**31 for launch in launches)

    def make_axis_constants(self, tiling: AxisTiling) -> AxisConstants:
        counted_padding = None if self.mode == "max" else self.get_counted_padding(tiling.axis)
        return tiling.make_constants(counted_padding, is_size_generic=self.input_numel < MEDIUM_NUMEL)

    def select_block_c(self, src_strides: tuple[int, ...]) -> int:
        """Return the channels per thread: four if the strides allow, or fewer for a large window."""
        if not self.channels_last or src_strides[1] != 1 or self.input_numel < MEDIUM_NUMEL:
            return 1
        max_block_c = 4 if self.axes[0].window * self.axes[1].window <= 9 else 2
        return math.gcd(max_block_c, self.channels, src_strides[0], *src_strides[2:])

    def has_few_channels(self, block_c: int) -> bool:
        """Return whether a warp spans several pixels, so that two-column tiles would not be coalesced."""
        is_small_window = all(axis.window <= 3 and axis.stride == 1 for axis in self.axes)
        return is_small_window and block_c == 4 and self.channels <= 32 and self.input_numel >= LARGE_NUMEL

    def select_width_tiling(self, backward: bool, block_c: int) -> AxisTiling:
        """Select the columns per thread, for stores that are not staged."""
        height_axis, width_axis = self.axes
        # A tall window needs the registers for its rows.
        is_tall = height_axis.window > MAX_1D_WINDOW // 2
        if self.input_numel < LARGE_NUMEL or is_tall or self.has_few_channels(block_c):
            return AxisTiling(width_axis, backward, 1)
        if self.channels_last:
            if self.mode != "max" and all((axis.window, axis.stride) == (5, 1) for axis in self.axes):
                return AxisTiling(width_axis, backward, SQUARE_TILE_SIZE)
            # Two columns share loads. Forward, channel vectors need more overlap to justify the registers.
            min_window = width_axis.stride + 1 if backward or block_c == 1 else 3 * width_axis.stride
            shares_loads = width_axis.window >= min_window or (backward and width_axis.stride == 2)
            return AxisTiling(width_axis, backward, 2 if shares_loads else 1)
        if not backward and width_axis.window > 3 and width_axis.stride > 1:
            # More columns would spread a warp's loads over too many cache lines.
            return AxisTiling(width_axis, backward, 1)
        column_count = math.gcd(width_axis.size if backward else width_axis.output_size, 4)
        return AxisTiling(width_axis, backward, column_count, store_width=column_count)

    def should_stage_stores(self, backward: bool, block_c: int) -> bool:
        """Return whether direct stores would write partial sectors and cost more than the arithmetic."""
        height_axis, width_axis = self.axes
        dst_width = width_axis.size if backward else width_axis.output_size
        itemsize = self.dtypes[not backward].itemsize
        if (self.channels if self.channels_last else dst_width) * itemsize % SECTOR_BYTES.value == 0:
            return False
        window = max(height_axis.window, width_axis.window)
        if self.channels_last:
            if width_axis.stride == 2:
                return backward and window <= 3
            return not backward and block_c == 1 and window <= (3 if itemsize == 4 else 2)
        if width_axis.stride == 2:
            return backward or (dst_width % 4 == 2 and itemsize == 2)
        is_store_bound = window <= 3 and not (backward and self.mode == "max")
        return dst_width % 2 == 1 or (dst_width % 4 == 2 and is_store_bound)

    def select_staging(self, backward: bool, block_c: int) -> StagedStoreLayout | None:
        """Return the layout for staging stores in shared memory, or None to store directly."""
        height_axis, width_axis = self.axes
        max_stride = max(height_axis.stride, width_axis.stride)
        can_stage = self.uses_ptx and self.input_numel >= LARGE_NUMEL and max_stride <= 2
        if not can_stage or not self.should_stage_stores(backward, block_c):
            return None
        if self.channels_last:
            threads_per_tile = self.channels // block_c
            column_counts = [self.select_width_tiling(backward, block_c).dst_size]
        else:
            threads_per_tile = 1
            column_counts = [2, 4] if width_axis.stride == 1 else [4 if backward else 2]
        layouts = [
            StagedStoreLayout(AxisTiling(width_axis, backward, column_count), block_size, threads_per_tile)
            for block_size in (BLOCK_SIZE, 2 * BLOCK_SIZE)
            for column_count in column_counts
            if threads_per_tile <= block_size
        ]

        def has_enough_utilization(layout: StagedStoreLayout) -> bool:
            return layout.utilization >= (
                0.8 if layout.segments_per_row > 1 and width_axis.stride == 1 else 0.55
            )

        # Utilizations from 0.8 on tie. Ties go to full rows, which cost less, and then to the first layout.
        return max(
            filter(has_enough_utilization, layouts),
            key=lambda layout: (min(layout.utilization, 0.8), layout.segments_per_row == 1),
            default=None,
        )

    def select_load_width(self, width_tiling: AxisTiling, src_strides: tuple[int, ...]) -> int:
        """Return the columns per load: the common alignment of every tile's start and of src's rows."""
        if self.channels_last or src_strides[3] != 1 or self.input_numel < LARGE_NUMEL:
            return 1
        backward, axis = width_tiling.backward, width_tiling.axis
        if backward and not width_tiling.is_stride_aligned:
            return 1
        first_src_start = width_tiling.get_src_start(width_tiling.first_start)
        dst_starts = (width_tiling.first_start + width_tiling.dst_size, width_tiling.last_start)
        src_offsets = (width_tiling.get_src_start(start) - first_src_start for start in dst_starts)
        src_width = axis.output_size if backward else axis.size
        return math.gcd(16 // self.dtypes[backward].itemsize, src_width, *src_offsets, *src_strides[:3])

    def select_height_tiling(self, width_tiling: AxisTiling, block_c: int) -> AxisTiling:
        """Select the rows per thread: as many as fit in registers, with little overlap in the last tile."""
        axis, backward = self.axes[0], width_tiling.backward
        rows_per_window = axis.stride if backward else 1
        if (self.channels_last and width_tiling.dst_size == SQUARE_TILE_SIZE) or self.has_few_channels(
            block_c
        ):
            return AxisTiling(axis, backward, SQUARE_TILE_SIZE)
        if 1 < axis.window <= axis.stride and width_tiling.store_width == 4 and width_tiling.load_width > 1:
            # The windows do not overlap, and one row of them makes a warp's accesses contiguous.
            return AxisTiling(axis, backward, rows_per_window)

        def fits_registers(tiling: AxisTiling) -> bool:
            max_src_values = MAX_VECTOR_SRC_VALUES if block_c > 1 else MAX_SCALAR_SRC_VALUES
            fits_src = tiling.src_size * width_tiling.src_size * block_c <= max_src_values
            fits_dst = tiling.dst_size * width_tiling.dst_size * block_c <= MAX_DST_VALUES
            # A tall window may exceed the src budget, so that a few rows still share its loads.
            return (fits_src or tiling.dst_size <= axis.window // 8) and fits_dst

        # Narrow tiles whose windows overlap by at most one row gain more from locality than from height.
        is_narrow = (
            width_tiling.dst_size == 1 if axis.stride == 2 else self.channels_last and axis.window == 2
        )
        prefers_short_tiles = not backward and is_narrow and axis.window <= 3
        window_counts = range(1, MAX_TILE_INPUT_ROWS // axis.stride // (2 if prefers_short_tiles else 1) + 1)
        shortest, *taller = (AxisTiling(axis, backward, count * rows_per_window) for count in window_counts)
        tilings = [shortest, *filter(fits_registers, taller)]
        if self.input_numel < LARGE_NUMEL:
            return tilings[: self.get_max_window_rows(backward, block_c)][-1]
        if tilings[-1].tile_count > 6:
            return tilings[-1]  # The last tile's overlap is too small to justify another compiled kernel.
        # Index arithmetic and halo loads cost a thread about as much as three rows of windows.
        return min(
            reversed(tilings), key=lambda tiling: tiling.tile_count * (tiling.dst_size / rows_per_window + 3)
        )

    def get_max_window_rows(self, backward: bool, block_c: int) -> int:
        """Return the most rows of windows per tile that leave enough threads to occupy the device."""
        vector_count = math.prod(self.get_dst_shape_and_strides(backward)[0]) // block_c
        if self.input_numel < MEDIUM_NUMEL or vector_count < 2**16:
            return 1
        if vector_count >= 2**21 and self.axes[0].stride == 1:
            return 8
        return 4 if backward or vector_count >= 2**20 else 2

    def should_pack_maxima(self, width_tiling: AxisTiling) -> bool:
        """Return whether to compute two 16-bit maxima per instruction."""
        can_pack = self.uses_ptx and self.mode == "max" and self.dtypes[0].itemsize == 2
        # Small windows with vector stores gain nothing.
        is_faster = width_tiling.store_width == 1 or width_tiling.axis.window > 3
        return can_pack and is_faster and self.input_numel >= LARGE_NUMEL
