"""Problems and answers in KernelBench's format."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import opstudy
from opstudy.families import kernelbench


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear, self.norm = nn.Linear(width, width), nn.BatchNorm1d(width)

    def forward(self, x, scale):
        return self.norm(self.linear(x)) * scale


class SoundAnswer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.transposed = nn.Parameter(nn.Linear(width, width).weight.T.contiguous())

    def forward(self, x, scale):
        return (
            nn.functional.batch_norm((x @ self.transposed).float(), None, None, training=True)
            .mul(scale)
            .to(x.dtype)
        )


class FaultyAnswer(Model):
    def forward(self, x, scale):
        return super().forward(x, scale * (1 + 9e-5))


class Matmul(nn.Module):
    def forward(self, a, b):
        return a @ b


PROBLEM = SimpleNamespace(
    Model=Model, get_init_inputs=lambda: [24], get_inputs=lambda: [torch.randn(32, 24), 2.0]
)


def study(problem, answer, dtype="float32"):
    runner = kernelbench.build_runner(SimpleNamespace(ModelNew=answer), "answer")
    return opstudy.study(
        kernelbench.build_family(problem, "problem"), dtype, runners=[runner], timed=False
    ).frame


def test_problem_is_recognized():
    assert kernelbench.is_problem(PROBLEM)
    assert not kernelbench.is_problem(SimpleNamespace(ModelNew=Model))
    with pytest.raises(opstudy.UsageError, match="no class ModelNew"):
        kernelbench.build_runner(PROBLEM, "answer")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_answer_is_constructed_under_the_seed_of_the_problem(dtype):
    (row,) = study(PROBLEM, SoundAnswer, dtype).itertuples()
    assert (row.status, row.phase) == ("pass", "forward")
    assert row.case.startswith("full_size")


def test_error_below_the_tolerance_of_kernelbench_fails():
    assert list(study(PROBLEM, FaultyAnswer).status) == ["fail"]


def test_leading_size_is_reduced_to_fit_and_the_row_says_so(monkeypatch):
    problem = SimpleNamespace(
        Model=Matmul, get_init_inputs=list, get_inputs=lambda: [torch.randn(64, 64), torch.randn(64, 64)]
    )
    monkeypatch.setattr(kernelbench, "get_memory_capacity", lambda device: 64 * 64 * 130)
    (row,) = study(problem, Matmul).itertuples()
    assert (row.status, row.case) == ("pass", "leading_size_reduced_to_fit_memory-divisor8-first_only")
