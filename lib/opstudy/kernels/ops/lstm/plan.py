"""The launches of an LSTM layer's forward and backward passes, planned once per set of shapes.

The recurrence computes only what depends on the previous step. The input projection and the gradients of x
and the weights are each one large matmul.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from opstudy.kernels.matmul import matmul
from opstudy.kernels.matmul.operands import validate_dtype_and_device
from opstudy.kernels.matmul.plan import MatmulPlan
from opstudy.kernels.matmul.problem import MatmulProblem
from opstudy.kernels.matmul.tiling import MAX_16_BIT_K
from opstudy.kernels.ops.lstm.kernels import lstm_backward_kernel, lstm_forward_kernel
from opstudy.kernels.ops.lstm.recurrence import Recurrence
from opstudy.kernels.ops.lstm.tiling import StepProblem

# The input and hidden sizes are padded to multiples of this.
SIZE_ALIGNMENT = 16


def validate_operands(metas: tuple[Any, ...]) -> list[list[int]]:
    """Return the shapes in `metas`, the arguments of `LstmPlan`, or raise ValueError."""
    validate_dtype_and_device(meta[1:] for meta in metas if meta)
    shapes = [meta and list(meta[0]) for meta in metas]
    x, h0, c0, w_ih, w_hh, bias = shapes
    if not (
        len(x) == 3
        and len(h0) == 2
        and [h0[0], c0, w_hh] == [x[1], h0, [4 * h0[1], h0[1]]]
        and (x[2] == h0[1] if w_ih is None else w_ih == [4 * h0[1], x[2]])
        and bias in (None, [4 * h0[1]])
    ):
        raise ValueError(
            f"shapes {shapes} do not match x [T, B, I], h0 and c0 [B, H], w_ih [4H, I] (or None if I = H), "
            "w_hh [4H, H] and bias [4H] or None"
        )
    if 0 in x + h0:
        raise ValueError(f"x has shape {x} and h0 has shape {h0}, but no size may be zero")
    return shapes


def to_aligned(tensor: Tensor) -> Tensor:
    """Return `tensor` if it is contiguous and 16-byte aligned, or else a copy that is."""
    is_aligned = tensor.is_contiguous() and not tensor.data_ptr() % 16
    return tensor if is_aligned else tensor.clone(memory_format=torch.contiguous_format)


def sum_axis(tensor: Tensor, axis: int) -> Tensor:
    """Sum in the tensor's dtype. An explicit dtype disables autocast."""
    return tensor.sum(axis, dtype=tensor.dtype)


