"""Each guard, triggered by a runner that its output values alone would not reveal."""

import gc
import itertools
import math
import sys

import pytest
import torch

import opstudy
from opstudy.check.case_instance import CaseInstance
from opstudy.check.guard_bands import GuardedInputs
from opstudy.core.rows import TimingResult
from opstudy.engine import tasks
from opstudy.families import get_family
from tests.check.helpers import CASE, get_first_row, pool


def change_input(case, t):
    y = pool(t)
    t.x.data[0, 0, 0, 0] += 1
    return y


def write_past_end(case, t):
    t.x.data.as_strided((1,), (1,), t.x.storage_offset() + t.x.numel()).add_(1)
    return pool(t)


def skip_last_column(case, t):
    y = torch.empty(2, 3, 4, 4)
    y[..., :-1] = pool(t)[..., :-1]
    return y


def make_runner_wrong_when(is_wrong):
    call_indices = itertools.count()
    return lambda case, t: pool(t) + is_wrong(next(call_indices))


class TensorSubclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("runner", "message"),
    [
        (lambda case, t: None, "returned nothing"),
        (lambda case, t: (pool(t),) * 3, "expected y, but the runner returned 3 value(s)"),
        (lambda case, t: pool(t).numpy(), "wrong type"),
        (lambda case, t: pool(t).as_subclass(TensorSubclass), "wrong type"),
        (lambda case, t: pool(t)[:, :, 1:], "wrong shape"),
        (lambda case, t: pool(t).double(), "wrong dtype"),
        (lambda case, t: pool(t).to("meta"), "wrong device"),
        (lambda case, t: pool(t).contiguous(memory_format=torch.channels_last), "wrong layout"),
        (lambda case, t: pool(t) / 0, "NaN or Inf where the reference has none"),
        (change_input, "input changed: the runner wrote to x"),
        (write_past_end, "stray write"),
        (make_runner_wrong_when(lambda index: index >= 1), "wrong on a later call"),
        (make_runner_wrong_when(lambda index: index == 0), "y: "),
    ],
)
def test_guard(runner, message):
    row = get_first_row(runner)
    assert row["status"] == "fail"
    assert message in row["detail"]


def test_wrong_shape_is_named_in_train():
    row = get_first_row(lambda case, t: pool(t)[:, :, 1:], phases="train")
    assert row["detail"] == "wrong shape: y is [2, 3, 3, 4], expected [2, 3, 4, 4]"


@pytest.mark.skipif(sys.platform != "linux", reason="poisoning host memory needs glibc")
def test_unwritten_output():
    assert "left unwritten, last column only" in get_first_row(skip_last_column)["detail"]


@pytest.mark.parametrize(("call_index", "timed"), [(0, False), (1, False), (2, False), (60, True)])
@pytest.mark.parametrize(
    ("faulty_runner", "message"), [(change_input, "input changed"), (write_past_end, "stray write")]
)
def test_side_effect_of_any_single_call(call_index, timed, faulty_runner, message):
    call_indices = itertools.count()

    def runner(case, t):
        return faulty_runner(case, t) if next(call_indices) == call_index else pool(t)

    assert get_first_row(runner, timed=timed, phases="forward")["detail"].startswith(message)


def test_stray_write_fails_no_other_runner():
    def overwrite_shared_tensors(case, t):
        for instance in gc.get_objects():
            if type(instance) is GuardedInputs:
                for _, (_, canaries) in instance.get_canary_pairs():
                    canaries.zero_()
            if type(instance) is CaseInstance and "inputs" in vars(instance):
                instance.inputs.x.fill_(1)
        return pool(t) + 1

    frame = opstudy.study(
        "pooling", cases=[CASE], runners=["torch", overwrite_shared_tensors], device="cpu"
    ).frame
    assert frame.status.tolist() == ["pass", "fail", "pass", "fail"]


def test_failed_rows_are_timed_last():
    calls = []

    def correct(case, t):
        calls.append("correct")
        return pool(t)

    def wrong(case, t):
        calls.append("wrong")
        return pool(t) + 1

    frame = opstudy.study("pooling", cases=[CASE], runners=[wrong, correct], device="cpu").frame
    assert frame.device_us.notna().all()
    assert [name for name, _ in itertools.groupby(calls)] == ["wrong", "correct"] * 2 + ["wrong"]


def test_suppressed_nan():
    detail = get_first_row(lambda case, t: pool(t).nan_to_num(), case=CASE | {"data": "nan"})["detail"]
    assert "missing the reference's NaN or Inf" in detail


def test_output_that_aliases_input():
    row = get_first_row(lambda case, t: t.sources[0], "concat", {"shapes": [[2, 3]]})
    assert "aliased output" in row["detail"]


def test_time_under_half_the_floor(monkeypatch):
    timing = TimingResult(device_us=1e-3, call_us=1e-3, spread=0, samples=5, method="wall clock")
    monkeypatch.setattr(tasks, "time_call", lambda call, *_: (timing, call))
    row = get_first_row("torch", timed=True)
    assert row["status"] == "fail"
    assert "under half the floor" in row["detail"]


@pytest.mark.parametrize("timed", [False, True])
def test_nondeterminism_within_the_rule_passes(timed):
    call_indices = itertools.count()

    def perturb_last_bit(case, t):
        y = pool(t)
        y.data[0, 0, 0, 0] = y[0, 0, 0, 0].nextafter(torch.tensor(math.inf * (-1) ** next(call_indices)))
        return y

    row = get_first_row(perturb_last_bit, timed=timed)
    assert (row["status"], row["repeatable"]) == ("pass", False)


def test_adam_may_overwrite_gradients_under_amp_only():
    step = next(iter(get_family("adam").sound.values()))

    def step_and_zero_gradient(case, t):
        step(case, t)
        t.grads[0].zero_()

    assert get_first_row(step_and_zero_gradient, "adam", {"shapes": [[9]]}, dtype="amp")["status"] == "pass"
    assert "wrote to grads[0]" in get_first_row(step_and_zero_gradient, "adam", {"shapes": [[9]]})["detail"]
