"""Selects suites and cases by the user's arguments. A wrong name or file is reported before torch loads."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opstudy.core.case import Case
from opstudy.core.errors import UsageError, make_unknown_name_error
from opstudy.core.locations import find_project_file
from opstudy.families import FAMILY_NAMES, parse_family_name
from opstudy.suites.document import SourceLocation
from opstudy.suites.entries import Suite, expand_entries
from opstudy.suites.files import ParamsFile

if TYPE_CHECKING:
    from opstudy.core.family import Family


def as_list(value: Any) -> list[Any]:
    """Return None as an empty list, one item as a list of one, and any other iterable as a list."""
    if value is None:
        return []
    is_single = isinstance(value, str | Mapping | Case) or not isinstance(value, Iterable)
    return [value] if is_single else list(value)


def find_params_file(family_name: str, params: Path | None) -> Path:
    return params or find_project_file("params", f"{family_name}.yaml")


def select_suites(
    family_names: Sequence[str], suite_names: Sequence[str], params: Path | None, family: Family | None = None
) -> dict[str, list[str]]:
    """Return the suite names to run, by family name.

    The default is `quick`, or every suite of `params`. A suite of `params` needs to exist for only one of
    the families. `family` is a family that is not built in. Raises UsageError for an unknown name.
    """
    names = [family.name] if family else list(dict.fromkeys(map(parse_family_name, family_names)))
    if not params:
        selected = {name: list(dict.fromkeys(suite_names or ["quick"])) for name in names or FAMILY_NAMES}
        for name, suites in selected.items():
            ParamsFile(find_params_file(name, None), family).check_suites(name, suites)
        return selected
    file = ParamsFile(params, family)
    for name in names:
        file.check_suites(name)
    available = {name: file.get_suite_names(name) for name in names or file.families}
    validate_names("suite", suite_names, available.values())
    selected = {name: keep_requested(suites, suite_names) for name, suites in available.items()}
    return {name: suites for name, suites in selected.items() if suites}


def load_suites(family: Family, suite_names: Sequence[str], params: Path | None) -> dict[str, Suite]:
    """Return the suites of `family` that `select_suites` selects, expanded into cases."""
    if family.cases and not params:
        validate_names(f"{family.name} suite", suite_names, [["quick"]])
        return {"quick": parse_cases(family, family.cases)}
    (names,) = select_suites([], suite_names, params, family).values()
    file = ParamsFile(find_params_file(family.name, params), family)
    return {name: file.load_suite(family.name, name) for name in names}


def parse_cases(family: Family, cases: Any) -> Suite:
    """Return the suite of `cases`, each a Case or a mapping in the syntax of a params file."""
    if not (suite := expand_entries(family, as_list(cases), SourceLocation("cases"))).cases:
        raise UsageError("cases is empty; give at least one")
    return suite


def filter_suites(suites: Mapping[str, Suite], case_glob: str | None) -> dict[str, Suite]:
    """Keep the cases whose id matches `case_glob`, and drop the suites that become empty."""

    def is_match(case: Case) -> bool:
        return not case_glob or case.id == case_glob or fnmatchcase(case.id, case_glob)

    filtered = {
        name: replace(suite, cases=list(filter(is_match, suite.cases))) for name, suite in suites.items()
    }
    return {name: suite for name, suite in filtered.items() if suite.cases}


def keep_requested(available: Iterable[str], requested: Sequence[str]) -> list[str]:
    """Return the `available` names that are `requested`, or all of them if none is."""
    return [name for name in available if name in requested or not requested]


def validate_names(kind: str, requested: Iterable[str], available: Iterable[Iterable[str]]) -> None:
    """Raise UsageError unless each `requested` name is in one of the `available` collections."""
    choices = dict.fromkeys(name for names in available for name in names)
    for name in requested:
        if name not in choices:
            raise make_unknown_name_error(kind, name, choices)
