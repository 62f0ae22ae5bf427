"""Renders HTML from Jinja templates, which escape every value."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"
STYLE = f"<style>{(TEMPLATE_DIRECTORY / 'style.css').read_text(encoding='utf-8')}</style>"


def format_number(value: Any) -> str:
    """Return `value` to three significant digits, as an integer from 100 to 1e9, or "" if it is missing."""
    if pd.isna(value):
        return ""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def format_percent(fraction: Any) -> str:
    """Return `fraction` as a whole percentage, or "" if it is missing."""
    return "" if pd.isna(fraction) else f"{fraction:.0%}"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


TEMPLATES = Environment(
    loader=FileSystemLoader(TEMPLATE_DIRECTORY),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters |= {"number": format_number, "counted": format_count, "percent": format_percent}


@dataclass(frozen=True, repr=False)
class Html:
    """An HTML fragment, which can be placed in a template or displayed in a notebook."""

    text: str

    def __html__(self) -> str:
        return f'<div class="opstudy">{self.text}</div>'

    def __add__(self, other: "Html") -> "Html":
        return Html(self.text + other.text)

    def _repr_html_(self) -> str:
        return STYLE + self.__html__()

    def __repr__(self) -> str:
        return "<a section of a report>"


def render_template(template: str, **values: Any) -> Html:
    """Return templates/`template`.html rendered with `values`."""
    return Html(TEMPLATES.get_template(f"{template}.html").render(**values))


def render_page(title: str, body: str) -> str:
    """Return a self-contained HTML document around `body`, which must already be escaped."""
    return render_template(
        "page", title=title, style=Markup(STYLE), body=Markup(body.replace(STYLE, ""))
    ).text
