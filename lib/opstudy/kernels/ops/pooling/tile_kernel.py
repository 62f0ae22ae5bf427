"""The unrolled pooling kernel. Each thread computes one tile of dst in registers.

Overlapping windows in a tile share their loads and partial results. A tile has H.dst_size rows, W.dst_size
columns and BLOCK_C channels, where H and W are `AxisConstants`. Threads are numbered in dst's memory order,
continuing across rows and planes, so that warps stay full on small planes.
"""

import triton
import triton.language as tl

from opstudy.kernels.division import fast_divide, fast_divmod
from opstudy.kernels.ops.pooling import ptx
from opstudy.kernels.ops.pooling.tile_access import load_tile, store_tile, store_tile_staged
from opstudy.kernels.ops.pooling.tile_math import apply_divisors, make_zero_tile, reduce_and_transpose
from opstudy.kernels.ops.pooling.window import specialize_only

# The argmax of an out-of-bounds window. It matches no tap.
INVALID_ARGMAX = tl.constexpr(255)


@triton.jit
def get_flat_dst_row(
    tile_index: tl.tensor, divisor_w: tl.tuple, divisor_h: tl.tuple, rows: tl.tuple, BLOCK_H: tl.constexpr
) -> tl.tensor:
    """Return the first dst row that a tile stores, counted over all planes."""
    first_top, dst_height = rows
    flat_tile_row, _ = fast_divmod(tile_index, *divisor_w)
    plane, tile_row = fast_divmod(flat_tile_row, *divisor_h)
    return plane.to(tl.int64) * dst_height + tl.maximum(tile_row * BLOCK_H + first_top, 0)


