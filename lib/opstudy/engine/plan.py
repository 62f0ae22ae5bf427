"""Validates the user's arguments into a Plan: one family in one dtype, with its cases and runners."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from opstudy.core.case import Case
from opstudy.core.device import resolve_device
from opstudy.core.dtypes import parse_dtype
from opstudy.core.errors import UsageError
from opstudy.core.family import Family
from opstudy.core.files import FilePath
from opstudy.core.import_scope import ImportScope
from opstudy.core.phases import Phase
from opstudy.core.rows import UNTIMED_SUITES
from opstudy.core.runner import Runner, as_runner
from opstudy.engine.journal import Journal
from opstudy.engine.loading import RunnerSpec, check_no_conflict, find_family, find_runner
from opstudy.suites.entries import Suite
from opstudy.suites.selection import as_list, filter_suites, load_suites, parse_cases, validate_names

Device = str | torch.device | None
Cases = Sequence[Case | Mapping[str, Any]]
Names = str | Sequence[str] | None
RunnerSpecs = RunnerSpec | Sequence[RunnerSpec] | Mapping[str, RunnerSpec] | None


@dataclass(frozen=True, kw_only=True)
class Plan:
    family: Family
    # Set for a family that was imported by its spec. It must be active while the family's code runs.
    import_scope: ImportScope | None
    dtype: str
    suites: Mapping[str, Suite]
    runners_by_suite: Mapping[str, Sequence[Runner]]
    # Whether the runners are the family's defaults, as opposed to the user's choice.
    has_default_runners: bool
    phases: Sequence[Phase]
    device: torch.device
    seed: int
    timed: bool
    use_guards: bool

    @property
    def runners_by_name(self) -> dict[str, Runner]:
        return {runner.name: runner for runners in self.runners_by_suite.values() for runner in runners}

    @property
    def timed_suites(self) -> list[str]:
        return [name for name in self.suites if self.timed and name not in UNTIMED_SUITES]


def build_plan(
    family: str | Family,
    dtype: object = "float32",
    suite: Names = None,
    runners: RunnerSpecs = None,
    *,
    cases: Cases | None = None,
    params: FilePath | None = None,
    case: str | None = None,
    phases: Names = None,
    device: Device = None,
    seed: int = 0,
    timed: bool = True,
    guards: bool = True,
    journal: Journal | None = None,
) -> Plan:
    """Return the plan for the arguments of `opstudy.study`. Raises UsageError for an invalid one.

    `journal` records the import of each runner's file, so that a supervisor can attribute a crash to it.
    """
    family, import_scope = find_family(family)
    dtype, device = parse_family_dtype(family, dtype), resolve_device(device)
    if cases is not None and (suite or params):
        raise UsageError("give either cases, or a suite or params file, but not both")
    if cases is None:
        suites = load_suites(family, as_list(suite or None), Path(params).expanduser() if params else None)
    else:
        suites = {"custom": parse_cases(family, cases)}
    if not (suites := filter_suites(suites, case)):
        raise UsageError(f"no {family.name} case matches {case!r}")
    selected_phases = select_phases(family, as_list(phases))
    if isinstance(runners, Mapping):
        requested = [
            replace(find_runner(family, spec, journal), name=str(name)) for name, spec in runners.items()
        ]
    else:
        requested = [find_runner(family, spec, journal) for spec in dict.fromkeys(as_list(runners))]
    check_no_conflict(requested)
    return Plan(
        family=family,
        import_scope=import_scope,
        dtype=dtype,
        suites=suites,
        runners_by_suite={
            name: requested or get_default_runners(family, name, dtype, device) for name in suites
        },
        has_default_runners=not requested,
        phases=selected_phases,
        device=device,
        seed=int(seed),
        timed=timed,
        use_guards=guards,
    )


def as_family(family: str | Family) -> Family:
    return find_family(family)[0]


def parse_family_dtype(family: Family, alias: object) -> str:
    dtype = parse_dtype(alias)
    if dtype not in family.dtypes:
        raise UsageError(f"{family.name} has no dtype {dtype}; choose from {', '.join(family.dtypes)}")
    return dtype


def select_phases(family: Family, phases: Iterable[str | Phase]) -> list[Phase]:
    """Return the given phases in the family's order, or all of its phases if none is given."""
    names = [phase.name if isinstance(phase, Phase) else phase for phase in phases]
    validate_names(f"{family.name} phase", names, [[phase.name for phase in family.phases]])
    return [phase for phase in family.phases if phase.name in names or not names]


def get_default_runners(family: Family, suite: str, dtype: str, device: torch.device) -> list[Runner]:
    runners = [runner for runner in map(as_runner, family.runners) if runner.is_default(suite, device, dtype)]
    if not runners:
        raise UsageError(f"{family.name} has no default runner for {device}; pass one in runners")
    return runners
