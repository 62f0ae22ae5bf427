"""Each built-in PyTorch runner passes every row that it supports."""

import pytest
import torch

import opstudy
from opstudy.families import FAMILY_NAMES, get_family

CPU = torch.device("cpu")
FAMILY_DTYPE_PAIRS = [(name, dtype) for name in FAMILY_NAMES for dtype in get_family(name).dtypes]
TINY_CASES = {
    "adam": {"shapes": ["5"], "steps": 2, "device_step": True, "skipped_steps": [1]},
    "concat": {"shapes": ["2x3", "2x1"]},
    "lstm": {"batch": 2, "steps": 1, "hidden": 3},
    "pooling": {"shape": "1x2x4x4", "mode": "max", "window": 2},
    "rnn_cell": {"batch": 2, "input_size": 3, "hidden": 4},
}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), FAMILY_DTYPE_PAIRS)
def test_each_torch_runner_passes_every_quick_row(name, dtype):
    runners = [
        runner
        for runner in get_family(name).runners
        if runner.name.startswith("torch") and not runner.get_unsupported_reason(CPU, dtype)
    ]
    assert "torch" in [runner.name for runner in runners]
    for row in opstudy.study(name, dtype, runners=runners, device="cpu", timed=False).rows:
        has_no_indices = row["runner"] == "torch-indexed" and "-max-" not in row["case"]
        has_strided_grads = row["runner"] == "torch" and row["case"].endswith("-grads") and dtype != "amp"
        assert row["status"] == ("unsupported" if has_no_indices or has_strided_grads else "pass"), row


@pytest.mark.slow
# Importing the compiler triggers this warning inside PyTorch.
@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated:DeprecationWarning")
@pytest.mark.parametrize(("name", "case"), TINY_CASES.items(), ids=list(TINY_CASES))
def test_compile_runner_passes_every_phase(name, case):
    dtype = "amp" if name == "adam" else "float32"
    results = opstudy.study(name, dtype, cases=[case], runners=["compile"], device="cpu", timed=False)
    statuses = [(row["phase"], row["status"]) for row in results.rows]
    assert statuses == [(phase.name, "pass") for phase in get_family(name).phases], results.rows
