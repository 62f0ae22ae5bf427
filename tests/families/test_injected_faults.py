"""On the `quick` suites, the rule rejects every injected fault and accepts every correct variant."""

import pytest
import torch

import opstudy
from opstudy.check.fault_injection import run_fault_injection
from opstudy.families import FAMILY_NAMES, get_family

FAMILIES = [get_family(name) for name in FAMILY_NAMES]
FAMILY_DTYPE_PAIRS = [(family.name, dtype) for family in FAMILIES for dtype in family.dtypes]


@pytest.mark.parametrize("family", FAMILIES, ids=FAMILY_NAMES)
def test_family_has_faults_correct_variants_and_the_float_dtypes(family):
    assert len(family.faults) >= 7
    assert len(family.sound) >= 2
    assert {"float32", "float16", "bfloat16"} <= set(family.dtypes)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES, ids=FAMILY_NAMES)
def test_quick_rejects_every_fault_without_false_alarms(family):
    effective_faults = set()
    for dtype in family.dtypes:
        result = run_fault_injection(family, opstudy.cases(family), dtype, torch.device("cpu"), seed=1)
        assert result["false_alarms"]["opstudy"] == 0
        for fault in result["faults"]:
            if fault["score"] is not None:
                effective_faults.add(fault["fault"])
                assert "opstudy" in fault["caught_by"], (dtype, fault)
    assert effective_faults == set(family.faults)


@pytest.mark.parametrize("family", FAMILIES, ids=FAMILY_NAMES)
def test_every_fault_accepts_strided_inputs(family):
    """Fault injection stops running a fault once every rule has caught it, which can hide an exception."""
    case = next(case for case in opstudy.cases(family) if case.view == "strided")
    for function in family.faults.values():
        t = opstudy.inputs(case, device="cpu").map_named(
            lambda name, x: torch.stack([x, x], -1)[..., 0] if case.viewed in ("all", name) else x
        )
        assert (function(case, t) is None) == bool(family.state)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), FAMILY_DTYPE_PAIRS)
def test_correct_variants_pass_on_many_seeds(name, dtype):
    family = get_family(name)
    for seed in range(100, 106):
        cases = opstudy.cases(name)[seed % 3 :: 3][:2]
        for function in family.sound.values():
            options = {"cases": cases, "seed": seed, "device": "cpu", "timed": False}
            for row in opstudy.study(name, dtype, runners=[function], **options).rows:
                # A plain function's split is its gradient, which integers do not have.
                is_integer_split = (dtype, row["phase"]) == ("int8", "split")
                assert row["status"] == ("unsupported" if is_integer_split else "pass"), row


def test_error_shared_by_an_entire_row_is_not_reported_as_bias():
    case = {"batch": 1, "input_size": 100, "hidden": 3, "state_size": 100}
    for seed in range(40):
        opstudy.assert_correct("torch", "rnn_cell", "bfloat16", cases=[case], seed=seed, device="cpu")
