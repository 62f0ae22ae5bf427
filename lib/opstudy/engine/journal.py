"""An append-only log of a study's progress. From its file, another process continues after a crash."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import TypeAdapter

from opstudy.core.errors import DeviceLostError
from opstudy.core.files import hash_file
from opstudy.core.rows import CheckResult, RowKey, RowResult

# (finished steps, planned steps)
ProgressCallback = Callable[[int, int], object]


class Step(NamedTuple):
    """A unit of work that can crash or time out."""

    stage: Literal["import", "precompile", "check", "time"]
    row: RowKey | None = None
    runner_spec: str | None = None


@dataclass(frozen=True)
class Record:
    """One line of the file. Each record also ends the step that the previous one started."""

    started: Step | None = None
    finished: tuple[Step, RowResult] | None = None
    # Why the running step crashed or timed out.
    aborted: CheckResult | None = None
    # Whether the study asks to be continued in a fresh process.
    needs_restart: bool = False
    # The number of planned steps, by suite.
    step_counts: dict[str, int] = field(default_factory=dict)
    # The SHA-256 of each file that a runner imported, by path.
    source_hashes: dict[str, str | None] = field(default_factory=dict)


RECORD_ADAPTER = TypeAdapter(Record)


class Journal:
    def __init__(self, path: Path | None = None, on_progress: ProgressCallback | None = None) -> None:
        self.path, self.on_progress = path, on_progress
        self.results: dict[Step, RowResult] = {}
        self.aborted_steps: dict[Step, CheckResult] = {}
        self.running_step: Step | None = None
        self.restart_count = 0
        self._step_counts: dict[str, int] = {}
        self._source_hashes: dict[str, str | None] = {}
        self._offset = 0
        self.read_new_records()

    def read_new_records(self) -> bool:
        """Apply the complete lines that another process has appended, and return whether there were any."""
        if not (self.path and self.path.exists()):
            return False
        with self.path.open("rb") as file:
            file.seek(self._offset)
            lines = [line for line in file if line.endswith(b"\n")]
        for line in lines:
            self._offset += len(line)
            self._apply(RECORD_ADAPTER.validate_python(json.loads(line)))
        return bool(lines)

    def append(self, record: Record) -> None:
        if self.path:
            fields = {name: value for name, value in asdict(record).items() if value}
            line = json.dumps(fields).encode() + b"\n"
            with self.path.open("ab") as file:
                if file.tell() > self._offset:  # A killed writer left an incomplete line.
                    file.truncate(self._offset)
                file.write(line)
            self._offset += len(line)
        self._apply(record)

    @contextmanager
    def track(self, step: Step) -> Iterator[None]:
        """Mark `step` as running for the block, so that a crash or a timeout is attributed to it."""
        self.append(Record(started=step))
        try:
            yield
        except DeviceLostError as error:
            self.append(Record(aborted=CheckResult("crash", str(error))))
            raise
        finally:
            if self.running_step == step:
                self.append(Record())

    def select_new_sources(self, hashes: Mapping[Path, str | None]) -> dict[str, str | None]:
        """Return `Record.source_hashes` for those of `hashes` that are not yet recorded.

        A path within the working directory is relative, so that it is valid on another fleet worker.
        """
        root = Path.cwd()
        names = {path: str(path.relative_to(root) if path.is_relative_to(root) else path) for path in hashes}
        return {name: hashes[path] for path, name in names.items() if name not in self._source_hashes}

    def is_stale(self) -> bool:
        """Return whether a file that a runner imported has changed since its rows were recorded."""
        return any(hash_file(Path(name)) != expected for name, expected in self._source_hashes.items())

    def _apply(self, record: Record) -> None:
        if record.aborted and self.running_step:
            self.aborted_steps[self.running_step] = record.aborted
            self.restart_count += 1
        if record.needs_restart:
            self.restart_count += 1
        self._step_counts |= record.step_counts
        self._source_hashes |= record.source_hashes
        self.running_step = record.started
        if record.finished:
            self.results.update([record.finished])
            if self.on_progress:
                self.on_progress(len(self.results), sum(self._step_counts.values()))


def hash_values(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
