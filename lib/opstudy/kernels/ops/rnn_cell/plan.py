"""The launches of the RNN cell's forward and backward passes, planned once per set of shapes and strides."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import chain

import torch
from torch import Tensor
from triton import cdiv

from opstudy.kernels.launch import Launch
from opstudy.kernels.matmul.cublas import run_cublas_matmul
from opstudy.kernels.matmul.operands import Strides, TensorMeta, validate_dtype_and_device
from opstudy.kernels.matmul.plan import MatmulPlan
from opstudy.kernels.matmul.problem import MatmulProblem
from opstudy.kernels.matmul.tiling import choose_tiling
from opstudy.kernels.ops.rnn_cell.pointwise import ACTIVATION_CODES
from opstudy.kernels.ops.rnn_cell.small_kernels import (
    BLOCK_COLUMNS,
    BLOCK_UNITS,
    MAX_SMALL_SIZE,
    small_backward_kernel,
    small_forward_kernel,
)
from opstudy.kernels.ops.rnn_cell.tiled_kernels import (
    GRADIENT_BLOCK_UNITS,
    activation_backward_kernel,
    apply_biases_and_activation,
    tiled_forward_kernel,
)

# The values of BLOCK_BATCH for `small_backward_kernel`.
SMALL_BATCH_BLOCKS = (4, 16, 64)


def validate_arguments(activation: str, metas: tuple[TensorMeta, ...]) -> None:
    if activation not in ACTIVATION_CODES:
        raise ValueError(f"unknown activation {activation!r}; choose from {', '.join(ACTIVATION_CODES)}")
    validate_dtype_and_device(meta[2:] for meta in metas)
    x, h, w_ih, w_hh, *biases = shapes = [list(meta[0]) for meta in metas]
    if not (
        len(x) == len(h) == len(w_ih) == 2
        and [h[0], w_ih[1], w_hh] == [x[0], x[1], [w_ih[0], h[1]]]
        and all(bias in ([w_ih[0]], [x[0], w_ih[0]]) for bias in biases)
    ):
        raise ValueError(
            f"shapes {shapes} do not match x [B, I], h [B, S], w_ih [H, I], w_hh [H, S], biases [H] or [B, H]"
        )


def compute_weight_gradients_with_cublas(*tensors: Tensor) -> None:
    """`tensors` is da, x, dw_ih, da, h, dw_hh, as for a `MatmulPlan`."""
    for da, operand, out in (tensors[:3], tensors[3:]):
        run_cublas_matmul(da.T, operand, out)


class RnnCellPlan:
    """The launches for `metas`, which describe x, h, w_ih, w_hh, b_ih and b_hh.

    `da` is the gradient of the pre-activation, a contiguous [B, H] tensor.
    """

    def __init__(self, activation: str, *metas: TensorMeta) -> None:
        validate_arguments(activation, metas)
        self.shapes = [tuple(meta[0]) for meta in metas]
        # A bias of shape [H] is broadcast with a row stride of 0.
        strides = [(0, *meta[1])[-2:] for meta in metas]
        self.dtype, self.device = metas[0][2:]
        self.activation_code = ACTIVATION_CODES[activation]
        (batch, input_size), (_, state_size), (hidden, _) = self.shapes[:3]
        self.sizes, self.output_shape = (batch, input_size, state_size, hidden), (batch, hidden)
        self._backward_by_strides: dict[tuple[Strides, ...], Callable[..., None]] = {}
        self._run_forward = self._plan_forward(*strides)

    def forward(self, *operands: Tensor) -> Tensor:
        y = operands[0].new_empty(*self.output_shape)
        self._run_forward(*operands, y)
        return y

    def backward(self, dy: Tensor, *saved_tensors: Tensor) -> tuple[Tensor, ...]:
        """Return the gradients of the six operands. `saved_tensors` is y, x, h, w_ih and w_hh."""
        # A saved-tensor hook may return a tensor with other strides than it had in the forward pass.
        strides = tuple([tensor.stride() for tensor in (dy, *saved_tensors[1:])])
        if strides not in self._backward_by_strides:
            self._backward_by_strides[strides] = self._plan_backward(*strides)
        gradients = tuple([dy.new_empty(*shape) for shape in self.shapes])
        self._backward_by_strides[strides](dy, *saved_tensors, *gradients)
        return gradients

    def _can_use_small_kernels(self, strides: Sequence[Strides]) -> bool:
        has_32_bit_offsets = max(chain(*strides)) * 2 * MAX_SMALL_SIZE.value < 2**31
        is_small = self.sizes[0] <= SMALL_BATCH_BLOCKS[-1] and max(self.sizes) <= MAX_SMALL_SIZE.value
        return is_small and has_32_bit_offsets

    def _plan_forward(self, *strides: Strides) -> Callable[..., None]:
        batch, input_size, state_size, hidden = self.sizes
        if self._can_use_small_kernels(strides):
            arguments = (*chain(*strides), input_size, state_size, hidden, self.activation_code)
            return Launch(
                small_forward_kernel, (cdiv(hidden, BLOCK_UNITS.value), batch), *arguments, num_warps=1
            )
        # This computes yᵀ. The weights are operand A, for which tensor cores need a large M and accept
        # either memory order.
        problems = [
            MatmulProblem(hidden, batch, k, strides[2 + index], strides[index][::-1], is_column_major=True)
            for index, k in enumerate((input_size, state_size))
        ]
        tiling = choose_tiling(problems, self.dtype, self.device, is_summed=True)
        epilogue_arguments = (*strides[4], *strides[5], self.activation_code)
        if tiling.uses_split_k:
            plan = MatmulPlan(
                problems, self.dtype, self.device, tiling, apply_biases_and_activation, epilogue_arguments
            )
            return lambda x, h, w_ih, w_hh, b_ih, b_hh, y: plan(w_ih, x, y, w_hh, h, y, biases=(b_ih, b_hh))
        grid = (problems[0].count_tiles(tiling.block_m, tiling.block_n),)
        packed_problems = tuple(problem.pack_arguments() for problem in problems)
        return tiling.make_launch(tiled_forward_kernel, grid, packed_problems, epilogue_arguments)

    def _plan_activation_backward(self, *arguments: object) -> Launch:
        """The kernel is latency-bound, so it takes up to 256 rows at once, with few elements per thread."""
        batch, _, _, hidden = self.sizes
        block_batch = next((size for size in (16, 64, 128) if size >= batch), 256)
        grid = (cdiv(hidden, GRADIENT_BLOCK_UNITS.value),)
        arguments = (*arguments, batch, hidden, self.activation_code, block_batch)
        return Launch(activation_backward_kernel, grid, *arguments, num_warps=8 if block_batch <= 64 else 16)

    def _plan_backward(self, *strides: Strides) -> Callable[..., None]:
        """`strides` are those of dy, x, h, w_ih and w_hh."""
        batch, input_size, state_size, hidden = self.sizes
        is_bias_per_row = [len(shape) - 1 for shape in self.shapes[4:]]
        if self._can_use_small_kernels(strides):
            grid = (hidden + batch * cdiv(max(input_size, state_size), BLOCK_COLUMNS.value),)
            block_batch = next(size for size in SMALL_BATCH_BLOCKS if size >= batch)
            arguments = (*chain(*strides), *is_bias_per_row, *self.sizes, self.activation_code, block_batch)
            return Launch(small_backward_kernel, grid, *arguments)

        compute_da_and_bias_gradients = self._plan_activation_backward(strides[0], *is_bias_per_row)
        # dxᵀ = w_ihᵀ · daᵀ and dw_ih = daᵀ · x, and the same for h and w_hh.
        input_problems, weight_problems = [], []
        for size, x_strides, w_strides in zip(
            (input_size, state_size), strides[1:3], strides[3:], strict=True
        ):
            input_problems.append(
                MatmulProblem(size, batch, hidden, w_strides[::-1], (1, hidden), is_column_major=True)
            )
            weight_problems.append(MatmulProblem(hidden, size, batch, (1, hidden), x_strides))
        compute_input_gradients = MatmulPlan(input_problems, self.dtype, self.device)
        compute_weight_gradients: Callable[..., None]
        # cuBLAS is faster at storing large 16-bit outputs.
        if self.dtype.itemsize == 2 and batch >= 128 and hidden * min(input_size, state_size) >= 2**22:
            compute_weight_gradients = compute_weight_gradients_with_cublas
        else:
            compute_weight_gradients = MatmulPlan(weight_problems, self.dtype, self.device)

        def compute_gradients(*tensors: Tensor) -> None:
            dy, y, x, h, w_ih, w_hh, dx, dh, dw_ih, dw_hh, db_ih, db_hh = tensors
            da = torch.empty_like(y)
            compute_da_and_bias_gradients(dy, y, da, db_ih, db_hh)
            compute_input_gradients(w_ih, da, dx, w_hh, da, dh)
            compute_weight_gradients(da, x, dw_ih, da, h, dw_hh)

        return compute_gradients


get_rnn_cell_plan = lru_cache(maxsize=4096)(RnnCellPlan)
