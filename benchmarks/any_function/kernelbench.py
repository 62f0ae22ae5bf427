"""Checks each KernelBench problem's own model, and that model with its output scaled by 1 + 9e-5.

python benchmarks/any_function/kernelbench.py KERNELBENCH_LEVEL_DIRECTORY [MAX_BYTES]

The leading size of a problem is reduced until its check fits in MAX_BYTES.
"""

import runpy
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from opstudy import UsageError
from opstudy.check.baseline_tolerances import is_accepted_by_assert_close
from opstudy.check.case_instance import CaseInstance
from opstudy.check.guarded_call import GuardedCall
from opstudy.core.device import resolve_device
from opstudy.core.precision import apply_study_settings
from opstudy.families import kernelbench

SCALE = 1 + 9e-5


def score_problem(path: Path, device: torch.device, max_bytes: float) -> Counter[str]:
    problem: Any = SimpleNamespace(**runpy.run_path(str(path)))
    family = kernelbench.build_family(problem, path.stem)
    (case,), (phase,) = family.cases, family.phases
    instance = CaseInstance(family, case, "float32", device, seed=0)
    if instance.check_bytes > max_bytes:
        print(path.stem, f"needs {instance.check_bytes:.2g} bytes")
        return Counter(["too large"])
    runner = kernelbench.build_runner(SimpleNamespace(ModelNew=problem.Model), "model")
    outputs = GuardedCall(instance, runner, phase, use_guards=False).load_and_invoke()
    expected = instance.get_expected_outputs(phase).result.value
    counts, scores = Counter({"problems": 1, "reduced": int(case.divisor > 1)}), []
    for kind, actual in (("sound", outputs), ("scaled", outputs.map(lambda y: y * SCALE))):
        if actual.result.dtype != outputs.result.dtype:
            continue  # Indices cannot be scaled.
        scores.append(instance.score_outputs(phase, instance.inputs, actual).score.value)
        counts[kind] += 1
        counts[f"{kind} rejected by opstudy"] += scores[-1] > 1
        counts[f"{kind} rejected by assert_close"] += not is_accepted_by_assert_close(actual.result, expected)
    print(path.stem, case.id, *(f"{score:.3g}" for score in scores), flush=True)
    return counts


def main(directory: str, max_bytes: str = "1e9") -> None:
    device, counts = resolve_device(), Counter[str]()
    with (
        apply_study_settings("float32", device),
        patch.object(kernelbench, "get_memory_capacity", return_value=float(max_bytes)),
    ):
        for path in sorted(Path(directory).glob("*.py")):
            try:
                counts.update(score_problem(path, device, float(max_bytes)))
            except UsageError as error:
                counts["refused"] += 1
                print(path.stem, error, flush=True)
    print(dict(sorted(counts.items())))


if __name__ == "__main__":
    main(*sys.argv[1:])
