"""The rows of a study with the environment that they were measured in, and their JSON form."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from opstudy.core.ceilings import Ceilings
from opstudy.core.dtypes import DTYPE_ALIASES
from opstudy.core.errors import UsageError
from opstudy.core.files import FilePath, write_atomically
from opstudy.core.rows import COLUMN_DESCRIPTIONS, FAILED_STATUSES, NUMERIC_COLUMNS, STATUSES

FORMAT = 1
FILE_KEYS = {"format", "environment", "rows", "exhibits"}
# How a results file of any format starts.
FILE_SIGNATURE = re.compile(rb'\s*{\s*"format":\s*\d+,\s*"environment":\s*{')
# The statuses of a row whose runner was checked.
CHECKED_STATUSES = ("pass", *FAILED_STATUSES)
# The columns that identify a row.
KEY_COLUMNS = ["family", "dtype", "suite", "case", "runner", "phase"]
# Each combination of these columns needs a passing row.
COVERAGE_COLUMNS = ["family", "dtype", "runner", "phase"]
VERSION_KEYS = ("torch", "triton", "cuda", "rocm", "cudnn", "driver", "python", "opstudy")


@dataclass(repr=False)
class RunData:
    """The content of a results file: one report, or several that `merge_reports` combined."""

    environment: dict[str, Any]
    rows: list[dict[str, Any]]
    exhibits: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def frame(self) -> pd.DataFrame:
        """One row per case, runner and phase. It is a copy: editing it changes no verdict, page or file."""
        return RunData({}, deepcopy(self.rows)).build_frame()

    @property
    def expanded_frame(self) -> pd.DataFrame:
        """A new frame of the rows, with a column for each case field in `params`.

        A field that has the name of a row's column gets the suffix `_param`.
        """
        frame = RunData({}, deepcopy(self.rows)).build_frame()
        case_fields = pd.json_normalize(list(frame.params))
        return frame.merge(case_fields, left_index=True, right_index=True, suffixes=("", "_param"))

    def build_frame(self) -> pd.DataFrame:
        """Return a new frame of `rows`. opstudy uses this, since the user may have edited `frame`."""
        frame = pd.DataFrame(self.rows, columns=list(COLUMN_DESCRIPTIONS))
        return frame.astype(dict.fromkeys(NUMERIC_COLUMNS, float))

    @property
    def failures(self) -> pd.DataFrame:
        """The rows whose status is fail, error, crash or timeout."""
        frame = self.build_frame()
        return frame[frame.status.isin(FAILED_STATUSES)]

    @property
    def unchecked(self) -> pd.DataFrame:
        """Each family, dtype, runner and phase whose rows are all unsupported or skipped.

        A runner in `environment["default_runners"]`, which the user did not ask for, is left out if another
        runner passed a row of that report and phase.
        """
        unchecked = [key for report in self.split_reports() for key in find_unchecked(report)]
        return pd.DataFrame(list(dict.fromkeys(unchecked)), columns=COVERAGE_COLUMNS)

    @property
    def passed(self) -> bool:
        """Whether a row passed, no row failed, and `unchecked` is empty."""
        statuses = {row["status"] for row in self.rows}
        return "pass" in statuses and statuses.isdisjoint(FAILED_STATUSES) and self.unchecked.empty

    def split_reports(self) -> list[RunData]:
        """Return each merged report's rows with its own environment, or `[self]` for a single report."""
        if "reports" not in self.environment:
            return [self]
        rows = iter(self.rows)
        return [
            RunData(report["environment"], list(islice(rows, report["row_count"])))
            for report in self.environment["reports"]
        ]

    def to_json(self) -> str:
        """Return the text of the results file."""
        parts = {"environment": self.environment, "rows": self.rows, "exhibits": self.exhibits}
        return json.dumps({"format": FORMAT, **parts}, allow_nan=False, separators=(",", ":"))

    def save(self, path: FilePath) -> None:
        """Write the JSON that `opstudy.load` reads to `path`.

        Raises UsageError if `path` is a directory, or if its parent directory does not exist.
        """
        write_atomically({resolve_output_path(path): self.to_json()})

    def __repr__(self) -> str:
        status_counts = self.build_frame().status.value_counts()
        counts = ", ".join(f"{count} {status}" for status, count in status_counts.items())
        verdict = "passed" if self.passed else "not passed"
        return f"Results({verdict}: {counts or 'no rows'}; on {self.environment.get('device')})"


