"""Building blocks of the families' injected faults and correct variants."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opstudy.core.errors import Unsupported

Transform = Callable[[Tensor], Tensor]
Cast = Callable[[Tensor, torch.dtype], Tensor]
Linear = Callable[[Tensor, Tensor], Tensor]
MAX_ITERATION_COUNT = 2048


def check_iteration_count(iteration_count: int) -> None:
    """Raise Unsupported for a long Python loop. A diagnosis runs every fault, and must not time out."""
    if iteration_count > MAX_ITERATION_COUNT:
        raise Unsupported(f"{iteration_count:,} iterations exceed the limit of {MAX_ITERATION_COUNT:,}")


def identity(x: Tensor) -> Tensor:
    return x


class _Override(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, value: Transform, gradient: Transform) -> Tensor:
        context.gradient = gradient
        return value(x).clone()

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor, None, None]:
        return context.gradient(*upstream), None, None


def apply_fault(x: Tensor, value: Transform = identity, gradient: Transform = identity) -> Tensor:
    """Return `value(x)`, whose backward pass applies `gradient` to the upstream gradient."""
    result: Tensor = _Override.apply(x, value, gradient)
    return result


def round_to_tf32(x: Tensor) -> Tensor:
    """Return `x` in float32, rounded to 10 mantissa bits."""
    return apply_fault(x.float(), lambda v: ((v.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32))


def round_to_16_bits(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `x` in float32, rounded to `dtype`, or to float16 if `dtype` is float32."""
    return apply_fault(x, lambda v: v.to(dtype if dtype.itemsize == 2 else torch.float16).float())


def cast_toward_zero(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `x` truncated to `dtype`."""

    def cast(value: Tensor) -> Tensor:
        nearest = value.to(dtype)
        return nearest.nextafter(torch.zeros_like(nearest)).where(nearest.abs() > value.abs(), nearest)

    return apply_fault(x, cast)


def flush_subnormals(x: Tensor) -> Tensor:
    """Return `x` with its subnormal elements replaced by zero."""
    if not x.is_floating_point():
        return x
    return apply_fault(x, lambda v: v.masked_fill(v.abs() < torch.finfo(v.dtype).tiny, 0))


def zero_last_column(x: Tensor) -> Tensor:
    """Return `x` with zeros at the last index of its last axis, as after an off-by-one loop bound."""
    last_index = torch.arange(x.shape[-1], device=x.device)[-1:]
    return x.index_fill(-1, last_index, 0)


def approximate_tanh(x: Tensor) -> Tensor:
    """Return tanh with a relative error of up to 2⁻¹¹ and of either sign, like a GPU's `tanh.approx`."""
    return x.tanh() * (1 + 2.0**-11 * (97 * x.detach()).sin().nan_to_num())


def select_tanh(is_approximate: bool) -> Transform:
    return approximate_tanh if is_approximate else torch.tanh


def apply_linear(x: Tensor, weight: Tensor) -> Tensor:
    return x.float() @ weight.float().T


def apply_linear_in_tf32(x: Tensor, weight: Tensor) -> Tensor:
    return apply_linear(round_to_tf32(x), round_to_tf32(weight))


def apply_linear_split_k(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T` as four partial sums, added in reverse order."""
    partial_sums = [apply_linear(*pair) for pair in zip(x.chunk(4, -1), weight.chunk(4, -1), strict=True)]
    return sum(partial_sums[-2::-1], partial_sums[-1])
