"""Correct variants of the LSTM, and variants with one injected fault each."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from opstudy.core.family import Variants
from opstudy.core.tensors import Tensors
from opstudy.families import fault_helpers
from opstudy.families.fault_helpers import Cast, Linear, Transform, apply_fault, identity, select_tanh
from opstudy.families.lstm.case import LstmCase
from opstudy.families.lstm.runners import run_stepwise


def run_with_overrides(
    case: LstmCase,
    t: Tensors,
    gate_order: str = "ifgo",
    linear: Linear = fault_helpers.apply_linear,
    tanh: Transform = torch.tanh,
    round_c: Transform = identity,
    cast_h: Cast = Tensor.to,
    stale_step: int | None = None,
    first_gradient_step: int = 0,
) -> Sequence[Tensor]:
    """Run the LSTM in float32 arithmetic. Each keyword argument replaces one part of the correct cell.

    At `stale_step`, the last batch row reads the previous step's h. Steps before `first_gradient_step`
    contribute nothing to the gradient of w_hh.
    """
    fault_helpers.check_iteration_count(case.steps)
    dtype = t.x.dtype
    h_history: list[Tensor] = []

    def run_cell(projection: Tensor, h: Tensor, c: Tensor, w_hh: Tensor) -> tuple[Tensor, Tensor]:
        step = len(h_history)
        h_history.append(h)
        if step == stale_step:
            h = torch.cat([h[:-1], h_history[-2][-1:]])
        gates = projection + linear(h, w_hh if step >= first_gradient_step else w_hh.detach() + 0 * w_hh)
        i, f, g, o = (gates.chunk(4, -1)[gate_order.index(gate)] for gate in "ifgo")
        c = round_c(f.sigmoid() * c + i.sigmoid() * tanh(g))
        return cast_h(o.sigmoid() * tanh(c), dtype).float(), c

    return [output.to(dtype) for output in run_stepwise(case, t.map(Tensor.float), run_cell)]


def ignore_upstream_gradient(output_index: int, case: LstmCase, t: Tensors) -> Sequence[Tensor]:
    outputs = list(run_with_overrides(case, t))
    outputs[output_index] = apply_fault(outputs[output_index], gradient=torch.zeros_like)
    return outputs


def ignore_input(input_name: str, case: LstmCase, t: Tensors) -> Sequence[Tensor]:
    zeroed = t.map_named(lambda name, x: apply_fault(x, torch.zeros_like) if name == input_name else x)
    return run_with_overrides(case, zeroed)


CORRECT_VARIANTS: Variants = {
    "float32 arithmetic, h rounded": run_with_overrides,
    "every operation rounded": run_stepwise,
    "split-K matmuls": partial(run_with_overrides, linear=fault_helpers.apply_linear_split_k),
    "approximate tanh in 16 bits": lambda case, t: run_with_overrides(
        case, t, tanh=select_tanh(is_approximate=t.x.dtype.itemsize == 2)
    ),
}

FAULTS: Variants = {
    "gates i and f swapped": partial(run_with_overrides, gate_order="figo"),
    "gates in MIOpen's order (i, f, o, g)": partial(run_with_overrides, gate_order="ifog"),
    "h0 ignored": partial(ignore_input, "h0"),
    "c0 ignored": partial(ignore_input, "c0"),
    "bias ignored": partial(ignore_input, "bias"),
    "one row reads a stale h at one step": lambda case, t: run_with_overrides(
        case, t, stale_step=case.steps // 2 or None
    ),
    "last hidden unit omitted from the recurrent matmul": partial(
        run_with_overrides,
        linear=lambda h, w_hh: fault_helpers.apply_linear(fault_helpers.zero_last_column(h), w_hh),
    ),
    "matmuls in TF32": partial(run_with_overrides, linear=fault_helpers.apply_linear_in_tf32),
    "approximate tanh in float32": lambda case, t: run_with_overrides(
        case, t, tanh=select_tanh(is_approximate=t.x.dtype == torch.float32)
    ),
    "cell state stored in bfloat16": lambda case, t: run_with_overrides(
        case, t, round_c=identity if t.x.dtype == torch.bfloat16 else lambda c: c.bfloat16().float()
    ),
    "h truncated instead of rounded": partial(run_with_overrides, cast_h=fault_helpers.cast_toward_zero),
    "upstream gradient dh ignored": partial(ignore_upstream_gradient, 1),
    "upstream gradient dc ignored": partial(ignore_upstream_gradient, 2),
    "first step omitted from dw_hh": partial(run_with_overrides, first_gradient_step=1),
}
