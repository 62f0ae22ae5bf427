"""Compiles kernels before the checks, which would hold far more GPU memory meanwhile and use one core."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice

from opstudy.check.guarded_call import GuardedCall
from opstudy.core.device import check_device_alive
from opstudy.core.rows import RowKey
from opstudy.engine.journal import Journal, Step
from opstudy.engine.tasks import Task
from opstudy.kernels.async_compile import collect_compilations, compile_in_parallel
from opstudy.measure.gpu_lock import SharedGpuLock, needs_exclusive_lock

# No row is blamed for a crash in this step. The step is then skipped, and the checks reproduce the crash.
PRECOMPILE = Step("precompile")


@contextmanager
def precompile(
    cases: Sequence[Mapping[RowKey, Task]], lock: SharedGpuLock, journal: Journal
) -> Iterator[Callable[[int], None]]:
    """Call each compiling runner once per case, and start compiling the Triton kernels that they need.

    Yields a function that waits for the kernels of `cases[index]`, to be called in order. Early cases are
    thus checked while later ones compile. Exceptions are ignored, since the checks will raise them again.
    """
    kernel_counts = {}
    with collect_compilations() as compilations:
        for index, tasks in enumerate(cases if PRECOMPILE not in journal.aborted_steps else ()):
            if pending := [task for key, task in tasks.items() if needs_precompiling(key, task, journal)]:
                previous_count = len(compilations)
                call_runners(pending, lock, journal)
                kernel_counts[index] = len(compilations) - previous_count
    if compilations:
        lock.close()  # A forked process would inherit the lock.

    def wait_for_kernels(index: int) -> None:
        if not (kernel_count := kernel_counts.get(index)):
            return
        lock.close()
        for compilation in islice(cached_compilations, kernel_count):
            with journal.track(PRECOMPILE), suppress(Exception):
                compilation.register(compilation.compile())

    with compile_in_parallel(list(compilations.values())) as cached_compilations:
        yield wait_for_kernels


def needs_precompiling(key: RowKey, task: Task, journal: Journal) -> bool:
    instance = task.instance
    return (
        task.runner.compiles
        and instance.device.type == "cuda"
        and Step("check", key) not in journal.results
        and not needs_exclusive_lock(instance.device, instance.check_bytes)
    )


def call_runners(tasks: Sequence[Task], lock: SharedGpuLock, journal: Journal) -> None:
    instance = tasks[0].instance
    lock.acquire(instance.call_bytes)
    for task in tasks:
        with journal.track(PRECOMPILE):
            with suppress(Exception):
                GuardedCall(instance, task.runner, task.phase, use_guards=False).load_and_invoke()
            check_device_alive(instance.device)
    instance.clear_cache()
