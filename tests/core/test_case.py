import pytest
from pydantic import Field, ValidationError

import opstudy
from opstudy.core.case import format_list
from opstudy.families import get_family


class MatrixCase(opstudy.Case):
    rows: opstudy.Size
    columns: opstudy.Size = Field(default_factory=lambda fields: fields.get("rows"))
    transposed: bool = False


def test_derived_default_is_omitted_from_the_id_and_the_explicit_fields():
    case = MatrixCase(rows=3)
    assert case == MatrixCase(rows=3, columns=3)
    assert (case.columns, case.id, case.dump_explicit_fields()) == (3, "rows3", {"rows": 3})


def test_id_has_the_name_then_each_field_that_is_not_at_its_default():
    case = MatrixCase(name="mlp", rows=3, columns=4, transposed=True, view="strided", calls=2)
    assert case.id == "mlp-rows3-columns4-transposed-strided"
    assert MatrixCase(**case.dump_explicit_fields()) == case


def test_lists_are_run_length_encoded_and_long_ones_are_hashed():
    assert format_list(((2, 3), (2, 3), ())) == "2x3(2)+scalar"
    assert format_list(tuple(range(100))).startswith("100tensors.")


@pytest.mark.parametrize(
    ("family", "fields", "expected"),
    [
        ("lstm", {"batch": 1, "steps": 1, "hidden": 5}, {"input_size": 5}),
        ("rnn_cell", {"batch": 1, "input_size": 2, "hidden": 5}, {"state_size": 5}),
        ("concat", {"shapes": ["2x3", "2x4"]}, {"layouts": ("nchw", "nchw"), "out_layout": "nchw"}),
        ("concat", {"shapes": ["1x2x3x4*2"], "layouts": ["nhwc", "nchw"]}, {"out_layout": "nhwc"}),
        ("pooling", {"mode": "max"}, {"stride": (2, 3), "index_dtype": "uint8"}),
        ("pooling", {"mode": "max", "index": "image"}, {"index_dtype": "uint16"}),
        ("pooling", {"mode": "avg", "index": "image"}, {"index": "mask", "index_dtype": "uint8"}),
    ],
)
def test_built_in_derived_defaults(family, fields, expected):
    geometry = {"shape": "1x1x20x20", "window": "2x3"} if family == "pooling" else {}
    case = get_family(family).case(**geometry, **fields)
    assert case.model_dump(include=set(expected)) == expected
    assert not case.dump_explicit_fields().keys() & expected.keys()


@pytest.mark.parametrize("window", [{}, {"window": "wide"}, {"window": 0}], ids=str)
def test_error_names_the_field_that_a_default_derives_from(window):
    with pytest.raises(ValidationError) as error:
        get_family("pooling").case(shape="1x1x4x4", mode="max", **window)
    assert error.value.errors()[0]["loc"][0] == "window"


def test_empty_layout_list_is_refused():
    with pytest.raises(ValidationError, match="0 layouts for 1 sources"):
        get_family("concat").case(shapes=["2x3"], layouts=[])
