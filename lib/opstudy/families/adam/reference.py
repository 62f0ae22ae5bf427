"""One step of Adam in float64."""

from collections.abc import Iterator

import torch

from opstudy.core.noisy import Noisy
from opstudy.core.tensors import CHUNK_SIZE, Tensors, format_chunk, iter_chunks
from opstudy.families.adam.case import MOMENTS, AdamCase

STATE = ("params", *MOMENTS, "half_params", "step")
# Up to this many tensors are scored separately. Longer lists are concatenated first, which is faster.
MAX_SEPARATE_TENSORS = 8


def compute_step(case: AdamCase, t: Tensors) -> Tensors:
    """Return the state of one parameter tensor after one step."""
    if t.found_inf is not None and t.found_inf.raw:
        return t.only(STATE)
    (beta1, beta2), step = case.betas, t.step.raw.item() + 1
    p, g = t.params, t.grads if t.grads.dtype == t.params.dtype else t.grads.to(t.params.dtype)
    if t.grad_scale is not None:
        g = g / t.grad_scale
    if case.maximize:
        g = -g
    if case.decoupled:
        p = p * Noisy.scalar(1 - case.lr * case.weight_decay)
    elif case.weight_decay:
        g = g + case.weight_decay * p
    m = beta1 * t.exp_avgs + (1 - beta1) * g
    v = beta2 * t.exp_avg_sqs + (1 - beta2) * g * g
    v_max = t.max_exp_avg_sqs.maximum(v) if case.amsgrad else t.max_exp_avg_sqs
    denominator = (v_max if case.amsgrad else v).sqrt() / (1 - Noisy.scalar(beta2**step)).sqrt() + case.eps
    p = p - case.lr / (1 - Noisy.scalar(beta1**step)) * (m / denominator)
    half = None if t.half_params is None else p.to(torch.float16)
    counter = Noisy(t.step.raw + 1)
    return Tensors(params=p, exp_avgs=m, exp_avg_sqs=v, max_exp_avg_sqs=v_max, half_params=half, step=counter)


def compute_reference(case: AdamCase, t: Tensors, phase: str) -> Tensors:
    """Return the state after one step. `t` holds the tensor lists, or one partition of them."""
    if not isinstance(t.params, list):
        return compute_step(case, t)
    states = [compute_step(case, select_parameter(t, index)) for index in range(len(t.params))]
    return states[0].replace(
        **{name: [vars(state)[name] for state in states] for name in get_lists(t.only(STATE))}
    )


def get_lists(t: Tensors) -> dict[str, list[torch.Tensor]]:
    return {name: value for name, value in vars(t).items() if isinstance(value, list)}


def select_parameter(t: Tensors, index: int) -> Tensors:
    """Return `t` with each list replaced by its tensor at `index`."""
    return t.replace(**{name: tensors[index] for name, tensors in get_lists(t).items()})


def iter_partitions(case: AdamCase, t: Tensors, tensors: Tensors) -> Iterator[tuple[str, Tensors]]:
    """Yield labelled partitions of `tensors`: concatenated groups of small tensors, or chunks of one."""
    lists = get_lists(tensors)
    for group in group_tensor_indices(case.sizes):
        first, last = group[0], group[-1]
        if first < last:
            flat = {name: torch.cat([items[i].flatten() for i in group]) for name, items in lists.items()}
            yield f"[tensors {first} to {last}, flattened]", tensors.replace(**flat)
            continue
        for chunk in iter_chunks(case.shapes[first]):
            chunks = {name: items[first][chunk] for name, items in lists.items()}
            yield f"[{first}]{format_chunk(chunk)}", tensors.replace(**chunks)


def group_tensor_indices(sizes: list[int]) -> Iterator[range]:
    """Yield ranges of consecutive tensors that are scored together."""
    start = group_size = 0
    for index, size in enumerate(sizes):
        if index > start and (len(sizes) <= MAX_SEPARATE_TENSORS or group_size + size > CHUNK_SIZE):
            yield range(start, index)
            start, group_size = index, 0
        group_size += size
    yield range(start, len(sizes))
