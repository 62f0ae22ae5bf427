"""The sections of a report. Each public section is named as notebooks call it, through `opstudy.report`."""

import pprint
from collections.abc import Iterator
from typing import Any

import pandas as pd

from opstudy.core.ceilings import Ceilings
from opstudy.core.rows import COLUMN_DESCRIPTIONS
from opstudy.core.run_data import RunData
from opstudy.rendering import conditions, plots, summary
from opstudy.rendering.figures import Plot, Styles, assign_runner_styles
from opstudy.rendering.markup import Html, render_template
from opstudy.rendering.model_time import render_model_time

MAX_FAILURES_SHOWN = 8
MAX_CASES_PLOTTED_BY_NAME = 24
# The table of all rows shows each of these that has a value.
TABLE_COLUMNS = (
    *("case", "runner", "phase", "status", "score", "device_us", "call_us", "floor_share", "gb_per_s"),
    *("tflop_per_s", "bound", "kernels", "caveat", "detail"),
)


def format_title(results: RunData) -> str:
    families, dtypes = (dict.fromkeys(row[column] for row in results.rows) for column in ("family", "dtype"))
    return f"{', '.join(families)} in {', '.join(dtypes)}" if results.rows else "No rows"


def get_runner_styles(results: RunData) -> Styles:
    """Return the colour and marker of each runner of `results`, which are the same in all of its plots."""
    return assign_runner_styles(results.environment["runners"])


def is_one_report(results: RunData) -> bool:
    """Return whether `results` hold one family in one dtype, on one device with one set of versions."""
    reports = {(row["family"], row["dtype"]) for row in results.rows}
    return len(reports) == 1 and len(conditions.describe_environments(results)) == 1


def headline(results: RunData, heading: str = "h1") -> Html:
    """Return the title, in the HTML element `heading`, with the environment, verdict and fastest runners."""
    frame = results.build_frame()
    return render_template(
        "headline",
        heading=heading,
        title=format_title(results),
        device=results.environment["device"],
        environments=conditions.describe_environments(results),
        suites=frame.suite.unique(),
        phases=frame.phase.unique(),
        case_count=frame.groupby(["family", "suite", "case"]).ngroups,
        dropped_count=results.environment.get("dropped") if is_one_report(results) else 0,
        verdict=summary.summarize_statuses(results),
        unchecked=summary.describe_unchecked(frame),
        speed=summary.describe_speed(frame) if is_one_report(results) else [],
        notes=conditions.list_timing_notes(results),
    )


def reference(results: RunData, source: str) -> Html:
    """Return the section that describes the runners of `results` and shows the reference's `source`."""
    return render_template("reference", source=source, runners=results.environment["runners"])


def format_repro_code(results: RunData, row: Any) -> str:
    """Return Python code that runs and inspects `row`, a row of the frame of `results`."""
    # Only built-in runners have a description.
    if any(report.environment.get("runners", {}).get(row.runner) for report in results.split_reports()):
        runner = repr(row.runner)
    else:
        runner = row.runner if row.runner.isidentifier() else "my_runner"
    case = pprint.pformat(row.params, width=100, compact=True, sort_dicts=False)
    arguments = f"{row.family!r}, {row.dtype!r}, cases=[case], runners=[{runner}]"
    arguments += f", phases=[{row.phase!r}], seed={row.seed:.0f}"
    lines = ["import opstudy", "", f"case = {case}", f"results = opstudy.study({arguments})"]
    return "\n".join([*lines, "results.inspect(0)"])


def sample_failures(results: RunData, limit: int) -> Iterator[dict[str, Any]]:
    """Yield up to `limit` failures, round-robin over runners and statuses, with error map and repro code."""
    failures = results.failures
    error_maps = {error_map["row"]: error_map for error_map in results.exhibits.get("error_maps", [])}
    order = failures.groupby(["runner", "status"]).cumcount().sort_values(kind="stable").index[:limit]
    for row in failures.loc[order].itertuples():
        plot = plots.plot_error_map(error_maps[row.Index]) if row.Index in error_maps else None
        yield {"row": row, "plot": plot, "repro_code": format_repro_code(results, row)}


