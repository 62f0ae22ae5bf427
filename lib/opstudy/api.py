"""The functions that users call from Python."""

from pathlib import Path
from typing import Any

import torch

from opstudy.check.case_instance import CaseInstance
from opstudy.core.case import Case
from opstudy.core.device import resolve_device
from opstudy.core.errors import UsageError
from opstudy.core.family import Family
from opstudy.core.files import FilePath
from opstudy.core.noisy import Noisy
from opstudy.core.tensors import Tensors
from opstudy.engine.fault_injection import build_fault_exhibits
from opstudy.engine.isolation import execute_interactively
from opstudy.engine.loading import RunnerSpec
from opstudy.engine.plan import (
    Cases,
    Device,
    Names,
    RunnerSpecs,
    as_family,
    build_plan,
    parse_family_dtype,
    select_phases,
)
from opstudy.families import FAMILY_NAMES, get_family
from opstudy.results import Results
from opstudy.suites.selection import as_list, load_suites

MAX_LISTED_ROWS = 10


def study(
    family: str | Family,
    dtype: object = "float32",
    suite: Names = None,
    runners: RunnerSpecs = (),
    *,
    cases: Cases | None = None,
    params: FilePath | None = None,
    case: str | None = None,
    phases: Names = None,
    device: Device = None,
    seed: int = 0,
    timed: bool = True,
    guards: bool = True,
    inject_faults: bool = False,
) -> Results:
    """Check and time runners on a family's cases. Your own runners run in this process.

    Args:
        family: A built-in family's name, a Family, or "file.py:FAMILY".
        dtype: A name such as "float16" or "bf16", or a torch.dtype.
        suite: One name or several. The default is `quick`, or every suite of `params`.
        runners: Built-in names, functions `fn(case, t)` or "file.py:function", or a dict of these by
            name. The default is the family's own runners.
        cases: Cases, or dicts in the syntax of a params file, instead of a suite.
        params: A params file, instead of the family's own.
        case: A glob that case ids must match.
        phases: The phases to check, such as ["forward"]. The default is all of them.
        device: The default is the accelerator, or else the CPU.
        seed: The seed of the inputs.
        timed: If false, rows are only checked.
        guards: If false, only the output values are checked.
        inject_faults: Whether to run the family's injected faults too, for the report's section on them.

    Returns:
        One row per case, runner and phase.

    Raises:
        UsageError: An argument is invalid, or the family's own code raised.
    """
    plan = build_plan(
        family,
        dtype,
        suite,
        runners,
        cases=cases,
        params=params,
        case=case,
        phases=phases,
        device=device,
        seed=seed,
        timed=timed,
        guards=guards,
    )
    data = execute_interactively(plan)
    exhibits = data.exhibits | (build_fault_exhibits(plan) if inject_faults else {})
    return Results(data.environment, data.rows, exhibits, plan=plan)


def cases(family: str | Family, suite: str = "quick", params: FilePath | None = None) -> list[Case]:
    """Return the cases of `suite`, from `params` or the family's own file. Raises as `study` does."""
    return load_suites(as_family(family), [suite], Path(params).expanduser() if params else None)[suite].cases


def inputs(
    case: Case, dtype: object = "float32", device: Device = None, seed: int = 0, family: Family | None = None
) -> Tensors:
    """Return the tensors that a study with this `dtype`, `device` and `seed` passes to a runner for `case`.

    `family` is required if it is not built in; otherwise this raises UsageError.
    """
    family = family or find_case_family(case)
    return CaseInstance(family, case, parse_family_dtype(family, dtype), resolve_device(device), seed).inputs


def reference(case: Case, t: Tensors, phase: str | None = None, family: Family | None = None) -> Any:
    """Return the expected outputs of `case` for the inputs `t`, in float64.

    Without `phase`, they have the form that a runner returns: a tensor, a tuple, or for an in-place op the
    new state by name. With `phase`, they are all of its outputs by name. `family` is required if it is not
    built in. Raises UsageError for an unknown phase.
    """
    family = family or find_case_family(case)
    instance = CaseInstance(family, case, "", torch.device("cpu"), 0)
    t = t.map(torch.Tensor.detach)
    selected_phase, choices = select_phases(family, as_list(phase))[0], instance.get_choices(t, Tensors())
    expected = instance.compute_reference(selected_phase, t.map(Noisy), choices).map(
        lambda noisy: noisy.value
    )
    if phase or family.state:
        return expected
    values = tuple(value for _, value in expected.leaves())
    return values if len(values) > 1 else values[0]


def assert_correct(
    runner: RunnerSpec, family: str | Family, dtype: object = "float32", **options: Any
) -> None:
    """Raise AssertionError unless `runner` fails no row, and passes at least one in each phase.

    `family`, `dtype` and `options` are the arguments of `study`, except that `timed` defaults to false.
    """
    __tracebackhide__ = True
    options.setdefault("timed", False)
    results = study(family, dtype, runners=[runner], **options)
    if results.passed:
        return
    rows, frame = results.failures, results.frame
    if len(rows):
        headline = f"failed {len(rows)} of {len(frame)} rows"
    else:
        phases = list(results.unchecked.phase)
        rows, headline = frame[frame.phase.isin(phases)], f"checked nothing in {' and '.join(phases)}"
        if len(rows) < len(frame):
            headline += f"; to check only the other phases, pass phases={sorted({*frame.phase} - {*phases})}"
    lines = [
        f"  {row.case} {row.phase}: {row.status}: {row.detail}"
        for row in rows.head(MAX_LISTED_ROWS).itertuples()
    ]
    raise AssertionError("\n".join([f"{frame.runner.iloc[0]} {headline}", *lines]))


def find_case_family(case: Case) -> Family:
    for family in map(get_family, FAMILY_NAMES):
        if isinstance(case, family.case):
            return family
    raise UsageError(
        f"{case!r:.80} is not a case of a built-in family; take one from opstudy.cases, or pass family="
    )
