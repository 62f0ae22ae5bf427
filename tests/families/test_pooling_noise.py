"""The errors of overlapping averages are correlated, and the noise model accounts for that."""

import pytest
import torch
import torch.nn.functional as F

import opstudy
from opstudy.check.verdict import compute_score
from opstudy.core.noisy import Noisy
from opstudy.families.pooling import FAMILY

LARGE_WINDOW = {"shape": "1x1x410x400", "mode": "avg", "window": 255, "stride": 1}


def compute_reference(case, t):
    return FAMILY.reference(case, t.map(Noisy), "train")


@pytest.mark.slow
def test_sequential_sum_of_large_overlapping_windows_passes():
    case = FAMILY.case(**LARGE_WINDOW)
    t = opstudy.inputs(case, device="cpu", seed=37)
    assert compute_score(F.avg_pool2d(t.x, 255, 1), compute_reference(case, t).y).value < 0.5


def test_spread_of_mean_squared_z_matches_the_effective_sample_size():
    case = FAMILY.case(shape="200x1x32x32", mode="avg", window=20, stride=1)
    t = opstudy.inputs(case, device="cpu")
    expected = compute_reference(case, t)
    x = t.x.clone().requires_grad_()
    y = F.avg_pool2d(x, 20, 1)
    (dx,) = torch.autograd.grad(y, x, t.dy)
    for actual, reference in ((y.detach(), expected.y), (dx, expected.dx)):
        mean_squares = ((actual - reference.value).square() / reference.variance).mean((1, 2, 3))
        # The mean of n independent squared normal errors has the relative variance 2 / n.
        measured_count = 2 * mean_squares.mean().square() / mean_squares.var()
        assert reference.error_source_count / 200 < measured_count < actual[0].numel() / 10


@pytest.mark.parametrize(("dtype", "stride"), [("float32", 8), ("float16", 1), ("bfloat16", 1)])
def test_disjoint_windows_and_16_bit_averages_have_independent_errors(dtype, stride):
    case = FAMILY.case(shape="2x3x32x32", mode="avg", window=8, stride=stride)
    y = compute_reference(case, opstudy.inputs(case, dtype, "cpu")).y
    assert y.error_source_count == pytest.approx(y.raw.numel())


@pytest.mark.parametrize("fault", ["last element of each window skipped", "sums accumulated in 16 bits"])
def test_faults_in_overlapping_windows_are_rejected(fault):
    case = LARGE_WINDOW | {"shape": "1x1x40x40", "window": 30}
    results = opstudy.study(
        "pooling", cases=[case], runners=[FAMILY.faults[fault]], device="cpu", timed=False
    )
    assert set(results.frame.status) == {"fail"}
