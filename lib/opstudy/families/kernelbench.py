"""Turns a KernelBench problem into a Family, and an answer into a Runner. Both files are used unchanged."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from opstudy.core.case import Case
from opstudy.core.device import get_memory_capacity, resolve_device
from opstudy.core.errors import FamilyError, UsageError
from opstudy.core.family import Family
from opstudy.core.reference.signature import Arguments, get_module_state
from opstudy.core.runner import Runner
from opstudy.core.tensors import Tensors
from opstudy.core.torch_state import seed_generators

# An answer has the problem's parameters because both are constructed under this seed.
MODEL_SEED = 42


def is_problem(module: ModuleType) -> bool:
    return all(hasattr(module, name) for name in ("Model", "get_inputs", "get_init_inputs"))


def build_runner(module: ModuleType, name: str) -> Runner:
    """Return the runner, called `name`, of the answer in `module`. The problem's family constructs it."""
    if not isinstance(getattr(module, "ModelNew", None), type):
        raise UsageError(f"{name} defines no class ModelNew; add one, or give file.py:function")
    return Runner(name, module.ModelNew, compiles=True)


def build_family(module: ModuleType, name: str) -> Family:
    """Return the family, called `name`, of the problem in `module`. Like KernelBench, it checks no gradient.

    Its one case has the problem's own sizes if their check fits in the default device's memory. Otherwise
    the leading size is reduced until it does, and the case's id says so.
    """

    def build_model(model_class: type[nn.Module]) -> nn.Module:
        with seed_generators(MODEL_SEED, resolve_device(None)):
            return model_class(*module.get_init_inputs()).requires_grad_(False)

    model = build_model(module.Model)

    def make_inputs(divisor: int = 1, first_only: bool = False) -> Arguments:
        return Arguments(
            reduce_leading_size(module.get_inputs(), divisor, first_only), {"state": get_module_state(model)}
        )

    def run_model(*inputs: Any, state: dict[str, Tensor]) -> Any:
        # KernelBench does not check the updates of buffers, such as running statistics.
        buffers = {name: state[name].clone() for name, _ in model.named_buffers()}
        return torch.func.functional_call(model, state | buffers, inputs)

    family = Family.from_reference(run_model, make_inputs, name=name)

    def adapt(function: Any) -> Callable[[Case, Tensors], Any]:
        if not isinstance(function, type):
            return family.adapt(function)
        get_answer = cache(lambda device, dtype: build_model(function).to(device, dtype))

        def run_answer(*inputs: Any, state: dict[str, Tensor]) -> Any:
            tensors = [x for x in (*inputs, *state.values()) if isinstance(x, Tensor)]
            dtype = next((x.dtype for x in tensors if x.is_floating_point()), None)
            return get_answer(tensors[0].device, dtype)(*inputs)

        return family.adapt(run_answer)

    def make_alternate_inputs(t: Tensors) -> Tensors:
        """An answer has its own copy of the state, so the state must not change."""
        assert family.decoy
        return family.decoy(t).replace(**{name: x for name, x in t.leaves() if name.startswith("state_")})

    return replace(family, adapt=adapt, decoy=make_alternate_inputs, cases=[find_fitting_case(family)])


def reduce_leading_size(inputs: list[Any], divisor: int, first_only: bool) -> list[Any]:
    """Shorten the first tensor of `inputs` and, unless `first_only`, the others of the same length."""
    tensors = [x for x in inputs if isinstance(x, Tensor) and x.ndim]
    reduced = {id(x) for x in tensors[: 1 if first_only else None] if len(x) == len(tensors[0])}
    return [x[: max(len(x) // divisor, 1)] if id(x) in reduced else x for x in inputs]


def find_fitting_case(family: Family) -> Case:
    """Return the largest case that fits in memory, or the full one, whose rows are then `skipped`."""

    def iter_cases() -> Iterator[Case]:
        yield family.case(name="full_size")
        for exponent in range(1, 17):
            for first_only in (False, True):
                fields: dict[str, Any] = {"divisor": 2**exponent, "first_only": first_only}
                yield family.case(name="leading_size_reduced_to_fit_memory", **fields)

    capacity = get_memory_capacity(resolve_device(None))
    for case in iter_cases():
        # A reduced size may be invalid, as for the second operand of a square matmul.
        with suppress(FamilyError):
            if family.estimate_memory(case, "float32") <= capacity:
                return case
    return next(iter_cases())
