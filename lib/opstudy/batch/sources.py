"""Finds the files of the user's runners and family, which identify a journal and are sent to workers."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from opstudy.batch.job import ImportedSource
from opstudy.core.import_scope import ImportScope
from opstudy.core.import_spec import resolve_spec_file
from opstudy.engine.journal import Journal, Step
from opstudy.engine.loading import check_no_conflict, load_runner
from opstudy.engine.subprocess_call import call_in_subprocess


def probe_runners(specs: Sequence[str], timeout: float) -> dict[str, ImportedSource]:
    """Import the runners in a subprocess, so that a crash or a hang cannot take the command down.

    Raises UsageError for a missing file or function, or for an exception on import.
    """
    if not specs:
        return {}
    with tempfile.TemporaryDirectory(prefix="opstudy") as directory:
        journal = Journal(Path(directory, "journal.jsonl"))
        return call_in_subprocess(partial(import_runners, specs), journal, timeout)


def import_runners(specs: Sequence[str], journal: Journal) -> dict[str, ImportedSource]:
    runners = {spec: load_runner(spec, journal) for spec in specs}
    check_no_conflict(list(runners.values()))
    return {
        spec: replace(
            read_source(spec, runner.name, runner.import_scope),
            failure=journal.aborted_steps.get(Step("import", runner_spec=spec)),
        )
        for spec, runner in runners.items()
    }


def read_source(spec: str, name: str, scope: ImportScope | None) -> ImportedSource:
    file = resolve_spec_file(spec)
    directory = file.parent if file else Path.cwd()
    # A virtual environment within the directory holds installed packages, which a worker has itself.
    imported = [path for path in scope.source_hashes if "site-packages" not in path.parts] if scope else []
    paths = filter(None, [file, *imported])
    files = {
        str(path.relative_to(directory)): path.read_bytes()
        for path in paths
        if path.is_relative_to(directory)
    }
    return ImportedSource(name, directory, files)
