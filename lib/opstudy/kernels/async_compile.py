"""Parallel compilation of Triton kernels, in forked processes because much of the compiler holds the GIL.

This module must be importable without Triton.
"""

import gc
import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import psutil

# A worker uses about 200 MB, and several studies may compile at once.
MAX_WORKER_COUNT = 8
# Per kernel. A forked process deadlocks if it needs a lock that another thread held at the fork.
COMPILE_TIMEOUT_SECONDS = 180


@dataclass(frozen=True)
class Compilation:
    """A deferred compilation of one kernel specialization."""

    # Returns the compiled kernel, from Triton's disk cache if it is there.
    compile: Callable[[], Any]
    # Adds the compiled kernel to this process's in-memory cache.
    register: Callable[[Any], None]


class PendingCompilations(dict[object, Compilation]):
    """The kernels that this process has not compiled yet, by Triton's cache key."""

    def add_kernel(self, kernel: Any, *arguments: Any, **options: Any) -> None:
        """Add the specialization of `kernel` for these launch arguments, unless it is already compiled."""
        import triton

        def record_compilation(key: object, compile_kernel: Any, register: Any, *_: object) -> None:
            self[key] = Compilation(compile_kernel, register)

        mode = triton.AsyncCompileMode(None)
        mode.submit = record_compilation
        with mode:
            kernel.warmup(*arguments, **options)


# Set only within `collect_compilations`.
PENDING_COMPILATIONS: ContextVar[PendingCompilations | None] = ContextVar(
    "pending_compilations", default=None
)


@contextmanager
def collect_compilations() -> Iterator[PendingCompilations]:
    """Yield a mapping to which each `Launch` on this thread adds its kernel, instead of running it."""
    token = PENDING_COMPILATIONS.set(pending := PendingCompilations())
    try:
        yield pending
    finally:
        PENDING_COMPILATIONS.reset(token)


@contextmanager
def compile_in_parallel(compilations: Sequence[Compilation]) -> Iterator[Iterator[Compilation]]:
    """Compile `compilations` into Triton's disk cache in worker processes, which are killed on exit.

    Yields an iterator that returns each compilation, in order, when its worker has finished it. If a worker
    fails or times out, its remaining compilations are still returned, but are not in the cache.
    """
    if len(compilations) < 2:
        yield iter(compilations)
        return
    worker_count = min(MAX_WORKER_COUNT, len(psutil.Process().cpu_affinity()), len(compilations))
    with ExitStack() as stack:
        workers = [
            stack.enter_context(closing(CompileWorker(compilations[index::worker_count])))
            for index in range(worker_count)
        ]

        def iter_finished() -> Iterator[Compilation]:
            for compilation, worker in zip(compilations, itertools.cycle(workers)):
                worker.wait_for_next()
                yield compilation

        yield iter_finished()


class CompileWorker:
    """A forked process that runs `compilations` in order, and sends an acknowledgement after each."""

    def __init__(self, compilations: Sequence[Compilation]) -> None:
        self.receiver, sender = Pipe(duplex=False)
        # Python warns of a fork in a process with threads. The timeout covers that risk.
        with sender, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            if not (pid := os.fork()):
                try:
                    self.receiver.close()  # Sending then fails once the parent has exited.
                    run_compilations(compilations, sender)
                finally:
                    os._exit(0)
        self.process = psutil.Process(pid)

    def wait_for_next(self) -> None:
        """Wait for one acknowledgement. Close the worker if it has exited or times out."""
        if self.receiver.closed:
            return
        with suppress(EOFError):
            if self.receiver.poll(COMPILE_TIMEOUT_SECONDS):
                self.receiver.recv_bytes()
                return
        self.close()

    def close(self) -> None:
        self.receiver.close()
        with suppress(psutil.NoSuchProcess):
            self.process.kill()
            self.process.wait()


def run_compilations(compilations: Sequence[Compilation], sender: Connection) -> None:
    import triton

    gc.freeze()  # The parent's garbage may hold CUDA objects, which a forked process must not finalize.
    os.nice(10)  # Another study may be timing calls.
    for compilation in compilations:
        kernel = compilation.compile()
        # Build the launcher too, as that may run the C compiler.
        triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
        sender.send_bytes(b"")
