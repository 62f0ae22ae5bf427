"""Kernels for small, latency-bound cells. They have no loops, and issue all loads at once.

When Triton does not know the strides, it maps consecutive threads to a tile's first axis. So the first axis
of each tile is the one that is usually contiguous in memory. Outputs are contiguous.
"""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from opstudy.kernels.ops.rnn_cell.pointwise import apply_activation, compute_preactivation_gradient, load_tile

# The limit on `input_size`, `state_size` and `hidden`.
MAX_SMALL_SIZE = tl.constexpr(128)
# The hidden units per forward program, and the columns of dx and dh per backward program.
BLOCK_UNITS, BLOCK_COLUMNS = tl.constexpr(2), tl.constexpr(8)


def make_unspecialized_kernel(kernel: Callable[..., None]) -> Any:
    """Apply `triton.jit` without specialization on lowercase parameters, so that all shapes share a binary.

    Triton always specializes on the elements of a tuple, so each stride is a separate parameter.
    """
    names = [name for name in inspect.signature(kernel).parameters if name.islower()]
    return triton.jit(kernel, do_not_specialize=names, do_not_specialize_on_alignment=names)


# fmt: off
@make_unspecialized_kernel
def small_forward_kernel(
    x_ptr: tl.tensor, h_ptr: tl.tensor, w_ih_ptr: tl.tensor, w_hh_ptr: tl.tensor,
    b_ih_ptr: tl.tensor, b_hh_ptr: tl.tensor, y_ptr: tl.tensor,
    x_stride0: tl.tensor, x_stride1: tl.tensor, h_stride0: tl.tensor, h_stride1: tl.tensor,
    w_ih_stride0: tl.tensor, w_ih_stride1: tl.tensor, w_hh_stride0: tl.tensor, w_hh_stride1: tl.tensor,
    b_ih_stride0: tl.tensor, b_ih_stride1: tl.tensor, b_hh_stride0: tl.tensor, b_hh_stride1: tl.tensor,
    input_size: tl.tensor, state_size: tl.tensor, hidden: tl.tensor, activation: tl.tensor,
) -> None:
    # fmt: on
    """Compute `BLOCK_UNITS` elements of one row of y per program. The grid is (unit blocks, batch)."""
    w_ih_strides, w_hh_strides = (w_ih_stride0, w_ih_stride1), (w_hh_stride0, w_hh_stride1)
    row, units = tl.program_id(1), tl.program_id(0) * BLOCK_UNITS + tl.arange(0, BLOCK_UNITS)[None, :]
    offsets_k, unit_mask = tl.arange(0, MAX_SMALL_SIZE)[:, None], units < hidden
    bias = load_tile(b_ih_ptr, (b_ih_stride0, b_ih_stride1), row, units, unit_mask)
    bias += load_tile(b_hh_ptr, (b_hh_stride0, b_hh_stride1), row, units, unit_mask)
    x = load_tile(x_ptr, (x_stride0, x_stride1), row, offsets_k, offsets_k < input_size)
    h = load_tile(h_ptr, (h_stride0, h_stride1), row, offsets_k, offsets_k < state_size)
    products = x * load_tile(w_ih_ptr, w_ih_strides, units, offsets_k, unit_mask & (offsets_k < input_size))
    products += h * load_tile(w_hh_ptr, w_hh_strides, units, offsets_k, unit_mask & (offsets_k < state_size))
    preactivation = tl.sum(products, 0, keep_dims=True) + bias
    tl.store(y_ptr + row * hidden + units, apply_activation(preactivation, activation), unit_mask)


# fmt: off
@triton.jit
def store_bias_gradient(
    db_ptr: tl.tensor, is_per_row: tl.tensor, da: tl.tensor, offsets: tl.tensor, mask: tl.tensor,
    unit: tl.tensor,
) -> None:
    # fmt: on
    if is_per_row:
        tl.store(db_ptr + offsets, da, mask)
    else:
        tl.store(db_ptr + unit, tl.sum(da))


