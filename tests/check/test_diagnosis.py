"""The location and the likely cause in a failure's message."""

from contextlib import suppress

import pytest
from torch.overrides import TorchFunctionMode

import opstudy
from opstudy.families import get_family
from opstudy.families.fault_helpers import round_to_tf32
from tests.check.helpers import CASE, get_first_row, pool

LSTM_CASE = {"batch": 4, "steps": 16, "hidden": 32, "bias": True}


def find_variant(variants, keyword):
    (name,) = (name for name in variants if keyword in name)
    return name, variants[name]


@pytest.mark.parametrize("keyword", ["i and f swapped", "c0 ignored", "TF32"])
def test_injected_fault_is_named_as_cause(keyword):
    name, fault = find_variant(get_family("lstm").faults, keyword)
    assert f"Likely cause: {name}" in get_first_row(fault, "lstm", LSTM_CASE, phases="forward")["detail"]


@pytest.mark.parametrize(
    ("family_name", "fields"),
    [
        ("pooling", {"shape": "1x1x300x300", "mode": "avg", "window": 300}),
        ("rnn_cell", {"batch": 1, "input_size": 100_000, "hidden": 1}),
        ("lstm", {"batch": 1, "steps": 3000, "hidden": 1}),
        ("adam", {"shapes": [[1]] * 3000}),
    ],
)
def test_injected_faults_make_a_bounded_number_of_calls(family_name, fields):
    class CallLimit(TorchFunctionMode):
        remaining_count = 20_000

        def __torch_function__(self, function, types, arguments=(), options=None):
            self.remaining_count -= 1
            assert self.remaining_count
            return function(*arguments, **options or {})

    family = get_family(family_name)
    case = family.case(**fields)
    t = opstudy.inputs(case, device="cpu")
    for fault in family.faults.values():
        with suppress(opstudy.Unsupported), CallLimit():
            fault(case, t)


def test_stale_row_is_located():
    _, fault = find_variant(get_family("lstm").faults, "stale h")
    detail = get_first_row(fault, "lstm", LSTM_CASE, phases="forward")["detail"]
    assert "from step 8 on, last row only; first at [8, 3, 0]" in detail


def test_lost_precision_is_named_where_no_fault_matches():
    assert "consistent with TF32" in get_first_row(lambda case, t: round_to_tf32(pool(t)))["detail"]
    assert "consistent with bfloat16" in get_first_row(lambda case, t: pool(t).bfloat16().float())["detail"]


def test_ties_need_indices_or_first_maximum():
    case = CASE | {"mode": "max", "data": "ties"}
    _, pool_last = find_variant(get_family("pooling").sound, "last maximum")
    opstudy.assert_correct(pool_last, "pooling", cases=[case])
    results = opstudy.study(
        "pooling", cases=[case], runners=[lambda case, t: pool_last(case, t)[0]], timed=False
    )
    assert results.frame.status.tolist() == ["pass", "fail"]
    assert "ties alone explain it" in results.frame.detail[1]
