"""Parsers for command-line values. Each raises UnsupportedCallError with the option's name and value."""

import re
from collections.abc import Mapping
from typing import TypeVar

from opstudy.importers.call import UnsupportedCallError

T = TypeVar("T")
BOOLEANS = {"0": False, "1": True, "false": False, "true": True}


def parse_int(name: str, text: str) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,15}", text):
        raise UnsupportedCallError(f"{name} needs an integer of up to 15 digits, not {text!r:.40}")
    return int(text)


def parse_ints(name: str, text: str, separator: str) -> list[int]:
    return [parse_int(name, part) for part in text.lower().split(separator)]


def parse_choice(name: str, text: str, choices: Mapping[str, T]) -> T:
    for choice, value in choices.items():
        if choice.lower() == text.lower():
            return value
    raise UnsupportedCallError(f"{name} is {text!r:.40}; opstudy supports {', '.join(choices)}")
