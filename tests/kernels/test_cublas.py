"""16-bit matmuls ignore PyTorch's global reduced-precision settings, and leave them unchanged."""

import pytest
import torch

pytest.importorskip("triton")
from opstudy.kernels import lstm, rnn_cell
from opstudy.kernels.launch import Launch
from opstudy.kernels.matmul import matmul

REDUCTION_SETTINGS = {
    torch.float16: "allow_fp16_reduced_precision_reduction",
    torch.bfloat16: "allow_bf16_reduced_precision_reduction",
}
pytestmark = pytest.mark.parametrize("dtype", REDUCTION_SETTINGS, ids=str)


def get_settings(dtype):
    settings = torch.backends.cuda.matmul
    return getattr(settings, REDUCTION_SETTINGS[dtype]), settings.allow_fp16_accumulation


def set_settings(dtype, allows_reduced_precision, allows_fp16_accumulation):
    setattr(torch.backends.cuda.matmul, REDUCTION_SETTINGS[dtype], allows_reduced_precision)
    torch.backends.cuda.matmul.allow_fp16_accumulation = allows_fp16_accumulation


@pytest.fixture(autouse=True)
def allow_reduced_precision(dtype):
    previous_settings = get_settings(dtype)
    set_settings(dtype, True, True)
    yield
    set_settings(dtype, *previous_settings)


@pytest.mark.parametrize(
    ("operator", "shapes", "matmul_count"),
    [
        (lambda *operands: lstm(*operands)[0], [(2, 8, 2048), *[(8, 2048)] * 2, *[(8192, 2048)] * 2], 4),
        (rnn_cell, [*[(128, 2048)] * 2, *[(2048, 2048)] * 2, *[(2048,)] * 2], 2),
    ],
    ids=["lstm", "rnn_cell"],
)
def test_reduced_precision_is_off_in_every_cublas_call(dtype, operator, shapes, matmul_count, monkeypatch):
    observed_settings, original_mm = [], torch.mm

    def record_settings(*arguments, **options):
        observed_settings.append(get_settings(dtype))
        return original_mm(*arguments, **options)

    monkeypatch.setattr(torch, "mm", record_settings)
    monkeypatch.setattr(Launch, "__call__", lambda *arguments: None)
    y = operator(*[torch.empty(shape, dtype=dtype, device="meta", requires_grad=True) for shape in shapes])
    y.backward(torch.empty_like(y))
    assert observed_settings == [(False, False)] * matmul_count
    assert get_settings(dtype) == (True, True)


def test_settings_are_restored_after_error(dtype):
    a = torch.ones(2, 3, dtype=dtype)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        matmul(a, a)
    assert get_settings(dtype) == (True, True)


@pytest.mark.gpu
def test_long_sum_is_rounded_once(dtype):
    # Sums of these integers are exact in float32, but not in 16 bits.
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-8, 9, shape, generator=generator) for shape in ((16, 2**15), (2**15, 16)))
    assert torch.equal(matmul(a.to("cuda", dtype), b.to("cuda", dtype)).cpu(), (a @ b).to(dtype))