# fmt: off
@make_unspecialized_kernel
def small_backward_kernel(
    dy_ptr: tl.tensor, y_ptr: tl.tensor, x_ptr: tl.tensor, h_ptr: tl.tensor,
    w_ih_ptr: tl.tensor, w_hh_ptr: tl.tensor, dx_ptr: tl.tensor, dh_ptr: tl.tensor,
    dw_ih_ptr: tl.tensor, dw_hh_ptr: tl.tensor, db_ih_ptr: tl.tensor, db_hh_ptr: tl.tensor,
    dy_stride0: tl.tensor, dy_stride1: tl.tensor,
    x_stride0: tl.tensor, x_stride1: tl.tensor, h_stride0: tl.tensor, h_stride1: tl.tensor,
    w_ih_stride0: tl.tensor, w_ih_stride1: tl.tensor, w_hh_stride0: tl.tensor, w_hh_stride1: tl.tensor,
    is_b_ih_per_row: tl.tensor, is_b_hh_per_row: tl.tensor,
    batch: tl.tensor, input_size: tl.tensor, state_size: tl.tensor, hidden: tl.tensor, activation: tl.tensor,
    BLOCK_BATCH: tl.constexpr,
) -> None:
    # fmt: on
    """Compute all six gradients. Programs recompute the part of da that they need, so none synchronizes.

    Each of the first `hidden` programs computes the weight and bias gradients of one unit. Each later
    program computes `BLOCK_COLUMNS` columns of one row of dx and dh.
    """
    pid, dy_strides = tl.program_id(0), (dy_stride0, dy_stride1)
    w_ih_strides, w_hh_strides = (w_ih_stride0, w_ih_stride1), (w_hh_stride0, w_hh_stride1)
    if pid < hidden:
        unit, rows, features = pid, tl.arange(0, BLOCK_BATCH)[None, :], tl.arange(0, MAX_SMALL_SIZE)[:, None]
        row_mask = rows < batch
        da = compute_preactivation_gradient(
            dy_ptr, dy_strides, y_ptr, hidden, rows, unit, row_mask, activation
        )
        x = load_tile(x_ptr, (x_stride0, x_stride1), rows, features, row_mask & (features < input_size))
        h = load_tile(h_ptr, (h_stride0, h_stride1), rows, features, row_mask & (features < state_size))
        dw_ih_ptrs = dw_ih_ptr + unit * input_size + features
        tl.store(dw_ih_ptrs, tl.sum(da * x, 1, keep_dims=True), features < input_size)
        dw_hh_ptrs = dw_hh_ptr + unit * state_size + features
        tl.store(dw_hh_ptrs, tl.sum(da * h, 1, keep_dims=True), features < state_size)
        store_bias_gradient(db_ih_ptr, is_b_ih_per_row, da, rows * hidden + unit, row_mask, unit)
        store_bias_gradient(db_hh_ptr, is_b_hh_per_row, da, rows * hidden + unit, row_mask, unit)
    else:
        row, units = (pid - hidden) % batch, tl.arange(0, MAX_SMALL_SIZE)[None, :]
        columns = (pid - hidden) // batch * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[:, None]
        unit_mask = units < hidden
        da_row = compute_preactivation_gradient(
            dy_ptr, dy_strides, y_ptr, hidden, row, units, unit_mask, activation
        )
        w_ih = load_tile(w_ih_ptr, w_ih_strides, units, columns, unit_mask & (columns < input_size))
        w_hh = load_tile(w_hh_ptr, w_hh_strides, units, columns, unit_mask & (columns < state_size))
        dx_ptrs = dx_ptr + row * input_size + columns
        tl.store(dx_ptrs, tl.sum(da_row * w_ih, 1, keep_dims=True), columns < input_size)
        dh_ptrs = dh_ptr + row * state_size + columns
        tl.store(dh_ptrs, tl.sum(da_row * w_hh, 1, keep_dims=True), columns < state_size)
