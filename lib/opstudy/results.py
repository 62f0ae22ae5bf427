"""Results: a study's data, with the methods that need the engine or the renderer."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from opstudy.core.errors import UsageError
from opstudy.core.files import FilePath, write_atomically
from opstudy.core.run_data import RunData, merge_reports, read_reports, resolve_output_path
from opstudy.families import get_family

if TYPE_CHECKING:
    from opstudy.core.family import Family
    from opstudy.engine.loading import RunnerSpec
    from opstudy.engine.plan import Plan
    from opstudy.inspection import Inspection


@dataclass(repr=False)
class Results(RunData):
    """The rows of a study, with the environment that they were measured in."""

    # None after `load`: a plan holds the user's functions, which are not stored.
    plan: Plan | None = None

    def inspect(
        self,
        row: int | Mapping[str, Any] | pd.Series,
        runner: RunnerSpec | None = None,
        family: str | Family | None = None,
    ) -> Inspection:
        """Run `row` again and return its tensors.

        `row` is a row of `frame` or its index. `runner` and `family` replace the row's, and are required for
        a loaded row whose own are not built in. An exception from the runner propagates with its traceback.
        """
        from opstudy.inspection import inspect_row

        return inspect_row(self.rows, self.plan, row, runner, family)

    def to_html(self, path: FilePath) -> None:
        """Write the report to `path` as one offline page.

        Raises UsageError if `path` is a directory, or if its parent directory does not exist.
        """
        from opstudy.rendering.page import render_report

        write_atomically({resolve_output_path(path): render_report(self, self.get_reference_source())})

    def get_reference_source(self) -> str:
        """Return the source code of the family's reference, or "" if it is not available."""
        with suppress(IndexError, OSError, TypeError, UsageError):
            function = (self.plan.family if self.plan else get_family(self.rows[0]["family"])).reference
            is_built_in = function.__module__.startswith("opstudy.")
            return inspect.getsource((is_built_in and inspect.getmodule(function)) or function)
        return ""

    def _repr_html_(self) -> str:
        from opstudy.rendering.page import render_overview

        return render_overview(self)._repr_html_()


def load(path: FilePath) -> Results:
    """Return the results stored at `path`, which is a run's output directory or one JSON file.

    Raises UsageError if `path` holds no results, or if a file is damaged or has a newer format.
    """
    if not (reports := read_reports(Path(path).expanduser())):
        raise UsageError(f"{path} holds no opstudy results")
    return Results(**vars(merge_reports(list(reports.values()))))
