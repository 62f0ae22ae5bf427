"""Reading and writing of params files."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap

from opstudy.core.case import Case
from opstudy.core.errors import UsageError, make_unknown_name_error
from opstudy.families import get_family, parse_family_name
from opstudy.suites.document import SourceLocation, load_documents
from opstudy.suites.entries import MAX_CASES, Suite, expand_entries

if TYPE_CHECKING:
    from opstudy.core.family import Family

EXPECTED_STRUCTURE = (
    "a document needs `family:` with a name, and `suites:` with a list of cases under each suite's name"
)


class ParamsFile:
    """The suites in the file `path`, by family and name. `load_suite` expands and validates their cases.

    `own_family` is a user-defined family that the file can name. Invalid input raises UsageError.
    """

    def __init__(self, path: Path, own_family: Family | None = None) -> None:
        self.path, self._user_families = path, {own_family.name: own_family} if own_family else {}
        self._entries: dict[str, dict[str, list[tuple[list[Any], SourceLocation]]]] = {}
        self._case_counts: dict[tuple[str, str], int] = {}
        for document, location in load_documents(path):
            if document is not None:
                self._add_document(document, location)
        if not self.families:
            raise UsageError(f"{path}: the file is empty; {EXPECTED_STRUCTURE}")

    @property
    def families(self) -> list[str]:
        return list(self._entries)

    def get_suite_names(self, family: str) -> list[str]:
        return list(self._entries.get(family, ()))

    def check_suites(self, family: str, suites: Sequence[str] = ()) -> None:
        if family not in self.families:
            raise UsageError(f"{self.path} has no {family} cases, only {', '.join(self.families)}")
        for name in suites:
            if name not in self._entries[family]:
                raise make_unknown_name_error(f"{family} suite", name, self._entries[family])

    def load_suite(self, family: str, name: str) -> Suite:
        self.check_suites(family, [name])
        definition = self._user_families.get(family) or get_family(family)
        parts, self._case_counts[family, name] = [], 0
        for entries, location in self._entries[family][name]:
            capacity = MAX_CASES - sum(self._case_counts.values())
            parts.append(expand_entries(definition, entries, location, capacity))
            self._case_counts[family, name] += len(parts[-1].cases) + parts[-1].dropped
        cases = dict.fromkeys(case for part in parts for case in part.cases)
        return Suite(list(cases), sum(part.dropped for part in parts))

    def _add_document(self, document: Any, location: SourceLocation) -> None:
        if not isinstance(document, dict):
            raise location.make_error(EXPECTED_STRUCTURE)
        for key in document.keys() - {"family", "suites"}:
            raise location[key].make_error(make_unknown_name_error("key", key, ("family", "suites")))
        name, suites = document.get("family"), document.get("suites")
        if not (isinstance(name, str) and isinstance(suites, dict) and suites):
            raise location.make_error(EXPECTED_STRUCTURE)
        try:
            family = name if name in self._user_families else parse_family_name(name)
        except UsageError as error:
            raise location["family"].make_error(error) from None
        for suite, entries in suites.items():
            if not (isinstance(entries, list) and entries):
                raise location["suites"][suite].make_error(
                    f"suite {suite} needs a list of cases, each after a dash"
                )
            parts = self._entries.setdefault(family, {}).setdefault(str(suite), [])
            parts.append((entries, location["suites"][suite]))


def format_params_file(suite: str, cases: Mapping[str, Sequence[Case]]) -> str:
    """Return the text of a params file with `cases`, keyed by family, in a suite named `suite`."""
    yaml, text = YAML(), io.StringIO()
    yaml.width = 10**9
    yaml.indent(sequence=4, offset=2)

    def to_flow_mapping(case: Case) -> Any:
        fields = CommentedMap(case.dump_explicit_fields())
        fields.fa.set_flow_style()
        return fields

    documents = [
        {"family": name, "suites": {suite: list(map(to_flow_mapping, cases[name]))}} for name in cases
    ]
    yaml.dump_all(documents, text)
    return text.getvalue()
