"""Helpers for the cells in which a family's notebook answers its own questions."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from opstudy.inspection import Inspection
from opstudy.measure.gpu_lock import lock_gpu
from opstudy.rendering.figures import Plot
from opstudy.rendering.markup import Html, format_number, render_template
from opstudy.rendering.sections import get_runner_styles
from opstudy.results import Results


def get_styles(results: Results) -> dict[str, Any]:
    """Return the seaborn arguments that give each runner of `results` its colour and marker in the report."""
    styles = get_runner_styles(results)
    return {
        "hue": "runner",
        "style": "runner",
        "palette": {runner: style["color"] for runner, style in styles.items()},
        "markers": {runner: style["marker"] for runner, style in styles.items()},
    }


def format_range(values: pd.Series) -> str:
    """Return "<minimum> to <maximum>" of `values`, or one number if both print alike."""
    return " to ".join(dict.fromkeys([format_number(values.min()), format_number(values.max())]))


def inspect_built_in_runners(results: Results) -> Iterator[Inspection]:
    """Yield an inspection of the first row with a finite score of each built-in runner in `results`.

    A user's runner is skipped: an inspection is not crash-isolated, so a crash would lose the whole report.
    """
    # A stored score of 1e9 stands for infinity.
    for row in results.build_frame().query("score < 1e9").drop_duplicates("runner").itertuples():
        # Only built-in runners have a description.
        if results.plan and results.environment["runners"][row.runner]:
            # The caller's tensor operations must not overlap with another report's timing either.
            with lock_gpu(results.plan.device, 0):
                yield results.inspect(row.Index)


def render_answer(
    conclusions: Sequence[str],
    plots: Sequence[Plot] = (),
    table: pd.DataFrame | None = None,
    requirement: str = "a timed run and a runner that passes",
) -> Html:
    """Return `conclusions` as escaped paragraphs, followed by `plots` and the numeric `table`.

    Without conclusions, the section says that it needs `requirement`.
    """
    sentences = conclusions or [f"This section needs {requirement}."]
    return render_template("answer", sentences=sentences, plots=plots, table=table)
