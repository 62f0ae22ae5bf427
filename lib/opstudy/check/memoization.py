"""Detects a runner that caches work by the values of its inputs.

Its outputs are correct, so only its time reveals it: it is consistently slower on values that it has not
seen than on a repeat. For any other runner the two calls of a trial are equally likely to be the slower.
"""

import itertools
import random
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from opstudy.check.guarded_call import GuardedCall
from opstudy.core.device import synchronize
from opstudy.core.errors import GuardError, RunnerError, Unsupported
from opstudy.core.tensors import Tensors

# The seconds of a call on new values, and of a repeat of that call.
Trial = tuple[float, float]

# A trial is positive if the call on new values takes this many times as long as its repeat.
MIN_SLOWDOWN = 1.25
# A CPU's branch predictor learns repeated values too, which makes a small max pooling up to twice as fast.
# Its capacity bounds the saving to less than this.
BRANCH_PREDICTION_SECONDS = 5e-4
# This many positive trials fail the runner. One negative trial is allowed per so many positive ones.
REQUIRED_POSITIVE_COUNT, POSITIVES_PER_NEGATIVE = 24, 6
# A shorter call is easily disturbed, so it is allowed one more negative trial.
STABLE_SECONDS = 0.01


def check_memoization(call: GuardedCall, *known_trials: Trial) -> None:
    """Raise GuardError if the runner is consistently quicker on repeated input values."""
    # The values must be new even to a runner that has been through these trials before.
    generator = random.SystemRandom()

    def rescale_values() -> Tensors:
        # Rescaling preserves every comparison, so the branch predictor is as well trained for both calls.
        scale = 1 - generator.random() / 2
        return call.values.map(lambda x: x * scale if x.is_floating_point() else x)

    def redraw_values() -> Tensors:
        # These also miss a cache whose key is invariant to scale, such as signs or an argsort.
        return call.instance.draw_inputs(f"trial {generator.random()}")

    redraw_margin = BRANCH_PREDICTION_SECONDS if call.instance.device.type == "cpu" else 0
    for make_values, margin_seconds in ((rescale_values, 0), (redraw_values, redraw_margin)):
        trials = (run_trial(call, make_values, index) for index in itertools.count())
        # A runner that rejects the new values has not memoized them.
        with suppress(RunnerError, Unsupported):
            if is_repeat_consistently_faster(itertools.chain(known_trials, trials), margin_seconds):
                raise GuardError(
                    "remembered result: the runner is consistently quicker when its input values repeat, so "
                    "it reuses work from an earlier call; only the set-up of @opstudy.prepared may be reused"
                )


def is_repeat_consistently_faster(trials: Iterable[Trial], margin_seconds: float) -> bool:
    """A sequential test, which for most runners ends after one or two trials."""
    positive_count = negative_count = 0
    for new_seconds, repeat_seconds in trials:
        if new_seconds > MIN_SLOWDOWN * repeat_seconds + margin_seconds:
            positive_count += 1
        else:
            negative_count += 1
        allowance = (1 if repeat_seconds < STABLE_SECONDS else 0) + positive_count // POSITIVES_PER_NEGATIVE
        if negative_count > allowance or positive_count == REQUIRED_POSITIVE_COUNT:
            break
    return positive_count == REQUIRED_POSITIVE_COUNT


def run_trial(call: GuardedCall, make_values: Callable[[], Tensors], trial_index: int) -> Trial:
    values = make_values()

    def time_one_call() -> float:
        call.load(values)
        with call.enter_runner():
            synchronize(call.instance.device)
            start = time.perf_counter()
            call.call()
            synchronize(call.instance.device)
            return time.perf_counter() - start

    # The number of calls varies, so that a cost that recurs on every second call cannot line up with them.
    seconds = [time_one_call() for _ in range(2 + trial_index % 2)]
    return seconds[0], seconds[-1]
