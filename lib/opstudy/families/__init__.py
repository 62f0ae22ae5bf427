"""The built-in families. Each is a subpackage that exports `FAMILY`."""

from __future__ import annotations

import importlib
import pkgutil
from typing import TYPE_CHECKING

from opstudy.core.errors import make_unknown_name_error

if TYPE_CHECKING:
    from opstudy.core.family import Family

FAMILY_NAMES = tuple(module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)


def parse_family_name(text: str) -> str:
    """Return the canonical form of `text`, such as "rnn_cell" for "RNN-cell", or raise UsageError."""
    name = text.strip().lower().replace("-", "_")
    if name not in FAMILY_NAMES:
        raise make_unknown_name_error("family", text, FAMILY_NAMES)
    return name


def get_family(name: str) -> Family:
    """Import and return the built-in family `name`. Raises UsageError if there is none."""
    family: Family = importlib.import_module(f"{__name__}.{parse_family_name(name)}").FAMILY
    return family
