"""Runs a plan in the caller's process, except for the rows on which a library may crash that process."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from opstudy.core.run_data import RunData
from opstudy.engine.execution import Execution
from opstudy.engine.journal import Journal
from opstudy.engine.loading import get_family_runners
from opstudy.engine.plan import Plan, select_phases
from opstudy.engine.progress import ProgressBars
from opstudy.engine.subprocess_call import call_in_subprocess
from opstudy.families import FAMILY_NAMES, get_family

# These suites have cases on which PyTorch corrupts memory. docs/findings.md lists them.
ISOLATED_SUITES = ("full", "edge", "huge")


def execute_interactively(plan: Plan) -> RunData:
    """Execute `plan` with a progress bar. A subprocess journals the isolated rows, which are then skipped."""
    with ProgressBars() as bars, tempfile.TemporaryDirectory(prefix="opstudy") as directory:
        journal = Journal(on_progress=partial(bars.update, f"{plan.family.name} {plan.dtype}"))
        if runner_names := find_isolated_runners(plan):
            journal.path = Path(directory, "journal.jsonl")
            # The family, its runners and its phases hold lambdas, so the subprocess looks them up by name.
            picklable_plan = replace(plan, family=None, import_scope=None, runners_by_suite={}, phases=[])  # type: ignore[arg-type]
            phase_names = [phase.name for phase in plan.phases]
            arguments = picklable_plan, plan.family.name, runner_names, phase_names, torch.get_num_threads()
            call_in_subprocess(partial(execute_isolated_rows, *arguments), journal)
        return Execution(plan, journal).run()


def find_isolated_runners(plan: Plan) -> dict[str, dict[str, str]]:
    """Return, by isolated suite, each library runner's name in `plan` with its name in the family."""
    if plan.family.name not in FAMILY_NAMES or plan.family is not get_family(plan.family.name):
        return {}
    libraries = [runner for runner in get_family_runners(plan.family).values() if runner.wraps_library]
    names = {
        suite: {
            runner.name: library.name
            for runner in runners
            for library in libraries
            if runner.function is library.function
        }
        for suite, runners in plan.runners_by_suite.items()
    }
    return {suite: names[suite] for suite in ISOLATED_SUITES if names.get(suite)}


def execute_isolated_rows(
    plan: Plan,
    family_name: str,
    runner_names: dict[str, dict[str, str]],
    phase_names: list[str],
    thread_count: int,
    journal: Journal,
) -> None:
    torch.set_num_threads(thread_count)
    family = get_family(family_name)
    runners = get_family_runners(family)
    plan = replace(
        plan,
        family=family,
        suites={suite: plan.suites[suite] for suite in runner_names},
        runners_by_suite={
            suite: [replace(runners[built_in], name=name) for name, built_in in names.items()]
            for suite, names in runner_names.items()
        },
        phases=select_phases(family, phase_names),
    )
    Execution(plan, journal, is_supervised=True).run()
