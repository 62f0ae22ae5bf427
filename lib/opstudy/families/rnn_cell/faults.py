"""Correct variants of the RNN cell, and variants with one injected fault each."""

from functools import partial

import torch
from torch import Tensor

from opstudy.core.family import Variants
from opstudy.core.tensors import Tensors
from opstudy.families import fault_helpers
from opstudy.families.fault_helpers import Cast, Linear, Transform, apply_fault, apply_linear, select_tanh
from opstudy.families.rnn_cell.case import CellCase
from opstudy.families.rnn_cell.runners import run_torch


def run_with_overrides(
    case: CellCase,
    t: Tensors,
    linear: Linear = apply_linear,
    tanh: Transform = torch.tanh,
    relu: Transform = torch.relu,
    cast_y: Cast = Tensor.to,
) -> Tensor:
    """Run the cell in float32 arithmetic. Each keyword argument replaces one part of the correct cell."""
    activation = {"tanh": tanh, "relu": relu, "identity": fault_helpers.identity}[case.activation]
    pre_activation = linear(t.x, t.w_ih) + linear(t.h, t.w_hh) + t.b_ih.float() + t.b_hh.float()
    return cast_y(activation(pre_activation), t.x.dtype)


def apply_linear_with_16_bit_accumulator(x: Tensor, weight: Tensor) -> Tensor:
    fault_helpers.check_iteration_count(x.shape[-1] // 4)
    accumulator = x.new_zeros((), dtype=torch.float32)
    for pair in zip(x.split(4, -1), weight.split(4, -1), strict=True):
        accumulator = fault_helpers.round_to_16_bits(accumulator + apply_linear(*pair), x.dtype)
    return accumulator


def apply_linear_detaching_last_row(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T`, in which the last row of `x` contributes no gradient to `weight`."""
    return torch.cat([apply_linear(x[:-1], weight), apply_linear(x[-1:], weight.detach())])


CORRECT_VARIANTS: Variants = {
    "float32 arithmetic, rounded once": run_with_overrides,
    "every operation rounded": run_torch,
    "split-K matmuls": partial(run_with_overrides, linear=fault_helpers.apply_linear_split_k),
    "approximate tanh in 16 bits": lambda case, t: run_with_overrides(
        case, t, tanh=select_tanh(is_approximate=t.x.dtype.itemsize == 2)
    ),
}

FAULTS: Variants = {
    "b_hh ignored": lambda case, t: run_with_overrides(
        case, t.replace(b_hh=apply_fault(t.b_hh, torch.zeros_like))
    ),
    "first row of b_ih broadcast to every row": lambda case, t: run_with_overrides(
        case, t.replace(b_ih=t.b_ih[0] if case.bias == "batch" else t.b_ih)
    ),
    "last input feature omitted": lambda case, t: run_with_overrides(
        case, t.replace(x=fault_helpers.zero_last_column(t.x))
    ),
    "matmuls in TF32": partial(run_with_overrides, linear=fault_helpers.apply_linear_in_tf32),
    "sums accumulated in 16 bits": partial(run_with_overrides, linear=apply_linear_with_16_bit_accumulator),
    "y truncated instead of rounded": partial(run_with_overrides, cast_y=fault_helpers.cast_toward_zero),
    "subnormal outputs flushed to zero": lambda case, t: fault_helpers.flush_subnormals(
        run_with_overrides(case, t)
    ),
    "approximate tanh in float32": lambda case, t: run_with_overrides(
        case, t, tanh=select_tanh(is_approximate=t.x.dtype == torch.float32)
    ),
    "relu gradient not masked": partial(run_with_overrides, relu=lambda a: apply_fault(a, torch.relu)),
    "last row omitted from the weight gradients": partial(
        run_with_overrides, linear=apply_linear_detaching_last_row
    ),
    "bias gradient averaged instead of summed": lambda case, t: run_with_overrides(
        case, t.replace(b_ih=apply_fault(t.b_ih, gradient=lambda db: db / case.batch))
    ),
}
