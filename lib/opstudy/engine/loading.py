"""Resolves the user's names for runners and families, importing their files where needed."""

import importlib.util
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from opstudy.core.errors import UsageError, make_unknown_name_error
from opstudy.core.family import Family
from opstudy.core.import_scope import ImportScope
from opstudy.core.import_spec import is_import_spec, resolve_spec_file, split_import_spec
from opstudy.core.privacy import redact_host_details
from opstudy.core.rows import CheckResult
from opstudy.core.runner import Runner, as_runner
from opstudy.core.torch_state import preserve_torch_state
from opstudy.engine.journal import Journal, Step, hash_values
from opstudy.families import get_family, kernelbench

RunnerSpec = str | Runner | Callable[..., Any]
# Like `sys.modules`, this keeps a module from running twice, which fails if it registers a torch.Library.
SCOPES_BY_DIRECTORY: dict[Path, ImportScope] = {}


def find_family(spec: str | Family) -> tuple[Family, ImportScope | None]:
    """Return the family, and the scope in which it was imported if `spec` is `file.py:FAMILY` or the like."""
    if isinstance(spec, Family):
        return spec, None
    if not is_import_spec(spec):
        return get_family(str(spec)), None
    source, name = split_import_spec(spec)
    module, scope = import_source(spec, "family")
    if not name:
        if not kernelbench.is_problem(module):
            raise UsageError(f"{spec} is no KernelBench problem; name a family in it, as in {spec}:FAMILY")
        with scope.activate():
            return kernelbench.build_family(module, Path(source).stem), scope
    if not isinstance(family := getattr(module, name, None), Family):
        raise UsageError(f"cannot load family {spec}: {source} has no opstudy.Family named {name!r}")
    return family, scope


def get_family_runners(family: Family) -> dict[str, Runner]:
    return {runner.name: runner for runner in map(as_runner, family.runners)}


def find_runner(family: Family, spec: RunnerSpec, journal: Journal | None = None) -> Runner:
    if callable(spec):
        return as_runner(spec)
    if is_import_spec(spec):
        return load_runner(spec, journal or Journal())
    if spec not in (runners := get_family_runners(family)):
        error = make_unknown_name_error(f"{family.name} runner", spec, runners)
        raise UsageError(f"{error}, or give file.py:function")
    return runners[spec]


def check_no_conflict(runners: Sequence[Runner]) -> None:
    """Raise UsageError if two runners have the same name, or define the same custom op."""
    check_unique_names([runner.name for runner in runners])
    for runner in runners:
        if runner.import_scope:
            runner.import_scope.check_custom_ops()


def check_unique_names(names: Sequence[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise UsageError(
                f"two runners are called {name!r}; rename a function, or from Python give runners as a dict"
            )


def load_runner(spec: str, journal: Journal) -> Runner:
    """Import `spec`. Raises UsageError if that raises an ordinary exception.

    If the import crashed or timed out according to `journal`, or raises anything else, such as pytest's
    skip, the returned runner has a `load_failure`.
    """
    source, name = split_import_spec(spec)
    step = Step("import", runner_spec=spec)
    if not (failure := journal.aborted_steps.get(step)):
        try:
            with journal.track(step):
                module, scope = import_source(spec, "runner")
        except (Exception, KeyboardInterrupt):
            raise
        except BaseException as error:
            failure = CheckResult("error", redact_host_details(f"{type(error).__name__}: {error}"))
        else:
            if not name:
                return replace(kernelbench.build_runner(module, Path(source).stem), import_scope=scope)
            if not callable(function := getattr(module, name, None)):
                raise UsageError(f"cannot load runner {spec}: {source} has no function {name!r}")
            return replace(as_runner(function), import_scope=scope)
    failure = replace(failure, detail=f"while importing the runner: {failure.detail}")
    return Runner(name or Path(source).stem, lambda case, t: None, load_failure=failure)


def import_source(spec: str, kind: str) -> tuple[ModuleType, ImportScope]:
    """Import the file or module in `spec` in its directory's scope. `kind` is for the error message."""
    path = resolve_spec_file(spec)
    directory = path.parent if path else Path.cwd()
    if not (scope := SCOPES_BY_DIRECTORY.get(directory)) or scope.is_stale():
        scope = SCOPES_BY_DIRECTORY[directory] = ImportScope(directory)
    try:
        with preserve_torch_state(), scope.activate():
            module = (
                import_file(path, scope) if path else pkgutil.resolve_name(f"{split_import_spec(spec)[0]}:")
            )
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot load {kind} {spec}: {type(error).__name__}: {error}") from error
    return module, scope


def import_file(path: Path, scope: ImportScope) -> ModuleType:
    # It stays in `sys.modules` under a unique name, where dataclasses, pickle and Triton look it up.
    name = f"opstudy_user_{hash_values(path)}"
    if path not in scope.source_hashes or name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
