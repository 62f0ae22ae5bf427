"""The functions that run on a Dask worker. Torch and users' code are loaded in child processes only."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from distributed import get_worker

from opstudy.core.errors import ReportError, UsageError

JOB_FILE, PROGRESS_FILE, RESULT_FILE, LOG_FILE = "job.pickle", "progress.json", "result.json", "log.txt"
POLL_SECONDS = 0.5
STOP_TIMEOUT_SECONDS = 10
PYTHON = (sys.executable, "-P")
QUERY_SCRIPT = """
import json, sys
from opstudy.core.device import describe_unusable_gpu, get_environment, resolve_device
device = resolve_device(sys.argv[1])
print(json.dumps(get_environment(device) | {"name": str(device), "warning": describe_unusable_gpu()}))
"""


async def query_device(device: str) -> dict[str, Any]:
    """Return the environment of the device that this worker would use, or an entry `error`."""
    command = [*PYTHON, "-c", QUERY_SCRIPT, device]
    process = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    if process.returncode:
        return {"error": get_last_line(process.stderr).removeprefix(f"{UsageError.__module__}.UsageError: ")}
    return dict(json.loads(get_last_line(process.stdout)))


def execute_job(
    topic: str, files: Mapping[str, bytes], journals: Mapping[str, bytes]
) -> dict[str, dict[str, str]]:
    """Return the report's `files` and its `journals`, each by name. Progress is published under `topic`."""
    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    # A run's jobs share this directory, so that the ceilings are measured once. Dask removes it at the end.
    journal_directory = Path(worker.local_directory, topic)
    write_tree(journal_directory, journals)
    with tempfile.TemporaryDirectory(dir=journal_directory) as name:
        directory = Path(name)
        write_tree(directory, files)
        with (directory / LOG_FILE).open("wb") as log:
            command = [*PYTHON, "-m", "opstudy.batch.job_subprocess", str(journal_directory)]
            process = subprocess.Popen(
                command,
                cwd=directory,
                env=get_job_environment(),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        try:
            # Dask cannot interrupt a task. It marks the task cancelled once its client cancels or is gone.
            while process.poll() is None and task.state != "cancelled":
                time.sleep(POLL_SECONDS)
                if (directory / PROGRESS_FILE).exists():
                    worker.log_event(topic, json.loads((directory / PROGRESS_FILE).read_bytes()))
        finally:
            stop_process(process)
        return read_result(directory, process.returncode)


def get_job_environment() -> dict[str, str]:
    """Dask's nanny sets MALLOC_TRIM_THRESHOLD_, under which each CPU output page-faults on every call."""
    return {name: value for name, value in os.environ.items() if name != "MALLOC_TRIM_THRESHOLD_"}


def write_tree(directory: Path, files: Mapping[str, bytes]) -> None:
    directory.mkdir(exist_ok=True)
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def stop_process(process: subprocess.Popen[bytes]) -> None:
    with suppress(subprocess.TimeoutExpired):
        process.communicate(timeout=STOP_TIMEOUT_SECONDS)  # This closes its stdin, which tells it to stop.
    process.kill()
    process.wait()


def read_result(directory: Path, return_code: int) -> dict[str, dict[str, str]]:
    if not (directory / RESULT_FILE).exists():
        last_line = get_last_line((directory / LOG_FILE).read_text(errors="replace"))
        raise ReportError(f"its process on the worker ended with status {return_code}. {last_line}".strip())
    result = json.loads((directory / RESULT_FILE).read_bytes())
    if "error" in result:
        raise ReportError(result["error"])
    return dict(result)


def get_last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
