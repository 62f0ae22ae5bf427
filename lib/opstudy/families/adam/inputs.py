"""The random inputs of an Adam case: the initial state, and the gradients of each step."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from opstudy.core.tensors import Draw, Tensors
from opstudy.families.adam.case import AdamCase

# A tensor list has at most this many probes of each kind, too few to affect timing or the error statistics.
MAX_PROBE_COUNT = 8
# The square of a gradient that is scaled by this factor is still a normal float32 number.
MIN_PROBE_SCALE = 2**-36


def draw_inputs(case: AdamCase, draw: Draw) -> Tensors:
    """Return the initial state. The parameters are small, since large ones would round the update away."""
    element_count = sum(case.sizes)
    params = draw.fill_vector(
        element_count, lambda count: draw.normal(count).mul_(draw_powers_of_two(draw, count, -8, 0))
    )
    scale_probes(case, params, "params")

    def draw_moment(name: str, sample: Callable[[int], Tensor]) -> list[Tensor]:
        flat = draw.fill_vector(element_count, sample) if case.start_step else torch.zeros_like(params)
        return unflatten_tensors(case, scale_probes(case, flat, name))

    step_device = draw.device if case.device_step else "cpu"
    t = Tensors(
        params=unflatten_tensors(case, params),
        grads=draw_gradients(case, draw),
        exp_avgs=draw_moment("exp_avgs", lambda count: draw.normal(count, scale=0.25)),
        exp_avg_sqs=draw_moment("exp_avg_sqs", lambda count: draw_powers_of_two(draw, count, -4, 2)),
        max_exp_avg_sqs=draw_moment("max_exp_avg_sqs", lambda count: draw_powers_of_two(draw, count, -3, 3)),
        step=torch.full((), case.start_step, dtype=torch.float32, device=step_device),
        grad_scale=None,
        found_inf=None,
        half_params=None,
    )
    if draw.dtype != "amp":
        return t
    return t.replace(
        grad_scale=case.grad_scale and torch.tensor(case.grad_scale, dtype=torch.float32, device=draw.device),
        found_inf=torch.zeros_like(t.step),
        half_params=unflatten_tensors(case, params.half()),
    )


def draw_step_inputs(case: AdamCase, draw: Draw, t: Tensors) -> Iterator[Tensors]:
    """Yield each step's gradients and found_inf. Two steps of three have smaller gradients, for amsgrad."""
    for step in range(1, case.steps + 1):
        step_inputs = Tensors(grads=draw_gradients(case, draw, 1 if step % 3 == 1 else 0.25))
        if t.found_inf is not None:
            step_inputs.found_inf = torch.full_like(t.found_inf, step in case.skipped_steps)
            if step in case.skipped_steps:
                step_inputs.grads[0].view(-1)[:1] = math.inf
        yield step_inputs


def draw_gradients(case: AdamCase, draw: Draw, factor: float = 1) -> list[Tensor]:
    is_amp = draw.dtype == "amp"
    # Every gradient saturates float16 far below this limit. Above it, the float32 samples could overflow.
    grad_scale = min(case.grad_scale, 2**64) if is_amp and case.grad_scale else 1
    exponent_range = (-20, -6) if case.data == "tiny" else (-4, 2)

    def sample(count: int) -> Tensor:
        magnitudes = draw_powers_of_two(draw, count, *exponent_range)
        if case.data == "tiny":
            magnitudes[::3] = 0
        return draw.normal(count, scale=factor * grad_scale).mul_(magnitudes).clamp_(-65504, 65504)

    flat = draw.fill_vector(sum(case.sizes), sample, torch.float16 if is_amp else None)
    return unflatten_tensors(case, scale_probes(case, flat, "grads"))


def scale_probes(case: AdamCase, flat: Tensor, name: str) -> Tensor:
    """Give the probe elements of the flattened input `name` their magnitudes, in place, and return `flat`.

    With usual hyperparameters, eps and weight_decay·p vanish beside gradients of order 1. So a few evenly
    spaced elements have other magnitudes:

    eps probe    p, g, m and √v are scaled by eps, which makes eps a large part of the denominator.
    zero probe   p, g, m and v are 0, so the update is 0/0 without eps, even if eps² underflows the dtype.
    decay probe  p is 1, and g and m are scaled by weight_decay, which makes the decay a large part of m.
    """
    # An odd period puts successive probes in different vector lanes.
    period = max(16, math.ceil(len(flat) / MAX_PROBE_COUNT)) | 1
    eps_probes, zero_probes, decay_probes = flat[1::period], flat[2::period], flat[3::period]
    is_squared = name in ("exp_avg_sqs", "max_exp_avg_sqs")
    if case.eps:
        eps_probes.mul_(min(max(case.eps, MIN_PROBE_SCALE), 1) ** (2 if is_squared else 1))
        zero_probes.zero_()
    if case.weight_decay and name == "params":
        decay_probes.fill_(1)
    elif case.weight_decay and not is_squared:
        decay_probes.mul_(min(max(case.weight_decay, MIN_PROBE_SCALE), 1))
    return flat


def draw_powers_of_two(draw: Draw, count: int, min_exponent: float, max_exponent: float) -> Tensor:
    return draw.uniform(count, low=min_exponent, high=max_exponent).exp2_()


def unflatten_tensors(case: AdamCase, flat: Tensor) -> list[Tensor]:
    return [part.view(shape) for part, shape in zip(flat.split(case.sizes), case.shapes, strict=True)]
