"""One operator call as a case. The log parsers and the tracer both produce these."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from opstudy.core.case import Case
from opstudy.core.dtypes import parse_dtype
from opstudy.core.errors import UsageError
from opstudy.families import get_family
from opstudy.suites.document import SourceLocation
from opstudy.suites.entries import expand_entries

NO_FAMILY = "opstudy has no family for this op"
NOT_DENSE = "an input that is neither dense nchw nor dense nhwc is recorded as nchw"
# Maps the description of each possible difference between a call and its case to whether it applies.
Changes = Mapping[str, bool]


class UnsupportedCallError(Exception):
    """No case represents a call. The message is the reason that `left_out` reports."""


@dataclass(frozen=True)
class Call:
    family: str
    dtype: str
    case: Case
    count: int
    changes: tuple[str, ...]


def make_call(
    family_name: str, dtype: object, changes: Changes | None = None, count: int = 1, **fields: Any
) -> Call:
    """Validate `fields` as an entry of a params file, so that every saved case can be loaded."""
    family = get_family(family_name)
    dtype_name = str(dtype).removeprefix("torch.")
    with suppress(UsageError):
        dtype_name = parse_dtype(dtype)
    if dtype_name not in family.dtypes:
        raise UnsupportedCallError(f"the {family_name} family has no dtype {dtype_name}")
    try:
        (case,) = expand_entries(family, [fields], SourceLocation("")).cases
    except UsageError as error:
        raise UnsupportedCallError(str(error).removeprefix(f": {family_name}: ")) from None
    applicable_changes = tuple(change for change, applies in (changes or {}).items() if applies)
    return Call(family_name, dtype_name, case, count, applicable_changes)


def get_dense_layout(shape: Sequence[int], strides: Sequence[int]) -> str | None:
    """Return "nchw" or "nhwc" if `strides` are contiguous in that axis order, and None otherwise."""

    def is_contiguous(axis_order: Sequence[int]) -> bool:
        expected_stride = 1
        for axis in reversed(axis_order):
            if shape[axis] > 1 and strides[axis] != expected_stride:
                return False
            expected_stride *= shape[axis]
        return True

    if 0 in shape or is_contiguous(range(len(shape))):
        return "nchw"
    return "nhwc" if len(shape) == 4 and is_contiguous((0, 2, 3, 1)) else None
