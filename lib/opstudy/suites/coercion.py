"""Preparation of field values for pydantic's lax mode, which converts "8", 8.0 and "yes" itself."""

import re
from functools import cache
from typing import Any, Literal, get_args, get_origin

from opstudy.core.case import Case
from opstudy.suites.document import SourceLocation

# pydantic would read 1.000 as the integer 1.
THOUSANDS_SEPARATOR = re.compile(r"\d[.,' ]\d{3}(?!\d)")


def convert_array(value: Any) -> Any:
    """Convert a NumPy, pandas or torch value to a Python scalar or list. Return other values unchanged."""
    return value.tolist() if hasattr(value, "tolist") else value


def list_leaves(annotation: Any) -> list[Any]:
    """Flatten the unions and containers of a type annotation into its types and literal values."""
    arguments = get_args(annotation)
    if get_origin(annotation) is Literal:
        return list(arguments)
    return [leaf for argument in arguments for leaf in list_leaves(argument)] or [annotation]


@cache
def get_field_leaves(case_type: type[Case], name: str) -> tuple[list[Any], dict[str, Any]]:
    """Return the leaves of the field `name`, and its literal values by lowercase text."""
    leaves = list_leaves(case_type.model_fields[name].annotation)
    return leaves, {str(leaf).lower(): leaf for leaf in leaves if isinstance(leaf, str | int)}


def coerce_value(case_type: type[Case], name: str, value: Any, location: SourceLocation) -> Any:
    """Return `value` in a form that the field `name` accepts. Raise ValueError if it would be misread."""
    value = convert_array(value)
    if isinstance(value, list | tuple):
        items = [coerce_value(case_type, name, item, location[index]) for index, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    if not isinstance(value, str | int | float):
        return value
    leaves, literals = get_field_leaves(case_type, name)
    text = location.scalar_text or str(value)
    if text.strip().lower() in literals:
        return literals[text.strip().lower()]
    is_numeric = any(leaf in (int, float) or type(leaf) is int for leaf in leaves)
    if isinstance(value, bool) and is_numeric and bool not in leaves:
        raise ValueError(f"expected a number, not the boolean {text}")
    if str in leaves:
        return value if is_numeric or bool in leaves else text
    if int in leaves and float not in leaves and THOUSANDS_SEPARATOR.search(text):
        raise ValueError(f"{text!r:.60} has a separator in an integer; write 1024 or, for a shape, 3x1024")
    return value
