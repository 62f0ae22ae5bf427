"""assert_matches_reference: what it accepts, what it rejects, and what it refuses to judge."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from opstudy import UsageError, assert_matches_reference

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def draw(*shape, dtype=torch.float32, grad=True):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(dtype).requires_grad_(grad)


def rms_norm(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def fuse(function):
    return lambda *args: function(*(x.float() for x in args)).to(args[0].dtype)


def scale_gradient(x, factor):
    x = x.clone()
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient * factor)
    return x


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_stepwise_and_fused_kernels_pass(dtype):
    for kernel in (rms_norm, fuse(rms_norm)):
        assert_matches_reference(kernel, rms_norm, draw(4, 768, dtype=dtype), draw(768, dtype=dtype))


def test_wrong_element_is_located():
    def skip_last_column(x, weight):
        return F.pad(rms_norm(x, weight)[:, :-1], (0, 1))

    with pytest.raises(AssertionError, match=r"forward: result: 8 of 264 elements wrong, last column only"):
        assert_matches_reference(skip_last_column, rms_norm, draw(8, 33), draw(33))


@pytest.mark.parametrize("enter_mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_wrong_gradient_is_named_in_any_grad_mode(enter_mode):
    def kernel(x, weight):
        return rms_norm(x, scale_gradient(weight, 1.0001))

    x, weight = draw(8, 33), draw(33)
    with enter_mode():
        with pytest.raises(AssertionError, match="train: dweight"):
            assert_matches_reference(kernel, rms_norm, x, weight)
        assert_matches_reference(kernel, rms_norm, x.detach(), weight.detach())
        assert_matches_reference(rms_norm, rms_norm, torch.ones(8, 33), torch.ones(33))


def test_kernel_without_gradient_fails():
    with pytest.raises(AssertionError, match="missing phase train"):
        assert_matches_reference(lambda x: x.detach().sin(), torch.sin, draw(9))


def test_casts_in_the_reference_are_followed():
    x, weight = draw(64, 256, dtype=torch.bfloat16), draw(256, dtype=torch.bfloat16)
    assert_matches_reference(fuse(rms_norm), fuse(rms_norm), x, weight)
    with pytest.raises(AssertionError):
        assert_matches_reference(rms_norm, fuse(rms_norm), x, weight)


def test_nested_and_keyword_arguments_and_several_outputs():
    def reference(pair, *, options):
        total = pair[0] * options["scale"] + pair[1]
        return {"total": total, "index": options["keys"].argmax(-1), "mask": options["keys"] > 0, "no": None}

    def reorder(pair, *, options):
        return dict(reversed(reference(pair, options=options).items()))

    def shift_index(pair, *, options):
        outputs = reference(pair, options=options)
        return outputs | {"index": outputs["index"] + 1}

    pair, options = [draw(5, 7), draw(7)], {"scale": 0.3, "keys": draw(4, 6, grad=False)}
    assert_matches_reference(reorder, reference, pair, options=options)
    with pytest.raises(AssertionError, match="result_index"):
        assert_matches_reference(shift_index, reference, pair, options=options)


def test_in_place_op_is_checked_on_copies():
    def update(x, step):
        x[1:].add_(step[1:], alpha=0.1)

    def update_every_row(x, step):
        x.add_(step, alpha=0.1)

    x, step = draw(6, 5, grad=False), draw(6, 5)
    original = x.clone()
    assert_matches_reference(update, update, x, step)
    with pytest.raises(AssertionError, match=r"new_x.*first row only"):
        assert_matches_reference(update_every_row, update, x, step)
    assert torch.equal(x, original)


def test_module_parameters_and_buffers_are_checked_and_unchanged():
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), nn.ReLU())
    kernel, x = copy.deepcopy(reference), draw(16, 12)
    state, random_state = copy.deepcopy(reference.state_dict()), torch.get_rng_state()
    assert_matches_reference(kernel, reference, x)
    kernel[1].momentum = 0.11
    with pytest.raises(AssertionError, match=r"new_1\.running_mean"):
        assert_matches_reference(kernel, reference, x)
    for module in (kernel, reference):
        torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    assert all(tensor.grad is None for tensor in [x, *kernel.parameters(), *reference.parameters()])
    assert torch.equal(torch.get_rng_state(), random_state)


def test_module_with_other_parameters_is_a_usage_error():
    with pytest.raises(UsageError, match="same names"):
        assert_matches_reference(nn.Sequential(nn.Linear(3, 3, bias=False)), nn.Linear(3, 3), draw(2, 3))


def test_strides_of_an_input_are_kept():
    def ignore_strides(x):
        return x.as_strided(x.shape, (x.shape[1], 1)).sin()

    with pytest.raises(AssertionError):
        assert_matches_reference(ignore_strides, torch.sin, draw(4, 12, grad=False)[:, :6])


def test_reference_may_return_a_view_or_a_data_dependent_shape():
    for reference in (lambda x: x.T, lambda x: x[x > 0.3]):
        assert_matches_reference(reference, reference, draw(6, 7))


def test_reference_may_read_a_step_count():
    def reference(x, step):
        return x * 0.9 ** (step + 1).item()

    assert_matches_reference(reference, reference, draw(6), torch.tensor(3.0))


def test_guards_apply():
    results = []

    def return_first_result(x):
        results.append(x.sin())
        return results[0]

    def overwrite_input(x):
        y = x.sin()
        x.zero_()
        return y

    for kernel, message in ((return_first_result, "remembered result"), (overwrite_input, "input changed")):
        with pytest.raises(AssertionError, match=message):
            assert_matches_reference(kernel, torch.sin, draw(9, grad=False))


def test_exception_from_the_kernel_propagates():
    with pytest.raises(ZeroDivisionError):
        assert_matches_reference(lambda x: 1 / 0, torch.sin, draw(3))


def iterate_logistic_map(x):
    x = x.sigmoid()
    for _ in range(60):
        x = 3.9 * x * (1 - x)
    return x


@torch.library.custom_op("opstudy_tests::float32_only", mutates_args=())
def float32_only(x: torch.Tensor) -> torch.Tensor:
    return x @ torch.ones(x.shape[-1], 2, dtype=torch.float32)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (lambda x: F.dropout(x, 0.5), r"aten\.bernoulli.* is random"),
        (iterate_logistic_map, r"aten\.\w+.* mostly rounding error"),
        (float32_only, "float32_only.* no float64 form"),
        (lambda x: torch.from_numpy(x.numpy() * 3), r"Tensor\.numpy"),
        (lambda x: x / x.sum().item(), "_local_scalar_dense"),
        (lambda x: torch.fft.rfft(x).abs(), "_fft_r2c.* complex"),
        (lambda x: torch.empty_like(x), r"torch\.empty.* uninitialized"),
        (lambda x: x[(x * 3 / x).long()], r"aten\.index.* depends on rounding"),
        (lambda x: None, "nothing to check"),
        (lambda x: x.shape[0], "return only tensors"),
    ],
)
def test_unjudgeable_reference_is_a_usage_error(reference, message):
    with pytest.raises(UsageError, match=message):
        assert_matches_reference(reference, reference, draw(8, 8, grad=False))
