"""What `opstudy run` passes to a report's notebook as the papermill parameter `batch`."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class BatchContext:
    journal_path: str
    results_path: str
    # The command line that reproduces the report.
    command: str
    # The notebook's other parameters, which it must pass on to `report.run` unchanged.
    parameters: dict[str, Any]
