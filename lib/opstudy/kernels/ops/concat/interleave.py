"""A copy of the matrix layout for rows of a few elements. Each program copies full rows of every part.

If separate programs copied the parts, they would share every sector of the concatenated tensor. Here all
stores are vectorized, and the narrow loads hit in L1. The widths are compile-time constants, so each
combination of widths has its own compiled kernel.
"""

from collections.abc import Sequence
from itertools import accumulate

import triton
import triton.language as tl
from torch import Tensor

from opstudy.kernels.launch import Launch
from opstudy.kernels.ops.concat.addresses import (
    decode_address,
    encode_addresses,
    get_integer_dtype,
    to_aligned_pointer,
)

# The maximum total width, in elements.
MAX_INTERLEAVED_WIDTH = 16


@triton.jit
def copy_rows(
    concatenated_ptr: tl.tensor, addresses: tl.tuple, first_row: tl.tensor, row_count: tl.tensor,
    WIDTHS: tl.constexpr, BOUNDARIES: tl.constexpr, IS_SPLIT: tl.constexpr, BLOCK_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Copy `row_count` rows, at most BLOCK_ROWS. Part `i` starts at column BOUNDARIES[i]."""
    DTYPE: tl.constexpr = concatenated_ptr.dtype.element_ty
    TOTAL_WIDTH: tl.constexpr = BOUNDARIES[len(addresses)]
    # A larger alignment would give a thread over four elements, and spread a warp's loads over more lines.
    ALIGNMENT: tl.constexpr = min(16, 4 * DTYPE.primitive_bitwidth // 8)
    concatenated_ptr += first_row * TOTAL_WIDTH
    offsets = tl.arange(0, BLOCK_ROWS * triton.next_power_of_2(TOTAL_WIDTH))
    row, column = offsets // TOTAL_WIDTH, offsets % TOTAL_WIDTH
    for part in tl.static_range(len(addresses)):
        part_ptr = to_aligned_pointer(decode_address(addresses[part]), DTYPE, ALIGNMENT)
        part_ptr += first_row * WIDTHS[part]
        if IS_SPLIT:
            part_offsets = tl.arange(0, BLOCK_ROWS * triton.next_power_of_2(WIDTHS[part]))
            mask = part_offsets < row_count * WIDTHS[part]
            src_offsets = part_offsets + part_offsets // WIDTHS[part] * (TOTAL_WIDTH - WIDTHS[part])
            values = tl.load(concatenated_ptr + (src_offsets + BOUNDARIES[part]), mask)
            tl.store(part_ptr + part_offsets, values, mask)
        else:
            part_ptrs = part_ptr + (row * WIDTHS[part] + column - BOUNDARIES[part])
            if part == 0:
                src_ptrs = part_ptrs
            src_ptrs = tl.where(column >= BOUNDARIES[part], part_ptrs, src_ptrs)
    if not IS_SPLIT:
        dst_ptrs, mask = concatenated_ptr + offsets, offsets < row_count * TOTAL_WIDTH
        tl.store(dst_ptrs, tl.load(src_ptrs, mask), mask)


@triton.jit(do_not_specialize=["row_count"])
def interleave_kernel(
    concatenated_ptr: tl.tensor, addresses: tl.tuple, row_count: tl.tensor,
    WIDTHS: tl.constexpr, BOUNDARIES: tl.constexpr, IS_SPLIT: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:  # fmt: skip
    first_row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS
    concatenated_ptr = concatenated_ptr.to(tl.pointer_type(DTYPE))
    # A mask with a run-time bound prevents vector stores, so only the last program has one.
    if row_count - first_row >= BLOCK_ROWS:
        copy_rows(
            concatenated_ptr, addresses, first_row, BLOCK_ROWS, WIDTHS, BOUNDARIES, IS_SPLIT, BLOCK_ROWS
        )
    else:
        tail_rows = (row_count - first_row).to(tl.int32)
        copy_rows(concatenated_ptr, addresses, first_row, tail_rows, WIDTHS, BOUNDARIES, IS_SPLIT, BLOCK_ROWS)


class InterleavedCopy:
    """The launch of `interleave_kernel`. No part may be empty, and all tensors must be 16-byte aligned."""

    def __init__(self, row_count: int, widths: Sequence[int], is_split: bool, itemsize: int) -> None:
        boundaries = tuple(accumulate(widths, initial=0))
        block_rows = 8192 // max(itemsize, 2) // triton.next_power_of_2(boundaries[-1])
        constants = (tuple(widths), boundaries, is_split, block_rows, get_integer_dtype(itemsize))
        self.launch = Launch(interleave_kernel, (triton.cdiv(row_count, block_rows),), row_count, *constants)

    def __call__(self, concatenated: Tensor, part_addresses: Sequence[int]) -> None:
        self.launch(concatenated, encode_addresses(part_addresses))
