"""`opstudy run`: executes a request's jobs, writes their reports and returns the exit status."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from opstudy.batch import output_directory
from opstudy.batch.job import Executor, Job
from opstudy.batch.request import Request
from opstudy.cli.console import print_line
from opstudy.core.device import describe_device, get_device_name, resolve_device
from opstudy.core.errors import EXIT_FAILURES, EXIT_NO_REPORT, EXIT_OK, ReportError, UsageError
from opstudy.core.run_data import read_results
from opstudy.engine.progress import ProgressBars
from opstudy.rendering.markup import format_count
from opstudy.rendering.summary import describe_unchecked, summarize_statuses


def run_request(
    request: Request,
    devices: Sequence[str],
    scheduler: str | None,
    out: Path | None,
    resume: bool,
    overwrite: bool,
) -> int:
    jobs = request.build_jobs()
    with (
        open_local(devices) if scheduler is None else open_fleet(scheduler, devices) as (
            device_name,
            executor,
        )
    ):
        if not out:
            out = (
                output_directory.find_unfinished_run()
                if resume
                else output_directory.make_timestamped_path(device_name)
            )
        if not overwrite:
            output_directory.check_no_overwrite(out, output_directory.list_new_files(out, jobs, resume))
        return write_reports(jobs, executor, out, resume)


@contextmanager
def open_local(device_names: Sequence[str]) -> Iterator[tuple[str, Executor]]:
    devices = list(dict.fromkeys(resolve_device(name) for name in device_names or [""]))
    for device in devices:
        print_line(describe_device(device))
    from opstudy.batch.local import (
        execute_locally,
    )  # It imports Jupyter, which invalid input need not wait for.

    yield get_device_name(devices[0]), partial(execute_locally, devices)


@contextmanager
def open_fleet(address: str, device_names: Sequence[str]) -> Iterator[tuple[str, Executor]]:
    if not find_spec("distributed"):
        raise UsageError("--scheduler needs Dask, which is the extra `fleet`: pip install distributed")
    from opstudy.batch.cluster import connect_cluster
    from opstudy.batch.fleet import execute_on_fleet

    with connect_cluster(address, device_names) as cluster:
        worker_counts = Counter(
            (worker.device_name, worker.warning) for worker in cluster.usable_workers.values()
        )
        for (name, warning), count in worker_counts.items():
            print_line(f"Device: {name} ({format_count(count, 'worker')}). {warning}".strip())
        for rejection in cluster.rejections:
            print_line(f"Skipping {rejection}", "none")
        yield next(iter(worker_counts))[0], partial(execute_on_fleet, cluster)


def write_reports(jobs: Sequence[Job], executor: Executor, out: Path, resume: bool) -> int:
    start, exit_statuses = time.monotonic(), []
    with (
        output_directory.lock_output_directory(out, jobs, resume) as journal_directory,
        ProgressBars() as bars,
    ):
        with closing(executor(jobs, journal_directory, bars.update)) as finished_jobs:
            for job, get_files in finished_jobs:
                bars.remove(job.name)
                exit_statuses.append(write_report(job, get_files, out))
        output_directory.write_index(out)
        if EXIT_NO_REPORT not in exit_statuses:
            output_directory.finish_run(journal_directory, jobs)
    report_count = len(jobs) - exit_statuses.count(EXIT_NO_REPORT)
    path = out / "index.html" if report_count else out
    print_line(f"{report_count} of {len(jobs)} reports in {time.monotonic() - start:.0f} s: {path}")
    return max(exit_statuses)


def write_report(job: Job, get_files: Callable[[], dict[str, str]], out: Path) -> int:
    try:
        output_directory.write_files(out, get_files())
    except (ReportError, OSError) as error:
        cause = f"cannot write to {out}: {error.strerror}" if isinstance(error, OSError) else error
        print_line(f"{job.name:18} no report: {cause}", "fail")
        return EXIT_NO_REPORT
    data = read_results(out / f"{job.name}.json")
    headline, unchecked = summarize_statuses(data), describe_unchecked(data.build_frame())
    print_line(
        f"{job.name:18} {headline.text}" + (f" Not checked: {unchecked}." if unchecked else ""), headline.kind
    )
    return EXIT_OK if data.passed else EXIT_FAILURES
