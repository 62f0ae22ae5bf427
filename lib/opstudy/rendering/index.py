"""The index page and the CSV file of a run."""

import json
from collections.abc import Mapping

from opstudy.core.dtypes import DTYPE_ALIASES
from opstudy.core.rows import NUMERIC_COLUMNS
from opstudy.core.run_data import RunData, merge_reports
from opstudy.rendering import conditions, summary
from opstudy.rendering.markup import format_number, render_page, render_template
from opstudy.rendering.model_time import render_model_time

# A spreadsheet evaluates text that starts with one of these as a formula.
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def render_index(reports: Mapping[str, RunData]) -> str:
    """Return a page with a cell for each of `reports`, which links to `<key>.html`."""
    cells = [
        {
            "name": name,
            "family": report.rows[0]["family"],
            "dtype": report.rows[0]["dtype"],
            "device": report.environment["device"],
            "verdict": summary.summarize_statuses(report),
            "speed": describe_best_speed_up(report),
        }
        for name, report in reports.items()
        if report.rows
    ]
    merged = merge_reports(list(reports.values()))
    frame = merged.build_frame()
    body = render_template(
        "index",
        model_time=render_model_time(merged),
        cells=cells,
        families=list(dict.fromkeys(cell["family"] for cell in cells)),
        dtypes=[dtype for dtype in DTYPE_ALIASES if any(cell["dtype"] == dtype for cell in cells)],
        devices=frame.device.unique(),
        suites=frame.suite.unique(),
        environments=conditions.describe_environments(merged),
        notes=conditions.list_timing_notes(merged),
        verdict=summary.summarize_statuses(merged),
        unchecked=summary.describe_unchecked(frame),
    )
    return render_page("opstudy reports", body.__html__())


def describe_best_speed_up(report: RunData) -> str:
    """Return the runner and phase with the largest speed-up in `report`."""
    if len(conditions.describe_environments(report)) > 1:
        return "Measured in several environments."
    if not (fastest := [runners[0] for runners in summary.rank_runners(report.build_frame())]):
        return "Not timed."
    best = max(fastest, key=lambda runner: runner.speed_up)
    speed_up = "" if best.runner == best.baseline else f" {format_number(best.speed_up)}× {best.baseline},"
    text = f"{best.runner}{speed_up} at {format_number(100 * best.floor_share)}% of the limit ({best.phase})"
    return f"{text}, with TF32 off" if conditions.has_tf32_caveat(report) else text


def format_csv(reports: Mapping[str, RunData]) -> str:
    """Return the rows of all `reports` as CSV, with `params` as JSON."""
    frame = merge_reports(list(reports.values())).build_frame()
    frame = frame.assign(params=frame.params.map(json.dumps))
    text_columns = frame.columns.difference(NUMERIC_COLUMNS)
    frame = frame.assign(**frame[text_columns].map(escape_formula))
    return str(frame.to_csv(index=False, float_format="%.15g", lineterminator="\n"))


def escape_formula(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_PREFIXES) else value
