"""Loading, validation and expansion of params files."""

import itertools
from types import SimpleNamespace
from typing import Literal

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opstudy
from opstudy.engine.plan import as_family
from opstudy.families import FAMILY_NAMES
from opstudy.suites.document import SourceLocation
from opstudy.suites.entries import expand_entries
from opstudy.suites.files import ParamsFile, format_params_file
from opstudy.suites.selection import parse_cases

BASELINE_FILE = (
    "family: adam\nsuites:\n  mine:\n    - {name: café, shapes: [[0, 8], [2, 3]], eps: 0.00000001, lr: 1.0}\n"
)


@pytest.fixture
def read_cases(tmp_path):
    file_indices = itertools.count()

    def read_cases(content, family="adam"):
        path = tmp_path / f"mes données {next(file_indices)}.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return opstudy.cases(family, "mine", path)

    return read_cases


@pytest.mark.parametrize(
    ("family", "count"), [("lstm", 44), ("rnn_cell", 549), ("pooling", 771), ("adam", 288), ("concat", 32)]
)
def test_full_suite_contains_every_upstream_case(family, count):
    assert len({case.id for case in opstudy.cases(family, "full")}) == count


@pytest.mark.parametrize("family", FAMILY_NAMES)
@pytest.mark.parametrize("suite", ["quick", "models", "edge", "huge"])
def test_cases_have_distinct_ids_and_round_trip_through_a_file(read_cases, family, suite):
    cases = opstudy.cases(family, suite)
    assert len({case.id for case in cases}) == len(cases)
    assert read_cases(format_params_file("mine", {family: cases}), family) == cases
    assert parse_cases(as_family(family), [case.model_dump(mode="json") for case in cases]).cases == cases


@pytest.mark.parametrize(
    "content",
    [
        BASELINE_FILE.encode("utf-8-sig"),
        BASELINE_FILE.encode("utf-16"),
        BASELINE_FILE.replace("\n", "\r\n"),
        BASELINE_FILE.replace("0.00000001", "1e-8").replace("1.0", "1"),
        BASELINE_FILE.replace("[[0, 8], [2, 3]]", "[0x8, 2×3]"),
        BASELINE_FILE.replace("adam", "Adam"),
        f"---\n{BASELINE_FILE}---\n{BASELINE_FILE}---\n",
    ],
)
def test_encodings_and_notations_give_the_same_cases(read_cases, content):
    assert read_cases(content) == read_cases(BASELINE_FILE)


