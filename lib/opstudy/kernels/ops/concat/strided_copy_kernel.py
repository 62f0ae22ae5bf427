"""The general kernel, which copies any number of strided regions as a table in device memory describes.

A region is divided into chunks, one per program, and has one or more rows in the table. Program `pid` reads
row `pid % table_rows`, in round `pid // table_rows`. The fields of a row are:

    0       the copy method
    1, 2    the ids of the src and dst tensors: 0 for the concatenated tensor, or a part id
    3, 4    the chunk index in round 0, and its increment per round
    5       the number of values of the flat index, which enumerates the dimensions at the end of the row
    6, 7    the number of segments of the region's inner dimension, and that dimension's size
    8, 9    the src and dst offsets
    10, 11  the src and dst strides of the inner dimension
    12...   four fields for each of RANK dimensions: the corrections of the src and dst offsets when the
            previous dimension wraps, and the multiplier and shift that divide by the dimension's size
"""

import triton
import triton.language as tl

from opstudy.kernels.division import fast_divide
from opstudy.kernels.ops.concat.addresses import decode_address, to_aligned_pointer

# The copy methods. DIRECT loads and stores vectors, and ZERO_FILL only stores them. SHIFTED copies long
# misaligned ranges in 8-byte words. TRANSPOSED copies tiles, for src and dst with different inner dimensions.
DIRECT, ZERO_FILL, SHIFTED, TRANSPOSED = map(tl.constexpr, range(4))
HEADER_FIELDS = tl.constexpr(12)


@triton.jit
def select_argument(values: tl.tuple, index: tl.tensor) -> tl.tensor:
    """Return `values[index]`. A tuple has no run-time indexing, so branch to a group and select within it."""
    GROUP_SIZE: tl.constexpr = 16
    value, group_start = values[0], index // GROUP_SIZE * GROUP_SIZE
    for start in tl.static_range(0, len(values), GROUP_SIZE):
        if group_start == start:
            for candidate in tl.static_range(start, min(start + GROUP_SIZE, len(values))):
                value = tl.where(index == candidate, values[candidate], value)
    return value


