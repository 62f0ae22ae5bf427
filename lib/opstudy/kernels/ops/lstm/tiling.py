"""The tilings of a step's matmul that fit the device, ranked by a cost model."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from triton import __version__, cdiv, next_power_of_2

from opstudy.kernels.hardware import get_sm_count_and_shared_bytes, has_hopper_ptx
from opstudy.kernels.launch import MAX_GRID

BLOCK_M_SIZES, BLOCK_N_SIZES = (16, 32, 64, 128), (8, 16, 32, 64, 128)
# A warp's register budget for weights, which is half of its registers, and for the vectors that it polls.
WEIGHT_BYTES_PER_WARP, POLLED_BYTES_PER_WARP = 2**14, 2**13
DEFAULT_CHUNK_K = 256
# Polling depends on how Triton maps a tile to threads, which is verified in the PTX of these versions.
SUPPORTS_POLLING = __version__.startswith(("3.6.", "3.7.", "3.8."))
# With more chunks, the barriers between them cost more than keeping them on chip saves.
MAX_RESIDENT_CHUNKS = 10
# The working set that stays in a 50 MB L2, which holds two copies of some lines.
L2_CAPACITY_BYTES = 35 * 2**20


class StepTiling(NamedTuple):
    """The launch configuration of a recurrence kernel, which receives it as constexprs."""

    # A program's tile: rows of the weights, and batch rows.
    block_m: int
    block_n: int
    # The number of programs that divide a tile's K.
    split_k: int
    num_warps: int
    # Whether the warps of a program divide K, instead of M.
    warp_split_k: bool = False
    # The first `resident_chunks` chunks of `chunk_k` weight columns stay on chip. Of those, the first
    # `register_chunks` are in registers, and the others in shared memory.
    chunk_k: int = DEFAULT_CHUNK_K
    resident_chunks: int = 0
    register_chunks: int = 0
    # The remaining weights are streamed at every step, through `num_stages` buffers of `block_k` columns.
    block_k: int = 0
    num_stages: int = 0
    # Whether odd steps stream the weights in reverse order.
    alternates_direction: bool = False
    # Whether one launch runs all steps. Its programs poll the vectors, or else synchronize at a barrier.
    is_persistent: bool = True
    uses_polling: bool = False
    # The `input_precision` of `tl.dot`, which 16-bit operands ignore.
    precision: str = "tf32"
    hardware_tanh: bool = False
    # Whether the batch groups exceed the limit of the grid's y, and continue along z.
    uses_grid_z: bool = False


class StepProblem(NamedTuple):
    """A step's matmul: weights [m, k] times `batch` vectors of length k."""

    m: int
    k: int
    batch: int
    dtype: torch.dtype
    device: torch.device

    def get_grid(self, tiling: StepTiling) -> tuple[int, int, int]:
        """Return the grid: x is the programs of one batch group, and y and z index the groups.

        A persistent launch uses idle SMs for more groups of fewer rows, as loading vectors dominates a step.
        """
        group_size = cdiv(self.m, tiling.block_m) * tiling.split_k
        sm_count, _ = get_sm_count_and_shared_bytes(self.device)
        target_group_count = max(1, sm_count // group_size) if tiling.is_persistent else 1
        group_count = cdiv(self.batch, min(tiling.block_n, cdiv(self.batch, target_group_count)))
        grid_z = cdiv(group_count, MAX_GRID[1])
        return group_size, cdiv(group_count, grid_z), grid_z

    def choose_precision(self, is_resident: bool) -> dict[str, Any]:
        """Return the fields of `StepTiling` that select the arithmetic."""
        if self.dtype.itemsize == 2:
            return {"hardware_tanh": True}
        # Tensor-core error is negligible only beside the rounding error of a long sum. tf32x3 has the most.
        hidden = min(self.m, self.k)
        return {
            "precision": "ieee" if hidden <= 32 else "bf16x6" if is_resident or hidden <= 128 else "tf32x3"
        }


def rank_tilings(problem: StepProblem) -> list[StepTiling]:
    """Return the tilings, fastest first. The last launches once per step, and runs on any device."""
    block_n = min(max(16, next_power_of_2(problem.batch)), 64)
    per_step = StepTiling(64, block_n, 1, 4, block_k=64, num_stages=2, is_persistent=False, precision="ieee")
    per_step = per_step._replace(uses_grid_z=problem.get_grid(per_step)[2] > 1)
    if not has_hopper_ptx(problem.device):
        return [per_step]
    precision_fields = problem.choose_precision(is_resident=False)
    per_step = per_step._replace(num_stages=4, alternates_direction=True, **precision_fields)
    persistent = sorted(
        iter_persistent_tilings(problem), key=lambda tiling: estimate_step_us(problem, tiling)
    )
    return [*persistent, per_step]


def iter_persistent_tilings(problem: StepProblem) -> Iterator[StepTiling]:
    sm_count, shared_bytes = get_sm_count_and_shared_bytes(problem.device)
    # K is four times as large in the backward pass, and a split-K of 4 restores its forward length.
    split_k_options = (1, 4) if problem.k > problem.m else (1,)
    for block_m, block_n, split_k in itertools.product(BLOCK_M_SIZES, BLOCK_N_SIZES, split_k_options):
        units_per_program = block_m // split_k * min(problem.m, problem.k) // problem.m
        program_count = cdiv(problem.m, block_m) * split_k * cdiv(problem.batch, block_n)
        # Stores of fewer than 8 consecutive units take longer to become visible.
        if units_per_program >= 8 and program_count <= sm_count:
            for try_tiling in (try_warp_split_k_tiling, try_wgmma_tiling, try_streaming_tiling):
                if tiling := try_tiling(problem, block_m, block_n, split_k, shared_bytes):
                    yield tiling._replace(uses_polling=tiling.uses_polling and SUPPORTS_POLLING)


def try_warp_split_k_tiling(
    problem: StepProblem, block_m: int, block_n: int, split_k: int, shared_bytes: int
) -> StepTiling | None:
    """For few batch rows: each warp keeps its slice of K of the weights on chip, preferably in registers."""
    k, itemsize = problem.k // split_k, problem.dtype.itemsize
    num_warps = 4 if itemsize == 2 and k <= 512 and block_m <= 64 else 8
    weight_budget = WEIGHT_BYTES_PER_WARP * num_warps
    if itemsize == 4:
        # A float32 weight is resident as three bfloat16 parts, in shared memory.
        resident_itemsize, register_bytes = 6, 0
    else:
        # With more than 16 rows, the accumulator takes a quarter of the budget.
        resident_itemsize, register_bytes = 2, weight_budget * (3 if block_n > 16 else 4) // 4
    # Longer chunks need fewer barriers, but 16-bit weights that spill to shared memory need short ones.
    allows_long_chunks = itemsize == 4 or k * block_m * itemsize <= register_bytes
    max_chunk_k = weight_budget // (2 * block_m * itemsize) if allows_long_chunks else 0
    chunk_k = next(
        (size for size in (1024, 512) if size <= max_chunk_k and -k % size < DEFAULT_CHUNK_K), DEFAULT_CHUNK_K
    )
    resident_chunks = cdiv(k, chunk_k)
    register_chunks = min(resident_chunks, register_bytes // (chunk_k * block_m * itemsize))
    accumulator_bytes = 4 * num_warps * block_m * block_n
    weight_bytes = (resident_chunks - register_chunks) * block_m * chunk_k * resident_itemsize
    required_bytes = weight_bytes + max(block_n * chunk_k * resident_itemsize, accumulator_bytes)
    if (
        block_n > 32
        or accumulator_bytes > 2**16
        or resident_chunks > MAX_RESIDENT_CHUNKS
        or required_bytes > shared_bytes
    ):
        return None
    return StepTiling(
        block_m,
        block_n,
        split_k,
        num_warps,
        warp_split_k=True,
        chunk_k=chunk_k,
        resident_chunks=resident_chunks,
        register_chunks=register_chunks,
        uses_polling=block_n * resident_chunks * chunk_k * itemsize <= POLLED_BYTES_PER_WARP * num_warps,
        **problem.choose_precision(is_resident=True),
    )


def try_wgmma_tiling(
    problem: StepProblem, block_m: int, block_n: int, split_k: int, shared_bytes: int
) -> StepTiling | None:
    """For more batch rows, in 16 bits: `wgmma` on resident weights that are mostly in shared memory."""
    resident_chunks, num_warps = cdiv(problem.k // split_k, DEFAULT_CHUNK_K), block_m // 16
    fits_shared_memory = (resident_chunks * block_m + 2 * block_n) * DEFAULT_CHUNK_K * 2 <= shared_bytes
    max_block_n = 64 if fits_shared_memory else 32
    if problem.dtype.itemsize > 2 or block_m < 64 or resident_chunks > 4 or not 16 <= block_n <= max_block_n:
        return None
    vector_bytes = block_n * resident_chunks * DEFAULT_CHUNK_K * 2
    return StepTiling(
        block_m,
        block_n,
        split_k,
        num_warps,
        resident_chunks=resident_chunks,
        register_chunks=0 if fits_shared_memory else 2,
        uses_polling=fits_shared_memory and vector_bytes <= POLLED_BYTES_PER_WARP * num_warps // 2,
        **problem.choose_precision(is_resident=True),
    )


def try_streaming_tiling(
    problem: StepProblem, block_m: int, block_n: int, split_k: int, shared_bytes: int
) -> StepTiling | None:
    """For weights that do not fit on chip: each step loads them from L2 or DRAM."""
    itemsize = problem.dtype.itemsize
    warp_split_k = itemsize == 4 and block_n == 16 and block_m in (32, 64)
    if block_n < 16 or (block_m < 64 and not warp_split_k):
        return None
    tiling = StepTiling(
        block_m,
        block_n,
        split_k,
        num_warps=8 if warp_split_k or 128 in (block_m, block_n) else 4,
        warp_split_k=warp_split_k,
        alternates_direction=(problem.m + 4 * problem.batch) * problem.k * itemsize > L2_CAPACITY_BYTES,
        **problem.choose_precision(is_resident=False),
    )
    if itemsize == 4:
        block_k = 128 if warp_split_k else 64 if block_n < 128 else 32
        return tiling._replace(block_k=block_k, num_stages=3 if block_m * block_n > 2**12 else 4)
    if block_m == 128 and block_n < 128 and problem.m * problem.k * itemsize > L2_CAPACITY_BYTES:
        # The step is DRAM-bound, so resident weights fill the shared memory that the pipeline leaves free.
        num_stages, register_chunks = (4, 1) if block_n <= 32 else (5, 0)
        free_elements = max(0, shared_bytes // 2 - num_stages * 64 * (block_m + block_n))
        return tiling._replace(
            block_k=64,
            num_stages=num_stages,
            resident_chunks=free_elements // (DEFAULT_CHUNK_K * block_m) + register_chunks,
            register_chunks=register_chunks,
        )
    block_k = 128 if split_k > 1 and block_n == 128 else 64
    num_stages = min(6, shared_bytes // (2 * block_k * (block_m + block_n)))
    return tiling._replace(block_k=block_k, num_stages=num_stages)


def estimate_step_us(problem: StepProblem, tiling: StepTiling) -> float:
    """Return a step's time beyond its minimum latency. The rates are fitted on an H100, only for ranking."""
    k, itemsize = problem.k // tiling.split_k, problem.dtype.itemsize
    group_size, group_count, _ = problem.get_grid(tiling)
    tile_size, resident_k = tiling.block_m * tiling.block_n, tiling.resident_chunks * tiling.chunk_k
    barrier_us = 0 if tiling.uses_polling else 0.7
    split_k_us = 0.48 + tile_size / 3000 if tiling.split_k > 1 else 0
    synchronization_us = group_size / 200 + barrier_us + split_k_us
    vector_us = cdiv(problem.batch, group_count) * k * itemsize / (57_000 if itemsize == 2 else 46_000)
    streaming_us = max(0, k - resident_k) * tiling.block_m * itemsize / (50_000 if itemsize == 2 else 88_000)
    shared_chunks = tiling.resident_chunks - tiling.register_chunks
    shared_memory_us = shared_chunks * tiling.chunk_k * tiling.block_m * itemsize / 130_000
    # Per million multiply-adds, by itemsize and `warp_split_k`.
    rate_us = {(2, True): 0.43, (2, False): 0, (4, True): 4.9, (4, False): 3.8}[itemsize, tiling.warp_split_k]
    pointwise_us = tile_size / (7000 if tiling.warp_split_k else 12_000)
    arithmetic_us = rate_us * tile_size * max(k, resident_k) / 1e6 + pointwise_us
    return synchronization_us + vector_us + streaming_us + shared_memory_us + arithmetic_us
