"""Runs one row again and returns its tensors."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from numbers import Integral
from typing import Any

import pandas as pd
from torch import Tensor

from opstudy.check.call_sequence import check_runner
from opstudy.check.diagnosis import build_error_map
from opstudy.check.guarded_call import ScoredCall
from opstudy.check.verdict import compute_score, compute_z_scores
from opstudy.core.case import Case
from opstudy.core.device import get_memory_capacity
from opstudy.core.errors import GuardError, RunnerError, Unsupported, UsageError
from opstudy.core.family import Family
from opstudy.core.import_scope import activate_scope
from opstudy.core.import_spec import is_import_spec
from opstudy.core.noisy import Noisy
from opstudy.core.precision import apply_study_settings
from opstudy.core.rows import ABORTED_STATUSES, CheckResult
from opstudy.core.tensors import Tensors
from opstudy.engine.loading import RunnerSpec
from opstudy.engine.plan import Plan, build_plan
from opstudy.engine.tasks import Task, iter_case_tasks
from opstudy.families import FAMILY_NAMES


@dataclass(frozen=True, repr=False)
class Inspection:
    """One run of a row. The status, the detail and the tensors all come from that run."""

    case: Case
    runner: str
    phase: str
    status: str
    detail: str
    # Empty if the row cannot run here.
    inputs: Tensors
    # The remaining fields are empty unless the runner passed the guards.
    outputs: Tensors
    # In float64.
    reference: Tensors
    # outputs − reference.
    error: Tensors
    # The error in units of σ. Beyond ±8 fails.
    z: Tensors
    # One row per output.
    summary: pd.DataFrame

    def _repr_html_(self) -> str:
        from opstudy.rendering.sections import render_inspection

        z_scores = [(name, z) for name, z in self.z.leaves() if z.numel()]
        worst = sorted(z_scores, key=lambda item: -item[1].abs().max())[:1]
        error_maps = [asdict(build_error_map(name, z, ["other axes", "last axis"])) for name, z in worst]
        return render_inspection(self, error_maps)._repr_html_()

    def __repr__(self) -> str:
        return f"{self.runner} on {self.case.id}, {self.phase}: {self.status}. {self.detail}\n{self.summary}"


def inspect_row(
    rows: list[dict[str, Any]],
    plan: Plan | None,
    row: Any,
    runner: RunnerSpec | None,
    family: str | Family | None,
) -> Inspection:
    """Run `row`, which is one of `rows` or its index, with `runner` and `family` or else the row's own."""
    row = select_row(rows, row)
    if row["status"] in ABORTED_STATUSES and not runner:
        raise UsageError(
            f"this row's status is {row['status']}, and inspect would run it in this process; "
            f"to do that regardless, pass runner= explicitly"
        )
    plan = build_row_plan(row, plan, runner, family)
    (task,) = next(iter_case_tasks(plan, get_memory_capacity(plan.device))).values()
    instance, inputs, outputs, expected = task.instance, Tensors(), Tensors(), Tensors()
    if not (result := task.get_result_without_running()):
        with apply_study_settings(instance.dtype, instance.device), activate_scope(plan.import_scope):
            result, scored = run_task(task)
            inputs = scored.inputs if scored else instance.inputs
            if scored:
                outputs, choices = scored.outputs, instance.get_choices(inputs, scored.outputs)
                expected = instance.compute_reference(task.phase, inputs.map(Noisy), choices)
    actual = dict(outputs.leaves())

    def map_outputs(function: Callable[[Tensor, Noisy], Any]) -> Tensors:
        names = (name for name, _ in expected.leaves())
        return expected.map(lambda noisy: function(actual[next(names)], noisy))

    return Inspection(
        case=instance.case,
        runner=task.runner.name,
        phase=task.phase.name,
        status=result.status,
        detail=result.detail,
        inputs=inputs,
        outputs=outputs,
        reference=expected.map(lambda noisy: noisy.value),
        error=map_outputs(lambda output, noisy: output - noisy.value),
        z=map_outputs(compute_z_scores),
        summary=pd.DataFrame.from_dict(dict(map_outputs(summarize_output).leaves()), orient="index"),
    )


def select_row(rows: list[dict[str, Any]], row: Any) -> Any:
    if isinstance(row, pd.DataFrame):
        if len(row) != 1:
            raise UsageError(f"inspect takes one row, and this frame has {len(row)}; pick one with .iloc[0]")
        return row.iloc[0]
    return rows[int(row)] if isinstance(row, Integral) else row


def build_row_plan(
    row: Any, plan: Plan | None, runner: RunnerSpec | None, family: str | Family | None
) -> Plan:
    """A loaded row may come from anyone, so its names select only built-ins and never import code."""
    for kind, is_given in (("family", family or plan), ("runner", runner or plan)):
        if not is_given and (
            is_import_spec(row[kind]) or (kind == "family" and row[kind] not in FAMILY_NAMES)
        ):
            raise UsageError(f"the {kind} {row[kind]!r} of this loaded row is not built in; pass {kind}=")
    row_plan = build_plan(
        family or (plan.family if plan else row["family"]),
        row["dtype"],
        runners=[runner or (plan.runners_by_name[row["runner"]] if plan else row["runner"])],
        cases=[row["params"]],
        phases=row["phase"],
        device=plan.device if plan else None,
        seed=row["seed"],
        guards=plan.use_guards if plan else True,
    )
    return replace(row_plan, import_scope=plan.import_scope) if plan and not family else row_plan


def run_task(task: Task) -> tuple[CheckResult, ScoredCall | None]:
    try:
        scored = check_runner(task.make_call())
    except (GuardError, Unsupported) as error:
        return task.classify_error(error), None
    except RunnerError as error:
        runner_exception = error.error
    else:
        return task.summarize(scored, find_cause=True), scored
    raise runner_exception  # Outside the handler, so that it reaches a debugger with only its own traceback.


def summarize_output(actual: Tensor, expected: Noisy) -> dict[str, Any]:
    return {
        "shape": list(expected.shape),
        "score": compute_score(actual, expected).value,
        "largest error": (actual - expected.value).abs().max().item() if actual.numel() else 0,
    }
