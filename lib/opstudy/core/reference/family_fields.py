"""Derives the fields of a Family from a PyTorch reference and a function that makes its arguments."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import pydantic
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.weak import WeakIdKeyDictionary

from opstudy.core.case import Case, format_value
from opstudy.core.device import resolve_device
from opstudy.core.errors import FamilyError, UsageError
from opstudy.core.fields import Shape
from opstudy.core.noisy import Noisy
from opstudy.core.phases import FORWARD, TRAIN, Work
from opstudy.core.reference.operation import UnjudgeableError
from opstudy.core.reference.propagation import propagate_noise
from opstudy.core.reference.signature import Arguments, Function, Signature
from opstudy.core.reference.traffic import TrafficCounter
from opstudy.core.runner import Call, Runner, as_runner, make_library_runner, prepared
from opstudy.core.tensors import Draw, Tensors, get_storage_dtype
from opstudy.core.torch_state import seed_generators


def copy_input(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a copy of `tensor` that keeps its strides, unless its elements overlap as in a broadcast."""
    if torch._debug_has_internal_overlap(tensor) == 1:
        tensor = tensor.contiguous()
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=device).copy_(
        tensor.detach()
    )


def build_case_class(make_inputs: Function) -> type[Case]:
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(make_inputs, eval_str=True).parameters.items():
        if name == "dtype":
            continue
        if parameter.default is parameter.empty or hasattr(Case, name) or name in Case.model_fields:
            problem = (
                "has no default; give it one"
                if parameter.default is parameter.empty
                else "is reserved; rename it"
            )
            raise UsageError(f"the parameter {name!r} of make_inputs {problem}")
        annotation = (
            type(parameter.default) if parameter.annotation is parameter.empty else parameter.annotation
        )
        is_shape = annotation in (tuple, tuple[int, ...])
        fields[name] = Shape if is_shape else annotation, parameter.default
    return pydantic.create_model("ReferenceCase", __base__=ReferenceCase, **fields)


class ReferenceCase(Case):
    """A case whose id has every size, because the defaults are only those of a first example."""

    def format_id_parts(self) -> dict[str, str]:
        sizes = {name: value for name, value in vars(self).items() if type(value) in (int, tuple)}
        return {name: f"{name}{format_value(value)}" for name, value in sizes.items() if name != "calls"}

    @property
    def id(self) -> str:
        return super().id or "default"


