"""Reads a notebook's text without importing Jupyter, which takes seconds."""

import json
from pathlib import Path

from opstudy.core.errors import UsageError


def read_notebook(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
        json.loads(text)["cells"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} cannot be read as a notebook: {error}") from None
    return text
