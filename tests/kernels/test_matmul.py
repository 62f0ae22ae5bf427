"""The float32 matmul and its tiling."""

import itertools
import math

import pytest
import torch

from opstudy.check.verdict import compute_score
from opstudy.core.noisy import Noisy
from tests.kernels.support import DEVICE, IGNORE_INTERPRETER_DEPRECATION, IGNORE_NONFINITE_WARNINGS

pytest.importorskip("triton")
from opstudy.kernels.matmul import matmul
from opstudy.kernels.matmul.problem import MatmulProblem
from opstudy.kernels.matmul.tiling import MAX_WORKSPACE_BYTES, choose_tiling

TRANSPOSES = list(itertools.product([False, True], repeat=2))
pytestmark = IGNORE_INTERPRETER_DEPRECATION


def make_operands(m, n, k, transposes=(False, False)):
    generator = torch.Generator().manual_seed(0)
    matrices = [torch.randn(shape, generator=generator).to(DEVICE) for shape in ((m, k), (k, n))]
    return [
        matrix.T.contiguous().T if is_transposed else matrix
        for matrix, is_transposed in zip(matrices, transposes, strict=True)
    ]


def check_matmul(a, b):
    actual = matmul(a, b)
    assert actual.is_contiguous()
    assert compute_score(actual, Noisy(a) @ Noisy(b)).passed


@pytest.mark.parametrize("transposes", TRANSPOSES)
@pytest.mark.parametrize("sizes", [(5, 3, 2), (20, 24, 70), (150, 17, 64), (3, 5, 1100), (6, 2, 600)])
def test_matmul_supports_every_memory_order(sizes, transposes):
    check_matmul(*make_operands(*sizes, transposes))


@pytest.mark.gpu
@pytest.mark.parametrize("transposes", TRANSPOSES)
@pytest.mark.parametrize("sizes", [(2000, 2200, 96), (515, 131, 1031), (4096, 16, 2048)])
def test_large_matmul_is_correct(sizes, transposes):
    check_matmul(*make_operands(*sizes, transposes))


@IGNORE_NONFINITE_WARNINGS
@pytest.mark.parametrize("sizes", [(9, 7, 80), pytest.param((900, 700, 1100), marks=pytest.mark.gpu)])
@pytest.mark.parametrize("scales", [(1e-41, 1e20), (1e-18, 1e-18), (1e35, 1e-3), (1e15, 1e15)])
def test_matmul_covers_float32_range(sizes, scales):
    check_matmul(*[matrix * scale for matrix, scale in zip(make_operands(*sizes), scales, strict=True)])


@IGNORE_NONFINITE_WARNINGS
def test_infinities_and_nans_propagate_as_in_pytorch():
    a, b = make_operands(9, 7, 80)
    a[3, 5], b[7, 2], b[5, 4] = math.inf, math.nan, 0
    torch.testing.assert_close(matmul(a, b), (a.double() @ b.double()).float(), equal_nan=True)


@pytest.mark.parametrize("sizes", [(0, 3, 2), (3, 0, 2), (3, 2, 0)])
def test_empty_operands_give_zeros(sizes):
    assert torch.equal(matmul(*make_operands(*sizes)), torch.zeros(sizes[:2], device=DEVICE))


@pytest.mark.parametrize("grad_enabled", [False, True])
def test_autocast_has_no_effect(grad_enabled):
    a, b = (matrix.half() for matrix in make_operands(4, 5, 6))
    with torch.autocast(DEVICE, torch.bfloat16), torch.set_grad_enabled(grad_enabled):
        actual = matmul(a.requires_grad_(), b)
    assert torch.equal(actual, a @ b)


def test_mismatched_shapes_raise():
    a, _ = make_operands(4, 5, 6)
    with pytest.raises(ValueError, match="needs matrices"):
        matmul(a, a)


@pytest.mark.parametrize(("size", "k"), [(16, 2**20), (1700, 2**20), (8192, 2**20)])
def test_split_k_respects_workspace_limit(size, k):
    problem = MatmulProblem(size, size, k, (k, 1), (size, 1))
    tiling = choose_tiling([problem], torch.float32, torch.device(DEVICE))
    assert tiling.uses_split_k == (size < 8192)
    workspace_bytes = 4 * problem.output_size * problem.count_splits(*tiling.k_per_split)
    assert not tiling.uses_split_k or workspace_bytes <= MAX_WORKSPACE_BYTES


@pytest.mark.parametrize("k_sizes", [(77, 3000), (3000, 77)])
def test_small_unaligned_problem_does_not_shrink_block_k_of_aligned_one(k_sizes):
    problems = [MatmulProblem(3000, 100, k, (k, 1), (1, k)) for k in k_sizes]
    index = k_sizes.index(3000)
    mixed, aligned = (
        choose_tiling(pair, torch.float16, torch.device(DEVICE), is_summed=True)
        for pair in (problems, [problems[index]] * 2)
    )
    assert mixed.block_k[index] == aligned.block_k[index]
    assert mixed.k_per_split[index] > mixed.k_per_split[1 - index]