@triton.jit
def compute_offsets(dims_ptr: tl.tensor, index: tl.tensor, RANK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the src and dst offsets of a flat `index`."""
    src_offset, dst_offset = index * tl.load(dims_ptr), index * tl.load(dims_ptr + 1)
    for dim in tl.static_range(1, RANK):
        index = fast_divide(index, tl.load(dims_ptr + 4 * dim - 2), tl.load(dims_ptr + 4 * dim - 1))
        src_offset += index * tl.load(dims_ptr + 4 * dim)
        dst_offset += index * tl.load(dims_ptr + 4 * dim + 1)
    return src_offset, dst_offset


@triton.jit
def copy_shifted(
    src_address: tl.tensor, dst_address: tl.tensor, byte_count: tl.tensor, segment: tl.tensor,
    BLOCK_WORDS: tl.constexpr,
) -> None:  # fmt: skip
    """Copy one segment of a byte range. Each aligned dst word is a funnel shift of two aligned src words."""
    # Segment 0 copies a head and a tail of at least 8 bytes each, so that no word is outside the range.
    head_bytes = ((56 - dst_address) & 63) + 8
    word_count = (byte_count - head_bytes - 8) >> 3
    misalignment = (src_address + head_bytes) & 7
    first_word = segment.to(tl.int64) * BLOCK_WORDS
    offsets = tl.arange(0, BLOCK_WORDS)
    mask = offsets < tl.minimum(word_count - first_word, BLOCK_WORDS).to(tl.int32)
    src_ptrs = (src_address + head_bytes - misalignment + 8 * first_word).to(tl.pointer_type(tl.uint64))
    src_ptrs += offsets
    shift = (8 * misalignment).to(tl.uint64) & 63
    # The left shift by 64 - shift has two steps, because a single shift by 64 is undefined.
    words = (tl.load(src_ptrs, mask) >> shift) | (tl.load(src_ptrs + 1, mask) << 1 << (shift ^ 63))
    tl.store(
        (dst_address + head_bytes + 8 * first_word).to(tl.pointer_type(tl.uint64)) + offsets, words, mask
    )
    if segment == 0:
        lane = tl.arange(0, 128)
        byte_offsets = tl.where(lane < head_bytes, lane, lane + 8 * word_count)
        values = tl.load(src_address.to(tl.pointer_type(tl.int8)) + byte_offsets, byte_offsets < byte_count)
        tl.store(dst_address.to(tl.pointer_type(tl.int8)) + byte_offsets, values, byte_offsets < byte_count)


@triton.jit(do_not_specialize=["table_rows"])
def strided_copy_kernel(
    table_ptr: tl.tensor, addresses: tl.tuple, addresses_ptr: tl.tensor, table_rows: tl.tensor,
    DTYPE: tl.constexpr, RANK: tl.constexpr, VECTOR_SIZE: tl.constexpr, BLOCK_VECTORS: tl.constexpr,
    BLOCK_WORDS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`addresses` holds encoded addresses by tensor id. If there are too many, `addresses_ptr` holds them.

    `addresses[0]` is always present. BLOCK_WORDS is 0 if no region is SHIFTED, and BLOCK_ROWS is 0 if none is
    TRANSPOSED.
    """
    ITEMSIZE: tl.constexpr = DTYPE.primitive_bitwidth // 8
    fields_ptr = table_ptr + tl.program_id(0) % table_rows * (HEADER_FIELDS + 4 * RANK)
    dims_ptr = fields_ptr + HEADER_FIELDS
    method, src_id, dst_id = tl.load(fields_ptr), tl.load(fields_ptr + 1), tl.load(fields_ptr + 2)
    chunk = tl.load(fields_ptr + 3)
    chunk += (tl.program_id(0) // table_rows).to(method.dtype) * tl.load(fields_ptr + 4)
    index_count, segment_count = tl.load(fields_ptr + 5), tl.load(fields_ptr + 6)
    inner_size = tl.load(fields_ptr + 7)
    part_id = (src_id | dst_id).to(tl.int32)
    part_address = (
        select_argument(addresses, part_id) if addresses_ptr is None else tl.load(addresses_ptr + part_id)
    )
    src_address = decode_address(tl.where(src_id == 0, addresses[0], part_address))
    dst_address = decode_address(tl.where(dst_id == 0, addresses[0], part_address))
    src_ptr = to_aligned_pointer(src_address, DTYPE, VECTOR_SIZE * ITEMSIZE)
    dst_ptr = to_aligned_pointer(dst_address, DTYPE, VECTOR_SIZE * ITEMSIZE)
    src_start, dst_start = tl.load(fields_ptr + 8), tl.load(fields_ptr + 9)

    if method <= ZERO_FILL:
        index = chunk * BLOCK_VECTORS + tl.arange(0, BLOCK_VECTORS).to(chunk.dtype)
        src_offsets, dst_offsets = compute_offsets(dims_ptr, index, RANK)
        vector_offsets, mask = tl.arange(0, VECTOR_SIZE)[None, :], (index < index_count)[:, None]
        src_ptrs = src_ptr + tl.multiple_of(src_start + src_offsets, VECTOR_SIZE)[:, None] + vector_offsets
        dst_ptrs = dst_ptr + tl.multiple_of(dst_start + dst_offsets, VECTOR_SIZE)[:, None] + vector_offsets
        tl.store(dst_ptrs, tl.load(src_ptrs, mask & (method == DIRECT), other=0), mask)
    if BLOCK_WORDS > 0:  # noqa: SIM102  The outer condition is evaluated at compile time.
        if (method == SHIFTED) & (chunk // segment_count < index_count):
            src_offset, dst_offset = compute_offsets(dims_ptr, chunk // segment_count, RANK)
            src_range = src_address + (src_start + src_offset).to(tl.int64) * ITEMSIZE
            dst_range = dst_address + (dst_start + dst_offset).to(tl.int64) * ITEMSIZE
            byte_count = inner_size.to(tl.int64) * ITEMSIZE
            copy_shifted(src_range, dst_range, byte_count, chunk % segment_count, BLOCK_WORDS)
    if BLOCK_ROWS > 0:  # noqa: SIM102
        if method == TRANSPOSED:
            # `columns` is the inner dimension of src, and `rows` that of dst. Each is the first dimension of
            # its access, because Triton coalesces along that one when it cannot prove contiguity.
            rows = chunk // segment_count * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS).to(chunk.dtype)
            columns = chunk % segment_count * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS).to(chunk.dtype)
            src_rows, dst_rows = compute_offsets(dims_ptr, rows, RANK)
            if VECTOR_SIZE == 1:
                # This identity gather makes threads exchange the row offsets instead of recomputing them.
                src_rows = tl.gather(src_rows, tl.arange(0, BLOCK_ROWS), 0)
            src_rows = tl.multiple_of(src_start + src_rows, VECTOR_SIZE)
            dst_rows = tl.max_contiguous(tl.multiple_of(dst_start + dst_rows, VECTOR_SIZE), VECTOR_SIZE)
            src_columns = columns if VECTOR_SIZE > 1 else columns * tl.load(fields_ptr + 10)
            dst_columns = tl.multiple_of(columns * tl.load(fields_ptr + 11), VECTOR_SIZE)
            # The divisions are exact. They prove to the compiler that a mask never divides a vector.
            row_mask = rows.to(tl.int64) < (index_count // VECTOR_SIZE).to(tl.int64) * VECTOR_SIZE
            column_mask = columns.to(tl.int64) < (inner_size // VECTOR_SIZE).to(tl.int64) * VECTOR_SIZE
            src_tile_ptrs = src_ptr + src_columns[:, None] + src_rows[None, :]
            dst_tile_ptrs = dst_ptr + dst_rows[:, None] + dst_columns[None, :]
            tile = tl.load(src_tile_ptrs, column_mask[:, None] & row_mask[None, :])
            tl.store(dst_tile_ptrs, tl.trans(tile), row_mask[:, None] & column_mask[None, :])
