"""Applies the acceptance rule and the baseline tolerances to a family's faulty and correct variants."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opstudy.check.baseline_tolerances import BASELINE_TOLERANCES
from opstudy.check.bitwise import is_identical
from opstudy.check.case_instance import CaseInstance, Partition
from opstudy.check.guarded_call import GuardedCall
from opstudy.check.verdict import INFINITE_SCORE, compute_scores
from opstudy.core.case import Case
from opstudy.core.errors import GuardError, Unsupported
from opstudy.core.family import Family
from opstudy.core.phases import Phase, TrainPhase
from opstudy.core.precision import apply_study_settings
from opstudy.core.runner import as_runner
from opstudy.core.tensors import Tensors

RULES = ("opstudy", *BASELINE_TOLERANCES)
MAX_CASE_BYTES = 6 * 2**20


@dataclass
class VariantRun:
    """One variant on one case: its worst score, the rules that rejected it, and its last outputs."""

    score: float
    rejected_by: set[str]
    outputs: Tensors

    def apply_rules(self, partition: Partition) -> None:
        pairs = [
            (actual, expected) for actual, expected in partition.pair_outputs().values() if actual.numel()
        ]
        self.score = max([self.score, *(score.value for score in compute_scores(pairs))])
        if self.score > 1:
            self.rejected_by.add("opstudy")
        # The baselines run on the host, because each would otherwise synchronize the device.
        host_pairs = [(actual.cpu(), expected.raw.cpu().double()) for actual, expected in pairs]
        for name in BASELINE_TOLERANCES.keys() - self.rejected_by:
            if not all(BASELINE_TOLERANCES[name](*pair) for pair in host_pairs):
                self.rejected_by.add(name)


def run_variant(instance: CaseInstance, phase: Phase, function: Callable[..., Any]) -> VariantRun | None:
    """Return None if the variant declines the case."""
    run = VariantRun(0, set(), Tensors())
    try:
        call = GuardedCall(instance, as_runner(function), phase, use_guards=False)
        for _ in call.load_steps():
            run.outputs = call.invoke()
            for partition in instance.iter_partitions(phase, call.values, run.outputs):
                run.apply_rules(partition)
    except Unsupported:
        return None
    except GuardError:
        # The baselines compare values only, but a test that used them would compare shapes and indices too.
        return VariantRun(INFINITE_SCORE, set(RULES), Tensors())
    return run


def iter_small_cases(
    family: Family, cases: Sequence[Case], dtype: str, device: torch.device, seed: int
) -> Iterator[tuple[CaseInstance, Phase]]:
    # `train` returns the forward outputs too, so it covers both phases.
    phases = [phase for phase in family.phases if isinstance(phase, TrainPhase)] or family.phases
    for case in cases:
        if family.get_max_bytes_moved(case, dtype) <= MAX_CASE_BYTES:
            instance = CaseInstance(family, case, dtype, device, seed)
            yield from ((instance, phase) for phase in phases)


def run_fault_injection(
    family: Family, cases: Sequence[Case], dtype: str, device: torch.device, seed: int
) -> dict[str, Any]:
    """Return the exhibit `planted`: the rules that catch each fault, and each rule's false alarms."""
    faults: dict[str, Any] = {name: {"score": None, "caught_by": []} for name in family.faults}
    correct_runs: list[VariantRun] = []
    with apply_study_settings(dtype, device):
        for instance, phase in iter_small_cases(family, cases, dtype, device, seed):
            runs = list(
                filter(None, (run_variant(instance, phase, sound) for sound in family.sound.values()))
            )
            correct_runs += runs
            for name, fault in faults.items():
                if len(fault["caught_by"]) == len(RULES):
                    continue
                faulty = run_variant(instance, phase, family.faults[name])
                # A fault counts only on a case where it changes the output.
                if faulty and not any(is_identical(faulty.outputs, run.outputs) for run in runs):
                    fault["score"] = max(fault["score"] or 0, round(faulty.score, 2))
                    fault["caught_by"] = sorted({*fault["caught_by"], *faulty.rejected_by})
    return {
        "faults": [{"fault": name, **fault} for name, fault in faults.items()],
        "sound_runs": len(correct_runs),
        "worst_sound_score": round(max((run.score for run in correct_runs), default=0), 3),
        "false_alarms": {rule: sum(rule in run.rejected_by for run in correct_runs) for rule in RULES},
    }
