"""The choice of a matmul's tile sizes, split-K and precision, by a cost model."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from triton import cdiv, next_power_of_2
from triton.language.target_info import current_target, is_hip

from opstudy.kernels.hardware import get_sm_count_and_shared_bytes
from opstudy.kernels.launch import Launch
from opstudy.kernels.matmul.problem import MatmulProblem

# Tensor cores truncate as they accumulate, and beyond this K the bias is significant.
MAX_16_BIT_K = 2**15
MAX_SPLIT_K = 32
MAX_TILE_SIZE = 128 * 128
MAX_WORKSPACE_BYTES = 2**26

# The costs on an H100, in microseconds.
WORK_ITEM_US = 1.0
SPLIT_K_BARRIER_US = 2.0
WORKSPACE_BYTE_US = 0.5e-6
# Per element of a tile that one work item reduces without its peers.
SERIAL_REDUCTION_US = 6e-4
# The Hopper kernel's fixed cost, per column of its tile.
HOPPER_COLUMN_US = 0.14
# The cost of an element of K in a problem with narrower loads, relative to one with 16-byte loads.
NARROW_LOAD_COST = 8


class MatmulTiling(NamedTuple):
    """The launch configuration of one or two matmuls. `block_k` and `k_per_split` have an entry for each."""

    block_m: int
    block_n: int
    block_k: tuple[int, ...]
    k_per_split: tuple[int, ...]
    # "16-bit": 16-bit tensor cores. "ieee": `tl.dot` in float32. "fma": float32 without `tl.dot`.
    # "3xtf32": see emulated_float32.py. "tf32+bf16": the same, with the cross terms in bfloat16.
    precision: str
    num_warps: int
    num_stages: int
    uses_hopper_kernel: bool
    uses_split_k: bool
    # Whether all work items are certain to be resident at once.
    is_single_wave: bool

    def make_launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any) -> Launch:
        """Return a launch of `kernel`, whose last parameters are BLOCK_M, BLOCK_N, BLOCK_K and PRECISION."""
        constants = (self.block_m, self.block_n, self.block_k, self.precision)
        return Launch(
            kernel, grid, *arguments, *constants, num_warps=self.num_warps, num_stages=self.num_stages
        )


def count_multiply_adds(problems: Sequence[MatmulProblem]) -> int:
    return sum(problem.output_size * problem.k for problem in problems)


def choose_precision(problems: Sequence[MatmulProblem], dtype: torch.dtype) -> str:
    k_sizes = [problem.k for problem in problems]
    if dtype.itemsize == 2:
        return "16-bit" if sum(k_sizes) <= MAX_16_BIT_K else "ieee"
    # 3xTF32 loses two bits of each term, which is negligible only beside the rounding error of a long sum.
    is_k_short = min(k_sizes) < 16 or max(k_sizes) < 64
    # A few K iterations do not amortize the operand splitting, unless the output is very large.
    is_ieee_faster = max(k_sizes) <= 128 and count_multiply_adds(problems) <= 2**27
    return "ieee" if is_k_short or is_ieee_faster or is_hip() else "3xtf32"


def try_single_warp_tiling(
    problems: Sequence[MatmulProblem], dtype: torch.dtype, sm_count: int
) -> MatmulTiling | None:
    """Return an FMA tiling if A is large float32 with unaligned rows and N is 3 to 8, or else None.

    Copying such a matrix to shared memory for the tensor cores is slow.
    """
    largest = max(problems, key=lambda problem: problem.output_size * problem.k)
    has_unaligned_rows = largest.a_strides[1] == 1 and largest.vector_widths[0] < 4
    fills_device = largest.count_tiles(4, 8) >= 3 * sm_count
    if not (dtype.itemsize == 4 and 2 < largest.n <= 8 and has_unaligned_rows and fills_device):
        return None
    return MatmulTiling(
        block_m=4,
        block_n=next_power_of_2(largest.n),
        # BLOCK_K must cover one vectorized load by each of the 32 lanes.
        block_k=tuple(128 if max(problem.vector_widths) >= 4 else 64 for problem in problems),
        k_per_split=tuple(32 * cdiv(max(problem.k, 1), 32) for problem in problems),
        precision="fma",
        num_warps=1,
        num_stages=1,
        uses_hopper_kernel=False,
        uses_split_k=False,
        is_single_wave=False,
    )


def can_use_hopper_kernel(problems: Sequence[MatmulProblem], device: torch.device) -> bool:
    """The Gluon kernel needs sm_90, Triton 3.6, no interpreter, enough work and 32-bit offsets in a tile."""
    with torch.cuda.device(device if device.type == "cuda" else -1):
        target = None if triton.knobs.runtime.interpret else current_target()
    return (
        getattr(target, "arch", None) == 90
        and triton.__version__.startswith("3.6.")
        and sum(problem.m * max(problem.n, 32) * problem.k for problem in problems) >= 2**25
        and all(max(m, n, k, *a_strides, *b_strides) < 2**23 for m, n, k, a_strides, b_strides, _ in problems)
    )


def choose_tiling(
    problems: Sequence[MatmulProblem], dtype: torch.dtype, device: torch.device, is_summed: bool = False
) -> MatmulTiling:
    """Return the tiling of `problems` with the lowest estimated time.

    `is_summed` says that they are added into one output, so that one work item may compute a tile of both.
    """
    k_sizes = [problem.k for problem in problems]
    precision = choose_precision(problems, dtype)
    sm_count, shared_bytes = get_sm_count_and_shared_bytes(device)
    if is_summed and (tiling := try_single_warp_tiling(problems, dtype, sm_count)):
        return tiling
    # The problems with 16-byte loads of both operands.
    vectorized = [
        problem for problem in problems if precision == "16-bit" and min(problem.vector_widths) == 8
    ]
    is_gemv = max(problem.n for problem in problems) <= 2 and len(vectorized) < len(problems)
    is_mostly_vectorized = (
        bool(vectorized)
        and not is_gemv
        and 4 * count_multiply_adds(vectorized) >= count_multiply_adds(problems)
    )
    k_costs = [
        NARROW_LOAD_COST if is_mostly_vectorized and problem not in vectorized else 1 for problem in problems
    ]
    uses_hopper_kernel = precision == "3xtf32" and not is_gemv and can_use_hopper_kernel(problems, device)

    # The candidate tile sizes, the work items per wave, and the operand elements that one item loads per µs.
    m_sizes: tuple[int, ...] = (16, 32, 64, 128) if precision == "16-bit" else (16, 32, 64)
    n_sizes = m_sizes
    if is_gemv:
        m_sizes, n_sizes = (64 if problems[0].a_strides[0] == 1 else 4,), (1,)
        wave_size, load_rate = 8 * sm_count, 2000
    elif uses_hopper_kernel:
        m_sizes, n_sizes = (128,), (32, 64, 128)
        wave_size, load_rate = sm_count, 9000
    elif is_mostly_vectorized:
        wave_size, load_rate = sm_count, 40_000
    else:
        wave_size, load_rate = 2 * sm_count, 4000
    # Lengths along K, including `split_length` below, are weighted by `k_costs`.
    weighted_k_sizes = [k * cost for k, cost in zip(k_sizes, k_costs, strict=True)]
    full_length = sum(weighted_k_sizes) if is_summed else max(weighted_k_sizes)

    def get_k_per_split(split_length: int) -> tuple[int, ...]:
        """Return each problem's slice of K, such that all work items take the same time."""
        return tuple(32 * cdiv(split_length, 32 * cost) for cost in k_costs)

    def count_resident_programs(block_m: int, block_n: int) -> int:
        """Return a lower bound. The largest tile may need all registers of an SM."""
        return sm_count if block_m * block_n == MAX_TILE_SIZE else min(wave_size, 2 * sm_count)

    def count_work_and_workspace(block_m: int, block_n: int, split_length: int) -> tuple[int, int]:
        """Return the number of work items and the workspace bytes, which are 0 without split-K."""
        if is_summed and split_length >= full_length and not uses_hopper_kernel:
            return problems[0].count_tiles(block_m, block_n), 0
        work_count = partial_size = 0
        for problem, k_per_split in zip(problems, get_k_per_split(split_length), strict=True):
            split_k = problem.count_splits(k_per_split)
            work_count += problem.count_tiles(block_m, block_n) * split_k
            partial_size += problem.output_size * split_k
        return work_count, 4 * partial_size if is_summed or split_length < full_length else 0

    def estimate_cost(candidate: tuple[int, int, int]) -> tuple[bool, float, int]:
        """Return a sort key. On a tie the larger BLOCK_N wins, as it uses the tensor cores better."""
        block_m, block_n, split_length = candidate
        work_count, workspace_bytes = count_work_and_workspace(*candidate)
        # A work item that occupies a whole SM runs as fast as the items that could have shared it.
        slots_per_item = wave_size // sm_count if block_m * block_n == MAX_TILE_SIZE else 1
        load_us = (block_m + block_n) * min(split_length, full_length) / (load_rate * slots_per_item)
        main_loop_us = cdiv(work_count * slots_per_item, wave_size) * (WORK_ITEM_US + load_us)
        # With several waves, the last peer reduces the whole tile.
        is_serial = work_count > count_resident_programs(block_m, block_n)
        serial_us = block_m * block_n * SERIAL_REDUCTION_US if is_serial else 0
        reduction_us = (
            SPLIT_K_BARRIER_US + workspace_bytes * WORKSPACE_BYTE_US + serial_us if workspace_bytes else 0
        )
        fixed_us = block_n * HOPPER_COLUMN_US if uses_hopper_kernel else 0
        return workspace_bytes > MAX_WORKSPACE_BYTES, fixed_us + main_loop_us + reduction_us, -block_n

    split_lengths = {64 * cdiv(max(full_length, 1), 64 * split_k) for split_k in range(1, MAX_SPLIT_K + 1)}
    candidates = itertools.product(m_sizes, n_sizes, sorted(split_lengths, reverse=True))
    block_m, block_n, split_length = min(candidates, key=estimate_cost)
    work_count, workspace_bytes = count_work_and_workspace(block_m, block_n, split_length)
    loop_k = max(16, min(split_length, max(k_sizes)))
    tiling = MatmulTiling(
        block_m=block_m,
        block_n=block_n,
        block_k=(32,) * len(problems),
        k_per_split=get_k_per_split(split_length),
        precision=precision,
        num_warps=4,
        num_stages=1,
        uses_hopper_kernel=uses_hopper_kernel,
        uses_split_k=workspace_bytes > 0,
        is_single_wave=work_count <= count_resident_programs(block_m, block_n),
    )
    if is_gemv:
        block_k = min(2048 // block_m, next_power_of_2(loop_k))
        return tiling._replace(block_k=(block_k,) * len(problems), precision="fma")
    if uses_hopper_kernel:
        # Rounding the cross terms to bfloat16 loses two more bits, which needs a still longer sum.
        return tiling._replace(precision="tf32+bf16") if min(k_sizes) >= 1024 else tiling
    stage_bytes = [2**15 if is_mostly_vectorized and problem in vectorized else 2**14 for problem in problems]
    return configure_pipeline(tiling, loop_k, stage_bytes, shared_bytes, shares_sm=work_count > sm_count)


def configure_pipeline(
    tiling: MatmulTiling, loop_k: int, stage_bytes: Sequence[int], shared_bytes: int, shares_sm: bool
) -> MatmulTiling:
    """Return `tiling` with `block_k`, `num_stages` and `num_warps` for a loop over `loop_k` elements.

    `stage_bytes` bounds the size of each problem's pipeline stage. `shares_sm`: programs outnumber the SMs.
    """
    block_m, block_n, precision = tiling.block_m, tiling.block_n, tiling.precision
    # A smaller tile needs a larger BLOCK_K to keep enough bytes in flight.
    bytes_per_k = (block_m + block_n) * (2 if precision == "16-bit" else 4)
    max_block_k = {"ieee": 16, "3xtf32": 32, "16-bit": 256 if max(block_m, block_n) < 64 else 128}[precision]
    max_block_k = min(max_block_k, next_power_of_2(loop_k))
    block_k = tuple(min(max_block_k, next_power_of_2(size // bytes_per_k + 1) // 2) for size in stage_bytes)
    iteration_count = cdiv(loop_k, max(block_k))
    # Programs on one SM hide each other's latency, and divide its shared memory.
    max_stages = 2 if is_hip() else 3 if shares_sm else 5
    # The memory of two stages is reserved for the high and low parts of the operands.
    available_stages = shared_bytes // (max(block_k) * bytes_per_k) - 2
    useful_stages = iteration_count + 1 if iteration_count > 1 else 1
    return tiling._replace(
        block_k=block_k,
        num_stages=max(min(max_stages, available_stages, useful_stages), 1),
        num_warps=8 if block_m * block_n == MAX_TILE_SIZE else 4,
    )
