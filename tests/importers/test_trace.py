"""Tracing of a model's calls, and the report section that sums their times."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import opstudy
from opstudy.core.errors import UsageError
from opstudy.importers.tracing import trace
from opstudy.rendering.model_time import render_model_time

IMAGE = torch.linspace(-1, 1, 2 * 3 * 8 * 8).view(2, 3, 8, 8)
STEPS = torch.ones(5, 2, 4)


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs, **options):
        return self.function(*inputs, **options)


class BranchingModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Dropout())
        self.pool = nn.MaxPool2d(2)

    def forward(self, x):
        x = self.stem(x)
        return torch.cat([self.pool(x), self.pool(-x), F.avg_pool2d(x, 2)], 1)


def get_call_counts(suite):
    return {case.id: case.calls for name, cases in suite.cases.items() if name != "adam" for case in cases}


def pack_steps(*lengths):
    return pack_padded_sequence(STEPS, lengths)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (nn.MaxPool2d(3, 2, 1, ceil_mode=True), IMAGE, {"2x3x8x8-max-k3-s2-p1-ceil": 1}),
        (nn.MaxPool2d((2, 3), dilation=2, return_indices=True), IMAGE[0], {"1x3x8x8-max-k2x3-s2x3-d2": 1}),
        (nn.AvgPool2d(3, 1, 1, count_include_pad=False), IMAGE, {"2x3x8x8-avg-k3-s1-p1": 1}),
        (
            nn.AvgPool2d(2),
            IMAGE.to(memory_format=torch.channels_last),
            {"2x3x8x8-avg_inclusive-k2-s2-nhwc": 1},
        ),
        (nn.MaxPool1d(2, padding=1), IMAGE[0], {"3x8x1x8-max-k1x2-s1x2-p0x1": 1}),
        (nn.AdaptiveAvgPool2d(1), IMAGE, {"2x3x8x8-avg-k8-s8": 1}),
        (nn.AdaptiveMaxPool2d((2, None)), torch.ones(1, 1, 7, 3), {"1x1x7x3-max-k4x1-s3x1": 1}),
        (lambda x: torch.concatenate([x, x[:, :0], torch.empty(0)], axis=-3), IMAGE, {"2x3x8x8+2x0x8x8": 1}),
        (lambda x: torch.stack((x, x), dim=-1), STEPS, {"5x2x4x1(2)-axis3": 1}),
        (lambda x: torch.hstack((x, x)), torch.ones(3), {"3(2)-axis0": 1}),
        (nn.LSTM(4, 6, 3, bidirectional=True), STEPS, {"b2-t5-h6-i4-bias": 2, "b2-t5-h6-i12-bias": 4}),
        (nn.LSTM(4, 4, 2, bias=False, batch_first=True), STEPS, {"b5-t2-h4": 2}),
        (nn.LSTM(4, 4), STEPS[:, 0], {"b1-t5-h4-bias": 1}),
        (nn.LSTM(4, 4), pack_steps(3, 3), {"b2-t3-h4-bias": 1}),
        (nn.LSTMCell(4, 6), STEPS[0], {"b2-t1-h6-i4-bias": 1}),
        (nn.RNNCell(4, 6, nonlinearity="relu"), STEPS[0], {"b2-i4-h6-relu": 1}),
    ],
)
def test_call_is_recorded_as_its_cases(function, x, expected):
    suite = trace(FunctionModule(function), x)
    assert (get_call_counts(suite), suite.left_out) == (expected, [])


@pytest.mark.parametrize(
    ("function", "x", "reason"),
    [
        (nn.AdaptiveAvgPool2d(5), IMAGE, "from 8 to 5"),
        (nn.AvgPool2d(2, divisor_override=3), IMAGE, "divisor_override"),
        (nn.MaxPool3d(2), IMAGE, "3-D"),
        (nn.LPPool2d(2, 2), IMAGE, "no family"),
        (nn.MaxPool2d(2), IMAGE.double(), "float64"),
        (lambda x: torch.cat([x, x.half()]), IMAGE, "converts"),
        (lambda x: torch.cat([x, x]), torch.arange(3), "int64"),
        (nn.LSTM(4, 6, proj_size=2), STEPS, "projection"),
        (nn.LSTM(4, 6), pack_steps(3, 2), "differ in length"),
        (nn.GRU(4, 6), STEPS, "no family"),
        (nn.RNN(4, 6), STEPS, "whole sequence"),
        (nn.RNNCell(4, 6, bias=False), STEPS[0], "biases"),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")
def test_unsupported_call_is_listed_with_module_and_reason(function, x, reason):
    suite = trace(FunctionModule(function), x)
    (remark,) = suite.left_out
    assert not get_call_counts(suite)
    assert reason in remark.reason
    assert remark.places == (
        "FunctionModule.function" if isinstance(function, nn.Module) else "FunctionModule",
    )


@pytest.mark.parametrize("size", range(1, 13))
def test_recorded_window_is_equivalent_to_adaptive_pooling(size):
    x = torch.randn(1, 1, size, size, generator=torch.Generator().manual_seed(0))
    for output_size in range(1, 14):
        for case in trace(nn.AdaptiveAvgPool2d(output_size), x).cases.get("pooling", []):
            torch.testing.assert_close(
                F.avg_pool2d(x, case.window, case.stride), F.adaptive_avg_pool2d(x, output_size)
            )


def test_inexact_case_is_reported():
    assert "neither dense" in trace(nn.MaxPool2d(2), IMAGE[..., ::2]).changed[0].reason
    assert "time-first" in trace(nn.LSTM(4, 4, batch_first=True), STEPS).changed[0].reason


def test_trainable_parameters_form_one_adam_case():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3))
    model[1].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    suite = trace(model, STEPS)
    assert [case.shapes for case in suite.cases["adam"]] == [((4, 4), (4,), (4,), (3, 4))]
    assert suite.left_out[0].places == ("Sequential.2.bias",)


def test_keywords_autocast_meta_and_compiled_models():
    expected = {"2x4x8x8-max-k2-s2": 2, "2x4x8x8-avg_inclusive-k2-s2": 1, "2x4x4x4(3)": 1}
    assert get_call_counts(trace(BranchingModel(), x=IMAGE)) == expected
    assert get_call_counts(trace(BranchingModel().to("meta"), IMAGE.to("meta"))) == expected
    assert get_call_counts(trace(torch.compile(BranchingModel(), backend="eager"), IMAGE)) == expected
    with torch.autocast("cpu", torch.bfloat16):
        dtypes = trace(BranchingModel(), IMAGE).dtypes
    assert dtypes == {"pooling": ["bfloat16"], "concat": ["bfloat16"], "adam": ["float32"]}


@pytest.mark.filterwarnings("ignore:`torch.jit.script.* is deprecated")
def test_scripted_module_is_listed_as_left_out():
    suite = trace(nn.Sequential(torch.jit.script(nn.Sequential(nn.MaxPool2d(2)))), IMAGE)
    assert [(remark.op, remark.places) for remark in suite.left_out] == [("TorchScript", ("Sequential.0",))]


class StatefulModel(BranchingModel):
    def __init__(self):
        super().__init__()
        self.table, self.history = nn.Embedding(2, 9, max_norm=0.1), []

    def forward(self, x, fail):
        self.history.append(random.random() + np.random.rand())
        self.last = super().forward(x), self.table(torch.tensor([1]))
        self.eval()
        if fail:
            raise KeyError("the model's own error")


@pytest.mark.parametrize("fail", [False, True])
def test_model_and_rng_states_are_restored(fail):
    def get_rng_states():
        return torch.get_rng_state().tolist(), random.getstate(), str(np.random.get_state())

    model = StatefulModel()
    loss = model.stem(IMAGE).sum()
    state, before = copy.deepcopy(model.state_dict()), get_rng_states()
    if fail:
        with pytest.raises(KeyError, match="own error"):
            trace(model, IMAGE, fail)
    else:
        trace(model, IMAGE, fail)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert get_rng_states() == before
    assert not model.history and not hasattr(model, "last")
    assert all(module.training and not module._forward_hooks for module in model.modules())
    loss.backward()


def test_untraceable_model_raises_usage_error():
    with pytest.raises(UsageError, match="Module"):
        trace(torch.relu, IMAGE)
    with pytest.raises(UsageError, match="lazy"):
        trace(nn.LazyLinear(3), IMAGE)


def test_repr_lists_cases_and_escapes_html():
    suite = trace(BranchingModel(), IMAGE)
    assert "pooling: 2 cases, 3 calls, in float32" in repr(suite)
    assert "2x4x4x4(3)" in suite._repr_html_()
    assert "&lt;i&gt;" in trace(type("<i>", (nn.Identity,), {})(), IMAGE)._repr_html_()


def test_saved_trace_runs_and_report_weights_cases_by_calls(tmp_path):
    suite, path = trace(BranchingModel(), IMAGE), tmp_path / "model.yaml"
    suite.save(path)
    assert {family: opstudy.cases(family, "traced", path) for family in suite.cases} == suite.cases
    with pytest.raises(UsageError, match="overwrite"):
        trace(nn.MaxPool2d(2), IMAGE).save(path)
    results = opstudy.study("pooling", params=path, runners="torch", device="cpu")
    assert results.passed
    assert "Training step in float32" in render_model_time(results).text
