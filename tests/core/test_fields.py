"""The text forms of shapes and shape lists."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from opstudy.core.fields import Shapes

parse_shapes = TypeAdapter(Shapes).validate_python


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("2 × 3", ((2, 3),)),
        ([[3], [4]], ((3,), (4,))),
        (["2x3 * 2", 5], ((2, 3), (2, 3), (5,))),
        (["8x4", "8*2"], ((8, 4), (8,), (8,))),
        (["[2]*3"], ((2,), (2,), (2,))),
    ],
)
def test_shape_lists_are_parsed(value, expected):
    assert parse_shapes(value) == expected


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([3, 4], "one shape or several"),
        (["3", "4"], "one shape or several"),
        ([3.0, 4.0], "one shape or several"),
        (["50257x768", "768*768"], "a matrix or 768 vectors"),
        (["2*3*4"], "not a shape"),
        (["2x3", "4x5*0"], "not a shape"),
        (["2x3*10001"], "at most 10,000 tensors"),
    ],
)
def test_ambiguous_or_invalid_shape_lists_are_rejected(value, message):
    with pytest.raises(ValidationError, match=message):
        parse_shapes(value)


@given(st.lists(st.tuples(st.integers(1, 4096), st.integers(1, 4096)), min_size=1, max_size=3))
def test_matrices_written_with_an_asterisk_are_never_read_as_vectors(shapes):
    with pytest.raises(ValidationError, match="could be a matrix"):
        parse_shapes([f"{rows}*{columns}" for rows, columns in shapes])
