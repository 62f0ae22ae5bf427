"""Adam's inputs expose eps and weight decay with usual hyperparameters, and extreme values are refused."""

import pytest
import torch

import opstudy
from opstudy.families.adam import FAMILY

FLOAT32_STATE = ("float32", "amp")


def check_runner(runner, dtype, **fields):
    results = opstudy.study("adam", dtype, cases=[fields], runners=[runner], device="cpu", timed=False)
    return results.rows[0]["status"]


@pytest.mark.parametrize("start_step", [0, 1000])
@pytest.mark.parametrize("shapes", [["4"], ["33x31", "7"]], ids=str)
@pytest.mark.parametrize(
    ("fault", "dtypes", "fields"),
    [
        ("eps omitted", FAMILY.dtypes, {}),
        ("eps omitted", FAMILY.dtypes, {"eps": 1e-15, "weight_decay": 0.01}),
        ("eps under the square root", (*FLOAT32_STATE, "bfloat16"), {}),
        ("eps added before bias correction", FLOAT32_STATE, {}),
        ("weight decay omitted", FAMILY.dtypes, {"weight_decay": 1e-4}),
        ("weight decay omitted", FLOAT32_STATE, {"weight_decay": 0.01, "decoupled": True}),
        (
            "coupled and decoupled weight decay swapped",
            FAMILY.dtypes,
            {"weight_decay": 0.01, "decoupled": True},
        ),
    ],
    ids=str,
)
def test_fault_is_rejected_with_default_hyperparameters(fault, dtypes, fields, shapes, start_step):
    for dtype in dtypes:
        case = {"shapes": shapes, "start_step": start_step, **fields}
        assert check_runner(FAMILY.faults[fault], dtype, **case) == "fail", dtype
        assert check_runner("torch", dtype, **case) == "pass", dtype


@pytest.mark.parametrize("dtype", FAMILY.dtypes)
@pytest.mark.parametrize("eps", [0, 1e-30, 1e-8, 1e-3, 10])
def test_correct_variants_pass_for_any_eps(dtype, eps):
    for runner in FAMILY.sound.values():
        assert check_runner(runner, dtype, shapes=["200"], eps=eps, start_step=3, weight_decay=1e-4) == "pass"


def test_probe_count_does_not_grow_with_the_tensor():
    t = opstudy.inputs(FAMILY.case(shapes=["100000"], weight_decay=0.1), device="cpu")
    assert [(t.params[0] == value).sum().item() for value in (0, 1)] == [8, 8]


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("grad_scale", 1e39, "overflows float32"),
        ("grad_scale", 1e-50, "underflow"),
        ("grad_scale", 1e-9, "float16 gradients underflow"),
        ("lr", 1e-50, "underflows float32"),
        ("eps", 1e-40, "underflows float32"),
        ("weight_decay", 1e-50, "underflows float32"),
        ("betas", [1e-50, 0.5], "underflows float32"),
    ],
)
def test_value_outside_the_arithmetic_range_is_refused(field, value, message):
    with pytest.raises(opstudy.UsageError, match=f"{field}.*{message}"):
        check_runner("torch", "amp", shapes=["4"], **{field: value})


@pytest.mark.parametrize("data", ["normal", "tiny"])
@pytest.mark.parametrize("grad_scale", [2**-14, torch.finfo(torch.float32).max])
def test_extreme_valid_grad_scale_gives_finite_gradients(grad_scale, data):
    t = opstudy.inputs(FAMILY.case(shapes=["1000"], grad_scale=grad_scale, data=data), "amp", "cpu")
    assert t.grads[0].isfinite().all()
    assert t.grads[0].any()
