"""A copy of the matrix layout that gathers narrow loads into aligned 4-byte stores, for any widths.

The rows are divided into chunks of `chunk_rows` rows, each of which starts on a sector boundary in every
tensor. All chunks have the same layout, so a thread searches once for the elements of one word, and then
writes that word in BLOCK_CHUNKS consecutive chunks. The narrow loads of adjacent threads hit in L1.

Widths and offsets count units: the largest power of two, up to a word, that divides all widths and addresses.
"""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from opstudy.kernels.launch import MAX_GRID, Launch
from opstudy.kernels.ops.concat.part_search import PartSearchTable, find_part

WORD_BYTES, SECTOR_BYTES = 4, 32
# A program writes BLOCK_WORDS words in each of at most MAX_BLOCK_CHUNKS chunks.
BLOCK_WORDS, MAX_BLOCK_CHUNKS = tl.constexpr(128), 16


@triton.jit
def gather_words(
    offsets: tl.tensor, first_row: tl.tensor,
    concatenated_ptr: tl.tensor, addresses: tl.tuple, boundaries: tl.tuple,
    total_width: tl.tensor, chunk_rows: tl.tensor,
    IS_SPLIT: tl.constexpr, WORD_DTYPE: tl.constexpr, BLOCK_CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    """Write the words at `offsets` of the BLOCK_CHUNKS chunks that start at `first_row`.

    `offsets` index a chunk's units in destination order, which in a split is one part after another.
    """
    UNIT_BITS: tl.constexpr = concatenated_ptr.dtype.element_ty.primitive_bitwidth
    UNITS_PER_WORD: tl.constexpr = WORD_DTYPE.primitive_bitwidth // UNIT_BITS
    # Rewriting the last word costs less than a mask. The first dimension is spread over adjacent threads.
    offsets = tl.minimum(offsets, chunk_rows * total_width - UNITS_PER_WORD)[:, None]
    chunks = tl.arange(0, BLOCK_CHUNKS).to(tl.int64)[None, :]
    words = tl.zeros((offsets.shape[0], BLOCK_CHUNKS), WORD_DTYPE)
    for unit in tl.static_range(UNITS_PER_WORD):
        if IS_SPLIT:
            address, start, width = find_part(offsets // chunk_rows, addresses, boundaries)
            part_offsets = offsets + unit - start * chunk_rows
            concatenated_offsets = part_offsets + start + part_offsets // width * (total_width - width)
        else:
            concatenated_offsets = offsets + unit
            address, start, width = find_part(concatenated_offsets % total_width, addresses, boundaries)
            part_offsets = (
                concatenated_offsets - start - concatenated_offsets // total_width * (total_width - width)
            )
        part_ptrs = address.to(concatenated_ptr.dtype) + part_offsets + first_row.to(tl.int64) * width
        part_ptrs += chunks * (chunk_rows * width)
        concatenated_ptrs = concatenated_ptr + concatenated_offsets + first_row.to(tl.int64) * total_width
        concatenated_ptrs += chunks * (chunk_rows * total_width)
        if unit == 0:
            word_ptrs = part_ptrs if IS_SPLIT else concatenated_ptrs
        words |= tl.load(concatenated_ptrs if IS_SPLIT else part_ptrs).to(WORD_DTYPE) << unit * UNIT_BITS
    tl.store(word_ptrs.to(tl.pointer_type(WORD_DTYPE)), words)


@triton.jit(do_not_specialize=["total_width", "chunk_rows", "last_block_row", "last_chunk_row"])
def word_gather_kernel(
    concatenated_ptr: tl.tensor, addresses: tl.tuple, boundaries: tl.tuple,
    total_width: tl.tensor, chunk_rows: tl.tensor, last_block_row: tl.tensor, last_chunk_row: tl.tensor,
    IS_SPLIT: tl.constexpr, UNIT_DTYPE: tl.constexpr, WORD_DTYPE: tl.constexpr, BLOCK_CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    """The grid's x selects words of a chunk. Its y is 0 for the last chunk, or 1 + the index of a block.

    The last block of chunks starts at `last_block_row`, and the last chunk at `last_chunk_row`. Both may
    overlap earlier rows. That needs no synchronization, because all writers store the same values.
    """
    UNITS_PER_WORD: tl.constexpr = WORD_DTYPE.primitive_bitwidth // UNIT_DTYPE.primitive_bitwidth
    matrix = (
        concatenated_ptr.to(tl.pointer_type(UNIT_DTYPE)),
        addresses,
        boundaries,
        total_width,
        chunk_rows,
    )
    first_offset = tl.program_id(0) * BLOCK_WORDS * UNITS_PER_WORD
    if tl.program_id(1) == 0:
        # The last chunk ends with the tensor and may not be aligned to a word, so it is stored in units.
        unit_offsets = first_offset + tl.arange(0, BLOCK_WORDS * UNITS_PER_WORD)
        gather_words(unit_offsets, last_chunk_row, *matrix, IS_SPLIT, UNIT_DTYPE, 1)
    else:
        first_row = tl.minimum((tl.program_id(1) - 1) * BLOCK_CHUNKS * chunk_rows, last_block_row)
        word_offsets = first_offset + UNITS_PER_WORD * tl.arange(0, BLOCK_WORDS)
        gather_words(word_offsets, first_row, *matrix, IS_SPLIT, WORD_DTYPE, BLOCK_CHUNKS)


def supports_word_gather(row_count: int, total_width: int, itemsize: int) -> bool:
    """Return whether the matrix has enough rows for several blocks of chunks, and 32-bit offsets."""
    has_enough_rows = row_count * itemsize >= 4 * MAX_BLOCK_CHUNKS * SECTOR_BYTES
    return has_enough_rows and row_count * total_width * itemsize <= 2**31


class WordGatherCopy:
    """The launch of `word_gather_kernel`. `byte_widths` maps part ids to widths.

    The destination tensors must be aligned to a word.
    """

    def __init__(self, row_count: int, byte_widths: dict[int, int], is_split: bool, alignment: int) -> None:
        unit_bytes = math.gcd(WORD_BYTES, alignment, *byte_widths.values())
        self.table = PartSearchTable(byte_widths, unit_bytes)
        total_width, block_units = self.table.total_width, BLOCK_WORDS.value * WORD_BYTES // unit_bytes
        # A chunk spans more than eight programs, so the idle threads of the last are a small fraction.
        chunk_rows = max(SECTOR_BYTES // unit_bytes, next_power_of_2(8 * block_units // total_width + 1))
        # More chunks per program amortize a longer search, but leave fewer programs.
        comparison_count = len(self.table.encoded_boundaries[1:]) * WORD_BYTES // unit_bytes
        max_chunks = 4 if comparison_count <= 8 else 8 if comparison_count <= 32 else MAX_BLOCK_CHUNKS
        block_chunks = min(max_chunks, next_power_of_2(row_count // chunk_rows // 8 + 1))
        # Larger chunks move programs from the grid's y to its x, with the same work and compiled kernel.
        while (grid_y := 1 + cdiv(row_count // chunk_rows, block_chunks)) > MAX_GRID[1]:
            chunk_rows *= 2
        last_block_row = (row_count // chunk_rows - block_chunks) * chunk_rows
        unit_dtype, word_dtype = (tl.dtype(f"uint{8 * size}") for size in (unit_bytes, WORD_BYTES))
        self.launch = Launch(
            word_gather_kernel,
            (cdiv(chunk_rows * total_width, block_units), grid_y),
            *(self.table.encoded_boundaries, total_width, chunk_rows, last_block_row, row_count - chunk_rows),
            *(is_split, unit_dtype, word_dtype, block_chunks),
        )

    def __call__(self, concatenated: Tensor, part_addresses: Sequence[int]) -> None:
        self.launch(concatenated, self.table.select_addresses(part_addresses))
