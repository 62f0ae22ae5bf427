"""The directory that a run writes to."""

import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from filelock import FileLock, Timeout

from opstudy.batch.job import REPORT_SUFFIXES, Job
from opstudy.core.errors import ReportError, UsageError
from opstudy.core.files import write_atomically
from opstudy.core.run_data import read_reports
from opstudy.rendering.index import format_csv, render_index

JOURNAL_DIRECTORY = ".journal"
REPORTS_DIRECTORY = Path("reports")
# Files that are derived from the reports, with text that identifies a copy that opstudy wrote.
SIGNATURES = {
    "index.html": b"<title>opstudy reports</title>",
    "results.csv": b"family,dtype,suite,case,runner,phase,status,",
    "compare.html": b"<title>opstudy comparison</title>",
}


def make_timestamped_path(label: str) -> Path:
    slug = re.sub(r"[^a-z0-9]+", "-", label.lower()).strip("-")
    return REPORTS_DIRECTORY / f"{datetime.now():%Y%m%d-%H%M%S}-{slug}"


def find_unfinished_run() -> Path:
    journal_directories = list(REPORTS_DIRECTORY.glob(f"*/{JOURNAL_DIRECTORY}"))
    if not journal_directories:
        raise UsageError(
            f"{REPORTS_DIRECTORY}/ holds no unfinished run to resume; name its directory with --out"
        )
    return max(journal_directories, key=lambda path: path.stat().st_mtime).parent


def check_no_overwrite(directory: Path, names: Sequence[str]) -> None:
    """Raise UsageError if writing `names` would replace anything but a derived file that opstudy wrote."""
    existing = [
        name
        for name in names
        if (path := directory / name).exists()
        and not (name in SIGNATURES and path.is_file() and SIGNATURES[name] in path.read_bytes())
    ]
    if existing:
        others = f" and {len(existing) - 1} more" if len(existing) > 1 else ""
        raise UsageError(
            f"{directory} already holds {existing[0]}{others}; choose another --out, or add --overwrite"
        )


def list_new_files(directory: Path, jobs: Sequence[Job], resume: bool) -> list[str]:
    """Return the names that `jobs` will write, without the reports of the run that is being resumed."""
    new_jobs = [job for job in jobs if not (resume and job.find_journals(directory / JOURNAL_DIRECTORY))]
    return [
        *(job.name + suffix for job in new_jobs for suffix in REPORT_SUFFIXES),
        "index.html",
        "results.csv",
    ]


@contextmanager
def lock_output_directory(directory: Path, jobs: Sequence[Job], resume: bool) -> Iterator[Path]:
    """Exclude other runs from `directory`, and yield its journal directory."""
    journal_directory = directory / JOURNAL_DIRECTORY
    lock = FileLock(journal_directory / "lock")
    try:
        journal_directory.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
        if not resume:
            remove_journals(journal_directory, jobs)
    except Timeout:
        raise UsageError(
            f"another run is writing to {directory}; wait for it or choose another --out"
        ) from None
    except OSError as error:
        raise UsageError(f"cannot write to {directory}: {error.strerror}") from None
    try:
        yield journal_directory
    finally:
        lock.release()


def remove_journals(journal_directory: Path, jobs: Sequence[Job]) -> None:
    """Remove the ceilings and the journals of the reports of `jobs`. Another run's may be unfinished."""
    for name in ("ceilings", *(job.name for job in jobs)):
        for path in journal_directory.glob(f"{name}-*.json*"):
            path.unlink()


def finish_run(journal_directory: Path, jobs: Sequence[Job]) -> None:
    remove_journals(journal_directory, jobs)
    if not any(journal_directory.glob("*.jsonl")):
        shutil.rmtree(journal_directory, ignore_errors=True)


def write_files(directory: Path, files: Mapping[str, str]) -> None:
    try:
        write_atomically({directory / name: text for name, text in files.items()})
    except OSError as error:
        raise ReportError(f"cannot write to {directory}: {error.strerror}") from None


def write_index(directory: Path) -> None:
    """Index every report in `directory`, so that one run per family still ends with one index."""
    if reports := read_reports(directory):
        write_files(directory, {"index.html": render_index(reports), "results.csv": format_csv(reports)})
