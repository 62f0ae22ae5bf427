"""Loads and stores of a thread's tile.

A tile is a tuple of rows, and a row is a tuple of [thread, channel] tensors, so that each element of a tile
is a register. H and W are `AxisConstants`.
"""

import triton
import triton.language as tl

from opstudy.kernels.ops.pooling import ptx
from opstudy.kernels.ops.pooling.window import is_in_range

# The granularity of global memory transactions.
SECTOR_BYTES = tl.constexpr(32)


@triton.jit
def split_columns(vector: tl.tensor) -> tl.tuple:
    """Return the columns of a [thread, column] tensor as a tuple."""
    if vector.shape[1] == 1:
        columns = (vector,)
    else:
        left, right = tl.split(vector.reshape(vector.shape[0], 2, vector.shape[1] // 2).permute(0, 2, 1))
        columns = split_columns(left) + split_columns(right)
    return columns


@triton.jit
def join_columns(columns: tl.tuple) -> tl.tensor:
    """Invert `split_columns`."""
    if len(columns) == 1:
        vector = columns[0]
    else:
        left, right = join_columns(columns[: len(columns) // 2]), join_columns(columns[len(columns) // 2 :])
        vector = tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], len(columns))
    return vector


@triton.jit
def load_tile(
    plane_ptrs: tl.tensor, strides: tl.tuple, origin: tl.tuple, sizes: tl.tuple,
    OTHER: tl.constexpr, DTYPE: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Load the H.src_size × W.src_size tile at `origin` as DTYPE. Elements outside `sizes` are OTHER."""
    stride_h, stride_w = strides
    top, left = origin
    # The division is exact. It proves to the compiler that the loads are aligned.
    left = (left - W.load_offset) // W.load_width * W.load_width
    ptrs = plane_ptrs + (top.to(tl.int64) * stride_h + left.to(tl.int64) * stride_w)
    if W.load_width > 1:
        ptrs += tl.arange(0, W.load_width)[None, :]
    tile: tl.tuple = ()
    for row in tl.static_range(H.src_size):
        row_values: tl.tuple = ()
        for column in tl.static_range(-W.load_offset, W.src_size, W.load_width):
            mask = tl.full(top.shape, True, tl.int1)
            # A load is entirely in bounds or entirely out, so it needs no mask if one of its columns is in.
            if max(column, W.masked_count) >= min(column + W.load_width, W.src_size - W.masked_count):
                mask &= is_in_range(left + (column + W.load_offset), sizes[1])
            if row < H.masked_count or row >= H.src_size - H.masked_count:
                mask &= is_in_range(top + row, sizes[0])
            vector = tl.load(ptrs + (column + W.load_offset) * stride_w, mask, OTHER).to(DTYPE)
            row_values += split_columns(vector) if W.load_width > 1 else (vector,)
        tile += (row_values[W.load_offset : W.load_offset + W.src_size],)
        ptrs += stride_h
    return tile


@triton.jit
def get_store_mask(
    store_bounds: tl.tuple, ROW: tl.constexpr, COLUMN: tl.constexpr, ALL_COLUMNS: tl.constexpr
) -> tl.tensor:
    """Mask out a tile's element if it is outside dst, or if the previous tile stores it."""
    first_row, row_count, first_column, column_count = store_bounds
    row_mask = is_in_range(ROW - first_row, row_count)
    return row_mask if ALL_COLUMNS else row_mask & is_in_range(COLUMN - first_column, column_count)


@triton.jit
def store_tile(
    ptrs: tl.tensor, strides: tl.tuple, tile: tl.tuple, store_bounds: tl.tuple, W: tl.constexpr
) -> None:
    stride_h, stride_w = strides
    ALL_COLUMNS: tl.constexpr = W.dst_size == W.store_width
    if W.store_width > 1:
        ptrs += tl.arange(0, W.store_width)[None, :]
    for row in tl.static_range(len(tile)):
        for column in tl.static_range(0, W.dst_size, W.store_width):
            vector = join_columns(tile[row][column : column + W.store_width])
            tl.store(ptrs + column * stride_w, vector, get_store_mask(store_bounds, row, column, ALL_COLUMNS))
        ptrs += stride_h


@triton.jit
def copy_staged_range(
    global_address: tl.tensor, shared_address: tl.tensor, byte_range: tl.tuple, lane: tl.tensor,
    GROUP_SIZE: tl.constexpr, MAX_BYTES: tl.constexpr,
) -> None:  # fmt: skip
    """Copy `byte_range`, of at most MAX_BYTES, from shared to global memory with GROUP_SIZE threads.

    The range is relative to the two addresses, each of which is the start of a sector.
    """
    start, stop = byte_range
    for base in tl.static_range(0, SECTOR_BYTES + MAX_BYTES, 16 * GROUP_SIZE):
        offset = base + 16 * lane
        dst_address, src_address = global_address + 16 * lane + base, shared_address + offset
        ptx.copy_from_shared(dst_address, src_address, (offset >= start) & (offset + 16 <= stop), 16)
    # Lanes 0 to 15 copy the unaligned head byte by byte, and lanes 16 to 31 the unaligned tail.
    offset = tl.where(lane < 16, start & -16, (stop & -16) - 16) + lane
    dst_address, src_address = global_address + offset, shared_address + offset
    ptx.copy_from_shared(dst_address, src_address, (lane < 32) & (offset >= start) & (offset < stop), 1)


@triton.jit
def store_tile_staged(
    dst_ptr: tl.tensor, offsets: tl.tensor, strides: tl.tuple, tile: tl.tuple, store_bounds: tl.tuple,
    ranges: tl.tuple, tid: tl.tensor, RANGE_COUNT: tl.constexpr,
) -> None:  # fmt: skip
    """Collect a program's tiles in shared memory, then write them to dst with aligned 16-byte stores.

    A partial sector costs L2 as much as a full one. The tiles form either one contiguous range of dst or
    one per row of a tile. `ranges` holds the offset of range 0 and the length of a range, in elements,
    and then the index of the first range to store and the number to store.
    """
    stride_h, stride_w = strides
    start_offset, length, first_range, stored_range_count = ranges
    DTYPE: tl.constexpr = dst_ptr.dtype.element_ty
    ITEMSIZE: tl.constexpr = DTYPE.primitive_bitwidth // 8
    RANGE_BYTES: tl.constexpr = tile[0][0].numel * len(tile) * len(tile[0]) * ITEMSIZE // RANGE_COUNT
    global_start, global_pitch = (dst_ptr + start_offset).to(tl.int64), tl.cast(stride_h, tl.int64) * ITEMSIZE
    # Each range has the same offset within a sector in shared memory as in dst.
    buffer = ptx.allocate_shared(RANGE_COUNT * (RANGE_BYTES + SECTOR_BYTES))
    shared_start = buffer + (global_start.to(tl.int32) & SECTOR_BYTES - 1)
    if RANGE_COUNT == 1:
        shared_pitch = global_pitch.to(tl.int32)
    else:
        shared_pitch = RANGE_BYTES + (global_pitch.to(tl.int32) & SECTOR_BYTES - 1)
    row_address = shared_start + (offsets - start_offset).to(tl.int32) * ITEMSIZE
    for row in tl.static_range(len(tile)):
        for column in tl.static_range(len(tile[row])):
            address = row_address + column * ITEMSIZE * tl.cast(stride_w, tl.int32)
            value = tile[row][column].to(DTYPE)
            ptx.store_shared(address, value, get_store_mask(store_bounds, row, column, False))
        row_address += shared_pitch
    # Threads copy bytes that other threads have written.
    tl.debug_barrier()
    # The entire program copies a single range. With several ranges, each warp copies one at a time.
    GROUP_SIZE: tl.constexpr = tid.shape[0] if RANGE_COUNT == 1 else 32
    for base in tl.static_range(0, RANGE_COUNT, tid.shape[0] // GROUP_SIZE):
        index = 0 if RANGE_COUNT == 1 else base + tid // GROUP_SIZE
        start = (global_start + index * global_pitch).to(tl.int32) & SECTOR_BYTES - 1
        mask = is_in_range(index - first_range, stored_range_count) & (index < RANGE_COUNT)
        stop = tl.where(mask, start + length.to(tl.int32) * ITEMSIZE, 0)
        sectors = (global_start + index * global_pitch - start, shared_start + index * shared_pitch - start)
        copy_staged_range(*sectors, (start, stop), tid % GROUP_SIZE, GROUP_SIZE, RANGE_BYTES)
