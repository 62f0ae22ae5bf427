"""Runners that pass their check and go wrong while they are timed."""

import itertools
import math

import pytest
import torch

import opstudy
from opstudy.families import get_family
from tests.check.helpers import CASE, get_first_row, pool


def count_calls_of_timing(get_output):
    """Return a runner that is correct in its check, and then returns `get_output(t, call_index)`."""
    setup_indices = itertools.count()

    @opstudy.prepared
    def set_up(case, t, phase):
        is_timing, call_indices = next(setup_indices) > 0, itertools.count(1)
        return lambda: get_output(t, next(call_indices)) if is_timing else pool(t)

    return set_up


@pytest.mark.parametrize("period", [1, 2, 5, 7, 8])
def test_zeros_on_every_nth_call(period):
    runner = count_calls_of_timing(lambda t, index: pool(t) * (index % period != 0))
    row = get_first_row(runner, timed=True, phases="forward")
    assert row["status"] == "fail"
    assert "wrong on a call during timing" in row["detail"]


def test_wrong_call_among_nondeterministic_ones():
    def get_output(t, index):
        y = pool(t)
        y.view(-1)[index % 96] = y.view(-1)[index % 96].nextafter(torch.tensor(math.inf))
        y.view(-1)[0] += 0.01 if index % 5 == 0 else 0
        return y

    assert get_first_row(count_calls_of_timing(get_output), timed=True, phases="forward")["status"] == "fail"


def test_result_that_is_stored_once_timing_starts():
    outputs = []

    def get_output(t, index):
        outputs[:] = outputs or [pool(t)]
        return outputs[0]

    row = get_first_row(count_calls_of_timing(get_output), timed=True, phases="forward")
    assert "wrong after timing" in row["detail"]


def test_adam_that_skips_every_fifth_timed_step():
    step, setup_indices = next(iter(get_family("adam").sound.values())), itertools.count()

    @opstudy.prepared
    def set_up(case, t, phase):
        is_timing, call_indices = next(setup_indices) > 0, itertools.count(1)
        return lambda: None if is_timing and next(call_indices) % 5 == 0 else step(case, t)

    row = get_first_row(set_up, "adam", {"shapes": [[9]]}, timed=True)
    assert row["status"] == "fail"
    assert "wrong after timing" in row["detail"]


def test_exception_while_timing_a_library_is_an_error(monkeypatch):
    def fail(*_):
        raise RuntimeError("the timer failed")

    monkeypatch.setattr("opstudy.engine.tasks.time_call", fail)
    assert get_first_row("torch", timed=True)["status"] == "error"


def test_runner_that_reuses_its_output_buffer_passes():
    buffer = torch.empty(2, 3, 4, 4)
    results = opstudy.study(
        "pooling",
        cases=[CASE],
        runners=[lambda case, t: buffer.copy_(pool(t))],
        phases="forward",
        device="cpu",
    )
    assert results.passed
    assert results.inspect(0).summary.score.max() <= 1
