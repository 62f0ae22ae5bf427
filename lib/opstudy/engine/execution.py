"""Executes a plan: each case, runner and phase is a row. All rows are checked, and then all are timed."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import cached_property, partial

import psutil
import torch

from opstudy.core.ceilings import Ceilings
from opstudy.core.device import get_environment, get_memory_capacity, release_memory
from opstudy.core.errors import is_out_of_memory
from opstudy.core.files import write_atomically
from opstudy.core.import_scope import activate_scope
from opstudy.core.precision import apply_study_settings
from opstudy.core.rows import ABORTED_STATUSES, FAILED_STATUSES, CheckResult, RowKey, RowResult
from opstudy.core.run_data import RunData
from opstudy.engine.journal import Journal, Record, Step, hash_values
from opstudy.engine.plan import Plan
from opstudy.engine.precompile import precompile
from opstudy.engine.run_data import build_run_data
from opstudy.engine.tasks import Task, iter_case_tasks
from opstudy.measure.ceilings import measure_ceilings
from opstudy.measure.gpu_lock import MAX_CACHED_BYTES, SharedGpuLock, lock_gpu
from opstudy.measure.timer import use_timing_stream

# After this many consecutive crashes, timeouts or out-of-memory errors, a runner is no longer run.
MAX_CONSECUTIVE_ABORTS = 3
# Per runner: how many failures are matched against the injected faults, and how many keep their error map.
MAX_CAUSE_COUNT, MAX_ERROR_MAP_COUNT = 25, 8


class RestartRequired(Exception):
    """Ends a supervised process whose memory a runner may have exhausted."""


class Execution:
    """`is_supervised` says whether a supervisor continues from `journal` when this process ends early."""

    def __init__(self, plan: Plan, journal: Journal, is_supervised: bool = False) -> None:
        self.plan, self.journal, self.is_supervised = plan, journal, is_supervised
        self.results: dict[RowKey, RowResult] = {}
        self._failure_counts: Counter[str] = Counter()
        self._consecutive_aborts: defaultdict[str, list[str]] = defaultdict(list)
        self._memory_capacity = get_memory_capacity(plan.device)
        self._process = psutil.Process()
        self._max_resident_bytes = (
            self._process.memory_info().rss + get_memory_capacity(torch.device("cpu")) // 2
        )
        self._has_run_step = False

    def run(self) -> RunData:
        plan = self.plan
        step_counts = {
            name: len(suite.cases)
            * len(plan.runners_by_suite[name])
            * len(plan.phases)
            * (2 if name in plan.timed_suites else 1)
            for name, suite in plan.suites.items()
        }
        self.journal.append(Record(step_counts=step_counts))
        with apply_study_settings(plan.dtype, plan.device), activate_scope(plan.import_scope):
            if plan.timed_suites and plan.device.type != "cuda":
                _ = self.ceilings  # Before any runner, which may keep memory that the measurement needs.
            self._check_rows()
            if plan.timed_suites:
                self._time_rows()
        return build_run_data(plan, self.results, self.ceilings if plan.timed_suites else None)

    @cached_property
    def ceilings(self) -> Ceilings:
        """Processes whose journals share a directory also share one measurement per device."""
        device = self.plan.device
        if not self.journal.path:
            return measure_ceilings(device)
        path = self.journal.path.with_name(f"ceilings-{hash_values(get_environment(device), device)}.json")
        if not path.exists():
            write_atomically({path: json.dumps(asdict(measure_ceilings(device)))})
        return Ceilings(**json.loads(path.read_bytes()))

    def _check_rows(self) -> None:
        cases = list(iter_case_tasks(self.plan, self._memory_capacity))
        with (
            SharedGpuLock(self.plan.device) as lock,
            precompile(cases, lock, self.journal) as wait_for_kernels,
        ):
            for case_index, tasks in enumerate(cases):
                wait_for_kernels(case_index)
                instance = next(iter(tasks.values())).instance
                lock.acquire(instance.check_bytes + instance.cache_bytes)
                for key, task in tasks.items():
                    status = self._run_step(Step("check", key), task, partial(self._check_row, task))
                    if status in FAILED_STATUSES:
                        # The runner may have written anywhere, including the tensors that others share.
                        instance.clear_cache()
                    if status == "fail":
                        self._failure_counts[key.runner] += 1
                instance.clear_cache()

    def _check_row(self, task: Task) -> RowResult:
        failure_count = self._failure_counts[task.runner.name]
        result = task.check(find_cause=failure_count < MAX_CAUSE_COUNT)
        return RowResult(result if failure_count < MAX_ERROR_MAP_COUNT else replace(result, error_map=None))

    def _time_rows(self) -> None:
        device = self.plan.device
        self._consecutive_aborts.clear()
        with lock_gpu(device), use_timing_stream(device):
            exclusive_since = time.time()
            try:
                ceilings = self.ceilings
            except RuntimeError as error:
                self._restart_if(is_out_of_memory(error) and self._has_run_step)
                raise
            for key, task in self._iter_timed_tasks():
                checked = self.results[key].check
                # A row with wrong values is timed, but never ranked. One that failed a guard is not timed.
                if checked.score is None or checked.used_interpreter:
                    self._finish_step(Step("time", key), task, self.results[key])
                    continue
                self._run_step(
                    Step("time", key), task, partial(task.time, checked, ceilings, exclusive_since)
                )
                # Each graph leaves a private pool in the caching allocator, which nothing would reuse.
                cache_limit = min(MAX_CACHED_BYTES + task.instance.check_bytes, self._memory_capacity // 4)
                release_memory(device, cache_limit)

    def _run_step(self, step: Step, task: Task, run: Callable[[], RowResult]) -> str:
        """Record the result of `run`, or the one that the journal determines, and return its status."""
        if not (result := self._find_known_result(step, task)):
            with self.journal.track(step):
                result = run()
                # An earlier row may have kept the memory, so only a fresh process can attribute the error.
                self._restart_if(result.check.ran_out_of_memory and self._has_run_step)
                self._finish_step(step, task, result)
            self._has_run_step = True
            is_leaking = self.is_supervised and self._process.memory_info().rss > self._max_resident_bytes
            self._restart_if(result.check.ran_out_of_memory or is_leaking)
        self._finish_step(step, task, result)
        aborts, check = self._consecutive_aborts[task.runner.name], result.check
        if check.status in ABORTED_STATUSES or (check.ran_out_of_memory and check.status == "error"):
            aborts.append(check.status)
        else:
            aborts.clear()
        return check.status

    def _find_known_result(self, step: Step, task: Task) -> RowResult | None:
        if step in self.journal.results:
            return self.journal.results[step]
        if failure := self.journal.aborted_steps.get(step) or task.runner.load_failure:
            return RowResult(failure)
        if len(aborts := self._consecutive_aborts[task.runner.name]) >= MAX_CONSECUTIVE_ABORTS:
            causes = "crashes, timeouts or out-of-memory errors"
            detail = f"not run: retired after {MAX_CONSECUTIVE_ABORTS} consecutive {causes}"
            return RowResult(CheckResult(aborts[-1], detail, ran_out_of_memory=aborts[-1] == "error"))
        return None

    def _finish_step(self, step: Step, task: Task, result: RowResult) -> None:
        assert step.row
        self.results[step.row] = result
        if step not in self.journal.results:
            scope = task.runner.import_scope
            source_hashes = self.journal.select_new_sources(scope.source_hashes) if scope else {}
            self.journal.append(Record(finished=(step, result), source_hashes=source_hashes))

    def _restart_if(self, condition: bool) -> None:
        if condition and self.is_supervised:
            self.journal.append(Record(needs_restart=True))
            raise RestartRequired

    def _iter_timed_tasks(self) -> Iterator[tuple[RowKey, Task]]:
        """Failed rows come last, where their stray writes cannot affect a passing row."""
        failed_keys = {key for key, result in self.results.items() if result.check.status == "fail"}
        for is_failed in (False, True):
            for tasks in iter_case_tasks(self.plan, self._memory_capacity):
                for key, task in tasks.items():
                    if key.suite in self.plan.timed_suites and (key in failed_keys) == is_failed:
                        yield key, task
