"""Guards between PyTorch's autograd and kernels that read raw memory.

A kernel receives only addresses. It sees neither a forward-mode tangent nor the flag of a lazily negated
view, and autograd cannot differentiate it. Lazy conjugation needs no guard, as all operators reject complex
dtypes. Most calls are bound by launch overhead, so a guard costs one flag test per ordinary tensor.
"""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad


def reject_tangents(tensors: Iterable[Tensor | None]) -> None:
    """Raise NotImplementedError if one of `tensors` has a forward-mode tangent."""
    # The level is negative outside `dual_level` and `torch.func.jvp`.
    if forward_ad._current_level >= 0 and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        raise NotImplementedError(
            "opstudy.kernels does not support forward-mode differentiation, but a tensor has a tangent; "
            "use reverse mode or PyTorch's operator"
        )


def resolve_operands(*tensors: Any) -> tuple[Any, ...]:
    """Return `tensors`, with each lazily negated view replaced by a differentiable copy. None stays None.

    Call it before planning, because a copy may have other strides. Raises NotImplementedError if a tensor has
    a forward-mode tangent.
    """
    reject_tangents(tensors)
    for tensor in tensors:
        if tensor is not None and tensor.is_neg():
            return tuple(None if view is None else view.resolve_neg() for view in tensors)
    return tensors


def resolve_gradients(*gradients: Tensor) -> tuple[Tensor, ...]:
    """Apply `resolve_operands` to upstream `gradients`, and allocate those that are zeros without storage.

    Autograd produces such a `ZeroTensor` as the gradient of `torch.sgn`, for example.
    """
    if any(map(Tensor._is_zerotensor, gradients)):
        gradients = tuple(gradient.clone() for gradient in gradients)
    return resolve_operands(*gradients)


class NonDifferentiableBackward(torch.autograd.Function):
    """Runs a backward pass as a graph node that depends on `dependencies` and raises if differentiated."""

    @staticmethod
    def forward(ctx: Any, run_backward: Callable[[], Any], *dependencies: Tensor | None) -> Any:
        return run_backward()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise NotImplementedError(
            "cannot differentiate twice: this operator of opstudy.kernels has no second derivative; "
            "use PyTorch's operator"
        )


def first_order_backward(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate `backward(ctx, saved_tensors, *gradients)` of a function that has no second derivative.

    The upstream gradients pass through `resolve_gradients`. Under `create_graph=True`, differentiating the
    results raises NotImplementedError. For that, the forward pass must save an output, or every input that
    the results depend on. `backward` must not read `ctx.saved_tensors`: checkpointing unpacks them only once.

    PyTorch's `once_differentiable` is not enough. It ignores the saved tensors, and its error node is not
    connected to the inputs, so `torch.autograd.grad` skips the node and omits the term.
    """

    @wraps(backward)
    def run_guarded_backward(ctx: Any, *gradients: Tensor) -> Any:
        saved_tensors, gradients = ctx.saved_tensors, resolve_gradients(*gradients)
        if not torch.is_grad_enabled():
            return backward(ctx, saved_tensors, *gradients)
        return NonDifferentiableBackward.apply(
            lambda: backward(ctx, saved_tensors, *gradients), *saved_tensors, *gradients
        )

    return run_guarded_backward
