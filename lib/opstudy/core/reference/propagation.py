"""Runs a function on its own tensors while every op also propagates a float64 value and a variance.

The function sees the dtypes that it would see anyway, so its casts are followed. Autograd dispatches the ops
of a backward pass too, so gradients need no rules of their own.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from opstudy.core.errors import is_out_of_memory
from opstudy.core.noisy import Noisy, get_coarser_dtype, get_unit_roundoff
from opstudy.core.precision import override_attribute
from opstudy.core.reference.op_table import find_decomposition, find_rule
from opstudy.core.reference.operation import (
    Operation,
    UnjudgeableError,
    bind_arguments,
    get_op_name,
    get_written_names,
    list_results,
    list_tensors,
)
from opstudy.core.reference.shadow_memory import MAX_VARIANCE, ShadowMemory
from opstudy.core.torch_state import seed_generators

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# These ops read only the metadata of their operands.
METADATA_OPS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "zeros_like", "ones_like")
# One rounding has a standard deviation under σ/2, so a shared error counts as this many samples.
SAMPLES_PER_SHARED_ERROR = 4
# A result is lost in noise if most of its elements have a σ above this fraction of its RMS value.
MAX_RELATIVE_SIGMA = 0.5
# A result this far below its σ is zero by cancellation, such as the gradient of a bias before a norm.
CANCELLATION_RATIO = 1e-6


class NoisePropagation(TorchDispatchMode):
    """If `scale` is given, the first op whose result is lost in noise raises. See `is_lost_in_noise`."""

    def __init__(self, scale: float | None = None) -> None:
        super().__init__()
        self.memory, self.scale = ShadowMemory(), scale
        # Inside a fused op: the dtype of its operand, to which an implementation may round each step.
        self.step_dtype: torch.dtype | None = None
        self._libraries = get_selected_libraries()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, get_op_name(op)
        if op.namespace == "prims":
            with self:
                return op.impl_aten(*args, **kwargs)
        # Autograd has usually expanded these ops already, but not inside a decomposition.
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), COMPOSITE):
            with self:
                return op._op_dk(COMPOSITE, *args, **kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise UnjudgeableError(
                op, "is random; pass its result as an input, or put the module in eval mode"
            )
        if name == "_efficientzerotensor":  # It has no storage.
            return torch.zeros(*args, **kwargs)
        if name == "nextafter":
            raise UnjudgeableError(op, "has no float64 form, because its result depends on the dtype")
        if name in ("_local_scalar_dense", "is_nonzero", "equal") or op is torch.ops.aten.view.dtype:
            if any(map(self._depends_on_rounding, list_tensors(args))):
                raise UnjudgeableError(
                    op, "converts a value that depends on rounding; keep it in a float tensor"
                )
            return op(*args, **kwargs)
        if op.is_view or torch.Tag.inplace_view in op.tags or name in METADATA_OPS:
            return op(*args, **kwargs)
        arguments = bind_arguments(op, args, kwargs)
        if decomposition := find_decomposition(op, arguments):
            # The op itself determines the dtypes and strides. Batch norm writes to its operands.
            results = op(*tree_map_only(Tensor, Tensor.clone, args), **kwargs)
            step_dtype = self.step_dtype or next(
                (x.dtype for x in list_tensors(args) if x.is_floating_point()), None
            )
            with self, override_attribute(self, "step_dtype", step_dtype):
                decomposed = decomposition(*args, **kwargs)
                if isinstance(results, Tensor):
                    return copy_result(results, decomposed)
                return tuple(map(copy_result, results, decomposed))
        with select_libraries(*self._libraries):
            return self._apply_rule(op, arguments)

    def read_output(self, tensor: Tensor) -> Noisy:
        noisy = self.memory.read(tensor)
        roundoff = get_unit_roundoff(tensor.dtype) if tensor.is_floating_point() else 0
        # Shared errors of a finer precision are negligible beside the output's own rounding.
        counts = self.memory.get_shadow(tensor).source_counts.items()
        source_count = min(
            (count for dtype, count in counts if get_unit_roundoff(dtype) >= roundoff), default=math.inf
        )
        noisy.error_source_count = SAMPLES_PER_SHARED_ERROR * source_count
        return noisy

    def _depends_on_rounding(self, tensor: Tensor) -> bool:
        """A float that equals its float64 value, such as a step count, has not been rounded."""
        noisy = self.memory.read(tensor)
        is_inexact = noisy.get_variance() > 0
        return bool((is_inexact & (noisy.raw != tensor) if tensor.is_floating_point() else is_inexact).any())

    def _get_rounding_dtype(self, tensor: Tensor) -> torch.dtype:
        return (
            get_coarser_dtype(tensor.dtype, self.step_dtype)
            if self.step_dtype and tensor.is_floating_point()
            else tensor.dtype
        )

    def _apply_rule(self, op: OpOverload, arguments: dict[str, Any]) -> Any:
        tensors = list_tensors(arguments)
        if any(tensor.layout != torch.strided for tensor in tensors):
            raise UnjudgeableError(op, "takes a sparse tensor; use a dense one")
        operands = tree_map_only(Tensor, self.memory.read, arguments)
        for name in get_written_names(op):
            operands[name] = tree_map_only(Noisy, lambda noisy: noisy.moved(Tensor.clone), operands[name])
        returned = op(**arguments)
        if not (results := list_results(op, arguments, returned)):
            return returned
        if any(tensor.is_complex() or tensor.layout != torch.strided for tensor in tensors + results):
            raise UnjudgeableError(op, "has a complex or sparse tensor; use real, dense ones")
        operation = Operation(op, operands, list(map(self._get_rounding_dtype, results)))
        if "empty" in operation.name:
            # Code outside PyTorch may fill this memory, and its error is unknown.
            for result in filter(Tensor.is_floating_point, results):
                self.memory.write(
                    result, Noisy(torch.zeros(()), torch.tensor(MAX_VARIANCE, dtype=torch.float64))
                )
            return returned
        with evaluate_in_float64(op):
            expected = find_rule(op)(operation)
            for result, noisy in zip(results, expected, strict=True):
                self.memory.write(result, noisy)
                self._merge_source_counts(operation, tensors, result)
        if self.scale and any(is_lost_in_noise(self.memory.read(result), self.scale) for result in results):
            raise make_lost_result_error(op)
        return returned

    def _merge_source_counts(self, operation: Operation, operands: list[Tensor], result: Tensor) -> None:
        """Record the errors that the elements of `result` share, such as that of a broadcast row sum."""
        counts: list[tuple[torch.dtype, float]] = []
        for operand in operands:
            if (shadow := self.memory.get_shadow(operand)).variance is not None:
                counts += shadow.source_counts.items()
                size = min(operand.numel(), len(shadow.variance))
                if operand.is_floating_point() and 0 < size < result.numel():
                    counts.append((self._get_rounding_dtype(operand), size))
        if operation.source_count:
            # A jump is as significant as a rounding to the coarsest dtype.
            is_constant = operation.source_count == 1 and result.is_floating_point()
            counts.append((result.dtype if is_constant else torch.bfloat16, operation.source_count))
        merged = self.memory.get_shadow(result).source_counts
        for dtype, count in counts:
            merged[dtype] = min(count, merged.get(dtype, math.inf))


class ExportGuard(TorchFunctionMode):
    """Rejects the methods that pass floating-point data to code which the dispatcher does not see."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            function in (Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.data_ptr)
            and args[0].is_floating_point()
        ):
            raise UnjudgeableError(
                f"Tensor.{function.__name__}", "passes values out of PyTorch; use torch ops"
            )
        return function(*args, **kwargs or {})


