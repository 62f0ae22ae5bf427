"""The LSTM layer as a differentiable function."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opstudy.kernels.autograd import first_order_backward, resolve_operands
from opstudy.kernels.ops.lstm.plan import SIZE_ALIGNMENT, LstmPlan, get_lstm_plan


class LstmFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: LstmPlan, *operands: Any) -> tuple[Tensor, Tensor, Tensor]:
        outputs, history = plan.forward(*operands)
        x, h0, c0, w_ih, w_hh, bias = operands
        ctx.plan = plan
        # The backward pass does not read these, but `first_order_backward` links its results to them.
        dependencies = [tensor for tensor in (h0, c0, bias) if tensor is not None and tensor.requires_grad]
        ctx.save_for_backward(x, w_ih, w_hh, *history, *dependencies)
        return outputs

    @staticmethod
    @first_order_backward
    def backward(
        ctx: Any, saved_tensors: tuple[Tensor, ...], *gradients: Tensor
    ) -> tuple[Tensor | None, ...]:
        return None, *ctx.plan.backward(ctx.needs_input_grad[1:], *gradients, *saved_tensors[:6])


def lstm(
    x: Tensor, h0: Tensor, c0: Tensor, w_ih: Tensor | None, w_hh: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Run one unidirectional LSTM layer, with the gates in PyTorch's order: i, f, g, o.

    The tensors may have any strides. They share one device and one dtype: float32, float16 or bfloat16.
    Autocast and PyTorch's TF32 and reduced-precision settings have no effect.

    Args:
        x: The input sequence, [T, B, I].
        h0: The initial hidden state, [B, H].
        c0: The initial cell state, [B, H].
        w_ih: The input weights, [4H, I]. If None, `x` is [T, B, H] and is added to all four gates.
        w_hh: The recurrent weights, [4H, H].
        bias: [4H], or None. For the parameters of `nn.LSTM`, pass the sum of its two biases.

    Returns:
        The hidden state of every step, [T, B, H], and the final hidden and cell states, each [B, H].

    Raises:
        ValueError: A shape, dtype or device is invalid, or a size is zero.
        NotImplementedError: A tensor has a forward-mode tangent, or a gradient is differentiated again.
    """
    operands = resolve_operands(x, h0, c0, w_ih, w_hh, bias)
    plan = get_lstm_plan(
        *[None if tensor is None else (tensor.shape, tensor.dtype, tensor.device) for tensor in operands]
    )
    if plan.is_padded:
        operands = pad_operands(*operands)
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in operands):
        y, h, c = LstmFunction.apply(plan, *operands)
    else:
        y, h, c = plan.forward(*operands, saves_history=False)[0]
    if plan.is_padded:
        y, h, c = (output[..., : plan.unpadded_hidden].contiguous() for output in (y, h, c))
    return y, h, c


def pad_operands(
    x: Tensor, h0: Tensor, c0: Tensor, w_ih: Tensor | None, w_hh: Tensor, bias: Tensor | None
) -> tuple[Any, ...]:
    """Zero-pad I and H to multiples of `SIZE_ALIGNMENT`, because unaligned rows need scalar loads."""
    input_padding, hidden_padding = -x.shape[2] % SIZE_ALIGNMENT, -h0.shape[1] % SIZE_ALIGNMENT

    def pad_axes(tensor: Tensor, *amounts: int) -> Tensor:
        """Append `amounts` zeros to the axes, from the last axis backwards."""
        return F.pad(tensor, [side for amount in amounts for side in (0, amount)]) if any(amounts) else tensor

    def pad_gates(tensor: Tensor | None, *column_padding: int) -> Tensor | None:
        if tensor is None:
            return None
        return pad_axes(tensor.unflatten(0, (4, -1)), *column_padding, hidden_padding).flatten(0, 1)

    x, h0, c0 = pad_axes(x, input_padding), pad_axes(h0, hidden_padding), pad_axes(c0, hidden_padding)
    return x, h0, c0, pad_gates(w_ih, input_padding), pad_gates(w_hh, hidden_padding), pad_gates(bias)
