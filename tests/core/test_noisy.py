"""The variance that Noisy propagates covers correct rounding, and little more."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from opstudy.check.verdict import compute_score
from opstudy.core.noisy import Noisy, estimate_independent_errors
from opstudy.families.fault_helpers import cast_toward_zero

float_dtypes = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])


def draw_products(dtype, seed):
    a, b = torch.randn(2, 20_000, generator=torch.Generator().manual_seed(seed)).to(dtype)
    return Noisy(a) * Noisy(b)


@given(float_dtypes, st.integers(0, 999))
def test_correct_rounding_passes_and_one_outlier_fails(dtype, seed):
    expected = draw_products(dtype, seed)
    actual = expected.value.to(dtype)
    assert compute_score(actual, expected).passed
    actual[expected.value.argmax()] *= 1 + 8 * torch.finfo(dtype).eps
    assert not compute_score(actual, expected).passed


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_truncation_fails_the_bias_test(dtype):
    expected = draw_products(dtype, 0)
    score = compute_score(cast_toward_zero(expected.value.float(), dtype), expected)
    assert (score.passed, score.statistic) == (False, "bias")


@pytest.mark.parametrize(
    ("actual", "expected", "passes"),
    [
        (math.nan, math.nan, True),
        (math.nan, 1, False),
        (1, math.nan, False),
        (math.inf, -math.inf, False),
        (math.inf, 70_000, True),
        (math.inf, 60_000, False),
    ],
)
def test_nan_and_overflow_in_float16(actual, expected, passes):
    reference = Noisy(torch.tensor([expected], dtype=torch.float64), dtype=torch.float16) * 1
    assert compute_score(torch.tensor([actual], dtype=torch.float16), reference).passed == passes


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_integer_operand_keeps_the_precision_of_the_float_operand(dtype):
    x = Noisy(torch.tensor([3.0], dtype=torch.float16))
    product = Noisy(torch.ones(1, dtype=dtype)) * x
    assert (product.dtype, product.variance) == (torch.float16, (x * 1).variance)


@given(float_dtypes, st.integers(1, 10**6), st.integers(1, 1000), st.integers(1, 10**6))
def test_effective_sample_size_is_between_the_disjoint_and_the_total_count(dtype, count, overlap, terms):
    assert count / overlap <= estimate_independent_errors(count, overlap, dtype, terms) <= count
