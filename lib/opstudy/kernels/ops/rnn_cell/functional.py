"""The RNN cell as a differentiable function."""

from typing import Any

import torch
from torch import Tensor

from opstudy.kernels.autograd import first_order_backward, resolve_operands
from opstudy.kernels.ops.rnn_cell.plan import RnnCellPlan, get_rnn_cell_plan


class RnnCellFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: RnnCellPlan, *operands: Tensor) -> Tensor:
        y = plan.forward(*operands)
        ctx.plan = plan
        ctx.save_for_backward(y, *operands[:4])
        return y

    @staticmethod
    @first_order_backward
    def backward(ctx: Any, saved_tensors: tuple[Tensor, ...], dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.plan.backward(dy, *saved_tensors)


def rnn_cell(
    x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor, activation: str = "tanh"
) -> Tensor:
    """Compute activation(x·w_ihᵀ + b_ih + h·w_hhᵀ + b_hh), accumulated in float32 and rounded once.

    The tensors may have any strides. They share one device and one dtype: float32, float16 or bfloat16.
    Autocast and PyTorch's TF32 and reduced-precision settings have no effect.

    Args:
        x: The input, [B, I].
        h: The previous state, [B, S].
        w_ih: The input weights, [H, I].
        w_hh: The recurrent weights, [H, S].
        b_ih: The input bias, [H] or [B, H].
        b_hh: The recurrent bias, [H] or [B, H].
        activation: "tanh", "relu" or "identity".

    Returns:
        The next state, a contiguous [B, H] tensor.

    Raises:
        ValueError: A shape, dtype, device or `activation` is invalid.
        NotImplementedError: A tensor has a forward-mode tangent, or a gradient is differentiated again.
    """
    operands = resolve_operands(x, h, w_ih, w_hh, b_ih, b_hh)
    metas = [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in operands]
    plan = get_rnn_cell_plan(activation, *metas)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands):
        return RnnCellFunction.apply(plan, *operands)
    return plan.forward(*operands)
