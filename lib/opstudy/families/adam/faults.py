"""Correct variants of Adam, and variants with one injected fault each."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from opstudy.core.family import Variants
from opstudy.core.tensors import Tensors
from opstudy.families.adam.case import AdamCase
from opstudy.families.adam.reference import select_parameter
from opstudy.families.fault_helpers import Cast, Transform, cast_toward_zero, check_iteration_count, identity


def compute_denominator(v: Tensor, correction: float, eps: float) -> Tensor:
    return v.sqrt() / math.sqrt(correction) + eps


def run_with_overrides(
    case: AdamCase,
    t: Tensors,
    denominator: Callable[[Tensor, float, float], Tensor] = compute_denominator,
    bias_correction: Callable[[float, float], float] = lambda beta, step: 1 - beta**step,
    decays_first: bool = True,
    cast_state: Cast = Tensor.to,
    cast_half_params: Cast = Tensor.to,
    select_elements: Transform = identity,
) -> None:
    """Take one step in float32 arithmetic. Each keyword argument replaces one part of the correct step."""
    check_iteration_count(len(t.params))
    if t.found_inf is not None and t.found_inf:
        return
    (beta1, beta2), step = case.betas, t.step.add_(1).item()
    decay_factor = 1 - case.lr * case.weight_decay if case.decoupled else 1
    coupled_decay = 0 if case.decoupled else case.weight_decay
    for index in range(len(t.params)):
        stored = select_parameter(t, index).map_named(
            lambda name, x: select_elements(x) if name in case.operands else x
        )
        old = stored.map(Tensor.float)
        g = old.grads / (1 if t.grad_scale is None else t.grad_scale) * (-1 if case.maximize else 1)
        g = g + coupled_decay * old.params
        m, v = beta1 * old.exp_avgs + (1 - beta1) * g, beta2 * old.exp_avg_sqs + (1 - beta2) * g * g
        v_max = old.max_exp_avg_sqs.maximum(v) if case.amsgrad else old.max_exp_avg_sqs
        step_size = case.lr / bias_correction(beta1, step)
        update = (
            step_size * m / denominator(v_max if case.amsgrad else v, bias_correction(beta2, step), case.eps)
        )
        p = old.params * decay_factor - update if decays_first else (old.params - update) * decay_factor
        for name, value in {"params": p, "exp_avgs": m, "exp_avg_sqs": v, "max_exp_avg_sqs": v_max}.items():
            vars(stored)[name].copy_(cast_state(value, stored.params.dtype))
        if t.half_params is not None:
            stored.half_params.copy_(cast_half_params(p, torch.float16))


def override_fields(**fields: object) -> Callable[[AdamCase, Tensors], None]:
    """Return a runner that uses `fields` in place of the case's values."""
    return lambda case, t: run_with_overrides(case.copy_with(**fields), t)


def count_skipped_steps(case: AdamCase, t: Tensors) -> None:
    run_with_overrides(case, t)
    t.step += 0 if t.found_inf is None else t.found_inf


def skip_tail(case: AdamCase, t: Tensors) -> None:
    """Update only complete vectors of 4 elements. Views are updated in full, as by a scalar fallback."""

    def drop_tail(x: Tensor) -> Tensor:
        return x.view(-1)[: x.numel() // 4 * 4]

    run_with_overrides(case, t, select_elements=drop_tail if case.view == "dense" else identity)


CORRECT_VARIANTS: Variants = {
    "float32 arithmetic, rounded once": run_with_overrides,
    "bias correction under the square root": partial(
        run_with_overrides, denominator=lambda v, correction, eps: (v / correction).sqrt() + eps
    ),
    "powers of beta computed in float32": partial(
        run_with_overrides, bias_correction=lambda beta, step: (1 - torch.tensor(beta) ** step).item()
    ),
}

FAULTS: Variants = {
    "bias correction omitted": partial(run_with_overrides, bias_correction=lambda beta, step: 1),
    "bias correction uses step + 1": partial(
        run_with_overrides, bias_correction=lambda beta, step: 1 - beta ** (step + 1)
    ),
    "eps omitted": override_fields(eps=0),
    "eps under the square root": partial(
        run_with_overrides, denominator=lambda v, correction, eps: (v / correction + eps).sqrt()
    ),
    "eps added before bias correction": partial(
        run_with_overrides, denominator=lambda v, correction, eps: (v.sqrt() + eps) / correction**0.5
    ),
    "weight decay omitted": override_fields(weight_decay=0),
    "coupled and decoupled weight decay swapped": lambda case, t: run_with_overrides(
        case.copy_with(decoupled=not case.decoupled), t
    ),
    "weight decay applied after the update": partial(run_with_overrides, decays_first=False),
    "amsgrad ignored": override_fields(amsgrad=False),
    "maximize ignored": override_fields(maximize=False),
    "grad_scale ignored": lambda case, t: run_with_overrides(case, t.replace(grad_scale=None)),
    "found_inf ignored": lambda case, t: run_with_overrides(case, t.replace(found_inf=None)),
    "step incremented on a skipped step": count_skipped_steps,
    "state truncated instead of rounded": partial(run_with_overrides, cast_state=cast_toward_zero),
    "half_params truncated instead of rounded": partial(
        run_with_overrides, cast_half_params=cast_toward_zero
    ),
    "tail after the last complete vector skipped": skip_tail,
}
