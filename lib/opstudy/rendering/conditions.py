"""Describes the conditions of a run: devices, versions, dates, TF32, and why rows have no time."""

from opstudy.core.rows import UNTIMED_SUITES
from opstudy.core.run_data import VERSION_KEYS, RunData
from opstudy.rendering.summary import select_ranked_rows

# The engine checks these suites and never times them.
TF32_NOTE = (
    "float32 is measured with TF32 off. cuDNN's default, TF32, is faster and less accurate, "
    "so speed-ups over PyTorch with TF32 on are smaller."
)
INTERPRETER_NOTE = "Rows that ran in Triton's interpreter are not timed: its speed says nothing about a GPU."


def describe_environments(results: RunData) -> list[str]:
    """Return the dates and versions of each distinct environment, with its device if there are several."""
    dates: dict[tuple[str, ...], list[str]] = {}
    for report in results.split_reports():
        environment = report.environment
        versions = [f"{key} {environment[key]}" for key in VERSION_KEYS if environment.get(key)]
        dates.setdefault((environment["device"], *versions), []).append(environment.get("date", "")[:10])
    lines = []
    for (device, *versions), days in dates.items():
        period = " to ".join(sorted({min(days), max(days)}))
        line = " · ".join([period, *versions])
        lines.append(f"{device}: {line}" if len(dates) > 1 else line)
    return lines


def has_tf32_caveat(results: RunData) -> bool:
    """Return whether `results` rank a float32 matmul on a GPU, which TF32 would accelerate."""
    for report in results.split_reports():
        if report.environment.get("device_type") == "cuda":
            rows = select_ranked_rows(report.build_frame())
            if (rows.dtype.eq("float32") & (rows.flops > 0)).any():
                return True
    return False


def is_interpreted(results: RunData) -> bool:
    """Return whether any report of `results` ran in Triton's interpreter."""
    return any(report.environment.get("triton_interpreter") for report in results.split_reports())


def list_timing_notes(results: RunData) -> list[str]:
    """Return the sentences that must accompany any statement about the speed of `results`."""
    notes = {TF32_NOTE: has_tf32_caveat(results), INTERPRETER_NOTE: is_interpreted(results)}
    return [note for note, applies in notes.items() if applies]


def describe_untimed(results: RunData) -> str:
    """Return why `results` have no ranked row."""
    if is_interpreted(results):
        return INTERPRETER_NOTE
    suites = {row["suite"] for row in results.rows}
    if suites and suites <= UNTIMED_SUITES:
        return f"Cases from {' and '.join(sorted(suites))} are checked but never timed."
    if any(report.environment.get("ceilings") for report in results.split_reports()):
        return "No passing row was timed."
    return "Timing was turned off with timed=False."
