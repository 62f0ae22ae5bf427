"""The launches of one pass over the steps: a persistent kernel if its grid fits, or else one per step."""

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, knobs
from triton.runtime.errors import OutOfResources

from opstudy.kernels.launch import Launch
from opstudy.kernels.ops.lstm.split_k import count_workspace_words
from opstudy.kernels.ops.lstm.synchronization import RESET_BLOCK, reset_kernel
from opstudy.kernels.ops.lstm.tiling import StepProblem, StepTiling, rank_tilings


class Recurrence:
    """Runs the forward or backward `kernel` with the best tiling that the device accepts.

    Each call allocates an exchange buffer, through which the programs pass each step's vectors. It has
    `slot_count` slots of [batch, K], followed by the workspace. The kernel receives the buffer, the call's
    arguments, the carry buffer and range of steps, `steps`, the batch, `arguments` and the tiling.
    """

    def __init__(
        self, kernel: object, problem: StepProblem, steps: int, slot_count: int, *arguments: int
    ) -> None:
        self.kernel, self.problem, self.arguments = kernel, problem, arguments
        self.steps, self.slot_count = steps, slot_count
        self._candidates = rank_tilings(problem)
        self._set_tiling(self._candidates[0])

    def __call__(self, weights: Tensor, *arguments: Tensor | int) -> Tensor:
        """Run all steps and return the exchange buffer."""
        try:
            return self._run_steps(weights, *arguments)
        except (OutOfResources, RuntimeError) as error:
            # Shared memory use is known only after compilation, and the available SMs only at launch.
            exceeds_resources = isinstance(error, OutOfResources) or "too many blocks" in str(error)
            if not exceeds_resources or len(self._candidates) == 1:
                raise
        self._candidates = self._candidates[1:]
        self._set_tiling(self._candidates[0])
        return self(weights, *arguments)

    def _set_tiling(self, tiling: StepTiling) -> None:
        problem, grid = self.problem, self.problem.get_grid(tiling)
        # Sizes are in 32-bit words.
        slot_words = problem.batch * problem.k * problem.dtype.itemsize // 4
        words_per_program = count_workspace_words(tiling.block_n, tiling.block_m, tiling.split_k)
        workspace_words = grid[0] * grid[1] * words_per_program if tiling.is_persistent else 0
        self.tiling = tiling
        self._exchange_shape = (self.slot_count + cdiv(workspace_words, slot_words), problem.batch, problem.k)
        # The workspace always needs a reset, and the slots need one if they are polled.
        workspace_start = self.slot_count * slot_words
        start, end = 0 if tiling.uses_polling else workspace_start, workspace_start + workspace_words
        self._reset_exchange = Launch(reset_kernel, (cdiv(end - start, RESET_BLOCK.value),), start, end)
        constants = tiling if knobs.runtime.interpret else StepTiling(*map(tl.constexpr, tiling))
        options = {"launch_cooperative_grid": True} if tiling.is_persistent else {}
        arguments = (self.steps, problem.batch, *self.arguments, constants)
        self._launch = Launch(
            self.kernel, grid, *arguments, num_warps=tiling.num_warps, num_stages=1, **options
        )

    def _run_steps(self, weights: Tensor, *arguments: Tensor | int) -> Tensor:
        exchange = weights.new_empty(self._exchange_shape)
        if self.tiling.is_persistent:
            self._reset_exchange(exchange)
            self._launch(exchange, weights, *arguments, None, 0, self.steps)
        else:
            carry = weights.new_empty((self.problem.batch, weights.shape[1]), dtype=torch.float32)
            # The first launch runs no step, and only publishes the initial vectors.
            for end_step in range(self.steps + 1):
                self._launch(exchange, weights, *arguments, carry, max(end_step - 1, 0), end_step)
        return exchange
