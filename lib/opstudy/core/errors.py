"""The exceptions that opstudy raises, and the command line's exit statuses."""

import difflib
from collections.abc import Iterable

EXIT_OK, EXIT_FAILURES, EXIT_USAGE, EXIT_NO_REPORT, EXIT_INTERRUPTED = 0, 1, 2, 3, 130


class UsageError(ValueError):
    """Invalid input from the user. The message names the location, the cause and the remedy."""


class FamilyError(UsageError):
    """A family's own code raised, so no runner can be checked on the case."""


class Unsupported(Exception):
    """Raised by a runner that does not handle a case. The message becomes the row's detail."""


class GuardError(Exception):
    """A runner failed a guard, so its row fails regardless of its score."""


class RunnerError(Exception):
    """Wraps an exception that a runner raised, to distinguish it from one in opstudy's own code."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(error)
        self.error = error


class ReportError(Exception):
    """A report could not be produced."""


class DeviceLostError(RuntimeError):
    """A sticky error has invalidated the device's context, so this process cannot use the device again."""


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation. PyTorch's CPU allocator raises a plain RuntimeError."""
    messages = ("can't allocate memory", "out of memory", "std::bad_alloc")
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(message in str(error) for message in messages)
    )


def make_unknown_name_error(kind: str, name: object, choices: Iterable[str]) -> UsageError:
    choices = list(choices)
    matches = difflib.get_close_matches(str(name), choices, n=1)
    hint = f" (did you mean {matches[0]!r}?)" if matches else ""
    return UsageError(f"unknown {kind} {name!r}{hint}; choose from {', '.join(choices)}")
