"""A Task checks one row and times it. Whatever its runner raises affects that row only."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

from opstudy.check.call_sequence import check_runner
from opstudy.check.case_instance import CaseInstance
from opstudy.check.diagnosis import Diagnosis
from opstudy.check.guarded_call import GuardedCall, ScoredCall
from opstudy.check.timed_calls import TimedCallChecker
from opstudy.core.ceilings import Ceilings
from opstudy.core.device import check_device_alive
from opstudy.core.errors import (
    DeviceLostError,
    FamilyError,
    GuardError,
    RunnerError,
    Unsupported,
    is_out_of_memory,
)
from opstudy.core.phases import Phase, Work
from opstudy.core.privacy import redact_host_details
from opstudy.core.rows import CheckResult, RowKey, RowResult
from opstudy.core.runner import Runner
from opstudy.engine.plan import Plan
from opstudy.measure.rates import add_rates, describe_impossible_time
from opstudy.measure.timer import time_call

MAX_DETAIL_LENGTH = 600


@dataclass(frozen=True)
class Task:
    instance: CaseInstance
    runner: Runner
    phase: Phase
    use_guards: bool
    # The bytes that were available before any runner ran.
    memory_capacity: int

    @property
    def work(self) -> Work:
        return self.instance.family.work(self.instance.case, self.instance.dtype, self.phase.name)

    def make_call(self) -> GuardedCall:
        return GuardedCall(self.instance, self.runner, self.phase, self.use_guards)

    def get_result_without_running(self) -> CheckResult | None:
        """Return the result of a row that cannot run, or None if it can."""
        if reason := self.runner.get_unsupported_reason(self.instance.device, self.instance.dtype):
            return CheckResult("unsupported", reason)
        if self.instance.check_bytes > self.memory_capacity:
            needed, available = map(format_gigabytes, (self.instance.check_bytes, self.memory_capacity))
            return CheckResult("skipped", f"needs about {needed}, of {available}")
        return self.runner.load_failure

    def check(self, find_cause: bool) -> CheckResult:
        if result := self.get_result_without_running():
            return result
        clear_interpreter_launch()
        try:
            result = self.summarize(check_runner(self.make_call()), find_cause)
        except Exception as error:
            return self.classify_error(error)
        return replace(result, used_interpreter=has_interpreter_launch())

    def time(self, checked: CheckResult, ceilings: Ceilings, exclusive_since: float) -> RowResult:
        """Time the row. `exclusive_since` is when this process acquired the exclusive GPU lock."""
        device, timing = self.instance.device, None
        try:
            call = self.make_call()
            call.load(call.values)
            checker = (
                TimedCallChecker(call, checked) if checked.status == "pass" and self.use_guards else None
            )
            # A graph would not repeat the runner's work on host tensors.
            use_graph = all(tensor.device == device for _, tensor in call.values.leaves())
            eager_call = call.call
            with call.enter_runner():
                timing, timed_call = time_call(
                    eager_call, device, use_graph, checker.observe if checker else None
                )
            timing = add_rates(timing, self.work, self.instance.dtype, ceilings, device, exclusive_since)
            if checker and (failure := checker.find_failure(timed_call)):
                return RowResult(self.summarize(failure, find_cause=False), timing)
            if checker and (detail := describe_impossible_time(timing, self.work, device)):
                return RowResult(replace(checked, status="fail", detail=detail), timing)
        except Exception as error:
            result = self.classify_error(error)
            if result.status == "unsupported":  # The runner accepted this case when it was checked.
                result = replace(result, status="error", detail=f"during timing: {result.detail}")
            # A wrong value is more informative than an error that followed it.
            return RowResult(checked if checked.status == "fail" else result, timing)
        return RowResult(checked, timing)

    def summarize(self, scored: ScoredCall, find_cause: bool) -> CheckResult:
        result = CheckResult(
            "pass",
            score=float(f"{scored.verdict.score.value:.4g}"),
            repeatable=scored.repeatable,
            checksum=scored.checksum,
            alternate_checksum=scored.alternate_checksum,
        )
        if scored.passed:
            return result
        diagnosis = Diagnosis(self.instance, self.phase, scored)
        detail = diagnosis.format_detail(find_cause)
        return replace(result, status="fail", detail=detail, error_map=diagnosis.build_error_map())

    def classify_error(self, error: Exception) -> CheckResult:
        """Return the row's result. Raises DeviceLostError or FamilyError, which are not about one row."""
        if not isinstance(error, DeviceLostError):
            check_device_alive(self.instance.device)
        if isinstance(error, DeviceLostError | FamilyError):
            raise error
        cause = error.error if isinstance(error, RunnerError) else error
        status, detail = "error", f"{type(cause).__name__}: {cause}"
        if isinstance(cause, Unsupported | GuardError):
            status, detail = "fail" if isinstance(cause, GuardError) else "unsupported", str(cause)
        elif isinstance(cause, SystemExit):
            detail = f"the runner called sys.exit({cause.code!r})"
        elif is_out_of_memory(cause) and 2 * self.instance.check_bytes > self.memory_capacity:
            needed = format_gigabytes(self.instance.check_bytes)
            status, detail = "skipped", f"ran out of memory; it needs {needed} or more"
        detail = redact_host_details(" ".join(detail.split())[:MAX_DETAIL_LENGTH])
        return CheckResult(status, detail, ran_out_of_memory=is_out_of_memory(cause))


def iter_case_tasks(plan: Plan, memory_capacity: int) -> Iterator[dict[RowKey, Task]]:
    """Yield the tasks of each case, which share one CaseInstance."""
    for suite_name, suite in plan.suites.items():
        for case_index, case in enumerate(suite.cases):
            instance = CaseInstance(plan.family, case, plan.dtype, plan.device, plan.seed)
            yield {
                RowKey(suite_name, case_index, phase.name, runner.name): Task(
                    instance, runner, phase, plan.use_guards, memory_capacity
                )
                for phase in plan.phases
                for runner in plan.runners_by_suite[suite_name]
            }


def format_gigabytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.1f} GB"


def clear_interpreter_launch() -> None:
    """Triton's interpreter sets `grid_idx` for each program that it runs."""
    if interpreter := sys.modules.get("triton.runtime.interpreter"):
        interpreter.interpreter_builder.grid_idx = None


def has_interpreter_launch() -> bool:
    interpreter = sys.modules.get("triton.runtime.interpreter")
    return bool(interpreter and getattr(interpreter.interpreter_builder, "grid_idx", None))