@triton.jit
def get_first_window(padded_start: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Return the first dy position of the dx tile that starts at `padded_start` in the padded input."""
    return (padded_start.to(tl.uint32) // AXIS.stride).to(tl.int32) - AXIS.min_first_tap // AXIS.stride


# Known alignment allows vector accesses, and a stride of 1 turns a window's addresses into immediate offsets.
@specialize_only(("src_ptr", "dst_ptr", "argmax_ptr", "src_stride_w"))
def tile_kernel(
    src_ptr: tl.tensor, dst_ptr: tl.tensor, argmax_ptr: tl.tensor, thread_count: tl.tensor,
    staged_tiles: tl.tensor, prefetch_numel: tl.tensor, prefetch_distance: tl.tensor,
    tiles_c: tl.tensor, multiplier_c: tl.tensor, shift_c: tl.tensor,
    tiles_w: tl.tensor, multiplier_w: tl.tensor, shift_w: tl.tensor,
    tiles_h: tl.tensor, multiplier_h: tl.tensor, shift_h: tl.tensor,
    src_stride_n: tl.tensor, src_stride_c: tl.tensor, src_stride_h: tl.tensor, src_stride_w: tl.tensor,
    first_top: tl.tensor, last_top: tl.tensor, first_left: tl.tensor, last_left: tl.tensor,
    height: tl.tensor, out_height: tl.tensor, padding_h: tl.tensor, counted_padding_h: tl.tensor,
    width: tl.tensor, out_width: tl.tensor, padding_w: tl.tensor, counted_padding_w: tl.tensor,
    H: tl.constexpr, W: tl.constexpr, BLOCK_C: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    IS_MAX: tl.constexpr, BACKWARD: tl.constexpr, PACK_MAXIMA: tl.constexpr, FULL_ROWS: tl.constexpr,
    OFFSET_DTYPE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """An image has `tiles_c` × `tiles_h` × `tiles_w` tiles. Each count comes with its division constants.

    `staged_tiles` is None for direct stores. Otherwise a program takes that many tiles with all their
    channels: rows of tiles if FULL_ROWS, or else a segment of one row. It also prefetches the
    `prefetch_numel` src elements of program `pid + prefetch_distance` into L2.

    The src strides are in units of one load, which proves to the compiler that loads are aligned. A tile's
    address is computed in 64 bits, and offsets within it in OFFSET_DTYPE.
    """
    pid, tid = tl.program_id(0), tl.arange(0, BLOCK_SIZE)[:, None]
    if staged_tiles is None:
        active_threads = BLOCK_SIZE
    else:
        active_threads = staged_tiles * tiles_c if CHANNELS_LAST else staged_tiles
        prefetch_offset = (pid.to(tl.int64) + prefetch_distance) * prefetch_numel
        prefetch_mask = prefetch_distance < tl.num_programs(0) - pid
        ptx.prefetch_l2(src_ptr + prefetch_offset, prefetch_numel, prefetch_mask)
        if BACKWARD and IS_MAX:
            ptx.prefetch_l2(argmax_ptr + prefetch_offset, prefetch_numel, prefetch_mask)
    thread, thread_end = pid * active_threads + tid, tl.minimum(thread_count, (pid + 1) * active_threads)
    # Inactive threads repeat the last active thread's loads, which therefore need no mask.
    tile_index = tl.minimum(thread, thread_end - 1)
    if CHANNELS_LAST:
        tile_index, channel_block = fast_divmod(tile_index, tiles_c, multiplier_c, shift_c)
    flat_tile_row, tile_column = fast_divmod(tile_index, tiles_w, multiplier_w, shift_w)
    plane, tile_row = fast_divmod(flat_tile_row, tiles_h, multiplier_h, shift_h)
    if CHANNELS_LAST:
        image, pixel_stride = plane, tl.cast(tiles_c, OFFSET_DTYPE) * BLOCK_C
        channel_offsets = channel_block * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    else:
        image, channel_block = fast_divmod(plane, tiles_c, multiplier_c, shift_c)
        pixel_stride, channel_offsets = tl.cast(1, OFFSET_DTYPE), 0

    # The tile is computed from (top, left), but stored only from (store_top, store_left) on: the first tile
    # of an axis may start before dst, and the last may overlap the previous one.
    dst_height, dst_width = (height, width) if BACKWARD else (out_height, out_width)
    store_top, store_left = tile_row * H.dst_size + first_top, tile_column * W.dst_size + first_left
    top = tl.minimum(store_top, last_top)
    left = tile_column * W.dst_size if W.store_width > 1 else tl.minimum(store_left, last_left)
    store_top, store_left = tl.maximum(store_top, 0), tl.maximum(store_left, 0)
    store_rows = tl.where(thread < thread_end, dst_height - store_top, 0)
    store_bounds = (store_top - top, store_rows, store_left - left, tl.maximum(dst_width - store_left, 0))

    LOAD_NUMEL: tl.constexpr = BLOCK_C * W.load_width
    src_ptr += (image.to(tl.int64) * src_stride_n + channel_block.to(tl.int64) * src_stride_c) * LOAD_NUMEL
    src_ptr += tl.arange(0, BLOCK_C)[None, :]
    src_strides = (
        tl.cast(src_stride_h, OFFSET_DTYPE) * LOAD_NUMEL,
        1 if W.load_width > 1 else tl.cast(src_stride_w, OFFSET_DTYPE) * BLOCK_C,
    )
    bounds_h, bounds_w = (height, padding_h, counted_padding_h), (width, padding_w, counted_padding_w)
    IS_FLOAT32: tl.constexpr = src_ptr.dtype.element_ty.is_fp32() and dst_ptr.dtype.element_ty.is_fp32()
    if BACKWARD:
        origin = (get_first_window(top + padding_h, H), get_first_window(left + padding_w, W))
        sizes = (out_height, out_width)
        starts = (top + padding_h - origin[0] * H.stride, left + padding_w - origin[1] * W.stride)
        tile = load_tile(src_ptr, src_strides, origin, sizes, 0.0, tl.float32, H, W)
        if IS_MAX:
            argmax_stride_h = out_width // W.load_width * W.load_width * pixel_stride
            argmax_ptr += plane.to(tl.int64) * out_height * argmax_stride_h + channel_offsets
            argmax_strides = (argmax_stride_h, pixel_stride)
            argmax = load_tile(argmax_ptr, argmax_strides, origin, sizes, INVALID_ARGMAX, tl.uint32, H, W)
        else:
            tile = apply_divisors(tile, origin, bounds_h, bounds_w, H, W, IS_FLOAT32)
            argmax = make_zero_tile(tile, tl.uint32)
    else:
        DTYPE: tl.constexpr = src_ptr.dtype.element_ty if PACK_MAXIMA else tl.float32
        IDENTITY: tl.constexpr = float("-inf") if IS_MAX else 0.0
        starts = (top * H.stride - padding_h, left * W.stride - padding_w)
        tile = load_tile(src_ptr, src_strides, starts, (height, width), IDENTITY, DTYPE, H, W)
        argmax = make_zero_tile(tile, tl.int16 if PACK_MAXIMA else tl.int32)
    # Width first: the other order would find the first maximum in column-major order.
    TAP_STRIDE_W: tl.constexpr = triton.next_power_of_2(H.window)
    tile, argmax = reduce_and_transpose(tile, argmax, starts[1], TAP_STRIDE_W, W, IS_MAX, BACKWARD)
    tile, argmax = reduce_and_transpose(tile, argmax, starts[0], 1, H, IS_MAX, BACKWARD)
    if not IS_MAX and not BACKWARD:
        tile = apply_divisors(tile, (top, left), bounds_h, bounds_w, H, W, IS_FLOAT32)

    dst_stride_h = dst_width // W.store_width * W.store_width * pixel_stride
    dst_strides = (dst_stride_h, pixel_stride)
    row_offset = (plane.to(tl.int64) * dst_height + top) * dst_stride_h
    offsets = row_offset + (left.to(OFFSET_DTYPE) * pixel_stride + channel_offsets)
    if staged_tiles is None:
        store_tile(dst_ptr + offsets, dst_strides, tile, store_bounds, W)
        if argmax_ptr is not None and not BACKWARD:
            store_tile(argmax_ptr + offsets, dst_strides, argmax, store_bounds, W)
    else:
        divisor_w = (tiles_w, multiplier_w, shift_w)
        if FULL_ROWS:
            layout = (divisor_w, (tiles_h, multiplier_h, shift_h), (first_top, dst_height))
            end_tile = fast_divide(thread_end, multiplier_c, shift_c) if CHANNELS_LAST else thread_end
            start = get_flat_dst_row(pid * staged_tiles, *layout, H.dst_size) * dst_stride_h
            ranges = (start, get_flat_dst_row(end_tile, *layout, H.dst_size) * dst_stride_h - start, 0, 1)
        else:
            _, first_tile = fast_divmod(pid * staged_tiles, *divisor_w)
            segment_left = first_tile * W.dst_size + first_left
            start_column = tl.maximum(segment_left, 0)
            end_column = tl.minimum(segment_left + staged_tiles * W.dst_size, dst_width)
            start, length = (
                row_offset + start_column * pixel_stride,
                (end_column - start_column) * pixel_stride,
            )
            ranges = (start, length, store_top - top, dst_height - store_top)
        RANGE_COUNT: tl.constexpr = 1 if FULL_ROWS else H.dst_size
        store_tile_staged(dst_ptr, offsets, dst_strides, tile, store_bounds, ranges, tid, RANGE_COUNT)
        if argmax_ptr is not None and not BACKWARD:
            store_tile_staged(
                argmax_ptr, offsets, dst_strides, argmax, store_bounds, ranges, tid, RANGE_COUNT
            )
