"""Checks the outputs of the calls that are made for timing, outside the timed intervals."""

import math
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opstudy.check.bitwise import has_same_names_and_dtypes, is_identical, pair_by_name, start_checksum
from opstudy.check.guarded_call import GuardedCall, ScoredCall
from opstudy.check.memoization import check_memoization
from opstudy.core.rows import CheckResult
from opstudy.core.runner import Call
from opstudy.core.tensors import Tensors, iter_chunks

WRONG_WHILE_TIMED = "wrong on a call during timing"
WRONG_AFTER_TIMING = "wrong after timing, when the timed call was given new values"
# A user's runner is called at least this often in a row after timing, and further until the budget is spent.
MIN_BURST_CALLS, BURST_BUDGET_SECONDS = 8, 0.02


class TimedCallChecker:
    """Keeps the first output that it observes and the one that differs most from it, and scores those two.

    The timer shows it the last output of each round. The other calls of a round cannot be observed without
    changing their time, so an untimed burst of consecutive calls follows, of which each is observed.
    """

    def __init__(self, call: GuardedCall, check_result: CheckResult) -> None:
        self.call, self.check_result = call, check_result
        self._outputs: list[Tensors] = []
        self._max_distance = 0.0

    def observe(self, returned: Any) -> None:
        """Take the return value of a call on `call.values`."""
        # An in-place op's state advances from call to call, so its expected outputs are unknown here.
        if self.call.family.state:
            return
        outputs = self.call.validate_outputs(returned)
        if not self._outputs:
            self._outputs = [outputs.map(Tensor.clone)]
        elif not is_identical(outputs, self._outputs[0]):
            distance = compute_distance(outputs, self._outputs[0])
            if distance >= self._max_distance:
                self._outputs[1:], self._max_distance = [outputs.map(Tensor.clone)], distance

    def find_failure(self, timed_call: Call) -> ScoredCall | None:
        """Return a call that fails, or None. `timed_call` is the graph replay if one was timed."""
        scored_calls = self._score_steps if self.call.family.state else self._score_outputs
        return next((scored for scored in scored_calls(timed_call) if not scored.passed), None)

    def _score_outputs(self, timed_call: Call) -> Iterator[ScoredCall]:
        call, known = self.call, self.check_result
        with call.enter_runner():
            for _ in self._iter_burst():
                self.observe(call.call())
        with call.check_side_effects(call.values):
            unscored = [outputs for outputs in self._outputs if start_checksum(outputs)() != known.checksum]
        for outputs in unscored:
            yield call.score(call.values, outputs, WRONG_WHILE_TIMED)
        self._outputs.clear()
        call.load(call.alternate_values)
        outputs = call.invoke(timed_call)
        if start_checksum(outputs)() != known.alternate_checksum:
            yield call.score(call.alternate_values, outputs, WRONG_AFTER_TIMING)
        if not call.runner.is_built_in:
            # The first attempt, during the check, may have shared the GPU with other reports.
            check_memoization(call)

    def _score_steps(self, timed_call: Call) -> Iterator[ScoredCall]:
        call = self.call
        for _ in self._iter_burst():
            call.load(call.values)
            call.update_values(call.inputs.t.only(call.family.constants))
            outputs = call.invoke(timed_call)
            with call.check_side_effects(call.values):
                scored = call.score(call.values, outputs, WRONG_AFTER_TIMING)
            yield scored

    def _iter_burst(self) -> Iterator[None]:
        yield
        call_count, deadline = 1, time.perf_counter() + BURST_BUDGET_SECONDS
        while not self.call.runner.is_built_in and (
            call_count < MIN_BURST_CALLS or time.perf_counter() < deadline
        ):
            call_count += 1
            yield


def compute_distance(outputs: Tensors, baseline: Tensors) -> float:
    """Return the largest difference in a float output, relative to that output's largest magnitude."""
    if not has_same_names_and_dtypes(outputs, baseline):
        return math.inf
    distances = [0.0]
    for a, b in pair_by_name(outputs, baseline):
        for chunk in iter_chunks(a.shape) if a.is_floating_point() and a.numel() else ():
            actual, expected = a[chunk].float(), b[chunk].float()
            is_equal = torch.isclose(actual, expected, rtol=0, atol=0, equal_nan=True)
            difference = (actual - expected).masked_fill_(is_equal, 0).nan_to_num_(math.inf).abs_().max()
            distances.append((difference / expected.nan_to_num(0, 0, 0).abs_().max().clamp_min(1e-30)).item())
    return max(distances)
