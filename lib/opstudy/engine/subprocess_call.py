"""Calls a function in a supervised Python subprocess. The function's argument is the journal."""

import math
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from opstudy.core.errors import ReportError, UsageError
from opstudy.engine.journal import Journal
from opstudy.engine.processes import describe_exit, exit_with_parent, kill_process_tree
from opstudy.engine.supervisor import supervise

Result = TypeVar("Result")
REQUEST_FILE, RESULT_FILE, LOG_FILE = "request.pickle", "result.pickle", "stderr.txt"


def call_in_subprocess(
    function: Callable[[Journal], Result], journal: Journal, timeout: float = math.inf
) -> Result:
    """Return `function(journal)`. It and its result must be picklable, and `journal` needs a path."""
    with tempfile.TemporaryDirectory(prefix="opstudy") as directory:
        Path(directory, REQUEST_FILE).write_bytes(pickle.dumps((function, journal.path)))
        result: Result = supervise(partial(Subprocess, Path(directory)), journal, timeout)
        return result


class Subprocess:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        with (directory / LOG_FILE).open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, directory],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                start_new_session=True,
            )

    def execute(self) -> Any:
        return_code, result_path = self.process.wait(), self.directory / RESULT_FILE
        if not result_path.exists():
            log = (self.directory / LOG_FILE).read_text(errors="replace")
            last_line = log.strip().rpartition("\n")[2] if return_code == 1 else ""
            raise ReportError(": ".join(filter(None, [describe_exit(return_code), last_line])))
        if isinstance(result := pickle.loads(result_path.read_bytes()), UsageError):
            raise result
        return result

    def kill(self) -> None:
        kill_process_tree(self.process)


def main(directory: Path) -> None:
    exit_with_parent()
    function, journal_path = pickle.loads((directory / REQUEST_FILE).read_bytes())
    try:
        result = function(Journal(journal_path))
    except UsageError as error:
        result = error
    (directory / RESULT_FILE).write_bytes(pickle.dumps(result))
    os._exit(0)  # Interpreter shutdown could hang on a runner's threads.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