def copy_result(result: Tensor | None, decomposed: Tensor | None) -> Tensor | None:
    if result is None or decomposed is None or result.shape != decomposed.shape:
        return decomposed
    is_same_layout = (result.dtype, result.stride()) == (decomposed.dtype, decomposed.stride())
    return decomposed if is_same_layout and not decomposed._is_view() else result.copy_(decomposed)


def get_selected_libraries() -> tuple[bool, bool]:
    return torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled()


@contextmanager
def select_libraries(uses_cudnn: bool, uses_mkldnn: bool) -> Iterator[None]:
    """Unlike `torch.backends`, this changes no other flag, and works when a test suite has frozen them."""
    previous = get_selected_libraries()
    torch._C._set_cudnn_enabled(uses_cudnn)
    torch._C._set_mkldnn_enabled(uses_mkldnn)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(previous[0])
        torch._C._set_mkldnn_enabled(previous[1])


@contextmanager
def evaluate_in_float64(op: OpOverload) -> Iterator[None]:
    default_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    except Exception as error:
        if isinstance(error, UnjudgeableError) or is_out_of_memory(error):
            raise
        raise UnjudgeableError(op, f"has no float64 form: {type(error).__name__}: {error}") from error
    finally:
        torch.set_default_dtype(default_dtype)


