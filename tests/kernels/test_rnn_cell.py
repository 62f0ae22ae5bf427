"""The RNN cell's kernels."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.support import (
    DEVICE,
    IGNORE_INTERPRETER_DEPRECATION,
    IGNORE_NONFINITE_WARNINGS,
    assert_rows_pass,
)

pytest.importorskip("triton")
from opstudy.kernels.matmul import tiling
from opstudy.kernels.matmul.problem import MatmulProblem
from opstudy.kernels.ops.rnn_cell.functional import rnn_cell

SHAPES = {"x": (2, 3), "h": (2, 4), "w_ih": (5, 3), "w_hh": (5, 4), "b_ih": (5,), "b_hh": (2, 5)}
pytestmark = IGNORE_INTERPRETER_DEPRECATION


def make_operands(**shape_overrides):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(shape, generator=generator).to(DEVICE) for shape in (SHAPES | shape_overrides).values()
    ]


@pytest.mark.slow
@IGNORE_NONFINITE_WARNINGS
@settings(max_examples=8)
@given(
    st.fixed_dictionaries(
        {
            "batch": st.integers(1, 3),
            "input_size": st.integers(1, 12),
            "state_size": st.integers(1, 12),
            "hidden": st.integers(1, 4),
            "activation": st.sampled_from(["tanh", "relu", "identity"]),
            "bias": st.sampled_from(["row", "batch"]),
            "data": st.sampled_from(["normal", "subnormal", "saturating", "nan"]),
            "view": st.sampled_from(["dense", "offset", "strided", "transposed", "padded"]),
        }
    ),
    st.sampled_from(["float32", "float16"]),
)
def test_random_small_cells_pass(case, dtype):
    assert_rows_pass("rnn_cell", dtype, case)


@pytest.mark.slow
@IGNORE_NONFINITE_WARNINGS
@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        ({"batch": 67, "input_size": 3, "hidden": 5, "activation": "relu", "data": "nan"}, "float16"),
        ({"batch": 2, "input_size": 130, "hidden": 3, "bias": "batch", "view": "transposed"}, "float32"),
        ({"batch": 2, "input_size": 600, "hidden": 3, "bias": "batch"}, "float32"),
        ({"batch": 1, "input_size": 4, "state_size": 9, "hidden": 200, "activation": "relu"}, "float16"),
        ({"batch": 4, "input_size": 77, "state_size": 1200, "hidden": 8}, "float16"),
        ({"batch": 4, "input_size": 1200, "state_size": 77, "hidden": 8}, "float16"),
    ],
)
def test_tiled_cells_pass(case, dtype):
    assert_rows_pass("rnn_cell", dtype, case)


@pytest.mark.parametrize(("batch", "input_size"), [(3, 130), (7, 140)])
def test_single_warp_tiling_passes(monkeypatch, batch, input_size):
    """With one SM, even a small matrix has enough tiles for this tiling."""
    monkeypatch.setattr(tiling, "get_sm_count_and_shared_bytes", lambda device: (1, 2**16))
    case = {"batch": batch, "input_size": input_size, "state_size": 141, "hidden": 13}
    problem = MatmulProblem(13, batch, 141, (141, 1), (1, 141))
    assert tiling.choose_tiling([problem], torch.float32, torch.device(DEVICE), is_summed=True).num_warps == 1
    assert_rows_pass("rnn_cell", "float32", case)


def test_mixed_bias_shapes_and_saved_tensor_hooks_give_correct_gradients():
    inputs = [tensor.t().contiguous().t().requires_grad_() for tensor in make_operands()]
    x, h, w_ih, w_hh, b_ih, b_hh = inputs
    expected = torch.autograd.grad(torch.tanh(x @ w_ih.T + b_ih + h @ w_hh.T + b_hh).sum(), inputs)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: tensor.detach().contiguous(), lambda tensor: tensor
    ):
        y = rnn_cell(*inputs)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), inputs), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*make_operands(), "gelu"], "unknown activation"),
        ([tensor.double() for tensor in make_operands()], "not supported"),
        ([make_operands()[0].half(), *make_operands()[1:]], "same dtype"),
        (make_operands(x=(3,)), "do not match"),
        (make_operands(h=(1, 4)), "do not match"),
        (make_operands(w_hh=(5, 5)), "do not match"),
        (make_operands(b_ih=(1, 5)), "do not match"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        rnn_cell(*arguments)
