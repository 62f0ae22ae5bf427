"""Scores an implementation by opstudy's rule and by `assert_close`, against one float64 reference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opstudy.check.baseline_tolerances import is_accepted_by_assert_close
from opstudy.check.case_instance import CaseInstance
from opstudy.check.guarded_call import GuardedCall
from opstudy.core.family import Family
from opstudy.core.reference.family_fields import build_family_fields
from opstudy.core.reference.signature import Arguments
from opstudy.core.runner import as_runner


@dataclass(frozen=True)
class Outcome:
    score: float
    failed_outputs: tuple[str, ...]
    is_close: bool


def make_scorer(
    reference: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    device: torch.device,
    seed: int = 0,
) -> Callable[[Callable[..., Any]], Outcome]:
    """Return a function that scores all outputs and gradients. Raises UsageError for an unjudgeable call."""
    family = Family(**build_family_fields(reference, lambda: Arguments(args, kwargs), as_given=True))
    instance, phase = CaseInstance(family, family.case(), "float32", device, seed), family.phases[-1]
    expected = instance.get_expected_outputs(phase)

    def score(function: Callable[..., Any]) -> Outcome:
        outputs = GuardedCall(instance, as_runner(function), phase, use_guards=False).load_and_invoke()
        verdict = instance.score_outputs(phase, instance.inputs, outputs)
        pairs: list[tuple[Tensor, Tensor]] = [(x, vars(expected)[name].value) for name, x in outputs.leaves()]
        is_close = all(is_accepted_by_assert_close(*pair) for pair in pairs)
        return Outcome(verdict.score.value, verdict.failed_outputs, is_close)

    return score
