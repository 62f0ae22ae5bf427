"""The pointwise functions that the RNN cell's kernels share: loads, activations and their gradients."""

import triton
import triton.language as tl

# The activation is a run-time argument, so that changing it needs no compilation. The codes avoid 0 and 1,
# on which Triton specializes.
ACTIVATION_CODES = {"tanh": 2, "relu": 3, "identity": 4}
TANH, RELU = tl.constexpr(ACTIVATION_CODES["tanh"]), tl.constexpr(ACTIVATION_CODES["relu"])


@triton.jit
def load_tile(
    matrix_ptr: tl.tensor, strides: tl.tuple, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Return matrix[rows, columns] in float32, with zeros outside `mask`."""
    return tl.load(matrix_ptr + rows * strides[0] + columns * strides[1], mask, other=0).to(tl.float32)


@triton.jit
def compute_accurate_tanh(x: tl.tensor) -> tl.tensor:
    """Return tanh(x) to float32 accuracy, unlike `tanh.approx`. Near 0 a series avoids cancellation."""
    square, exponential = x * x, tl.exp(-2 * tl.abs(x))
    series = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    magnitude = (1 - exponential) / (1 + exponential)
    return tl.where(square < 1 / 16, x * series, tl.where(x < 0, -magnitude, magnitude))


@triton.jit
def apply_activation(x: tl.tensor, activation: tl.tensor) -> tl.tensor:
    if activation == TANH:
        x = compute_accurate_tanh(x)
    # Unlike `tl.maximum`, this propagates NaN.
    return tl.where((activation == RELU) & (x <= 0), 0.0, x)


@triton.jit
def compute_preactivation_gradient(
    dy_ptr: tl.tensor,
    dy_strides: tl.tuple,
    y_ptr: tl.tensor,
    hidden: tl.tensor,
    rows: tl.tensor,
    units: tl.tensor,
    mask: tl.tensor,
    activation: tl.tensor,
) -> tl.tensor:
    """Return da[rows, units], with zeros outside `mask`. y is contiguous."""
    dy, y = load_tile(dy_ptr, dy_strides, rows, units, mask), load_tile(y_ptr, (hidden, 1), rows, units, mask)
    da = tl.where(activation == TANH, dy * (1 - y * y), dy)
    return tl.where((activation == RELU) & (y <= 0), 0.0, da)
