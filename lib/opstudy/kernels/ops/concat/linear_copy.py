"""A copy of the matrix layout that visits the concatenated tensor in memory order.

It loads no table from memory, but each thread must search for its part. That is efficient if a thread then
copies 16 bytes, if the copy is latency-bound, or if one search serves an entire program.

Sizes count units: the largest power of two, up to 16 bytes, that divides all widths and addresses.
"""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from opstudy.kernels.division import fast_divmod, make_divisor_constants
from opstudy.kernels.launch import Launch
from opstudy.kernels.ops.concat.addresses import get_integer_dtype, to_aligned_pointer
from opstudy.kernels.ops.concat.part_search import PartSearchTable, find_part

# The units per program with one search per unit, and with one search per program.
SEARCH_BLOCK_SIZE, CONTIGUOUS_BLOCK_SIZE = tl.constexpr(256), 512
MAX_LATENCY_BOUND_UNITS = 2**19
# From this many units on, the search would need 64 bits.
UNIT_COUNT_LIMIT = 2**29


@triton.jit
def copy_elements(
    concatenated_ptrs: tl.tensor, part_ptrs: tl.tensor, mask: tl.tensor, IS_SPLIT: tl.constexpr
) -> None:
    values = tl.load(concatenated_ptrs if IS_SPLIT else part_ptrs, mask)
    tl.store(part_ptrs if IS_SPLIT else concatenated_ptrs, values, mask)


@triton.jit
def locate_unit(
    unit: tl.tensor,
    row_divisor: tl.tuple,
    addresses: tl.tuple,
    boundaries: tl.tuple,
    UNIT_BYTES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the address of `unit` in its part, and the number of units from there to the end of the row."""
    row, column = fast_divmod(unit, *row_divisor)
    address, start, width = find_part(column, addresses, boundaries)
    return address + (row * width + column - start).to(tl.int64) * UNIT_BYTES, start + width - column


@triton.jit(do_not_specialize=["concatenated_ptr", "unit_count", "total_width", "multiplier", "shift"])
def linear_copy_kernel(
    concatenated_ptr: tl.tensor, addresses: tl.tuple, boundaries: tl.tuple,
    unit_count: tl.tensor, total_width: tl.tensor, multiplier: tl.tensor, shift: tl.tensor,
    IS_SPLIT: tl.constexpr, DTYPE: tl.constexpr, VECTOR_SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """A program copies BLOCK_SIZE units. A unit is VECTOR_SIZE elements of DTYPE."""
    UNIT_BYTES: tl.constexpr = VECTOR_SIZE * DTYPE.primitive_bitwidth // 8
    row_divisor = (total_width, multiplier, shift)
    first_unit, vector_offsets = tl.program_id(0) * BLOCK_SIZE, tl.arange(0, VECTOR_SIZE)[None, :]
    block_address = concatenated_ptr.to(tl.int64) + first_unit.to(tl.int64) * UNIT_BYTES
    block_ptr = to_aligned_pointer(block_address, DTYPE, UNIT_BYTES)
    part_address, contiguous_units = locate_unit(first_unit, row_divisor, addresses, boundaries, UNIT_BYTES)
    if BLOCK_SIZE > SEARCH_BLOCK_SIZE and contiguous_units >= BLOCK_SIZE:
        # The block is within one row of one part.
        offsets = tl.arange(0, BLOCK_SIZE)[:, None] * VECTOR_SIZE + vector_offsets
        copy_elements(
            block_ptr + offsets, to_aligned_pointer(part_address, DTYPE, UNIT_BYTES) + offsets, None, IS_SPLIT
        )
    else:
        for base in range(0, BLOCK_SIZE, SEARCH_BLOCK_SIZE):
            units = base + tl.arange(0, SEARCH_BLOCK_SIZE)
            unit_addresses, _ = locate_unit(
                first_unit + units, row_divisor, addresses, boundaries, UNIT_BYTES
            )
            part_ptrs = to_aligned_pointer(unit_addresses, DTYPE, UNIT_BYTES)[:, None] + vector_offsets
            block_ptrs = block_ptr + (units[:, None] * VECTOR_SIZE + vector_offsets)
            copy_elements(block_ptrs, part_ptrs, (first_unit + units < unit_count)[:, None], IS_SPLIT)


class LinearCopy:
    """The launch of `linear_copy_kernel`. `byte_widths` maps part ids to widths."""

    def __init__(self, row_count: int, byte_widths: dict[int, int], is_split: bool, alignment: int) -> None:
        unit_bytes = math.gcd(alignment, *byte_widths.values())
        self.table = PartSearchTable(byte_widths, unit_bytes)
        total_width, itemsize = self.table.total_width, min(unit_bytes, 8)
        unit_count = row_count * total_width
        searches_per_unit = unit_bytes == 16 or unit_count <= MAX_LATENCY_BOUND_UNITS
        has_long_rows = unit_bytes >= 4 and total_width >= 4 * CONTIGUOUS_BLOCK_SIZE * len(byte_widths)
        # A large split would store its narrow units across sector boundaries.
        is_large_split = is_split and unit_count > 4 * MAX_LATENCY_BOUND_UNITS
        searches_per_program = has_long_rows and not is_large_split
        self.is_efficient = (searches_per_unit or searches_per_program) and unit_count < UNIT_COUNT_LIMIT
        block_size = SEARCH_BLOCK_SIZE.value if searches_per_unit else CONTIGUOUS_BLOCK_SIZE
        self.launch = Launch(
            linear_copy_kernel,
            (triton.cdiv(unit_count, block_size),),
            *(self.table.encoded_boundaries, unit_count, *make_divisor_constants(total_width)),
            *(is_split, get_integer_dtype(itemsize), unit_bytes // itemsize, block_size),
        )

    def __call__(self, concatenated: Tensor, part_addresses: Sequence[int]) -> None:
        self.launch(concatenated, self.table.select_addresses(part_addresses))