def find_unchecked(report: RunData) -> list[tuple[str, ...]]:
    """Return the values of COVERAGE_COLUMNS for which a single `report` lacks a checked row."""
    statuses: dict[tuple[str, ...], set[str]] = {}
    for row in report.rows:
        statuses.setdefault(tuple(row[column] for column in COVERAGE_COLUMNS), set()).add(row["status"])
    exempt_keys = {
        (family, dtype, runner, phase)
        for (family, dtype, _, phase), key_statuses in statuses.items()
        if "pass" in key_statuses
        for runner in report.environment.get("default_runners", ())
    }
    return [key for key in statuses if statuses[key].isdisjoint(CHECKED_STATUSES) and key not in exempt_keys]


def resolve_output_path(path: FilePath) -> Path:
    """Return `path` with `~` expanded. Raises UsageError unless it names a file in an existing directory."""
    output_path = Path(path).expanduser()
    if output_path.is_dir():
        raise UsageError(f"cannot write {path}: it is a directory; add a file name")
    if not output_path.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no directory {output_path.parent}; create it first")
    return output_path


def read_results(path: Path) -> RunData:
    """Read one results file. Raises UsageError if it is unreadable, damaged or of a newer format."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] == FORMAT:
            data = RunData(stored["environment"], stored["rows"], dict(stored["exhibits"]))
            validate_run_data(data)
            return data
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except (AttributeError, LookupError, TypeError, ValueError):
        raise UsageError(f"{path} is not an opstudy results file, or is damaged") from None
    raise UsageError(
        f"{path} has format {stored['format']!r}, and this opstudy reads {FORMAT}; upgrade opstudy"
    )


def validate_run_data(data: RunData) -> None:
    """Raise a built-in exception if a value that pages and comparisons rely on is missing or malformed."""
    if ceilings := data.environment.get("ceilings"):
        Ceilings(**ceilings).get_memory_us(1)
    names = [data.environment["device"], *(row[column] for row in data.rows for column in KEY_COLUMNS)]
    if not all(isinstance(name, str) for name in names) or not data.build_frame().status.isin(STATUSES).all():
        raise ValueError("a name or a status is invalid")


def read_reports(path: Path) -> dict[str, RunData]:
    """Read the results file `path`, or every results file in the directory `path`, by file stem.

    Unrelated JSON files in a directory are ignored. Raises UsageError as `read_results` does.
    """
    if not path.is_dir():
        return {path.stem: read_results(path)}
    return {file.stem: read_results(file) for file in sorted(path.glob("*.json")) if is_results_file(file)}


def is_results_file(path: Path) -> bool:
    """Return whether `path` is a results file, intact or damaged, as opposed to an unrelated file."""
    # macOS stores the metadata of `name` in `._name` on file systems other than its own.
    if path.is_dir() or path.name.startswith("._"):
        return False
    has_report_name = path.stem.rpartition("-")[2] in DTYPE_ALIASES
    try:
        content = path.read_bytes()
        if FILE_SIGNATURE.match(content):
            return True
        stored = json.loads(content)
    except (OSError, ValueError):
        return has_report_name
    missing_keys = FILE_KEYS - set(stored if isinstance(stored, dict) else ())
    return len(missing_keys) <= 1 or (has_report_name and path.with_suffix(".html").exists())


def merge_reports(reports: Sequence[RunData]) -> RunData:
    """Concatenate the rows of `reports`. `RunData.split_reports` recovers the environment of each."""
    if len(reports) == 1:
        return reports[0]
    rows: list[dict[str, Any]] = []
    exhibits: dict[str, Any] = {"error_maps": []}
    for report in reports:
        other_exhibits = dict(report.exhibits)
        exhibits["error_maps"] += [
            error_map | {"row": error_map["row"] + len(rows)}
            for error_map in other_exhibits.pop("error_maps", [])
        ]
        if report.rows:
            exhibits["{family}-{dtype}".format(**report.rows[0])] = other_exhibits
        rows += report.rows
    parts = [part for report in reports for part in report.split_reports()]
    environment = merge_environments([part.environment for part in parts])
    environment["reports"] = [
        {"environment": part.environment, "row_count": len(part.rows)} for part in parts
    ]
    return RunData(environment, rows, exhibits)


def merge_environments(environments: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return an environment that is true of all `environments`.

    Where they differ, devices and versions are listed, the date is an ISO 8601 interval, and any other
    value is None.
    """
    merged: dict[str, Any] = {}
    for key in dict.fromkeys(key for environment in environments for key in environment):
        values = [environment.get(key) for environment in environments]
        labels = list(dict.fromkeys(str(value) for value in values if value))
        if all(value == values[0] for value in values):
            merged[key] = values[0]
        elif key == "device" or key in VERSION_KEYS:
            merged[key] = ", ".join(labels)
        elif key == "date":
            merged[key] = f"{min(labels)}/{max(labels)}"
        else:
            merged[key] = None
    # One runner name has a different description in each family.
    runner_names = (name for environment in environments for name in environment.get("runners", ()))
    return merged | {"runners": dict.fromkeys(runner_names, "")}
