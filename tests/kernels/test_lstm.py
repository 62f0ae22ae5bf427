"""The LSTM kernels. test_lstm_gpu.py has the tests of the persistent launches."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from opstudy.core.precision import disable_tf32
from opstudy.families.fault_helpers import apply_fault
from opstudy.families.lstm.runners import disable_vendor_libraries
from tests.kernels.support import (
    DEVICE,
    IGNORE_INTERPRETER_DEPRECATION,
    IGNORE_NONFINITE_WARNINGS,
    assert_rows_pass,
)

pytest.importorskip("triton")
from opstudy.kernels import lstm
from opstudy.kernels.ops.lstm.tiling import StepTiling

SHAPES = {"x": (3, 2, 5), "h0": (2, 4), "c0": (2, 4), "w_ih": (16, 5), "w_hh": (16, 4), "bias": (16,)}
pytestmark = IGNORE_INTERPRETER_DEPRECATION


def make_operands(**shape_overrides):
    generator = torch.Generator().manual_seed(0)
    shapes = (SHAPES | shape_overrides).values()
    return [shape and torch.randn(shape, generator=generator).to(DEVICE).requires_grad_() for shape in shapes]


def run_torch_lstm(x, h0, c0, w_ih, w_hh, bias):
    with disable_tf32("float32"), disable_vendor_libraries():
        weights = (w_ih, w_hh, bias, torch.zeros_like(bias))
        y, h, c = torch.lstm(x, (h0[None], c0[None]), weights, True, 1, 0, True, False, False)
    return y, h[0], c[0]


@pytest.mark.slow
@IGNORE_NONFINITE_WARNINGS
@settings(max_examples=5)
@given(
    st.fixed_dictionaries(
        {
            "batch": st.integers(1, 20),
            "steps": st.integers(1, 3),
            "hidden": st.sampled_from([1, 7, 16, 19]),
            "input_mode": st.sampled_from(["linear", "skip"]),
            "bias": st.booleans(),
            "data": st.sampled_from(["normal", "saturating"]),
            "view": st.sampled_from(["dense", "offset", "strided", "transposed", "padded"]),
            "backward_twice": st.booleans(),
        }
    ),
    st.sampled_from(["float32", "float16"]),
)
def test_random_small_layers_pass(case, dtype):
    assert_rows_pass("lstm", dtype, case)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("input_scale", "gradient_scale"), [(2.0**100, 1), (2.0**-100, 1), (1, 2.0**100), (1, 2.0**-100)]
)
def test_float32_passes_at_extreme_magnitudes(input_scale, gradient_scale):
    def run_rescaled(case, t):
        """Scale by powers of two, which cancel exactly but change the magnitudes inside the kernels."""
        t = t.map(lambda tensor: apply_fault(tensor, gradient=lambda gradient: gradient / gradient_scale))
        outputs = lstm(t.x * input_scale, t.h0, t.c0, t.w_ih / input_scale, t.w_hh, t.bias)
        return [
            apply_fault(tensor, gradient=lambda gradient: gradient * gradient_scale) for tensor in outputs
        ]

    for hidden in (16,) if DEVICE == "cpu" else (16, 256, 1024):
        case = {"batch": 16, "steps": 2 if DEVICE == "cpu" else 9, "hidden": hidden}
        assert_rows_pass("lstm", "float32", case, run_rescaled)


@pytest.mark.parametrize("output_index", range(3))
def test_gradient_of_single_output_matches_pytorch(output_index):
    inputs = make_operands()
    actual, expected = (
        torch.autograd.grad(function(*inputs)[output_index].sum(), inputs)
        for function in (lstm, run_torch_lstm)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("warp_split_k", [False, True])
def test_resident_and_streamed_weights_combine(warp_split_k, monkeypatch):
    tiling = StepTiling(64, 16, 1, 4, warp_split_k, chunk_k=64, resident_chunks=1, is_persistent=False)
    tiling = tiling._replace(block_k=64, num_stages=2, alternates_direction=True)
    monkeypatch.setattr("opstudy.kernels.ops.lstm.recurrence.rank_tilings", lambda problem: [tiling])
    # Plans are cached by shape, so each tiling needs its own batch size.
    assert_rows_pass(
        "lstm", "float16", {"batch": 3 + warp_split_k, "steps": 2, "hidden": 80, "input_mode": "skip"}
    )


def test_input_gradient_is_unchanged_by_autocast_and_frozen_weights():
    x, *others = make_operands()
    expected = torch.autograd.grad(run_torch_lstm(x, *others)[0].sum(), x)
    with torch.autocast(DEVICE):
        actual = torch.autograd.grad(lstm(x, *[tensor.detach() for tensor in others])[0].sum(), x)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_saved_tensor_hooks_may_change_strides(dtype):
    inputs = [
        tensor.to(dtype)
        for tensor in make_operands(
            x=(2, 2, 16), h0=(2, 16), c0=(2, 16), w_ih=(64, 16), w_hh=(64, 16), bias=(64,)
        )
    ]
    expected = torch.autograd.grad(lstm(*inputs)[0].sum(), inputs)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: tensor.detach().transpose(0, -1).contiguous(), lambda tensor: tensor.transpose(0, -1)
    ):
        y = lstm(*inputs)[0]
    torch.testing.assert_close(torch.autograd.grad(y.sum(), inputs), expected)


@IGNORE_NONFINITE_WARNINGS
def test_infinite_input_saturates_gates():
    x, *others = (tensor.detach() for tensor in make_operands())
    x[1, 0, 2] = torch.inf
    expected = run_torch_lstm(x, *others)
    assert expected[0].isfinite().all()
    torch.testing.assert_close(lstm(x, *others), expected)


@pytest.mark.slow
def test_training_losses_match_nn_lstm():
    def iter_losses(uses_kernel):
        torch.manual_seed(0)
        layer, head = torch.nn.LSTM(3, 12).to(DEVICE), torch.nn.Linear(12, 1).to(DEVICE)
        x, zeros = torch.randn(4, 8, 3).to(DEVICE), torch.zeros(8, 12, device=DEVICE)
        w_ih, w_hh, b_ih, b_hh = layer.parameters()
        optimizer = torch.optim.SGD([*layer.parameters(), *head.parameters()], 0.5, momentum=0.5)
        for _ in range(12):
            y = lstm(x, zeros, zeros, w_ih, w_hh, b_ih + b_hh)[0] if uses_kernel else layer(x)[0]
            loss = (head(y) - x[..., :1].cumsum(0) / 2).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    with disable_tf32("float32"):
        actual, expected = list(iter_losses(True)), list(iter_losses(False))
    assert actual == pytest.approx(expected, rel=1e-3)
    assert actual[-1] < actual[0] / 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([tensor.double() for tensor in make_operands()], "not supported"),
        ([make_operands()[0].half(), *make_operands()[1:]], "same dtype"),
        (make_operands(x=(2, 5)), "do not match"),
        (make_operands(h0=(1, 2, 4)), "do not match"),
        (make_operands(c0=(3, 4)), "do not match"),
        (make_operands(w_ih=None), "do not match"),
        (make_operands(w_hh=(4, 16)), "do not match"),
        (make_operands(bias=(4,)), "do not match"),
        (make_operands(x=(0, 2, 5)), "no size may be zero"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        lstm(*arguments)


@pytest.mark.slow
def test_batch_groups_continue_along_grid_z(monkeypatch):
    monkeypatch.setattr("opstudy.kernels.ops.lstm.tiling.MAX_GRID", (2**31 - 1, 2, 65_535))
    monkeypatch.setattr("opstudy.kernels.ops.lstm.tiling.has_hopper_ptx", lambda device: False)
    assert_rows_pass("lstm", "float16", {"batch": 131, "steps": 1, "hidden": 16, "input_mode": "skip"})
