"""A private `sys.path` and private modules for the runners and families that are loaded from a directory."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.machinery import ExtensionFileLoader, PathFinder, SourceFileLoader
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType
from typing import Any
from unittest.mock import patch

import psutil
from torch._library.custom_ops import OPDEF_TO_LIB

from opstudy.core.errors import UsageError
from opstudy.core.files import hash_file

# The files of these packages are not tracked, since every report records their versions.
UNTRACKED_PACKAGES = {*sys.stdlib_module_names, "opstudy", "torch", "triton", "sympy"}
PROCESS_START_TIME = psutil.Process().create_time()


class ImportScope:
    """While active, imports resolve as they do in a script that is run from `directory`.

    Modules found there, or on a path that the user's code adds, are visible in this scope only. Two runners
    can therefore each import their own `kernel`, and neither gets an installed module of that name.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.search_paths = [str(directory)]
        self.modules: dict[str, ModuleType] = {}
        # The hash of each file that was executed in this scope, whether its module is private or not.
        self.source_hashes: dict[Path, str | None] = {}
        # The registration of each custom op that was defined in this scope, by qualified name.
        self._custom_ops: dict[str, object] = {}
        self._local_names = self._list_local_names()

    def is_stale(self) -> bool:
        """Return whether a new scope would import something else than this one has."""
        has_changed_file = any(hash_file(path) != digest for path, digest in self.source_hashes.items())
        return (
            has_changed_file
            or self._local_names != self._list_local_names()
            or bool(self._find_replaced_ops())
        )

    def check_custom_ops(self) -> None:
        """Raise UsageError if other code has redefined a custom op of this scope."""
        for name in self._find_replaced_ops():
            raise UsageError(
                f"the custom op {name} of {self.directory.name}/ was defined again by another file, and "
                "PyTorch keeps only the last definition; rename one, or study them separately"
            )

    @contextmanager
    def activate(self) -> Iterator[None]:
        self.check_custom_ops()
        outer_paths, outer_modules = list(sys.path), self._hide_shadowed_modules()
        outer_names, outer_ops = set(sys.modules), dict(OPDEF_TO_LIB)
        sys.path[:0] = self.search_paths
        sys.modules.update(self.modules)
        try:
            with self._track_loader(SourceFileLoader), self._track_loader(ExtensionFileLoader):
                yield
        finally:
            added_paths = [path for path in sys.path if path not in outer_paths]
            self.search_paths = list(dict.fromkeys([*added_paths, str(self.directory)]))
            new_names = sys.modules.keys() - outer_names
            private_packages = {name for name in new_names if self._is_private(name)}
            self.modules = {
                name: sys.modules.pop(name) for name in new_names if get_package(name) in private_packages
            }
            self._custom_ops |= {
                name: op for name, op in OPDEF_TO_LIB.items() if outer_ops.get(name) is not op
            }
            sys.path[:] = outer_paths
            sys.modules.update(outer_modules)

    def _track_loader(self, loader_class: Any) -> AbstractContextManager[Any]:
        """Record each file that `loader_class` executes. Some of them never appear in `sys.modules`."""
        execute_module = loader_class.exec_module

        def record_and_execute(loader: Any, module: ModuleType) -> None:
            if (
                get_package(module.__name__) not in UNTRACKED_PACKAGES
                or Path(loader.path).parent == self.directory
            ):
                self.source_hashes[Path(loader.path).absolute()] = hash_file(Path(loader.path))
            execute_module(loader, module)

        return patch.object(loader_class, "exec_module", record_and_execute)

    def _hide_shadowed_modules(self) -> dict[str, ModuleType]:
        """Remove and return the loaded modules that a module of this scope replaces."""
        candidates = (self._local_names | self.modules.keys()) & sys.modules.keys() - {"__main__", "opstudy"}
        shadowed = {name for name in candidates if name in self.modules or not self._can_share(name)}
        if not shadowed:
            return {}
        return {name: sys.modules.pop(name) for name in list(sys.modules) if get_package(name) in shadowed}

    def _can_share(self, package: str) -> bool:
        """Return whether the caller's loaded `package` is this scope's, and cannot have been edited since."""
        modules = (module for name, module in list(sys.modules.items()) if get_package(name) == package)
        paths = (Path(module.__file__) for module in modules if getattr(module, "__file__", None))  # type: ignore[arg-type]
        return self._is_private(package) and all(
            path.exists() and path.stat().st_mtime < PROCESS_START_TIME for path in paths
        )

    def _is_private(self, name: str) -> bool:
        """Return whether `name` is a top-level module that was loaded from one of `search_paths`."""
        spec = None if "." in name else PathFinder.find_spec(name, self.search_paths)
        return spec is not None and spec.origin == getattr(sys.modules[name], "__file__", None)

    def _list_local_names(self) -> set[str]:
        return {module.name for module in iter_modules([str(self.directory)])}

    def _find_replaced_ops(self) -> list[str]:
        return [name for name, op in self._custom_ops.items() if OPDEF_TO_LIB.get(name) is not op]


def activate_scope(scope: ImportScope | None) -> AbstractContextManager[None]:
    return scope.activate() if scope else nullcontext()


def get_package(module_name: str) -> str:
    return module_name.partition(".")[0]
