"""The process that produces one report for a Dask worker. Its working directory holds the job's files."""

import json
import os
import pickle
import sys
from contextlib import suppress
from pathlib import Path
from threading import Event, Thread

from opstudy.batch.produce import produce_report
from opstudy.batch.worker import JOB_FILE, PROGRESS_FILE, RESULT_FILE
from opstudy.core.errors import ReportError, UsageError
from opstudy.core.files import write_atomically
from opstudy.engine.supervisor import Stopped


def main(journal_directory: Path) -> None:
    job, device = pickle.loads(Path(JOB_FILE).read_bytes())
    stop = Event()

    def wait_for_end_of_input() -> None:
        # Standard input ends when the worker closes it, and also when the worker is killed.
        os.read(sys.stdin.fileno(), 1)
        stop.set()

    def write_progress(finished_count: int, total_count: int) -> None:
        write_atomically({Path(PROGRESS_FILE): json.dumps([job.name, finished_count, total_count])})

    Thread(target=wait_for_end_of_input, daemon=True).start()
    try:
        files = produce_report(job, device, journal_directory, write_progress, stop)
        journals = {path.name: path.read_text() for path in job.find_journals(journal_directory)}
        result = json.dumps({"files": files, "journals": journals})
    except (ReportError, UsageError) as error:
        result = json.dumps({"error": str(error)})
    write_atomically({Path(RESULT_FILE): result})


if __name__ == "__main__":
    with suppress(Stopped):
        main(Path(sys.argv[1]))
