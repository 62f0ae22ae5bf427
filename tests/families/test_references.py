"""Each reference agrees with an independent implementation: PyTorch in float64, or a worked example."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

import opstudy
from opstudy.families import batch_chunks, get_family
from opstudy.families.lstm import scan

sizes = st.integers(1, 6)


def draw_case(family, **fields):
    """Return the case, its inputs, and float64 copies of them that require gradients."""
    case = get_family(family).case(**fields)
    t = opstudy.inputs(case, device="cpu")
    return case, t, t.map(lambda x: x.double().requires_grad_())


def assert_matches_autograd(expected, outputs, upstream, inputs):
    gradients = torch.autograd.grad(outputs, inputs, upstream)
    for (name, reference_value), torch_value in zip(expected.leaves(), [*outputs, *gradients], strict=True):
        torch.testing.assert_close(
            reference_value, torch_value.detach(), rtol=1e-9, atol=1e-10, equal_nan=True, msg=name
        )


def assert_lstm_matches_pytorch(**fields):
    case, t, t64 = draw_case("lstm", **fields)
    w_ih = torch.eye(case.hidden).double().repeat(4, 1) if t64.w_ih is None else t64.w_ih
    weights = [w_ih, t64.w_hh] + ([t64.bias, 0 * t64.bias.detach()] if case.bias else [])
    y, h, c = torch.lstm(t64.x, (t64.h0[None], t64.c0[None]), weights, case.bias, 1, 0, True, False, False)
    inputs = [x for x in (t64.x, t64.h0, t64.c0, t64.w_ih, t64.w_hh, t64.bias) if x is not None]
    assert_matches_autograd(
        opstudy.reference(case, t, "train"), [y, h[0], c[0]], [t64.dy, t64.dh, t64.dc], inputs
    )


@given(sizes, sizes, sizes, sizes, st.booleans(), st.booleans())
def test_lstm_matches_pytorch(batch, steps, hidden, input_size, skip, bias):
    mode = {"input_mode": "skip"} if skip else {"input_size": input_size}
    assert_lstm_matches_pytorch(batch=batch, steps=steps, hidden=hidden, bias=bias, **mode)


def test_lstm_in_time_segments_and_batch_chunks_matches_pytorch(monkeypatch):
    monkeypatch.setattr(scan, "SEGMENT_LENGTH", 8)
    monkeypatch.setattr(batch_chunks, "CHUNK_SIZE", 500)
    assert_lstm_matches_pytorch(batch=5, steps=70, hidden=3, bias=True)


@given(
    sizes,
    sizes,
    sizes,
    sizes,
    st.sampled_from(["tanh", "relu", "identity"]),
    st.sampled_from(["row", "batch"]),
)
def test_rnn_cell_matches_pytorch(batch, input_size, state_size, hidden, activation, bias):
    fields = {"batch": batch, "input_size": input_size, "state_size": state_size, "hidden": hidden}
    case, t, t64 = draw_case("rnn_cell", activation=activation, bias=bias, **fields)
    a = F.linear(t64.x, t64.w_ih) + F.linear(t64.h, t64.w_hh) + t64.b_ih + t64.b_hh
    y = a if activation == "identity" else getattr(torch, activation)(a)
    assert_matches_autograd(
        opstudy.reference(case, t, "train"),
        [y],
        [t64.dy],
        [t64.x, t64.h, t64.w_ih, t64.w_hh, t64.b_ih, t64.b_hh],
    )


size_pairs = st.tuples(st.integers(1, 4), st.integers(1, 4))


@pytest.mark.parametrize("mode", ["max", "avg", "avg_inclusive"])
@given(
    size_pairs,
    size_pairs,
    size_pairs,
    size_pairs,
    st.booleans(),
    st.sampled_from(["normal", "ties", "nan", "infinite"]),
)
def test_pooling_matches_pytorch(mode, window, stride, padding, dilation, ceil_mode, data):
    padding = tuple(min(p - 1, k // 2) for p, k in zip(padding, window, strict=True))
    dilation = tuple(min(value, 2) if mode == "max" else 1 for value in dilation)
    geometry = {
        "window": window,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "ceil_mode": ceil_mode,
    }
    case, t, t64 = draw_case("pooling", shape=(2, 2, 8, 9), mode=mode, data=data, **geometry)
    if mode == "max":
        y = F.max_pool2d(t64.x, window, stride, padding, dilation, ceil_mode)
    else:
        y = F.avg_pool2d(t64.x, window, stride, padding, ceil_mode, mode == "avg_inclusive")
    assert_matches_autograd(opstudy.reference(case, t, "train"), [y], [t64.dy], [t64.x])


def test_max_pooling_of_only_padding_is_negative_infinity():
    case, t, _ = draw_case("pooling", shape=(1, 1, 1, 1), mode="max", window=1, padding=(0, 1))
    expected = opstudy.reference(case, t, "train")
    assert expected.y.flatten().tolist() == [-math.inf, t.x.item(), -math.inf]
    assert expected.dx.item() == t.dy[0, 0, 0, 1].item()


@pytest.mark.parametrize(("index", "expected"), [("mask", [3, 2]), ("image", [0, 1])])
def test_index_encodings_match_an_example(index, expected):
    case, t, _ = draw_case("pooling", shape=(1, 1, 1, 2), mode="max", window=2, padding=1, index=index)
    runner = next(runner for runner in get_family("pooling").runners if runner.name == "torch-indexed")
    assert runner(case, t)[1].flatten().tolist() == expected


@given(st.booleans(), st.booleans(), st.booleans(), st.integers(0, 50))
def test_adam_matches_pytorch(decoupled, amsgrad, maximize, start_step):
    options = {"lr": 0.125, "betas": (0.75, 0.875), "eps": 0.25, "weight_decay": 0.5, "amsgrad": amsgrad}
    case, t, t64 = draw_case(
        "adam", shapes=[[9]], decoupled=decoupled, maximize=maximize, start_step=start_step, **options
    )
    t64 = t64.map(torch.Tensor.detach)
    (p,) = t64.params
    p.grad = t64.grads[0]
    optimizer = (torch.optim.AdamW if decoupled else torch.optim.Adam)([p], maximize=maximize, **options)
    moments = {name[:-1]: vars(t64)[name][0] for name in ("exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs")}
    optimizer.state[p] = {"step": t64.step, **moments}
    optimizer.step()
    for name, reference_value in opstudy.reference(case, t).leaves():
        torch.testing.assert_close(reference_value, dict(t64.leaves())[name], rtol=1e-12, atol=1e-12)


def test_adam_amp_unscales_gradients_and_skips_on_found_inf():
    case = get_family("adam").case(shapes=[[1]], lr=0.5, eps=0, grad_scale=4)
    t = opstudy.inputs(case, "amp", "cpu")
    t.grads[0].fill_(8)
    stepped = opstudy.reference(case, t)
    assert stepped.exp_avgs[0].item() == pytest.approx(0.2)
    assert stepped.half_params[0].item() == pytest.approx(t.params[0].item() - 0.5)
    t.found_inf.fill_(1)
    skipped = opstudy.reference(case, t)
    assert (skipped.params[0].item(), skipped.step.item()) == (t.params[0].item(), 0)


layouts = st.sampled_from(["nchw", "nhwc", "nChw8c", "nChw16c"])


@given(st.integers(0, 3), st.integers(0, 19), layouts, layouts, layouts)
def test_concat_and_split_match_elementwise_indexing(axis, size, first, second, out_layout):
    shapes = [(2, 9, 2, 3), tuple(size if dim == axis else n for dim, n in enumerate((2, 9, 2, 3)))]
    assume(axis == 1 or size < 4)
    case, t, _ = draw_case("concat", shapes=shapes, axis=axis, layouts=(first, second), out_layout=out_layout)

    def get_element(tensor, layout, n, c, h, w):
        block = {"nChw8c": 8, "nChw16c": 16}.get(layout)
        return (tensor[n, c // block, h, w, c % block] if block else tensor[n, c, h, w]).item()

    y, pieces = opstudy.reference(case, t), opstudy.reference(case, t, "split").pieces
    for source_index, (shape, layout) in enumerate(zip(shapes, (first, second), strict=True)):
        for index in itertools.product(*map(range, shape)):
            y_index = [i + shapes[0][axis] * (dim == axis) * source_index for dim, i in enumerate(index)]
            assert get_element(y, out_layout, *y_index) == get_element(
                t.sources[source_index], layout, *index
            )
            assert get_element(pieces[source_index], layout, *index) == get_element(t.y, out_layout, *y_index)
    assert y.count_nonzero() == math.prod(case.out_shape)
