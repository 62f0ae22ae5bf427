from types import SimpleNamespace

import pytest
import torch

from opstudy import report
from opstudy.rendering.markup import Html
from opstudy.results import Results
from tests.report.helpers import run_report_cells

H100_PROPERTIES = SimpleNamespace(
    L2_cache_size=50 * 2**20, multi_processor_count=132, shared_memory_per_multiprocessor=228 * 2**10
)


@pytest.fixture
def render_questions(monkeypatch):
    """A function that returns a notebook's answers for given results and sweep rows, and runs no operator."""

    def render(results, sweep_rows=()):
        def sweep(results, cases, runners=(), timed=True, batch=None):
            return Results(results.environment, list(sweep_rows) if timed else [])

        results.plan = SimpleNamespace(device=torch.device("cuda"))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: H100_PROPERTIES)
        monkeypatch.setattr(report, "run", lambda *arguments, **options: results)
        monkeypatch.setattr(report, "sweep", sweep)
        for section in ("headline", "render_body", "all_rows"):
            monkeypatch.setattr(report, section, lambda results: Html(""))
        return run_report_cells(results.rows[0]["family"])[1]

    return render
