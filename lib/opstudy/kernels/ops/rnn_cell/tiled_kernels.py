"""Kernels for cells of any size, built on the tiled matmul. All offsets have 64 bits."""

import triton
import triton.language as tl

from opstudy.kernels.matmul.kernels import compute_tile
from opstudy.kernels.matmul.problem import get_tile_origin, unpack_problem
from opstudy.kernels.ops.rnn_cell.pointwise import apply_activation, compute_preactivation_gradient, load_tile

# The hidden units per program of `activation_backward_kernel`.
GRADIENT_BLOCK_UNITS = tl.constexpr(16)


@triton.jit
def get_block_offsets(block_index: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    return tl.cast(block_index, tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)


# fmt: off
@triton.jit
def apply_biases_and_activation(
    accumulator: tl.tensor, units: tl.tensor, rows: tl.tensor, mask: tl.tensor,
    b_ih_ptr: tl.tensor, b_hh_ptr: tl.tensor, arguments: tl.tuple,
) -> tl.tensor:
    # fmt: on
    """The matmul epilogue that yields y. `arguments` holds two strides per bias, then the activation code."""
    b_ih = load_tile(b_ih_ptr, arguments[:2], rows, units, mask)
    b_hh = load_tile(b_hh_ptr, arguments[2:4], rows, units, mask)
    return apply_activation(accumulator + (b_ih + b_hh), arguments[4])


# fmt: off
@triton.jit
def tiled_forward_kernel(
    x_ptr: tl.tensor, h_ptr: tl.tensor, w_ih_ptr: tl.tensor, w_hh_ptr: tl.tensor,
    b_ih_ptr: tl.tensor, b_hh_ptr: tl.tensor, y_ptr: tl.tensor,
    problems: tl.tuple, epilogue_arguments: tl.tuple,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> None:
    # fmt: on
    """Compute one tile of yᵀ per program, without split-K. M is the hidden size and N is the batch.

    `problems` describes w_ih · xᵀ and w_hh · hᵀ.
    """
    hidden, batch, input_size, _, _, _ = unpack_problem(problems[0])
    state_size = unpack_problem(problems[1])[2]
    start_m, start_n = get_tile_origin(tl.program_id(0), hidden, batch, BLOCK_M, BLOCK_N)
    units, rows = start_m + tl.arange(0, BLOCK_M)[:, None], start_n + tl.arange(0, BLOCK_N)[None, :]
    total = compute_tile(w_ih_ptr, x_ptr, problems[0], units, rows, 0, input_size, BLOCK_K[0], PRECISION)
    total += compute_tile(w_hh_ptr, h_ptr, problems[1], units, rows, 0, state_size, BLOCK_K[1], PRECISION)
    mask = (rows < batch) & (units < hidden)
    y_ptrs = y_ptr + rows * hidden + units
    y = apply_biases_and_activation(total, units, rows, mask, b_ih_ptr, b_hh_ptr, epilogue_arguments)
    tl.store(y_ptrs, y, mask)


# fmt: off
@triton.jit(do_not_specialize=["is_b_ih_per_row", "is_b_hh_per_row", "batch", "activation"])
def activation_backward_kernel(
    dy_ptr: tl.tensor, y_ptr: tl.tensor, da_ptr: tl.tensor, db_ih_ptr: tl.tensor, db_hh_ptr: tl.tensor,
    dy_strides: tl.tuple, is_b_ih_per_row: tl.tensor, is_b_hh_per_row: tl.tensor,
    batch: tl.tensor, hidden: tl.tensor, activation: tl.tensor, BLOCK_BATCH: tl.constexpr,
) -> None:
    # fmt: on
    """Compute da and the bias gradients. A program covers all rows of its units, so it needs no atomics."""
    units = get_block_offsets(tl.program_id(0), GRADIENT_BLOCK_UNITS)[None, :]
    accumulator = tl.zeros((BLOCK_BATCH, GRADIENT_BLOCK_UNITS), tl.float32)
    for block_index in range(tl.cdiv(batch, BLOCK_BATCH)):
        rows = get_block_offsets(block_index, BLOCK_BATCH)[:, None]
        offsets, mask = rows * hidden + units, (rows < batch) & (units < hidden)
        da = compute_preactivation_gradient(dy_ptr, dy_strides, y_ptr, hidden, rows, units, mask, activation)
        accumulator += da
        tl.store(da_ptr + offsets, da, mask)
        tl.store(db_ih_ptr + offsets, da, mask & (is_b_ih_per_row != 0))
        tl.store(db_hh_ptr + offsets, da, mask & (is_b_hh_per_row != 0))
    db = tl.sum(accumulator, 0, keep_dims=True)
    tl.store(db_ih_ptr + units, db, (units < hidden) & (is_b_ih_per_row == 0))
    tl.store(db_hh_ptr + units, db, (units < hidden) & (is_b_hh_per_row == 0))
