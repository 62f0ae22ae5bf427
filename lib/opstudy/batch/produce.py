"""Produces one job's report on one device, restarting its notebook whenever a runner crashes or hangs."""

import os
import tempfile
from dataclasses import asdict
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

import nbformat

from opstudy.batch.job import Job
from opstudy.batch.notebook import NotebookRun, export_html, replace_injected_parameters
from opstudy.core.device import get_environment, resolve_device
from opstudy.core.errors import ReportError
from opstudy.core.files import hash_file
from opstudy.core.locations import PACKAGE_DIRECTORY
from opstudy.engine.batch_context import BatchContext
from opstudy.engine.journal import Journal, ProgressCallback, Record, Step, hash_values
from opstudy.engine.supervisor import supervise


def produce_report(
    job: Job, device: str, journal_directory: Path, on_progress: ProgressCallback, stop: Event
) -> dict[str, str]:
    """Return the report's files by name, continuing the job's journal if `journal_directory` has one."""
    journal = open_journal(job, device, journal_directory.resolve(), on_progress)
    with tempfile.TemporaryDirectory(prefix="opstudy") as directory:
        params_path, results_path = Path(directory, "params.yaml"), Path(directory, "results.json")
        params_path.write_bytes(job.params or b"")
        parameters: dict[str, Any] = {
            "dtype": job.dtype,
            "suite": job.suites,
            "case": job.case_glob,
            "runners": job.runners,
            "params": str(params_path) if job.params else None,
            "phases": job.phases,
            "seed": job.seed,
            "device": device,
        }
        if job.family_spec:
            parameters["family"] = job.family_spec
        context = BatchContext(str(journal.path), str(results_path), job.command, parameters)
        make_run = partial(
            NotebookRun, job.notebook, parameters | {"batch": asdict(context)}, get_thread_limits(device)
        )
        notebook = supervise(make_run, journal, job.timeout, stop)
        if not results_path.exists():
            raise ReportError("its notebook ended without calling report.save(results, batch)")
        results = results_path.read_text(encoding="utf-8")
    # The notebook is shared, so its parameters must hold no path of this machine.
    replace_injected_parameters(
        notebook, {name: job.public_paths.get(name, value) for name, value in parameters.items()}
    )
    return {
        f"{job.name}.html": export_html(notebook, f"{job.family} in {job.dtype}"),
        f"{job.name}.ipynb": nbformat.writes(notebook),
        f"{job.name}.json": results,
    }


def open_journal(job: Job, device: str, directory: Path, on_progress: ProgressCallback) -> Journal:
    """Return a journal that is empty unless the job, the code and the kind of device are all unchanged."""
    package_hashes = [hash_file(path) for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))]
    source_files = [sorted(source.files.items()) for source in job.sources.values()]
    code_hash = hash_values(
        package_hashes, source_files, job.notebook, get_environment(resolve_device(device))
    )
    path = directory / f"{job.journal_prefix}-{code_hash}.jsonl"
    if Journal(path).is_stale():
        path.unlink()
    journal = Journal(path, on_progress)
    for spec, source in job.sources.items():
        if source.failure:
            journal.append(Record(started=Step("import", runner_spec=spec)))
            journal.append(Record(aborted=source.failure))
    return journal


def get_thread_limits(device: str) -> dict[str, str]:
    """Return environment variables that keep concurrent GPU reports to one core each, unless already set."""
    names = ["TORCHINDUCTOR_COMPILE_THREADS", *([] if device == "cpu" else ["OMP_NUM_THREADS"])]
    return {name: os.environ.get(name, "1") for name in names}
