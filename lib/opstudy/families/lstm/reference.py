"""The LSTM in float64, with gates in the order i, f, g, o."""

import torch

from opstudy.core.noisy import MatmulAccumulator, Noisy
from opstudy.core.tensors import Tensors
from opstudy.families.batch_chunks import evaluate_in_chunks
from opstudy.families.lstm.case import LstmCase
from opstudy.families.lstm.scan import NoisyTensors, scan_sequences

BATCH_AXES = dict.fromkeys(("x", "y", "dx", "dy"), 1)
BATCH_AXES |= dict.fromkeys(("h0", "c0", "h", "c", "dh", "dc", "dh0", "dc0"), 0)


def unroll_steps(t: Tensors) -> NoisyTensors:
    """Return h, c and the four gates at every step."""

    def step_forward(state: NoisyTensors, inputs: NoisyTensors) -> tuple[NoisyTensors, NoisyTensors]:
        (h, c), (projection,) = state, inputs
        i, f, g, o = split_gates(projection + h @ t.w_hh.T)
        i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
        c = f * c + i * g
        return (o * c.tanh(), c), (i, f, g, o)

    projections = concat_gates([t.x] * 4) if t.w_ih is None else t.x @ t.w_ih.T
    return scan_sequences(
        step_forward, (t.h0, t.c0), [projections if t.bias is None else projections + t.bias]
    )


def compute_forward(t: Tensors) -> Tensors:
    y, cells, *_ = unroll_steps(t)
    return Tensors(y=y, h=y[-1], c=cells[-1])


def compute_train(t: Tensors) -> Tensors:
    """Return the outputs and all gradients. `da` is the gradient of the gates' pre-activations."""

    def step_backward(state: NoisyTensors, inputs: NoisyTensors) -> tuple[NoisyTensors, NoisyTensors]:
        (dh, dc), (dy, tanh_c, previous_c, i, f, g, o) = state, inputs
        dh = dh + dy
        dc = dc + dh * o * (1 - tanh_c * tanh_c)
        da_i, da_f = dc * g * i * (1 - i), dc * previous_c * f * (1 - f)
        da_g, da_o = dc * i * (1 - g * g), dh * tanh_c * o * (1 - o)
        da = concat_gates([da_i, da_f, da_g, da_o])
        return (da @ t.w_hh, dc * f), (da,)

    y, cells, *gates = unroll_steps(t)
    saved = [t.dy, cells.tanh(), shift_time(cells, t.c0), *gates]
    dh, dc, da = scan_sequences(step_backward, (t.dh, t.dc), [reverse_time(sequence) for sequence in saved])
    da, steps = reverse_time(da), y.shape[0]
    da_i, da_f, da_g, da_o = split_gates(da)
    return Tensors(
        y=y,
        h=y[-1],
        c=cells[-1],
        dx=(da_i + da_f) + (da_g + da_o) if t.w_ih is None else da @ t.w_ih,
        dh0=dh[-1],
        dc0=dc[-1],
        # A correct implementation may round these three running sums to the storage dtype at every step.
        dw_ih=None if t.w_ih is None else MatmulAccumulator(flatten_time(da).T, flatten_time(t.x), steps),
        dw_hh=MatmulAccumulator(flatten_time(da).T, flatten_time(shift_time(y, t.h0)), steps),
        dbias=None if t.bias is None else MatmulAccumulator.sum_columns(flatten_time(da), steps),
    )


def compute_reference(case: LstmCase, t: Tensors, phase: str) -> Tensors:
    formula = compute_forward if phase == "forward" else compute_train
    row_size = case.steps * max(4 * case.hidden, case.input_size)
    return evaluate_in_chunks(formula, t, BATCH_AXES, case.batch, row_size)


def split_gates(gates: Noisy) -> NoisyTensors:
    hidden = gates.shape[-1] // 4
    return [gates[..., gate * hidden : (gate + 1) * hidden] for gate in range(4)]


def concat_gates(gates: NoisyTensors) -> Noisy:
    return Noisy.join(lambda parts: torch.cat(parts, -1), gates)


def shift_time(sequence: Noisy, initial: Noisy) -> Noisy:
    """Return the previous step's value at every step, starting with `initial`."""
    return Noisy.join(torch.cat, [initial[None], sequence[:-1]])


def reverse_time(sequence: Noisy) -> Noisy:
    return sequence.moved(lambda x: x.flip(0))


def flatten_time(sequence: Noisy) -> Noisy:
    """Return `sequence` as a matrix with a row per step and batch element."""
    return sequence.moved(lambda x: x.flatten(0, 1))
