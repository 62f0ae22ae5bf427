"""What a family's notebook calls: the study, the sections of its report, and helpers for its questions."""

from opstudy.core.locations import find_project_file
from opstudy.rendering.figures import create_plot
from opstudy.rendering.markup import format_number
from opstudy.rendering.sections import all_rows, correctness, headline, planted_faults, speed
from opstudy.rendering.summary import select_ranked_rows
from opstudy.report.body import render_body
from opstudy.report.questions import format_range, get_styles, inspect_built_in_runners, render_answer
from opstudy.report.run import reference, run, save, sweep

__all__ = [
    "all_rows",
    "correctness",
    "create_plot",
    "find_project_file",
    "format_number",
    "format_range",
    "get_styles",
    "headline",
    "inspect_built_in_runners",
    "planted_faults",
    "reference",
    "render_answer",
    "render_body",
    "run",
    "save",
    "select_ranked_rows",
    "speed",
    "sweep",
]
