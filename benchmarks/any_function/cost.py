"""Measures the cost of a check, and compares built-in references with plain PyTorch ones.

python benchmarks/any_function/cost.py
"""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from ops import rms_norm
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

import opstudy
from opstudy.check.case_instance import CaseInstance
from opstudy.check.fault_injection import run_fault_injection
from opstudy.core.device import resolve_device, synchronize
from opstudy.core.family import Family, yield_single_partition
from opstudy.core.noisy import Noisy
from opstudy.core.precision import apply_study_settings
from opstudy.core.reference.operation import list_tensors
from opstudy.core.reference.propagation import propagate_noise
from opstudy.core.runner import as_runner
from opstudy.core.tensors import Tensors
from opstudy.families import get_family

DEVICE = resolve_device()
# Each op has a function from a size to the shapes of its inputs.
OPS: dict[str, tuple[Callable[..., Tensor], Callable[[int], list[Any]]]] = {
    "rms_norm": (rms_norm, lambda size: [(size, 1024), (1024,)]),
    "matmul": (torch.matmul, lambda size: [(size, size)] * 2),
    "attention": (F.scaled_dot_product_attention, lambda size: [(1, 2, size, 64)] * 3),
    "conv2d": (F.conv2d, lambda size: [(size // 32, 32, 32, 32), (32, 32, 3, 3)]),
    "gelu": (F.gelu, lambda size: [(size, 1024)]),
}
# The sound variant of each built-in family that serves as its plain reference.
PLAIN_VARIANTS = {
    "concat": "torch.cat",
    "rnn_cell": "every operation rounded",
    "adam": "float32 arithmetic, rounded once",
    "pooling": "float32 arithmetic, first maximum",
    "lstm": "every operation rounded",
}


class PeakCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes, self._sizes = 0, WeakIdKeyDictionary()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = op(*args, **kwargs or {})
        for tensor in list_tensors([args, returned]):
            self._sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak_bytes = max(self.peak_bytes, sum(self._sizes.values()))
        return returned


def measure_seconds(function: Callable[[], Any]) -> float:
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        function()
        synchronize(DEVICE)
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def measure_peak_bytes(function: Callable[[], Any]) -> int:
    with PeakCounter() as counter:
        function()
    return counter.peak_bytes


def run_with_gradients(function: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = function(*inputs)
    return [y, *torch.autograd.grad(y, inputs, y.detach())]


def print_costs(large_size: int) -> None:
    print(
        "| Op | Small check, s | Large reference / float64: time | memory | Whole check / float64 |\n"
        + "|---" * 5
        + "|"
    )
    for name, (function, get_shapes) in OPS.items():
        small, large = (
            [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in get_shapes(size)]
            for size in (32, large_size)
        )
        small_check, large_check = (
            partial(opstudy.assert_matches_reference, function, function, *inputs)
            for inputs in (small, large)
        )
        plain = partial(run_with_gradients, function, [x.double() for x in large])
        noisy = partial(
            propagate_noise, partial(run_with_gradients, function), [Noisy(x.detach()) for x in large]
        )
        seconds = measure_seconds(plain)
        cells = [
            measure_seconds(small_check),
            measure_seconds(noisy) / seconds,
            measure_peak_bytes(noisy) / measure_peak_bytes(plain),
            measure_seconds(large_check) / seconds,
        ]
        print(f"| {name} | {' | '.join(f'{cell:.3g}' for cell in cells)} |", flush=True)


def replace_reference(family: Family, function: Callable[..., Any]) -> Family:
    """Return `family` with the plain runner `function` and autograd as its reference."""

    def compute_reference(case: Any, t: Tensors, phase_name: str) -> Tensors:
        phase = next(phase for phase in family.phases if phase.name == phase_name)
        raw = t.map(lambda noisy: noisy.raw)

        def run(_: list[Tensor]) -> list[Tensor]:
            inputs = raw.map(Tensor.clone) if family.state else raw
            returned = phase.bind(family, as_runner(function), case, inputs)()
            return [x for _, x in inputs.only(family.state).leaves()] or list_tensors(returned)

        outputs = propagate_noise(run, [noisy for _, noisy in t.leaves()])
        metas = raw.only(family.state) if family.state else phase.get_output_meta(family, case, raw)
        if len(outputs) < len(list(metas.leaves())):
            metas = metas.without(family.optional)
        expected = iter(outputs)
        return metas.map(lambda _: next(expected)).without(family.optional)

    # The partitions of an in-place family do not have the structure that its runners take.
    pieces = yield_single_partition if family.state else family.pieces
    return replace(family, reference=compute_reference, pieces=pieces)


def compute_references(family: Family, cases: list[Any]) -> list[Any]:
    """Compute the reference of each case in float32, and return the cases that it supports."""
    supported = []
    for case in cases:
        instance = CaseInstance(family, case, "float32", DEVICE, seed=0)
        with suppress(opstudy.UsageError):
            for _, t in family.pieces(case, instance.inputs, instance.inputs):
                instance.compute_reference(
                    family.phases[-1], t.map(Noisy), instance.get_choices(t, Tensors())
                )
            supported.append(case)
    return supported


def print_comparison(plain_variants: dict[str, str]) -> None:
    print(
        "\n| Family | Faults caught: present, plain | False alarms: present, plain | Cost ratio |\n"
        + "|---" * 4
        + "|"
    )
    for name, variant in plain_variants.items():
        present = get_family(name)
        families, counts = (present, replace_reference(present, present.sound[variant])), Counter[Any]()
        cases = compute_references(families[1], opstudy.cases(present))
        for index, family in enumerate(families):
            for dtype in ("float32", "bfloat16"):
                result = run_fault_injection(family, cases, dtype, DEVICE, 0)
                counts["caught", index] += sum((fault["score"] or 0) > 1 for fault in result["faults"])
                counts["alarms", index] += result["false_alarms"]["opstudy"]
            counts["seconds", index] = measure_seconds(partial(compute_references, family, cases))
        cost_ratio = counts["seconds", 1] / counts["seconds", 0]
        cells = [f"{counts[kind, 0]}, {counts[kind, 1]}" for kind in ("caught", "alarms")]
        print(
            f"| {name}, {len(cases)} cases | {' | '.join(cells)} | {cost_ratio:.2g} |",
            flush=True,
        )


if __name__ == "__main__":
    with apply_study_settings("float32", DEVICE):
        print_costs(1024 if DEVICE.type == "cpu" else 4096)
        print_comparison(PLAIN_VARIANTS)