class LstmPlan:
    """The launches for `metas`: the (shape, dtype, device), or None, of x, h0, c0, w_ih, w_hh and bias.

    The shapes are unpadded, but the methods take padded tensors.
    """

    def __init__(self, *metas: Any) -> None:
        (self.steps, self.batch, input_size), (_, unpadded_hidden), _, w_ih, _, bias = validate_operands(
            metas
        )
        self.dtype, self.device = metas[0][1:]
        self.unpadded_hidden = unpadded_hidden
        self.hidden = hidden = unpadded_hidden + -unpadded_hidden % SIZE_ALIGNMENT
        self.input_size = input_size + -input_size % SIZE_ALIGNMENT
        self.is_padded = hidden > unpadded_hidden or self.input_size > input_size
        # The row and gate strides of the input projection. Without w_ih, all four gates read x.
        projection_strides = (hidden, 0) if w_ih is None else (4 * hidden, hidden)
        problem = StepProblem(4 * hidden, hidden, self.batch, self.dtype, self.device)
        arguments = (hidden, unpadded_hidden, *projection_strides, int(bias is not None))
        self._forward_recurrence = Recurrence(
            lstm_forward_kernel, problem, self.steps, self.steps + 1, *arguments
        )

    @cached_property
    def _backward_recurrence(self) -> Recurrence:
        problem = StepProblem(self.hidden, 4 * self.hidden, self.batch, self.dtype, self.device)
        return Recurrence(
            lstm_backward_kernel, problem, self.steps, self.steps, self.hidden, self.unpadded_hidden
        )

    @cached_property
    def _fused_weight_gradients(self) -> MatmulPlan | None:
        """One launch for dw_ih and dw_hh, if separate ones would underfill the device or be launch-bound."""
        m, k = 4 * self.hidden, self.steps * self.batch
        output_size = m * (self.input_size + self.hidden)
        if 2 * k > MAX_16_BIT_K or output_size > (2**23 if k <= 2**10 else 2**21):
            return None
        problems = [MatmulProblem(m, n, k, (1, m), (n, 1)) for n in (self.input_size, self.hidden)]
        return MatmulPlan(problems, self.dtype, self.device)

    def forward(
        self,
        x: Tensor,
        h0: Tensor,
        c0: Tensor,
        w_ih: Tensor | None,
        w_hh: Tensor,
        bias: Tensor | None,
        *,
        saves_history: bool = True,
    ) -> tuple[tuple[Tensor, Tensor, Tensor], tuple[Tensor, ...]]:
        """Return (y, h, c) and (h_history, c_history, gates). The last two are valid if `saves_history`."""
        steps, state_shape = self.steps, (self.batch, self.hidden)
        projection = to_aligned(x) if w_ih is None else matmul(x.flatten(0, 1), w_ih.T)
        h, c, w_hh = x.new_empty(state_shape), x.new_empty(state_shape), to_aligned(w_hh)
        # A tensor that the kernel does not access is replaced by any other, which avoids a recompilation.
        c_history = x.new_empty((steps + 1, *state_shape)) if saves_history else c
        bias = w_hh if bias is None else to_aligned(bias)
        # The gates overwrite the projection, unless that is the caller's x.
        gates = x.new_empty((steps, 4, *state_shape)) if saves_history and w_ih is None else projection
        h_history = self._forward_recurrence(
            w_hh, projection, bias, to_aligned(h0), to_aligned(c0), h, c, c_history, gates, int(saves_history)
        )
        return (h_history[1 : steps + 1], h, c), (h_history, c_history, gates)

    def backward(self, needs_grad: Sequence[bool], *tensors: Any) -> tuple[Tensor | None, ...]:
        """Return the gradients of x, h0, c0, w_ih, w_hh and bias. One that is not needed may be None."""
        dy, dh, dc, x, w_ih, w_hh, h_history, c_history, gates = tensors
        needs_dx, _, _, needs_dw_ih, needs_dw_hh, needs_dbias = needs_grad
        dh0, dc0 = dh.new_empty(dh.shape), dc.new_empty(dc.shape)
        inputs = map(to_aligned, (w_hh, dy, dh, dc, gates, c_history))
        da = self._flatten_steps(self._backward_recurrence(*inputs, dh0, dc0))
        dx = dw_ih = dw_hh = None
        if needs_dx:
            dx = (sum_axis(da.view(-1, 4, self.hidden), 1) if w_ih is None else matmul(da, w_ih)).view_as(x)
        if needs_dw_ih and needs_dw_hh and self._fused_weight_gradients:
            dw_ih, dw_hh = da.new_empty(w_ih.shape), da.new_empty(w_hh.shape)
            self._fused_weight_gradients(da, to_aligned(x), dw_ih, da, to_aligned(h_history), dw_hh)
        else:
            dw_ih = matmul(da.T, x.flatten(0, 1)) if needs_dw_ih else None
            dw_hh = matmul(da.T, self._flatten_steps(to_aligned(h_history))) if needs_dw_hh else None
        return dx, dh0, dc0, dw_ih, dw_hh, sum_axis(da, 0) if needs_dbias else None

    def _flatten_steps(self, exchange: Tensor) -> Tensor:
        """Return `exchange[:steps].flatten(0, 1)` as a single view, since each view costs microseconds."""
        row_size = exchange.shape[2]
        return exchange.as_strided((self.steps * self.batch, row_size), (row_size, 1))


get_lstm_plan = lru_cache(maxsize=4096)(LstmPlan)
