"""Assembles a report from its sections, for `Results.to_html` and for the family notebooks alike."""

from opstudy.core.run_data import RunData
from opstudy.rendering import sections
from opstudy.rendering.markup import Html, render_page


def render_body(results: RunData, reference_source: str) -> Html:
    """Return the sections between the headline and the table of rows.

    A family's notebook puts its introduction before these, and its own questions after them.
    """
    if not sections.is_one_report(results):
        return sections.correctness(results)
    return (
        sections.reference(results, reference_source)
        + sections.correctness(results)
        + sections.planted_faults(results)
        + sections.speed(results)
    )


def render_report(results: RunData, reference_source: str) -> str:
    """Return the report on `results` as a self-contained HTML document."""
    html = sections.headline(results) + render_body(results, reference_source) + sections.all_rows(results)
    return render_page(sections.format_title(results), html.__html__())


def render_overview(results: RunData) -> Html:
    """Return the short form in which a notebook displays `results`."""
    html = sections.headline(results, "h3") + sections.correctness(results, limit=3, brief=True)
    return html + sections.speed(results, brief=True) if sections.is_one_report(results) else html
