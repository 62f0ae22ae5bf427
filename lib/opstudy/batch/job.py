"""A Job is everything needed to produce one report, on this machine or on one that shares no disk with it."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from opstudy.core.rows import CheckResult
from opstudy.engine.journal import hash_values

REPORT_SUFFIXES = (".html", ".ipynb", ".json")


@dataclass(frozen=True)
class ImportedSource:
    """The files of a user's runner or family."""

    name: str
    # The absolute directory that its imports resolve from.
    directory: Path
    # Its file, then the modules that it imported from `directory`, by relative path.
    files: dict[str, bytes]
    # Set if the import crashed or timed out.
    failure: CheckResult | None = None


@dataclass(frozen=True, kw_only=True)
class Job:
    family: str
    # Such as `ops.py:FAMILY`, or None for a built-in family.
    family_spec: str | None
    dtype: str
    suites: list[str]
    case_glob: str | None
    runners: list[str]
    phases: list[str]
    seed: int
    # The contents of the params file and of the notebook, which the user may edit while the run is going on.
    params: bytes | None
    notebook: str
    # The command line that reproduces the report.
    command: str
    # The notebook's parameters that hold paths, without this machine's directories, for the shared copy.
    public_paths: dict[str, str | list[str] | None]
    timeout: float
    # The memory needed to check each case.
    case_bytes: list[int]
    # By import spec, for the family and each of `runners` that is not built in.
    sources: dict[str, ImportedSource] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.family}-{self.dtype}"

    @property
    def journal_prefix(self) -> str:
        """Starts the name of every journal that produces the same rows as this job."""
        names = [self.sources[spec].name if spec in self.sources else spec for spec in self.runners]
        digest = hash_values(self.params, self.suites, self.case_glob, names, self.phases, self.seed)
        return f"{self.name}-{digest}"

    def find_journals(self, directory: Path) -> list[Path]:
        return list(directory.glob(f"{self.journal_prefix}-*.jsonl"))


# A job, and a call that returns its report's files by name, or raises ReportError.
FinishedJob = tuple[Job, Callable[[], dict[str, str]]]
# (job name, finished steps, planned steps)
JobProgressCallback = Callable[[str, int, int], object]
# (jobs, journal directory, progress callback). Closing the generator stops the running jobs.
Executor = Callable[[Sequence[Job], Path, JobProgressCallback], Generator[FinishedJob, None, None]]
