"""Each class of variance rule accepts PyTorch's own result and rejects a small error in any output."""

import pytest
import torch
import torch.nn.functional as F

from opstudy.check.verdict import compute_score
from opstudy.core.noisy import Noisy
from opstudy.core.reference.propagation import propagate_noise

INDICES = torch.tensor([3, 0, 3, 7, 3])


def write_through_view(x, y):
    z = x * y
    z[:, ::2].mul_(y[:, ::2]).add_(0.1)
    return z


def convolve_and_pool(x, y):
    return F.max_pool2d(F.conv2d(x.view(2, 2, 16, 16), y[:4, :2, None, None], y[0, :4]).relu(), 3, 2, 1)


def run_lstm(x, y):
    state = [y[None, :2, :8]] * 2
    return torch.lstm(
        x.view(4, 2, -1)[..., :8], state, [y[:, :8] / 3, y[:, 8:16] / 3], False, 1, 0, False, False, False
    )[0]


FUNCTIONS = {
    "arithmetic": lambda x, y: (x - 0.3 * y) / (2 + y * y) / 3,
    "pointwise": lambda x, y: (x * y).sin() + (y.square() + 1).log(),
    "gelu": lambda x, y: F.gelu(x) * y,
    "clamp": lambda x, y: (x * y + y).clamp(-0.7, 0.3),
    "abs": lambda x, y: (x * y - 1).abs(),
    "floor": lambda x, y: (x * y).floor() * y,
    "where": lambda x, y: torch.where(x * y > 0.5, x, 2 * y),
    "movement": lambda x, y: F.pad(torch.cat([x * y, y]).flip(0), (1, 2), value=0.1),
    "index": lambda x, y: (x * y)[INDICES],
    "view": write_through_view,
    "cumsum": lambda x, y: (x * y).cumsum(1),
    "layer_norm": lambda x, y: F.layer_norm(x, [32]) * y,
    "cross_entropy": lambda x, y: F.cross_entropy((x + y)[:5], INDICES, reduction="none"),
    "attention": lambda x, y: F.scaled_dot_product_attention(
        x[None, None], y[None, None], y[None, None], is_causal=True
    ),
    "max": lambda x, y: (x @ y).max(1).values,
    "topk": lambda x, y: (x * y).topk(3).values,
    "pool": convolve_and_pool,
    "lstm": run_lstm,
    "sampled": lambda x, y: F.avg_pool2d((x * y)[None], 2),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_rule_is_sound_and_tight(name, dtype):
    def run(inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        result = FUNCTIONS[name](*inputs)
        upstream = torch.arange(result.numel()).remainder(7).sub(3).view(result.shape).to(dtype)
        return [result.detach(), *torch.autograd.grad(result, inputs, upstream, materialize_grads=True)]

    inputs = torch.randn(2, 32, 32, generator=torch.Generator().manual_seed(0)).to(dtype).unbind()
    error = 1e-3 if dtype == torch.float32 else 0.25
    for actual, expected in zip(run(inputs), propagate_noise(run, list(map(Noisy, inputs))), strict=True):
        assert compute_score(actual, expected).passed
        assert not actual.any() or not compute_score(actual * (1 + error), expected).passed


def test_variance_equals_that_of_the_same_formula_on_noisy():
    def compute(x, y):
        return ((x @ y).tanh() * x - y).sum(1)

    inputs = list(map(Noisy, torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0)).half()))
    (expected,) = propagate_noise(lambda tensors: [compute(*tensors)], inputs)
    torch.testing.assert_close(expected.variance, compute(*inputs).variance, rtol=1e-12, atol=0)


def test_data_movement_is_exact():
    x = Noisy(torch.arange(6.0).div(7).view(2, 3))
    (expected,) = propagate_noise(lambda tensors: [torch.cat(tensors * 2).T.contiguous().relu()], [x])
    assert expected.variance is None