class ReferenceOp:
    """The functions of the Family of `reference`. With `as_given`, no tensor is cast or moved."""

    def __init__(self, reference: Function, make_inputs: Function, as_given: bool) -> None:
        self.reference, self.make_inputs, self.as_given = reference, make_inputs, as_given
        self._signatures_by_inputs = WeakIdKeyDictionary()
        self.case_class = build_case_class(make_inputs)
        self._signatures: dict[tuple[Any, ...], Signature] = {}
        self._costs: dict[tuple[str, str], tuple[dict[str, Work], int]] = {}
        self.default_signature = run_without_data(
            lambda device: Signature(reference, self._make_arguments(self.case_class(), "float32", device, 0))
        )
        self.phases = (FORWARD, TRAIN) if self.default_signature.differentiable else (FORWARD,)

    def draw_inputs(self, case: Case, draw: Draw) -> Tensors:
        signature, t = self._make_case(case, draw.dtype, draw.device, draw.generator.initial_seed())
        self._signatures[make_signature_key(case, t)] = self._signatures_by_inputs[t] = signature
        return t

    def make_alternate_inputs(self, t: Tensors) -> Tensors:
        """Return `t` halved, which keeps signs, order and indices, unless that changes an output's shape."""
        halved = t.map(lambda tensor: tensor / 2 if tensor.is_floating_point() else tensor)
        with suppress(Exception), torch.no_grad():
            outputs = self._signatures_by_inputs[t].call(self.reference, vars(halved))
            if all(y.shape == vars(t)[f"d{name}"].shape for name, y in outputs.items()):
                return halved
        return t

    def get_signature(self, case: Case, t: Tensors) -> Signature:
        return self._signatures[make_signature_key(case, t)]

    def get_output_metas(self, case: Case, t: Tensors) -> Tensors:
        """Each output has an upstream gradient of its shape and dtype, which follows the inputs in `t`."""
        upstream = t.without(self.get_signature(case, t).input_names)
        return Tensors(**{name.removeprefix("d"): tensor for name, tensor in upstream.leaves()})

    def adapt(self, function: Function) -> Callable[[Case, Tensors], Sequence[Any]]:
        return lambda case, t: list(self.get_signature(case, t).call(function, vars(t)).values())

    def prepare_compiled(self, case: Case, t: Tensors, phase: str) -> Call:
        # Dynamo stops compiling a function after a few shapes, unless its cache is cleared.
        torch._dynamo.reset_code_caches()
        return partial(self.adapt(torch.compile(self.reference, dynamic=False)), case, t)

    def compute_reference(self, case: Case, t: Tensors, phase: str) -> Tensors:
        raw = t.map(lambda noisy: noisy.raw)
        signature = self.get_signature(case, raw)
        names = list(vars(self.get_output_metas(case, raw)))
        names += [f"d{name}" for name in self._order_gradients(signature)] if phase == "train" else []

        def run(tensors: list[Tensor]) -> list[Tensor]:
            return self._run(signature, dict(zip(vars(t), tensors, strict=True)), phase)

        inputs = list(vars(t).values())
        try:
            expected = propagate_noise(run, inputs)
        except UnjudgeableError:
            if all(noisy.variance is None for noisy in inputs):
                raise
            # A diagnosis tries inexact inputs. If the op does not allow them, they explain nothing.
            expected = propagate_noise(run, [Noisy(noisy.raw) for noisy in inputs])
        return Tensors(**dict(zip(names, expected, strict=True)))

    def count_work(self, case: Case, dtype: str, phase: str) -> Work:
        return self._get_costs(case, dtype)[0][phase]

    def estimate_memory(self, case: Case, dtype: str) -> int:
        return self._get_costs(case, dtype)[1]

    def _order_gradients(self, signature: Signature) -> list[str]:
        return [name for name in self.default_signature.differentiable if name in signature.input_names]

    def _make_arguments(self, case: Case, dtype: str, device: torch.device, seed: int) -> Arguments:
        values = vars(case) | {"dtype": get_storage_dtype(dtype)}
        with seed_generators(seed, device), device:
            names = inspect.signature(self.make_inputs).parameters
            return Arguments.of(self.make_inputs(**{name: values[name] for name in names}))

    def _make_case(
        self, case: Case, dtype: str, device: torch.device, seed: int
    ) -> tuple[Signature, Tensors]:
        arguments = self._make_arguments(case, dtype, device, seed)
        signature = Signature(self.reference, arguments)
        if unchecked := set(signature.differentiable) - set(self.default_signature.differentiable):
            raise FamilyError(
                f"{sorted(unchecked)} require grad in case {case.id}, so they must in the default case"
            )
        inputs = signature.extract_inputs(arguments)
        del arguments
        sets_dtypes = "dtype" in inspect.signature(self.make_inputs).parameters
        for name, x in inputs.items():
            keeps_dtype = self.as_given or (sets_dtypes and name not in signature.state_names)
            inputs[name] = copy_input(
                x,
                get_storage_dtype(dtype) if x.is_floating_point() and not keeps_dtype else x.dtype,
                x.device if self.as_given and device.type != "meta" else device,
            )
        with seed_generators(seed + 1, device):
            outputs = signature.probe(inputs)
            upstream = {
                f"d{name}": (torch.randn if y.requires_grad else torch.zeros)(
                    y.shape, dtype=y.dtype, device=y.device
                )
                for name, y in outputs.items()
            }
        return signature, Tensors(**inputs, **upstream)

    def _run(self, signature: Signature, inputs: dict[str, Tensor], phase: str) -> list[Tensor]:
        """Return the reference's outputs, and in `train` its gradients."""
        names = self._order_gradients(signature) if phase == "train" else []
        inputs = {name: tensor.detach().requires_grad_(name in names) for name, tensor in inputs.items()}
        # The flop counter's hooks on modules do not allow the gradient of a leaf.
        inputs = {name: tensor.view_as(tensor) for name, tensor in inputs.items()}
        outputs = signature.call(self.reference, inputs)
        if not names:
            return list(outputs.values())
        if not (upstream := {y: inputs[f"d{name}"] for name, y in outputs.items() if y.requires_grad}):
            raise FamilyError(f"no output of the reference has a gradient for {names}; detach those inputs")
        leaves = [inputs[name] for name in names]
        gradients = torch.autograd.grad(
            list(upstream), leaves, list(upstream.values()), materialize_grads=True
        )
        return [*outputs.values(), *gradients]

    def _get_costs(self, case: Case, dtype: str) -> tuple[dict[str, Work], int]:
        if (case.id, dtype) not in self._costs:
            self._costs[case.id, dtype] = run_without_data(partial(self._count_costs, case, dtype))
        return self._costs[case.id, dtype]

    def _count_costs(self, case: Case, dtype: str, device: torch.device) -> tuple[dict[str, Work], int]:
        """Return the work of each phase, and the bytes needed to check the case."""
        signature, t = self._make_case(case, dtype, device, 0)
        work = {}
        for phase in self.phases:
            with (
                seed_generators(0, device),
                FlopCounterMode(display=False) as flops,
                TrafficCounter() as traffic,
            ):
                outputs = self._run(signature, vars(t), phase.name)
            byte_count = sum(map(traffic.get_bytes_read, vars(t).values())) + sum(y.nbytes for y in outputs)
            work[phase.name] = Work(byte_count, flops.get_total_flops())
        return work, traffic.estimate_check_bytes()


def make_signature_key(case: Case, t: Tensors) -> tuple[Any, ...]:
    return case.id, *(tensor.dtype for tensor in vars(t).values())


def run_without_data(function: Callable[[torch.device], Any]) -> Any:
    """Return `function(device)` on the meta device, or on a real one if it needs the values of tensors."""
    with torch.inference_mode(False), torch.enable_grad():
        for device in dict.fromkeys([torch.device("meta"), resolve_device(None), torch.device("cpu")]):
            try:
                return function(device)
            except Exception as error:
                last_error = error
    raise FamilyError(
        f"the reference or make_inputs raised {type(last_error).__name__}: {last_error}"
    ) from last_error


def build_family_fields(reference: Function, make_inputs: Function, as_given: bool = False) -> dict[str, Any]:
    """Return the keyword arguments of the Family that `Family.from_reference` describes."""
    op = ReferenceOp(reference, make_inputs, as_given)
    runners: list[Runner] = [
        make_library_runner("eager", reference, "The reference in eager mode"),
        make_library_runner(
            "compile", prepared(op.prepare_compiled), "The reference under torch.compile", compiles=True
        ),
    ]
    return {
        "name": as_runner(reference).name.strip("<>"),
        "case": op.case_class,
        "cases": [op.case_class()],
        "inputs": op.draw_inputs,
        "outputs": op.get_output_metas,
        "reference": op.compute_reference,
        "work": op.count_work,
        "memory": op.estimate_memory,
        "decoy": op.make_alternate_inputs,
        "adapt": op.adapt,
        "runners": runners,
        "phases": op.phases,
        "differentiable": op.default_signature.differentiable,
        "constants": op.default_signature.state_names,
    }
