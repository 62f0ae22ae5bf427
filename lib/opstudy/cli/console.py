"""Terminal output."""

import typer
from tqdm import tqdm

COLORS = {"pass": "green", "fail": "red", "none": "yellow"}


def print_line(text: str, kind: str | None = None) -> None:
    """Print `text` above any progress bars, in the color of a headline's `kind`."""
    with tqdm.external_write_mode():
        typer.secho(text, fg=COLORS[kind] if kind else None)
