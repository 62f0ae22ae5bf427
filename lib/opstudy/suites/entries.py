"""Expansion of a suite's entries, each one case or a grid of cases."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from opstudy.core.case import Case, InvalidCaseError
from opstudy.core.errors import UsageError, make_unknown_name_error
from opstudy.suites.coercion import coerce_value, convert_array
from opstudy.suites.document import SourceLocation
from opstudy.suites.pairwise import Row, generate_pairwise_rows

if TYPE_CHECKING:
    from opstudy.core.family import Family

MAX_CASES = 100_000
MAX_PAIRS = 5_000
# The name, value and location of each field. One value of a grid's axis can set several fields.
Fields = list[tuple[str, Any, SourceLocation]]


@dataclass
class Suite:
    cases: list[Case] = field(default_factory=list)
    # The number of invalid combinations that grids skipped.
    dropped: int = 0


def expand_entries(
    family: Family, entries: Sequence[Any], location: SourceLocation, max_case_count: int = MAX_CASES
) -> Suite:
    """Return the distinct cases of `entries`, which are cases of `family` or mappings of fields.

    Raises UsageError, at the value's position within `location`, if an entry is invalid or if the entries
    make more than `max_case_count` cases.
    """
    cases: list[Case] = []
    dropped = 0
    for index, entry in enumerate(entries):
        if isinstance(entry, family.case):
            cases.append(entry)
        elif isinstance(entry, Mapping):
            expanded = expand_entry(family, entry, location[index], max_case_count - len(cases) - dropped)
            cases += expanded.cases
            dropped += expanded.dropped
        else:
            raise location[index].make_error(
                f"{family.name}: a case is a mapping of fields, not {entry!r:.60}"
            )
    return Suite(list(dict.fromkeys(cases)), dropped)


def expand_entry(family: Family, entry: Mapping[str, Any], location: SourceLocation, capacity: int) -> Suite:
    fixed = [
        parse_field(family, name, value, location[name])
        for name, value in entry.items()
        if name not in ("grid", "pairs")
    ]
    grid, pairs = (parse_axes(family, entry.get(key, {}), location[key]) for key in ("grid", "pairs"))
    axis_lengths = list(map(len, pairs))
    pair_count = sum(a * b for a, b in itertools.combinations(axis_lengths, 2))
    if pair_count > MAX_PAIRS:
        raise location["pairs"].make_error(
            f"these lists make {pair_count:,} pairs, and the limit is {MAX_PAIRS:,}; shorten the lists"
        )
    unconstrained_rows = list(generate_pairwise_rows(axis_lengths))
    case_count = math.prod(map(len, grid)) * len(unconstrained_rows)
    if case_count > capacity:
        raise location.make_error(
            f"this entry makes {case_count:,} cases, which takes the total past the limit of {MAX_CASES:,}; "
            "shorten its lists, or move axes from grid to pairs"
        )
    errors: list[UsageError] = []

    def expand_pairs(grid_point: tuple[Fields, ...]) -> list[Case]:
        @cache
        def build_row(row: Row) -> Case | None:
            axis_values = [axis[index] for axis, index in zip(pairs, row, strict=True)]
            try:
                return build_case(family, [*itertools.chain(fixed, *grid_point, *axis_values)], location)
            except UsageError as error:
                if not isinstance(error.__cause__, InvalidCaseError):
                    raise
                errors[:] = errors or [error]
                return None

        # The search is slow, so it is repeated only where it must avoid invalid combinations.
        rows = unconstrained_rows
        if not all(map(build_row, rows)):
            rows = list(generate_pairwise_rows(axis_lengths, lambda row: build_row(row) is not None))
        return list(filter(None, map(build_row, rows)))

    cases_by_point = list(map(expand_pairs, itertools.product(*grid)))
    if not any(cases_by_point):
        raise errors[0] from None
    return Suite(list(itertools.chain(*cases_by_point)), cases_by_point.count([]))


def parse_axes(family: Family, axes: Any, location: SourceLocation) -> list[list[Fields]]:
    if not isinstance(axes, Mapping):
        raise location.make_error("expected fields with a list of values each, such as {batch: [1, 8]}")
    return [parse_axis(family, name, convert_array(values), location[name]) for name, values in axes.items()]


def parse_axis(family: Family, name: str, values: Any, location: SourceLocation) -> list[Fields]:
    if not isinstance(values, list | tuple | range) or not values:
        raise location.make_error(
            f"{name} needs a list of at least one value, such as [1, 8], not {values!r:.60}"
        )
    if values[MAX_CASES:]:
        raise location.make_error(f"{name} has more than {MAX_CASES:,} values; shorten the list")
    return [
        [parse_field(family, key, item, location[index][key]) for key, item in value.items()]
        if isinstance(value, Mapping)
        else [parse_field(family, name, value, location[index])]
        for index, value in enumerate(values)
    ]


def parse_field(
    family: Family, name: str, value: Any, location: SourceLocation
) -> tuple[str, Any, SourceLocation]:
    if name not in family.case.model_fields:
        unknown_name_error = make_unknown_name_error("field", name, family.case.model_fields)
        raise location.make_error(f"{family.name}: {unknown_name_error}")
    try:
        return name, coerce_value(family.case, name, value, location), location
    except ValueError as error:
        raise location.make_error(f"{family.name}: {name}: {error}") from None


def build_case(family: Family, fields: Fields, location: SourceLocation) -> Case:
    """Validate `fields`. The `__cause__` of a UsageError is the exception that a validator raised, if any."""
    values, locations = {}, {}
    for name, value, field_location in fields:
        if name in values:
            raise field_location.make_error(f"{family.name}: {name} is given twice in one entry; remove one")
        values[name], locations[name] = value, field_location
    try:
        return family.case.model_validate(values, strict=False)
    except ValidationError as error:
        detail = error.errors()[0]
    cause, name = detail.get("ctx", {}).get("error"), str(detail["loc"][0]) if detail["loc"] else ""
    if detail["type"] == "missing" and name not in values:
        raise location.make_error(f"{family.name}: {name} is missing; add it to this entry")
    message = str(cause or f"{detail['msg'][0].lower()}{detail['msg'][1:]}, not {detail['input']!r:.60}")
    raise locations.get(name, location).make_error(
        ": ".join(filter(None, [family.name, name, message]))
    ) from (cause if isinstance(cause, Exception) else None)
