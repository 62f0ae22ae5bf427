"""The launch that computes one or two matmuls."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton import knobs, next_power_of_2

from opstudy.kernels.hardware import get_sm_count_and_shared_bytes
from opstudy.kernels.launch import Launch
from opstudy.kernels.matmul.kernels import matmul_kernel
from opstudy.kernels.matmul.problem import MatmulProblem
from opstudy.kernels.matmul.tiling import MatmulTiling, choose_tiling

# One poll of a split-K arrival counter takes about 0.5 µs.
MAX_POLL_COUNT = 128


def make_hopper_launch(
    problems: Sequence[MatmulProblem], tiling: MatmulTiling, program_count: int, *arguments: Any
) -> Launch:
    # Imported here because Gluon's interface differs in the Triton versions that do not use this kernel.
    from opstudy.kernels.matmul.hopper_kernel import hopper_matmul_kernel

    def describe_access(outer_stride: int, operand_index: int) -> tuple[tl.constexpr, tl.constexpr]:
        is_vectorized = all(problem.vector_widths[operand_index] >= 4 for problem in problems)
        return tl.constexpr(outer_stride != 1), tl.constexpr(4 if is_vectorized else 1)

    accesses = describe_access(problems[0].a_strides[0], 0), describe_access(problems[0].b_strides[1], 1)
    return Launch(
        hopper_matmul_kernel, (program_count,), *arguments, tiling.block_n, tiling.precision, *accesses
    )


def plan_split_k_reduction(
    tiling: MatmulTiling, split_k: int, is_column_major: bool
) -> tuple[tl.constexpr, ...]:
    """Return the constexprs IS_COLUMN_MAJOR, REDUCE_BLOCK, MAX_SPLIT_K and MAX_POLL_COUNT."""
    thread_count, max_split_k = 32 * tiling.num_warps, next_power_of_2(split_k)
    # Each consumer of the Hopper kernel reduces half a tile.
    tile_size = tiling.block_m * tiling.block_n // (2 if tiling.uses_hopper_kernel else 1)
    # The interpreter runs programs sequentially, so polling cannot succeed there.
    should_poll = tiling.is_single_wave and not knobs.runtime.interpret
    size_per_peer = max(next_power_of_2(tile_size // split_k), thread_count) if should_poll else tile_size
    # All partial values of a block are loaded at once, into 128 registers per thread. Over 1024 is slower.
    block_size = min(tile_size, size_per_peer, thread_count * 128 // max_split_k, 1024)
    max_poll_count = MAX_POLL_COUNT if should_poll else 1
    return tuple(map(tl.constexpr, (is_column_major, block_size, max_split_k, max_poll_count)))


class MatmulPlan:
    """One launch for one or two matmuls, with split-K where there are too few tiles to fill the device.

    With an `epilogue` and a `tiling` that uses split-K, the two matmuls are summed into one output. The
    epilogue is a Triton function that returns the values to store:
    `epilogue(sum, offsets_m, offsets_n, mask, bias0_ptr, bias1_ptr, epilogue_arguments)`.
    """

    def __init__(
        self,
        problems: Sequence[MatmulProblem],
        dtype: torch.dtype,
        device: torch.device,
        tiling: MatmulTiling | None = None,
        epilogue: Any = None,
        epilogue_arguments: tuple[int, ...] | None = None,
    ) -> None:
        tiling = tiling or choose_tiling(problems, dtype, device)
        split_counts = list(map(MatmulProblem.count_splits, problems, tiling.k_per_split))
        work_counts = [
            problem.count_tiles(tiling.block_m, tiling.block_n) * split_count
            for problem, split_count in zip(problems, split_counts, strict=True)
        ]
        self.workspace_size, reduction = 0, None
        if tiling.uses_split_k:
            # In float32 elements: a partial tile and two 64-bit arrival counters per work item.
            self.workspace_size = sum(work_counts) * (tiling.block_m * tiling.block_n + 4)
            split_k = sum(split_counts) if epilogue else max(split_counts)
            reduction = plan_split_k_reduction(tiling, split_k, problems[0].is_column_major)
        packed_problems = tuple(problem.pack_arguments() for problem in problems)
        k_per_split = tiling.k_per_split[0] if tiling.uses_hopper_kernel else tiling.k_per_split
        arguments = (
            packed_problems,
            (*work_counts, 0)[:2],
            k_per_split,
            reduction,
            epilogue_arguments,
            epilogue,
        )
        if tiling.uses_hopper_kernel:
            sm_count, _ = get_sm_count_and_shared_bytes(device)
            self.launch = make_hopper_launch(problems, tiling, min(sum(work_counts), sm_count), *arguments)
        else:
            self.launch = tiling.make_launch(matmul_kernel, (sum(work_counts),), *arguments)

    def __call__(self, *tensors: Tensor, biases: tuple[Tensor | None, ...] = (None, None)) -> None:
        """Run the matmuls. `tensors` holds A, B and C of each problem, and `biases` go to the epilogue."""
        size = self.workspace_size
        workspace = tensors[0].new_empty(size, dtype=torch.float32) if size else None
        # A single problem repeats its tensors for the unused second one.
        self.launch(*(tensors * 2)[:6], workspace, *biases)