def correctness(results: RunData, limit: int = MAX_FAILURES_SHOWN, brief: bool = False) -> Html:
    """Return the status counts and up to `limit` failures. Unless `brief`, it has prose and a plot."""
    frame = results.build_frame()
    scored = frame.dropna(subset="score")
    unchecked = frame[frame.status.isin(["unsupported", "skipped"])]
    return render_template(
        "correctness",
        brief=brief,
        status_counts=summary.count_statuses(frame),
        worst_scores=scored[scored.status == "pass"].groupby("runner").score.max(),
        plot=plots.plot_scores(scored, get_runner_styles(results)) if len(scored) and not brief else None,
        failures=list(sample_failures(results, limit)),
        failure_count=len(results.failures),
        unchecked_counts=unchecked.groupby(["runner", "detail"], sort=False).size().nlargest(8),
        nondeterministic_counts=frame.runner[frame.repeatable.eq(False)].value_counts(),
    )


def planted_faults(results: RunData) -> Html:
    """Return the section on injected faults, which is empty unless `results` have that exhibit."""
    if not (exhibit := results.exhibits.get("planted")):
        return Html("")
    # A fault without a score changes no output.
    faults = [fault for fault in exhibit["faults"] if fault["score"] is not None]
    caught_counts = {
        rule: sum(rule in fault["caught_by"] for fault in faults) for rule in exhibit["false_alarms"]
    }
    return render_template("injected_faults", exhibit=exhibit, faults=faults, caught_counts=caught_counts)


def plot_speed(results: RunData, rows: pd.DataFrame) -> Iterator[Plot]:
    """Yield the plots of the ranked `rows` of `results`."""
    if rows.empty or not results.environment.get("ceilings"):
        return
    ceilings, styles = Ceilings(**results.environment["ceilings"]), get_runner_styles(results)
    rows_by_phase = [phase_rows for _, phase_rows in rows.groupby("phase", sort=False)]
    if rows.case.nunique() <= MAX_CASES_PLOTTED_BY_NAME:
        yield from (plots.plot_floor_shares(phase_rows, styles) for phase_rows in rows_by_phase)
    yield from (plots.plot_throughput(phase_rows, ceilings, styles) for phase_rows in rows_by_phase)
    if rows.flops.all():
        yield plots.plot_roofline(rows, ceilings, styles)
    if results.environment["device_type"] == "cuda":
        yield plots.plot_call_overhead(rows, styles)


def speed(results: RunData, brief: bool = False) -> Html:
    """Return the runners' speed-ups and the plots of their times. `brief` omits the prose and the plots."""
    frame = results.build_frame()
    rows = summary.select_ranked_rows(frame).dropna(subset="floor_share")
    return render_template(
        "speed",
        brief=brief,
        environment=results.environment,
        summaries=summary.summarize_runners(frame),
        plots=[] if brief else list(plot_speed(results, rows)),
        notes=conditions.list_timing_notes(results),
        untimed_reason=conditions.describe_untimed(results),
        rows=rows,
        model_time=render_model_time(results),
        runners_without_graph=rows.runner[rows.method.astype(str).str.endswith("no graph")].unique(),
    )


def all_rows(results: RunData) -> Html:
    """Return a sortable table of the rows of `results`, with the descriptions of the columns."""
    frame = results.build_frame()
    columns = [column for column in ("family", "dtype", "suite", "device") if frame[column].nunique() > 1]
    columns += [column for column in TABLE_COLUMNS if frame[column].replace("", None).notna().any()]
    return render_template(
        "rows",
        columns=columns,
        is_numeric=[pd.api.types.is_numeric_dtype(frame[column]) for column in columns],
        rows=results.rows,
        descriptions=COLUMN_DESCRIPTIONS,
        command=results.environment.get("command"),
    )


def render_inspection(inspection: Any, error_maps: list[dict[str, Any]]) -> Html:
    """Return how an Inspection is displayed in a notebook, with a plot for each of `error_maps`."""
    error_plots = [plots.plot_error_map(error_map) for error_map in error_maps]
    return render_template("inspection", inspection=inspection, plots=error_plots)
