"""The Adam kernel."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.support import DEVICE, IGNORE_NONFINITE_WARNINGS, assert_rows_pass

pytest.importorskip("triton")
from opstudy.kernels import AdamStep, adam_step

FLAGS = st.fixed_dictionaries(
    dict.fromkeys(("decoupled", "amsgrad", "maximize", "device_step"), st.booleans())
)


@pytest.mark.slow
@IGNORE_NONFINITE_WARNINGS
@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(1, 40)), min_size=1, max_size=4),
    FLAGS,
    st.sampled_from(["dense", "offset", "transposed"]),
    st.sampled_from(["float32", "float16", "amp"]),
    st.sampled_from([0, 5, 5000]),
)
def test_random_lists_and_options_pass(shapes, flags, view, dtype, start_step):
    case = {
        "shapes": shapes,
        "view": view,
        "start_step": start_step,
        "steps": 3,
        "skipped_steps": [2],
        **flags,
    }
    assert_rows_pass("adam", dtype, case | {"weight_decay": 0.5, "lr": 0.125, "eps": 1e-6}, row_count=1)


@IGNORE_NONFINITE_WARNINGS
@pytest.mark.parametrize("dtype", ["float32", "amp"])
def test_full_chunks_before_and_within_largest_tensor_pass(dtype):
    case = {"shapes": [[1100], [2100], [7]], "device_step": True, "steps": 2, "skipped_steps": [1]}
    assert_rows_pass("adam", dtype, case | {"lr": 0.125, "eps": 1e-6}, row_count=1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"grads": [torch.ones(4)]}, "grads must have the shapes .* at index 0"),
        ({"grads": [torch.ones(3)] * 2}, "at index 1, expected no tensor"),
        ({"exp_avgs": []}, "exp_avgs must have .* got no tensor"),
        ({"exp_avgs": [torch.ones(3).half()]}, "exp_avgs must have .*float16"),
        ({"params": [torch.ones(3).double()]}, "params must be float32, float16 or bfloat16"),
        ({"params": []}, "must not be empty"),
        ({"step": torch.tensor(0)}, "step must be one float32"),
        ({"betas": (1, 0.5)}, "betas in"),
    ],
)
def test_invalid_arguments_raise(overrides, message):
    lists = {name: [torch.ones(3)] for name in ("params", "grads", "exp_avgs", "exp_avg_sqs")}
    with pytest.raises(ValueError, match=message):
        AdamStep(**lists | {"step": torch.zeros(())} | overrides)


def test_adam_step_matches_pytorch_with_new_gradients_and_learning_rates():
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(size, generator=generator).to(DEVICE) for size in (3, 700)]
    expected_params = [param.clone() for param in params]
    optimizer = torch.optim.AdamW(expected_params, weight_decay=0.1)
    moments = [[torch.zeros_like(param) for param in params] for _ in range(2)]
    step = torch.zeros((), device=DEVICE)
    for lr in (0.1, 0.01, 0.2):
        optimizer.param_groups[0]["lr"] = lr
        for param in expected_params:
            param.grad = torch.randn(param.shape, generator=generator).to(DEVICE)
        optimizer.step()
        grads = [param.grad for param in expected_params]
        adam_step(params, grads, *moments, step, lr=lr, weight_decay=0.1, decoupled=True)
    torch.testing.assert_close(params, expected_params)
    assert step == 3