def format_pooling_file(entry):
    return f"family: pooling\nsuites:\n  mine:\n    - shape: 1x1x8x8\n      mode: max\n      {entry}\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_pooling_file("window: 9"), ":4: pooling: window 9x9 is larger than the padded input 8x8"),
        (format_pooling_file("windw: 2"), ":6: pooling: unknown field 'windw' \\(did you mean 'window'"),
        (format_pooling_file("mode: avg"), ':6: .*duplicate key "mode"'),
        (format_pooling_file("window: true"), ":6: pooling: window: expected a number, not the boolean true"),
        (format_pooling_file("window: [2, true]"), "not the boolean true"),
        (format_pooling_file("window: yes"), "'yes' is not a shape"),
        (format_pooling_file("window: 2.5"), ":6: pooling: window: input should be a valid integer"),
        (format_pooling_file("window: 1.000"), ":6: pooling: window: '1.000' has a separator"),
        (format_pooling_file("window: 1,024"), ":6: pooling: window: '1,024' has a separator"),
        (format_pooling_file("window: (2, 3)"), r":6: '\(2, 3\)': YAML has no tuples"),
        (format_pooling_file("grid: {window: [(2, 3), (3, 3)]}"), r":6: '\(2': YAML has no tuples"),
        (format_pooling_file("stride: 2"), ":4: pooling: window is missing"),
        (format_pooling_file("grid: {window: 2}"), ":6: window needs a list"),
        (format_pooling_file("grid: {window: [9, 10]}"), "larger than the padded input"),
        (
            format_pooling_file("grid: {window: [2, -1]}"),
            ":6: pooling: window: input should be greater than 0",
        ),
        (format_pooling_file("grid: {window: [2], mode: [avg]}"), "mode is given twice"),
        (
            format_pooling_file(f"grid: {{window: {list(range(1, 400))}, stride: {list(range(1, 400))}}}"),
            "limit of 100,000",
        ),
        (format_pooling_file("window: " + "[" * 5000), "nested more than 20"),
        (format_pooling_file("window: &a [*a]"), "aliases expand"),
        (format_pooling_file("window: !!python/object:os.system {}"), ":6: .*constructor"),
        (format_pooling_file("window: 2").replace("      mode", "\tmode"), ":5: .*tab"),
        (format_pooling_file("name: é").encode("cp1252"), "save it as UTF-8"),
        (format_pooling_file("window: 2").replace("family: ", "family:\xa0"), ":2: .*no-break spaces"),
        ("", "empty"),
        ("#" * 2**21, "at most 1 MiB"),
        ("family: poolng\nsuites: {mine: [{}]}", ":1: unknown family"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_error_names_line_and_cause(read_cases, content, message):
    with pytest.raises(opstudy.UsageError, match=message):
        read_cases(content, "pooling")


def format_entry(family, entry):
    return f"family: {family}\nsuites:\n  mine:\n    - {{{entry}}}\n"


@pytest.mark.parametrize(
    ("family", "entry", "message"),
    [
        ("lstm", "grid: {hidden: [512, 1,024]}", "comma in '1,024'"),
        ("lstm", "grid: {hidden: [512, 1,536]}", "comma in '1,536'"),
        ("lstm", "grid: {hidden: [512,1,024]}", "comma in '1,024'"),
        ("lstm", "hidden: 1,536, batch: 2", "comma in '1,536'"),
        ("adam", "shapes: [50,257x768]", "comma in '50,257x768'"),
        ("adam", "shapes: [768x50,257]", "comma in '768x50,257'"),
        ("adam", "shapes: [8], lr: 0,5", "comma in '0,5'"),
        ("adam", "shapes: [8], grid: {lr: [0,1, 0,5]}", "comma in '0,1'"),
        ("adam", "shapes: [768*768]", "write 768x768 for the matrix"),
        ("adam", "shapes: [8], betas: (0.9, 0.99)", r"no tuples in \( \); write a list"),
        ("adam", "shapes: [8], lr: true", "lr: expected a number"),
        ("adam", "shapes: [8], steps: true", "steps: expected a number"),
        ("adam", "shapes: [8], amsgrad: 2", "amsgrad: input should be a valid boolean"),
    ],
)
def test_ambiguous_values_are_rejected_with_the_cause(read_cases, family, entry, message):
    with pytest.raises(opstudy.UsageError, match=f":4: .*{message}"):
        read_cases(format_entry(family, entry), family)


@pytest.mark.parametrize(
    ("family", "entry", "expected_id"),
    [
        (
            "pooling",
            "shape: [2,3,224,224], mode: MAX, window: '2', layout: NHWC",
            "2x3x224x224-max-k2-s2-nhwc",
        ),
        ("pooling", "shape: 1x1x8x8, mode: Avg, window: 2.0, ceil_mode: Yes", "1x1x8x8-avg-k2-s2-ceil"),
        ("lstm", "name: 101, batch: '2', steps: 3, hidden: 1_024, bias: no", "101-b2-t3-h1024"),
        ("lstm", "name: 1.10, batch: 2, steps: 3, hidden: 4, bias: on", "1.10-b2-t3-h4-bias"),
        ("lstm", "name: 007,batch: 2,steps: 3,hidden: 4", "007-b2-t3-h4"),
        ("concat", "shapes: [128x8x1x128,128x8x1x128], layouts: NCHW8C", "128x8x1x128(2)-nChw8c"),
        ("adam", "name: no, shapes: [8], lr: '1e-2', betas: ['0.5', 0.75]", "no-8-lr0.01-b0.5x0.75"),
    ],
)
def test_common_notations_are_coerced(read_cases, family, entry, expected_id):
    assert [case.id for case in read_cases(format_entry(family, entry), family)] == [expected_id]


@given(st.lists(st.integers(1, 10**7), min_size=2, max_size=4, unique=True))
def test_thousands_separators_in_a_spaced_list_are_never_misread_cases(tmp_path_factory, sizes):
    path = tmp_path_factory.getbasetemp() / "separators.yaml"
    values = ", ".join(f"{size:,}" for size in sizes)
    path.write_text(format_entry("lstm", f"batch: 1, steps: 1, grid: {{hidden: [{values}]}}"))
    if max(sizes) < 1000:
        assert [case.hidden for case in ParamsFile(path).load_suite("lstm", "mine").cases] == sizes
    else:
        with pytest.raises(opstudy.UsageError, match="splits it into two values"):
            ParamsFile(path)


def test_numpy_and_torch_values_are_accepted():
    entry = {"name": 7, "steps": np.int64(3), "bias": np.True_, "hidden": torch.tensor(4)}
    cases = parse_cases(as_family("lstm"), entry | {"grid": {"batch": np.arange(1, 3)}}).cases
    assert [case.id for case in cases] == ["7-b1-t3-h4-bias", "7-b2-t3-h4-bias"]
    (case,) = parse_cases(as_family("adam"), {"shapes": np.array([[2, 3], [4, 5]])}).cases
    assert case.shapes == ((2, 3), (4, 5))
    with pytest.raises(opstudy.UsageError, match="boolean"):
        parse_cases(as_family("lstm"), entry | {"batch": np.True_})


class UserCase(opstudy.Case):
    rank: Literal[1, 2] = 1
    block_size: int | Literal["auto"] = "auto"
    label: int | str = 0


def test_fields_of_a_user_defined_case_are_coerced():
    def parse_case(**fields):
        family = SimpleNamespace(name="mine", case=UserCase)
        return expand_entries(family, [fields], SourceLocation("cases")).cases[0]

    assert parse_case(rank="2", block_size="AUTO", label="5") == UserCase(rank=2, label="5")
    assert parse_case(block_size="64", label=5) == UserCase(block_size=64, label=5)
    for name in ("rank", "block_size", "label"):
        with pytest.raises(opstudy.UsageError, match=f"{name}: expected a number"):
            parse_case(**{name: True})


def test_case_limit_counts_the_cases_that_pairs_make():
    pairs = {"steps": range(1, 5), "hidden": range(1, 5), "input_size": range(1, 5)}
    entries = [{"grid": {"batch": range(1, 11)}, "pairs": pairs}]
    family, location = as_family("lstm"), SourceLocation("cases")
    case_count = len(expand_entries(family, entries, location).cases)
    assert case_count < 10 * 48
    assert len(expand_entries(family, entries, location, case_count).cases) == case_count
    with pytest.raises(opstudy.UsageError, match=f"makes {case_count} cases"):
        expand_entries(family, entries, location, case_count - 1)


def test_grid_drops_and_counts_invalid_combinations():
    suite = parse_cases(as_family("pooling"), {"shape": "1x1x8x8", "mode": "max", "grid": {"window": [2, 9]}})
    assert (len(suite.cases), suite.dropped) == (1, 1)


@given(st.lists(st.integers(1, 4), min_size=4, max_size=4))
def test_pairs_cover_every_pair_of_values(counts):
    axes = dict(
        zip(("batch", "steps", "hidden", "input_size"), (range(1, n + 1) for n in counts), strict=True)
    )
    cases = parse_cases(as_family("lstm"), {"pairs": axes}).cases
    for a, b in itertools.combinations(axes, 2):
        assert {(getattr(case, a), getattr(case, b)) for case in cases} == set(
            itertools.product(axes[a], axes[b])
        )


FIELD_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | st.text("0123x* ", max_size=8), st.lists
)


@pytest.mark.parametrize("name", FAMILY_NAMES)
@given(st.data())
def test_any_field_value_gives_a_case_or_usage_error(name, data):
    family = as_family(name)
    field = data.draw(st.sampled_from([*family.case.model_fields, "grid", "pairs"]))
    try:
        cases = parse_cases(
            family, opstudy.cases(name)[0].dump_explicit_fields() | {field: data.draw(FIELD_VALUES)}
        ).cases
    except opstudy.UsageError as error:
        assert str(error).startswith("cases: ")
    else:
        assert cases[0].id
