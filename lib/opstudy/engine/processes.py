"""Ending child processes, and describing how they ended. This module does not import torch."""

import ctypes
import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

PR_SET_PDEATHSIG = 1


def exit_with_parent() -> None:
    """Have Linux kill this process when its parent ends, even while native code holds the GIL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def kill_process_tree(process: subprocess.Popen[bytes]) -> None:
    """Kill `process`, which leads a process group, and its descendants, including those in other groups."""
    if process.poll() is None:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def describe_exit(return_code: int | None) -> str:
    if return_code is None or return_code >= 0:
        return f"the process ended with status {return_code}"
    hint = ", perhaps for lack of memory" if return_code == -signal.SIGKILL else ""
    return f"the process was ended by {signal.Signals(-return_code).name}{hint}"