@contextmanager
def unfuse_layers() -> Iterator[None]:
    """Make attention and recurrent layers dispatch their steps, each rounded to the operands' dtype."""
    reduces_in_16_bits = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH), select_libraries(False, False):
            yield
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(reduces_in_16_bits)


def compute_rms(noisy: Noisy) -> float:
    value = noisy.raw.double().nan_to_num(0, 0, 0)
    return float(torch.linalg.vector_norm(value)) / math.sqrt(max(int(value.count_nonzero()), 1))


def is_lost_in_noise(noisy: Noisy, scale: float) -> bool:
    """Return whether a wrong result would pass. `scale` is the largest RMS of any input or output."""
    if noisy.variance is None or not noisy.raw.is_floating_point() or not noisy.raw.numel():
        return False
    rms, sigma = compute_rms(noisy), math.sqrt(noisy.variance.median())
    is_cancelled = rms == 0 or (rms < CANCELLATION_RATIO * sigma and sigma < scale)
    is_unknown = noisy.variance.max() >= MAX_VARIANCE
    is_subnormal = sigma < torch.finfo(noisy.dtype).tiny
    return bool(is_unknown or (sigma > MAX_RELATIVE_SIGMA * rms and not is_cancelled and not is_subnormal))


def make_lost_result_error(op: object) -> UnjudgeableError:
    return UnjudgeableError(
        op,
        "returns values that are mostly rounding error or uninitialized, so a wrong result would pass; "
        "use fewer steps, better-conditioned inputs or a wider dtype",
    )


def propagate_noise(
    function: Callable[[list[Tensor]], Sequence[Tensor]], inputs: Sequence[Noisy]
) -> list[Noisy]:
    """Return the expected value and variance of each tensor that `function` returns for `inputs`.

    `function` must not write to its inputs. Raises UnjudgeableError, which names the op responsible.
    """

    def run(mode: NoisePropagation) -> list[Noisy]:
        for noisy in inputs:
            if noisy.variance is not None:
                mode.memory.write(noisy.raw, noisy)
        with seed_generators(0, inputs[0].raw.device), unfuse_layers(), ExportGuard(), mode:
            outputs = function([noisy.raw for noisy in inputs])
        return list(map(mode.read_output, outputs))

    expected = run(NoisePropagation())
    # A diagnosis passes inexact inputs, and needs no protection from a wrong result that passes.
    if all(noisy.variance is None for noisy in inputs):
        scale = max(map(compute_rms, [*inputs, *expected]))
        if any(is_lost_in_noise(noisy, scale) for noisy in expected):
            run(NoisePropagation(scale))
            raise make_lost_result_error("torch.empty")
    return expected
