"""The phases `forward` and `train`, which adds every gradient, and the work of a phase."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from opstudy.core.case import Case
from opstudy.core.errors import GuardError
from opstudy.core.runner import Call, Runner
from opstudy.core.tensors import Tensors


class FamilyInterface(Protocol):
    """The fields of a Family that a phase reads."""

    @property
    def outputs(self) -> Callable[[Any, Tensors], Tensors]: ...
    @property
    def adapt(self) -> Callable[[Callable[..., Any]], Callable[[Any, Tensors], Any]]: ...
    @property
    def differentiable(self) -> tuple[str, ...]: ...
    @property
    def optional(self) -> tuple[str, ...]: ...


@dataclass(frozen=True)
class Work:
    """The minimum memory traffic and matmul arithmetic of a case. Every rate is derived from it."""

    bytes: int
    flops: int = 0


class Phase:
    """Turns a runner into the call that is checked and timed. The base class calls the runner once."""

    def __init__(self, name: str) -> None:
        self.name = name

    def get_output_meta(self, family: FamilyInterface, case: Case, t: Tensors) -> Tensors:
        """Return a tensor with the shape and dtype of each output, in the order of their return."""
        return family.outputs(case, t)

    def bind(self, family: FamilyInterface, runner: Runner, case: Case, t: Tensors) -> Call:
        """Run the set-up of `runner`, if it has one, and return the zero-argument call on `t`."""
        if runner.is_prepared:
            return runner.function(case, t, self.name)
        function = family.adapt(runner.function)
        return lambda: function(case, t)


FORWARD = Phase("forward")


def as_sequence(returned: Any) -> Sequence[Any]:
    return returned if isinstance(returned, tuple | list) else (returned,)


def make_missing_phase_error(phase: Phase) -> GuardError:
    return GuardError(
        f"missing phase {phase.name}: the output does not require grad, so its gradients cannot be checked; "
        'for a forward-only kernel, pass phases=["forward"] or --phase forward, or to '
        "assert_matches_reference pass inputs that do not require grad"
    )


def compute_gradients(
    case: Case,
    outputs: Sequence[Tensor],
    upstream: Sequence[Tensor],
    inputs: Sequence[Tensor],
    retain_graph: bool = False,
) -> tuple[Tensor, ...]:
    """Return the gradients of `inputs` by autograd.

    With `case.backward_twice` they come from a second pass, which exposes saved tensors that the first
    pass overwrote.
    """
    if case.backward_twice:
        torch.autograd.grad(outputs, inputs, upstream, retain_graph=True, allow_unused=True)
    return torch.autograd.grad(outputs, inputs, upstream, retain_graph=retain_graph, materialize_grads=True)


class TrainPhase(Phase):
    """Returns the forward outputs, then every gradient.

    A prepared call returns either all of these, detached, or forward outputs that require grad.
    """

    def get_output_meta(self, family: FamilyInterface, case: Case, t: Tensors) -> Tensors:
        gradient_meta = {f"d{name}": tensor for name, tensor in vars(t.only(family.differentiable)).items()}
        return family.outputs(case, t).replace(**gradient_meta)

    def bind(self, family: FamilyInterface, runner: Runner, case: Case, t: Tensors) -> Call:
        t = t.map_named(lambda name, x: x.detach().requires_grad_(name in family.differentiable))
        inputs = [tensor for _, tensor in t.only(family.differentiable).leaves()]
        required_outputs = vars(family.outputs(case, t).without(family.optional))
        upstream = [vars(t)[f"d{name}"] for name in required_outputs]
        forward = super().bind(family, runner, case, t)

        def run_forward_and_backward() -> Sequence[Any]:
            outputs = as_sequence(forward())
            pairs = list(zip(outputs, upstream, strict=False))
            if len(pairs) < len(upstream) or not all(
                isinstance(y, Tensor) and y.shape == dy.shape for y, dy in pairs
            ):
                return outputs  # `validate_outputs` names the defect more clearly than autograd would.
            if differentiable_pairs := [(y, dy) for y, dy in pairs if y.requires_grad]:
                ys, dys = zip(*differentiable_pairs, strict=True)
                return (*outputs, *compute_gradients(case, ys, dys, inputs))
            if runner.is_prepared and len(outputs) > len(upstream) and outputs[-1].is_floating_point():
                return outputs
            raise make_missing_phase_error(self)

        return run_forward_and_backward


TRAIN = TrainPhase("train")
