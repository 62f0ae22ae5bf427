"""Runners: the implementations under study, built-in or a user's."""

import os
import types
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import torch

from opstudy.core.import_scope import ImportScope
from opstudy.core.rows import CheckResult

Call = Callable[[], Any]


def support_every_device(device: torch.device, dtype: str) -> str | None:
    return None


def get_triton_unsupported_reason(device: torch.device, dtype: str) -> str | None:
    if not find_spec("triton"):
        return "Triton is not installed"
    if os.environ.get("TRITON_INTERPRET") != "1":
        return None if device.type in ("cuda", "xpu") else "Triton needs a GPU"
    return "Triton's interpreter cannot round to bfloat16" if dtype == "bfloat16" else None


@dataclass(frozen=True)
class Runner:
    name: str
    function: Callable[..., Any]
    # If true, `function(case, t, phase)` returns the call to time. If false, `function(case, t)` is timed.
    is_prepared: bool = False
    # Only built-in runners have a description.
    description: str = ""
    # Whether it calls a third-party library, whose rejection of an input makes the row `unsupported`.
    wraps_library: bool = False
    # Why the runner cannot run on a device in a dtype, or None if it can.
    get_unsupported_reason: Callable[[torch.device, str], str | None] = support_every_device
    # The suites in which it runs by default. None means all.
    default_suites: tuple[str, ...] | None = None
    # Whether a CPU runs it in Triton's interpreter, which is too slow for a default runner.
    interpreted_on_cpu: bool = False
    # Whether its first call on a case compiles kernels, which takes seconds of host time.
    compiles: bool = False
    # Set for a runner that was loaded from a file or a module.
    import_scope: ImportScope | None = None
    # The result of every row, if importing the runner's file crashed or timed out.
    load_failure: CheckResult | None = None

    @property
    def is_built_in(self) -> bool:
        return bool(self.description)

    def is_default(self, suite: str, device: torch.device, dtype: str) -> bool:
        is_usable = not self.get_unsupported_reason(device, dtype) and not (
            self.interpreted_on_cpu and device.type == "cpu"
        )
        return is_usable and (self.default_suites is None or suite in self.default_suites)

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def prepared(function: Callable[..., Call]) -> Runner:
    """Return a runner for `function(case, t, phase)`, which does untimed set-up.

    `function` returns the zero-argument call to check and time. That call must read `t` on each invocation.
    """
    return replace(as_runner(function), is_prepared=True)


def as_runner(function: Callable[..., Any]) -> Runner:
    if isinstance(function, Runner):
        return function
    unwrapped = getattr(function, "func", function)  # A functools.partial has no __name__.
    return Runner(getattr(unwrapped, "__name__", type(unwrapped).__name__), function)


def make_library_runner(name: str, function: Callable[..., Any], description: str, **options: Any) -> Runner:
    return replace(
        as_runner(function),
        name=name,
        description=description,
        wraps_library=True,
        **options,
    )


@lru_cache(maxsize=1024)
def compile_function(function: Callable[..., Any], *cache_key: object) -> Callable[..., Any]:
    """Return `function` under torch.compile with static shapes, compiled once per `cache_key`.

    Dynamo caches graphs per code object, up to its recompile limit, so each key gets a copy of the code.
    """
    clone = types.FunctionType(function.__code__.replace(), function.__globals__, function.__name__)
    clone.__defaults__, clone.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return torch.compile(clone, dynamic=False, fullgraph=True)


def make_compile_runner(function: Callable[..., Call], description: str) -> Runner:
    """Return the `compile` runner. It takes seconds per case, so it is a default in `models` only."""
    return make_library_runner(
        "compile", prepared(function), description, default_suites=("models",), compiles=True
    )


def make_triton_runner(function: Callable[..., Any], description: str) -> Runner:
    """Return the `triton` runner. Any exception from opstudy's kernels is an error, never `unsupported`."""
    runner = make_library_runner(
        "triton",
        function,
        description,
        get_unsupported_reason=get_triton_unsupported_reason,
        interpreted_on_cpu=True,
    )
    return replace(runner, wraps_library=False, compiles=True)


def make_compiling_setup(function: Callable[..., Any]) -> Callable[..., Call]:
    """Return a set-up function that compiles the plain runner `function`."""

    def prepare(case: Any, t: Any, phase: str) -> Call:
        first = next(tensor for _, tensor in t.leaves())
        compiled = compile_function(function, case, phase, first.dtype, first.device)
        return lambda: compiled(case, t)

    return prepare
