"""Finds and reads the two runs of a comparison."""

from contextlib import suppress
from pathlib import Path

from opstudy.compare.comparison import Comparison
from opstudy.core.errors import UsageError
from opstudy.core.files import FilePath
from opstudy.core.locations import BUNDLED_DIRECTORY, get_project_directory
from opstudy.core.run_data import RunData, read_reports


def load(old: FilePath | None = None, new: FilePath | None = None, common_rows: bool = False) -> Comparison:
    """Return the comparison of the runs `old` and `new`, each an output directory or one JSON file.

    `new` defaults to the latest run in reports/, and `old` to the latest other run there that has a row in
    common with it. With `common_rows`, only the rows that both runs checked are compared.

    Raises UsageError if a run is missing or damaged, or if the runs have no row in common.
    """
    new = new or next(iter(list_recent_runs()), old)
    if not new:
        return Comparison([], [], common_rows)
    if not old:
        return compare_with_earlier_run(Path(new).expanduser(), common_rows)
    comparison = Comparison(read_run(old), read_run(new), common_rows)
    if comparison.shared.empty:
        raise UsageError(
            f"{old} and {new} have no {'checked row' if common_rows else 'row'} in common; "
            "compare runs of the same families, dtypes, suites and runners"
        )
    return comparison


def compare_with_earlier_run(new: Path, common_rows: bool) -> Comparison:
    """Compare `new` with the latest other run that has a row in common with it, or else with itself."""
    reports = read_run(new)
    for run in list_recent_runs():
        with suppress(UsageError):
            if not run.samefile(new):
                return load(run, new, common_rows)
    return Comparison(reports, reports, common_rows)


def list_recent_runs() -> list[Path]:
    """Return the output directories under reports/, the latest first."""
    directories = {get_project_directory() / "reports", BUNDLED_DIRECTORY / "reports"}
    csv_paths = [path for directory in directories for path in directory.glob("*/results.csv")]
    return [path.parent for path in sorted(csv_paths, key=lambda path: -path.stat().st_mtime_ns)]


def read_run(path: FilePath) -> list[RunData]:
    """Return the reports at `path`, each with its own environment. Raises UsageError if there is none."""
    if not (files := read_reports(Path(path).expanduser())):
        raise UsageError(f"{path} holds no opstudy results; give a directory that `opstudy run` wrote")
    return [report for data in files.values() for report in data.split_reports()]
