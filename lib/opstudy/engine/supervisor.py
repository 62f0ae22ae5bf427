"""Follows a child process through its journal, and restarts it after a step crashes or times out."""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from threading import Event
from typing import Protocol, TypeVar

from opstudy.core.rows import CheckResult
from opstudy.engine.journal import Journal, Record

POLL_SECONDS = 0.1
Result = TypeVar("Result", covariant=True)


class ChildProcess(Protocol[Result]):
    def execute(self) -> Result:
        """Block until the process has finished. Raises if it failed or was killed."""

    def kill(self) -> None: ...


class Stopped(Exception):
    """The supervisor's stop event was set."""


def supervise(
    make_process: Callable[[], ChildProcess[Result]],
    journal: Journal,
    timeout: float = math.inf,
    stop: Event | None = None,
) -> Result:
    """Return the result of the first process that finishes. `timeout` limits the seconds of one step.

    A failure that is attributable to no step is raised.
    """
    while True:
        journal.append(Record())  # A step that an interrupted run had started is not this process's fault.
        restart_count, process = journal.restart_count, make_process()
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(process.execute)
            try:
                timed_out, last_record_time = False, time.monotonic()
                while not wait([future], POLL_SECONDS).done:
                    if journal.read_new_records():
                        last_record_time = time.monotonic()
                    timed_out |= bool(journal.running_step) and time.monotonic() - last_record_time > timeout
                    if timed_out or (stop and stop.is_set()):
                        process.kill()
            finally:
                process.kill()
        journal.read_new_records()
        if stop and stop.is_set():
            raise Stopped
        if not (error := future.exception()):
            return future.result()
        # If the step ended just as it timed out, no step is running and the process is simply restarted.
        detail = f"no result within {timeout:g} s; --timeout sets that limit" if timed_out else str(error)
        journal.append(Record(aborted=CheckResult("timeout" if timed_out else "crash", detail)))
        if not timed_out and journal.restart_count == restart_count:
            raise error
