"""A trace records calls to opstudy.kernels, and not the torch calls inside them."""

import pytest
import torch
from torch import nn

from opstudy import trace

pytest.importorskip("triton")

from opstudy.kernels import adam_step, avg_pool2d, concat, lstm, max_pool2d, rnn_cell, split

pytestmark = pytest.mark.filterwarnings(
    "ignore:Conversion of an array with ndim > 0:DeprecationWarning:triton"
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def make_ones(*shape):
    return torch.ones(shape, device=DEVICE)


def run_lstm(has_input_weights):
    x, state = make_ones(2, 1, 4), make_ones(1, 4)
    w_ih, bias = (make_ones(16, 4), make_ones(16)) if has_input_weights else (None, None)
    return lstm(x, state, state, w_ih, make_ones(16, 4), bias)


def run_rnn_cell():
    weights, bias = (make_ones(5, 3), make_ones(5, 4)), make_ones(2, 5)
    return rnn_cell(make_ones(2, 3), make_ones(2, 4), *weights, bias, bias, activation="relu")


def run_pooling():
    x = make_ones(1, 2, 6, 6)
    return torch.cat([max_pool2d(x, 2), max_pool2d(x, window=(2, 2)), avg_pool2d(x, 3, 2, 1)], 1)


def run_blocked_concat():
    return concat([make_ones(1, 1, 2, 2, 8)] * 2, 1, layouts="nChw8c", out_layout="nhwc", channels=[3, 8])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (run_pooling, {"1x2x6x6-max-k2-s2": 2, "1x2x6x6-avg_inclusive-k3-s2-p1": 1, "1x2x3x3(3)": 1}),
        (lambda: run_lstm(True), {"b1-t2-h4-bias": 1}),
        (lambda: run_lstm(False), {"b1-t2-h4-skip": 1}),
        (run_rnn_cell, {"b2-i3-h5-s4-relu-batch_bias": 1}),
        (lambda: concat([make_ones(2, 3), make_ones(4, 3)]), {"2x3+4x3-axis0": 1}),
        (run_blocked_concat, {"1x3x2x2+1x8x2x2-nChw8c-to_nhwc": 1}),
        (lambda: split(make_ones(2, 5), [2, 3], -1), {"2x2+2x3": 1}),
    ],
)
@pytest.mark.slow
def test_kernel_call_is_recorded_as_its_case(function, expected):
    result = trace(FunctionModule(function))
    assert {case.id: case.calls for cases in result.cases.values() for case in cases} == expected
    assert result.left_out == []


def test_optimizer_step_is_listed_once_as_left_out():
    tensor_lists = [[make_ones(3)] for _ in range(4)]
    result = trace(FunctionModule(lambda: adam_step(*tensor_lists, torch.zeros(()))))
    assert not result.cases
    assert [(remark.op, remark.count) for remark in result.left_out] == [("kernels.adam_step", 1)]


def test_torch_calls_inside_a_kernel_are_not_recorded():
    namespace = {"__name__": "opstudy.kernels.example", "torch": torch}
    exec("def pad(x): return torch.cat([x, x])", namespace)
    assert not trace(FunctionModule(namespace["pad"]), make_ones(2)).cases


def test_iterator_of_sources_is_reported_and_reaches_the_kernel_intact():
    outputs = []
    result = trace(FunctionModule(lambda: outputs.append(concat(map(make_ones, (2, 3))))))
    assert outputs[0].shape == (5,)
    assert [(remark.op, remark.count) for remark in result.left_out] == [("kernels.concat", 1)]
