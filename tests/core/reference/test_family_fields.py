"""Family.from_reference."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import opstudy
from opstudy import Family, UsageError, Work


def project(x, weight):
    return (x @ weight).tanh()


def make_inputs(row_count: int = 8, width: int = 16):
    return torch.randn(row_count, width, requires_grad=True), torch.randn(width, 4, requires_grad=True) / 4


PROJECT = Family.from_reference(project, make_inputs)


def test_runners_take_the_arguments_of_the_reference():
    runners = {"sound": project, "faulty": lambda x, weight: project(x, weight) * 1.05, "eager": "eager"}
    cases = [{"grid": {"width": [3, 64]}}]
    frame = opstudy.study(PROJECT, "bfloat16", runners=runners, cases=cases, timed=False).frame
    assert set(frame.case) == {"row_count8-width3", "row_count8-width64"}
    assert set(frame.phase) == {"forward", "train"}
    assert frame.groupby("runner").status.agg(set).to_dict() == {
        "sound": {"pass"},
        "eager": {"pass"},
        "faulty": {"fail"},
    }


def test_work_comes_from_the_tensors_and_the_flop_counter():
    inputs, output, flops = 8 * 16 + 16 * 4, 8 * 4, 2 * 8 * 16 * 4
    assert PROJECT.work(PROJECT.case(), "float16", "forward") == Work(2 * (inputs + output), flops)
    assert PROJECT.work(PROJECT.case(), "float32", "train") == Work(8 * (inputs + output), 3 * flops)


def test_rows_that_a_lookup_does_not_read_are_not_counted():
    family = Family.from_reference(F.embedding, lambda: (torch.randint(1000, (2,)), torch.randn(1000, 4)))
    assert family.work(family.case(), "float32", "forward") == Work(2 * 8 + 2 * 2 * 4 * 4)


def test_case_that_does_not_fit_is_skipped_without_allocating():
    results = opstudy.study(PROJECT, runners=["eager"], cases=[{"row_count": 2**40}], timed=False)
    assert set(results.frame.status) == {"skipped"}


def test_inputs_depend_only_on_the_seed():
    first, again, other = (opstudy.inputs(PROJECT.case(), seed=seed, family=PROJECT) for seed in (0, 0, 1))
    assert torch.equal(first.x, again.x)
    assert not torch.equal(first.x, other.x)


def test_dtype_parameter_chooses_the_dtype_of_each_input():
    def make_mixed_inputs(dtype, shape=(2, 3)):
        return {"x": torch.randn(shape, dtype=dtype), "scale": torch.randn(shape[-1])}

    family = Family.from_reference(lambda x, scale: x * scale, make_mixed_inputs)
    t = opstudy.inputs(family.case(shape="4x5"), "float16", family=family)
    assert (t.x.dtype, t.x.shape, t.scale.dtype) == (torch.float16, (4, 5), torch.float32)


def test_module_is_cast_to_the_dtype_of_the_study():
    family = Family.from_reference(torch.nn.Linear(6, 5), lambda: torch.randn(3, 6))
    assert family.differentiable == ("weight", "bias")
    assert opstudy.study(family, "float16", runners=["eager"], timed=False).passed


def test_random_reference_blames_no_runner():
    family = Family.from_reference(F.dropout, lambda: torch.randn(9))
    with pytest.raises(UsageError, match="is random"):
        opstudy.study(family, runners=["eager"], timed=False)


@pytest.mark.parametrize(
    ("make", "message"), [(lambda size: 0, "no default"), (lambda view=1: 0, "reserved")]
)
def test_invalid_parameter_of_make_inputs(make, message):
    with pytest.raises(UsageError, match=message):
        Family.from_reference(project, make)


@pytest.mark.slow
def test_default_runners_are_eager_and_compile(monkeypatch):
    # Generating code would take most of a minute.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    results = opstudy.study(PROJECT, timed=False)
    assert list(results.frame.runner) == ["eager", "compile"] * 2
    assert results.passed
