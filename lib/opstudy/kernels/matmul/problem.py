"""A matmul's sizes and strides: as the host describes them, and as a kernel decodes them into work items.

A work item is one output tile and one slice of K. Without split-K, the slice is all of K.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from opstudy.kernels.matmul.operands import Strides

# Tiles are ordered column by column within groups of this many tile rows, so that operands are reused in L2.
GROUP_M = tl.constexpr(8)


class MatmulProblem(NamedTuple):
    """C[m, n] = A[m, k] · B[k, n]. C is contiguous, in row-major or column-major order."""

    m: int
    n: int
    k: int
    a_strides: Strides
    b_strides: Strides
    is_column_major: bool = False

    @property
    def output_size(self) -> int:
        return self.m * self.n

    @property
    def vector_widths(self) -> tuple[int, int]:
        """The number of elements per vectorized load of A and of B, up to 8."""
        a_width = get_vector_width((self.m, self.k), self.a_strides)
        return a_width, get_vector_width((self.k, self.n), self.b_strides)

    def count_tiles(self, block_m: int, block_n: int) -> int:
        return triton.cdiv(self.m, block_m) * triton.cdiv(self.n, block_n)

    def count_splits(self, k_per_split: int) -> int:
        return max(triton.cdiv(self.k, k_per_split), 1)

    def pack_arguments(self) -> tuple[Any, ...]:
        """Return nine pairs for `unpack_problem`, then (1, whether an operand needs scalar loads)."""
        c_strides = (1, self.m) if self.is_column_major else (self.n, 1)
        values = (self.m, self.n, self.k, *self.a_strides, *self.b_strides, *c_strides)
        return (*map(factor_alignment, values), (1, tl.constexpr(min(self.vector_widths) == 1)))


def get_vector_width(shape: tuple[int, int], strides: Strides) -> int:
    inner_axis = int(strides[1] == 1)
    return math.gcd(8, shape[inner_axis], strides[1 - inner_axis]) if strides[inner_axis] == 1 else 1


def factor_alignment(value: int) -> tuple[int, Any]:
    """Write `value` as a run-time integer times a constexpr.

    Triton specializes only on multiples of 16, but multiples of 2, 4 and 8 allow vectorized loads too.
    """
    factor = math.gcd(value, 16)
    return (value // factor, tl.constexpr(factor)) if factor in (2, 4, 8) else (value, tl.constexpr(1))


@triton.jit
def unpack_problem(problem: tl.tuple) -> tuple[Any, ...]:
    """Return M, N, K and the strides of A, B and C from `MatmulProblem.pack_arguments`."""
    values = [pair[0] * pair[1] for pair in problem]
    a_strides, b_strides, c_strides = (values[3], values[4]), (values[5], values[6]), (values[7], values[8])
    return values[0], values[1], values[2], a_strides, b_strides, c_strides


@triton.jit
def get_tile_origin(
    tile_id: tl.tensor, M: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the first row and column of a tile, in the grouped order of `GROUP_M`."""
    tiles_per_group = GROUP_M * tl.cdiv(N, BLOCK_N)
    first_tile_m, index_in_group = tile_id // tiles_per_group * GROUP_M, tile_id % tiles_per_group
    group_size_m = tl.minimum(tl.cdiv(M, BLOCK_M) - first_tile_m, GROUP_M)
    start_m = (first_tile_m + index_in_group % group_size_m).to(tl.int64) * BLOCK_M
    return start_m, (index_in_group // group_size_m).to(tl.int64) * BLOCK_N


# fmt: off
@triton.jit
def decode_work_item(
    work_id: tl.tensor, problem: tl.tuple, k_per_split: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    # fmt: on
    """Return a work item's start along M, N and K, its length along K, and the problem's tile count.

    `work_id` is `split_index * tile_count + tile_id`.
    """
    M, N, K, _, _, _ = unpack_problem(problem)
    tile_count = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N)
    start_m, start_n = get_tile_origin(work_id % tile_count, M, N, BLOCK_M, BLOCK_N)
    split_index = work_id // tile_count
    start_k = split_index.to(tl.int64) * k_per_split
    return start_m, start_n, start_k, tl.minimum(K - split_index * k_per_split, k_per_split), tile_count
