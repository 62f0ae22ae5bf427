"""Repeated launches of a Triton kernel with low host overhead."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from opstudy.kernels.async_compile import PENDING_COMPILATIONS
from opstudy.kernels.interpreter import patch_comparison_dtype

# CUDA's limits on a grid's x, y and z.
MAX_GRID = (2**31 - 1, 65_535, 65_535)
# Triton's launcher multiplies x, y and z in a C int, and skips the launch unless the result is positive.
MAX_PROGRAM_COUNT = 2**31 - 1

# Never cleared: PyTorch does not report when a captured graph is destroyed, and replaying a graph whose
# table was freed corrupts memory. It holds only tables that were used during a capture, each once.
CAPTURED_TENSORS: set[Tensor] = set()


def retain_if_capturing(*tensors: Tensor) -> None:
    """Keep a plan's `tensors` alive if a CUDA graph is being captured, since it outlives the plan cache."""
    if tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
        CAPTURED_TENSORS.update(tensors)


def fits_grid_limits(grid: tuple[int, ...]) -> bool:
    """Return whether a grid of up to three dimensions is within `MAX_GRID` and `MAX_PROGRAM_COUNT`."""
    return all(map(operator.le, grid, MAX_GRID)) and math.prod(grid) <= MAX_PROGRAM_COUNT


class Launch:
    """A kernel with a fixed grid, trailing arguments and options. A call supplies the leading arguments.

    Triton's dispatch takes several times as long as a small kernel, so only the first call for each pattern
    of pointer alignments uses it. Later calls launch the compiled kernel directly, without any checks. So
    all calls must pass the same dtypes, the same device, None at the same positions, and integers with the
    same specialization. Triton specializes on 1, on multiples of 16, and on values beyond 32 bits.

    Raises ValueError if `grid` exceeds CUDA's limits. A grid with no programs launches nothing.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], *fixed: Any, **options: Any) -> None:
        if not fits_grid_limits(grid):
            raise ValueError(
                f"{kernel.__name__}: grid {grid} exceeds CUDA's limits of {MAX_GRID} per dimension and "
                f"{MAX_PROGRAM_COUNT} programs; split the tensors into smaller calls"
            )
        self.kernel, self.grid, self.fixed = kernel, (*grid, 1, 1)[:3], fixed
        # The kernels' speed and rounding depend on fused multiply-add, which Triton may not default to.
        self.options: dict[str, Any] = {"enable_fp_fusion": True, **options}
        # The key has bit i set if argument i is a tensor that is not 16-byte aligned.
        self._direct_launchers: dict[int, Callable[..., None]] = {}

    def __call__(self, first: Tensor, *others: Tensor | float | tuple[int, ...] | None) -> None:
        """Launch on the current stream of the device of `first`."""
        if 0 in self.grid:
            return None
        device_index = first.get_device()
        if first.is_cuda and device_index != torch.cuda.current_device():
            with torch.cuda.device(device_index):
                return self(first, *others)
        if (pending := PENDING_COMPILATIONS.get()) is not None:
            return pending.add_kernel(
                self.kernel, first, *others, *self.fixed, grid=self.grid, **self.options
            )
        # Pass `data_ptr()`: for a tensor argument, Triton's launcher calls `cuPointerGetAttribute`.
        arguments: list[Any] = [first, *others]
        misalignment_bits = 0
        for index, argument in enumerate(arguments):
            if isinstance(argument, Tensor):
                arguments[index] = address = argument.data_ptr()
                if address % 16:
                    misalignment_bits |= 1 << index
        if launch_directly := self._direct_launchers.get(misalignment_bits):
            launch_directly(device_index, *arguments, *self.fixed)
        elif triton.knobs.runtime.interpret:
            with patch_comparison_dtype():
                self.kernel[self.grid](first, *others, *self.fixed, **self.options)
        elif compiled := self.kernel[self.grid](first, *others, *self.fixed, **self.options):
            self._direct_launchers[misalignment_bits] = make_direct_launcher(compiled, self.grid)
        return None


def make_direct_launcher(compiled: Any, grid: tuple[int, ...]) -> Callable[..., None]:
    """Return a function of a device index and the kernel's arguments that launches `compiled`.

    It skips Triton's launch hooks, which only the Proton profiler uses.
    """
    run, get_stream = compiled.run, triton.runtime.driver.active.get_current_stream
    metadata_and_hooks = (compiled.packed_metadata, None, None, None)

    def launch_directly(device_index: int, *arguments: Any) -> None:
        # The closure must reference `compiled`: newer Triton unloads the function when it is collected.
        run(*grid, get_stream(device_index), compiled.function, *metadata_and_hooks, *arguments)

    return launch_directly
