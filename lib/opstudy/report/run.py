"""Runs the studies of a report's notebook, which is opened by hand or executed by `opstudy run`.

In the second case the notebook's parameter `batch` is set, and a supervisor restarts it after a crash.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from opstudy.core.errors import UsageError
from opstudy.core.files import FilePath
from opstudy.core.rows import FAILED_STATUSES
from opstudy.core.runner import Runner
from opstudy.engine.batch_context import BatchContext
from opstudy.engine.execution import Execution
from opstudy.engine.fault_injection import build_fault_exhibits
from opstudy.engine.isolation import execute_interactively
from opstudy.engine.journal import Journal, hash_values
from opstudy.engine.loading import RunnerSpec, find_runner
from opstudy.engine.plan import Cases, Device, Names, Plan, RunnerSpecs, build_plan
from opstudy.rendering import sections
from opstudy.rendering.markup import Html
from opstudy.results import Results
from opstudy.suites.selection import parse_cases

Batch = dict[str, Any] | None


def run(
    family: str,
    dtype: str,
    suite: Names,
    seed: int = 0,
    device: Device = None,
    *,
    case: str | None = None,
    runners: RunnerSpecs = None,
    params: FilePath | None = None,
    phases: Names = None,
    batch: Batch = None,
) -> Results:
    """Return `opstudy.study` of these arguments, with the family's injected faults.

    Raises UsageError for an invalid argument, or for one that differs from what `opstudy run` requested.
    """
    arguments: dict[str, Any] = {
        "family": family,
        "dtype": dtype,
        "suite": suite,
        "seed": seed,
        "device": device,
    }
    arguments |= {"case": case, "runners": runners, "params": params, "phases": phases}
    context = BatchContext(**batch) if batch else None
    for name, expected in context.parameters.items() if context else ():
        if arguments[name] != expected:
            raise UsageError(
                f"report.run got {name}={arguments[name]!r}; pass the notebook's parameter unchanged"
            )
    plan = build_plan(**arguments, journal=open_journal(batch))
    # The faults run first. Later they would have to wait while other reports hold the GPU for timing.
    fault_exhibits = build_fault_exhibits(plan)
    results = execute_plan(plan, batch)
    results.exhibits |= fault_exhibits
    if context:
        results.environment["command"] = context.command
    return results


def sweep(
    results: Results,
    cases: Cases,
    runners: Sequence[RunnerSpec] = (),
    timed: bool = True,
    batch: Batch = None,
) -> Results:
    """Return the results of more `cases`, run with the settings of `results`.

    By default `runners` are those that passed a row of `results` and never raised, crashed or timed out.
    There are no rows if no such runner exists, or if `timed` is true but `results` were not timed.
    """
    if not (plan := results.plan):
        raise UsageError(
            "sweep needs the results of report.run or opstudy.study; loaded results have no runners"
        )
    selected = [find_runner(plan.family, spec) for spec in runners] or find_reliable_runners(results, plan)
    if not selected or (timed and not plan.timed_suites):
        return Results(dict(results.environment), [])
    suite = parse_cases(plan.family, cases)
    # The journal identifies a row by its suite, so each sweep needs its own name.
    name = f"sweep-{hash_values(suite.cases)[:8]}"
    plan = replace(plan, suites={name: suite}, runners_by_suite={name: selected}, timed=timed)
    return execute_plan(plan, batch)


def find_reliable_runners(results: Results, plan: Plan) -> list[Runner]:
    """A runner that is a default in only some suites is left out, because it is slow or a demonstration."""
    passed = {row["runner"] for row in results.rows if row["status"] == "pass"}
    raised = {row["runner"] for row in results.rows if row["status"] in set(FAILED_STATUSES) - {"fail"}}
    runners = plan.runners_by_name.values()
    return [runner for runner in runners if runner.name in passed - raised and runner.default_suites is None]


def save(results: Results, batch: Batch = None) -> None:
    """Hand `results` to `opstudy run`. Without `batch` this does nothing; use `results.save` instead."""
    if not batch:
        return
    context = BatchContext(**batch)
    if results.environment.get("command") != context.command:
        raise UsageError("report.save needs the results of report.run(..., batch=batch)")
    results.save(context.results_path)


def reference(results: Results) -> Html:
    """Return the section that lists the runners and shows the reference's source."""
    return sections.reference(results, results.get_reference_source())


def open_journal(batch: Batch) -> Journal:
    return Journal(Path(BatchContext(**batch).journal_path) if batch else None)


def execute_plan(plan: Plan, batch: Batch) -> Results:
    data = (
        Execution(plan, open_journal(batch), is_supervised=True).run()
        if batch
        else execute_interactively(plan)
    )
    return Results(data.environment, data.rows, data.exhibits, plan=plan)
