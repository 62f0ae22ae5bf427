"""Executes jobs on a Dask cluster.

Each job is pinned to one idle worker. Left to Dask, a job that suits no worker would wait forever, and
workers without a GPU resource would run several jobs at once.
"""

import pickle
import time
import uuid
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from distributed import Future

from opstudy.batch.cluster import Cluster, Worker
from opstudy.batch.job import FinishedJob, Job, JobProgressCallback
from opstudy.batch.output_directory import write_files
from opstudy.batch.worker import JOB_FILE, POLL_SECONDS, execute_job
from opstudy.core.errors import ReportError
from opstudy.core.import_spec import split_import_spec

MAX_ATTEMPTS = 3
# How long a cluster that has lost its last worker may take to replace it.
REPLACEMENT_TIMEOUT_SECONDS = 60
FETCH_TIMEOUT_SECONDS = 60


def execute_on_fleet(
    cluster: Cluster, jobs: Sequence[Job], journal_directory: Path, on_progress: JobProgressCallback
) -> Generator[FinishedJob, None, None]:
    dispatcher = Dispatcher(cluster, jobs, journal_directory)
    progress: dict[str, Sequence[int]] = {}
    cluster.client.subscribe_topic(
        dispatcher.topic, lambda event: progress.update({event[1][0]: event[1][1:]})
    )
    try:
        while dispatcher.queued or dispatcher.running:
            yield from dispatcher.poll()
            for job, _ in dispatcher.running.values():
                on_progress(job.name, *progress.get(job.name, (0, 0)))
            time.sleep(POLL_SECONDS)
    finally:
        if cluster.client.status == "running":
            cluster.client.cancel([future for _, future in dispatcher.running.values()])


def pack_job(job: Job, device: str) -> dict[str, bytes]:
    """Return the files of the job's working directory on a worker, with its sources relocated there."""
    files: dict[str, bytes] = {}
    specs = {}
    directories = list(dict.fromkeys(source.directory for source in job.sources.values()))
    for spec, source in job.sources.items():
        module, _ = split_import_spec(spec)
        # A module is imported from the working directory, and a file from wherever it is.
        prefix = f"runners-{directories.index(source.directory)}/" if module.endswith(".py") else ""
        files |= {prefix + name: content for name, content in source.files.items()}
        specs[spec] = prefix + next(iter(source.files)) + spec.removeprefix(module) if prefix else spec
    sources = {specs[spec]: source for spec, source in job.sources.items()}
    relocated = replace(
        job,
        family_spec=specs.get(job.family_spec or ""),
        runners=[specs.get(spec, spec) for spec in job.runners],
        sources=sources,
    )
    return files | {JOB_FILE: pickle.dumps((relocated, device))}


def raise_report_error(cause: str) -> NoReturn:
    raise ReportError(cause)


class Dispatcher:
    def __init__(self, cluster: Cluster, jobs: Sequence[Job], journal_directory: Path) -> None:
        self.cluster, self.journal_directory = cluster, journal_directory
        self.topic = f"opstudy-{uuid.uuid4().hex}"
        self.queued = deque(jobs)
        # By the worker's address.
        self.running: dict[str, tuple[Job, Future]] = {}
        self._attempt_counts: Counter[str] = Counter()
        self._last_worker_time = time.monotonic()

    def poll(self) -> Iterator[FinishedJob]:
        """Yield the jobs that have ended, and submit queued jobs to the idle workers."""
        try:
            workers = self.cluster.refresh_workers()
        except OSError:
            workers = {}
        if workers:
            self._last_worker_time = time.monotonic()
        if self.cluster.client.status != "running":
            yield from self._fail_all("the connection to the scheduler was lost")
        elif time.monotonic() - self._last_worker_time > REPLACEMENT_TIMEOUT_SECONDS:
            yield from self._fail_all(
                f"the cluster has had no suitable worker for {REPLACEMENT_TIMEOUT_SECONDS} s"
            )
        for address, (_, future) in list(self.running.items()):
            if address not in workers or future.cancelled():
                yield from self._requeue(address)
            elif future.done():
                yield from self._fetch(address)
        for address in workers.keys() - self.running.keys():
            if self.queued:
                self._submit(self.queued.popleft(), address, workers[address])

    def _submit(self, job: Job, address: str, worker: Worker) -> None:
        journals = {path.name: path.read_bytes() for path in job.find_journals(self.journal_directory)}
        self._attempt_counts[job.name] += 1
        future = self.cluster.client.submit(
            partial(execute_job, self.topic, pack_job(job, worker.device), journals),
            key=f"{job.name}-{uuid.uuid4().hex}",
            workers=[address],
            resources=worker.resources or None,
        )
        self.running[address] = job, future

    def _fetch(self, address: str) -> Iterator[FinishedJob]:
        job, future = self.running[address]
        try:
            result = future.result(FETCH_TIMEOUT_SECONDS)
            # A resumed run sends the journals back to a worker, which then runs no row again.
            write_files(self.journal_directory, result["journals"])
        except TimeoutError:  # The worker was lost while it held the result.
            yield from self._requeue(address)
            return
        except Exception as error:
            cause = str(error) if isinstance(error, ReportError) else f"{type(error).__name__}: {error}"
            yield job, partial(raise_report_error, cause)
        else:
            yield job, lambda: result["files"]
        del self.running[address]

    def _requeue(self, address: str) -> Iterator[FinishedJob]:
        job, future = self.running.pop(address)
        future.release()
        if self._attempt_counts[job.name] < MAX_ATTEMPTS:
            self.queued.appendleft(job)
        else:
            yield (
                job,
                partial(raise_report_error, f"{MAX_ATTEMPTS} workers in a row were lost while running it"),
            )

    def _fail_all(self, cause: str) -> Iterator[FinishedJob]:
        jobs = [*(job for job, _ in self.running.values()), *self.queued]
        self.running.clear()
        self.queued.clear()
        yield from ((job, partial(raise_report_error, cause)) for job in jobs)
