"""Runners that reuse work from an earlier call. A simulated clock decides the tests of value-keyed caches."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import opstudy
from opstudy.check import guarded_call, memoization
from tests.check.helpers import CASE, get_first_row, pool

CELL_CASE = {"batch": 2, "input_size": 3, "hidden": 4}
IDENTITY_KEYS = {
    "address": lambda x: x.data_ptr(),
    "id": id,
    "version": lambda x: x._version,
    "address and version": lambda x: (x.data_ptr(), x._version),
    "shape": lambda x: x.shape,
}
VALUE_KEYS = {
    "bytes": lambda x: x.detach().numpy().tobytes(),
    "sum": lambda x: x.sum().item(),
    "one element": lambda x: x.flatten()[-1].item(),
}


@pytest.fixture(scope="module")
def clock():
    clock = SimpleNamespace(seconds=0.0)
    with pytest.MonkeyPatch.context() as monkeypatch:
        for module in (guarded_call, memoization):
            monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
        yield clock


def memoize(function, get_key, clock=None, miss_seconds=1e-4):
    cache = {}

    def look_up(x):
        if (key := get_key(x)) not in cache:
            cache[key] = function(x)
            if clock:
                clock.seconds += miss_seconds
        if clock:
            clock.seconds += 1e-4
        return cache[key]

    return look_up


def make_cell_runner(transpose):
    return lambda case, t: (t.x @ transpose(t.w_ih) + t.b_ih + t.h @ t.w_hh.T + t.b_hh).tanh()


@pytest.mark.parametrize("get_key", IDENTITY_KEYS.values(), ids=IDENTITY_KEYS)
def test_output_cached_by_identity_fails(get_key):
    look_up = memoize(lambda x: F.avg_pool2d(x, 2), get_key)
    row = get_first_row(lambda case, t: look_up(t.x))
    assert row["status"] == "fail"
    assert "remembered result" in row["detail"]


@pytest.mark.parametrize("get_key", IDENTITY_KEYS.values(), ids=IDENTITY_KEYS)
def test_packed_weight_cached_by_identity_fails(get_key):
    runner = make_cell_runner(memoize(lambda weight: weight.T.clone(), get_key))
    assert get_first_row(runner, "rnn_cell", CELL_CASE)["status"] == "fail"


def test_output_computed_in_setup_fails():
    @opstudy.prepared
    def compute_in_setup(case, t, phase):
        y = pool(t)
        return lambda: y

    assert "remembered result" in get_first_row(compute_in_setup)["detail"]


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_one_cached_source_fails(dtype):
    look_up = memoize(torch.clone, IDENTITY_KEYS["version"])
    row = get_first_row(
        lambda case, t: torch.cat([t.sources[0], look_up(t.sources[1])], 1),
        "concat",
        {"shapes": ["2x3", "2x5"]},
        dtype=dtype,
    )
    assert row["status"] == "fail"


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("get_key", VALUE_KEYS.values(), ids=VALUE_KEYS)
def test_output_cached_by_value_fails_and_is_not_timed(clock, get_key, timed):
    look_up = memoize(lambda x: F.avg_pool2d(x, 2), get_key, clock)
    row = get_first_row(lambda case, t: look_up(t.x), timed=timed, phases="forward")
    assert (row["status"], row["device_us"]) == ("fail", None)
    assert "quicker when its input values repeat" in row["detail"]


def test_argmax_cached_by_signs_fails(clock):
    def find_argmax(x):
        return F.max_pool2d(x, 2, return_indices=True)[1]

    look_up = memoize(find_argmax, lambda x: (x > 0).numpy().tobytes(), clock, miss_seconds=1e-3)

    def gather_maxima(case, t):
        indices = look_up(t.x)
        return t.x.flatten(2).gather(2, indices.flatten(2)).view(indices.shape)

    row = get_first_row(gather_maxima, case=CASE | {"mode": "max"}, phases="forward")
    assert "quicker when its input values repeat" in row["detail"]


def test_branch_prediction_is_not_mistaken_for_a_cache(clock):
    look_up = memoize(lambda x: None, lambda x: (x > 0).numpy().tobytes(), clock, miss_seconds=2e-4)
    assert get_first_row(lambda case, t: look_up(t.x) or pool(t), phases="forward")["status"] == "pass"


def test_packed_weight_cached_by_value_fails(clock):
    runner = make_cell_runner(memoize(lambda weight: weight.T.clone(), VALUE_KEYS["sum"], clock, 0.4e-4))
    assert "remembered result" in get_first_row(runner, "rnn_cell", CELL_CASE, phases="forward")["detail"]


def test_integer_output_cached_by_latest_value_fails(clock):
    cache = {}

    def concat(case, t):
        key = VALUE_KEYS["bytes"](t.sources[0])
        clock.seconds += 1e-3 if key in cache else 2e-3
        output = cache.pop(key) if key in cache else torch.cat(t.sources, 1)
        cache.clear()
        return cache.setdefault(key, output)

    row = get_first_row(concat, "concat", {"shapes": ["2x3", "2x5"]}, dtype="int8")
    assert "remembered result" in row["detail"]


@settings(max_examples=30)
@given(st.lists(st.sampled_from([1e-4, 1e-3]), min_size=1, max_size=6), st.booleans(), st.integers(0, 999))
def test_time_that_is_independent_of_values_passes(clock, pattern, is_random, seed):
    generator, periodic = random.Random(seed), itertools.cycle(pattern)

    def pool_with_varying_time(case, t):
        clock.seconds += generator.lognormvariate(-9, 2) if is_random else next(periodic)
        return pool(t)

    assert get_first_row(pool_with_varying_time, phases="forward")["status"] == "pass"
