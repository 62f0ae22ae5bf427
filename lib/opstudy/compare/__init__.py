"""Compares two runs: `load` pairs their rows, and each other function renders a section of the page."""

from opstudy.compare.comparison import Comparison
from opstudy.compare.runs import load
from opstudy.compare.sections import all_rows, correctness, environment, headline, one_sided, speed

__all__ = ["Comparison", "all_rows", "correctness", "environment", "headline", "load", "one_sided", "speed"]
