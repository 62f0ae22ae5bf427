"""The sections that every family's notebook shows."""

from opstudy.rendering import page
from opstudy.rendering.markup import Html
from opstudy.results import Results


def render_body(results: Results) -> Html:
    """Return the sections `reference`, `correctness`, `planted_faults` and `speed`, as `to_html` has them."""
    return page.render_body(results, results.get_reference_source())
