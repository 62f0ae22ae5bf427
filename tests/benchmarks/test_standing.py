"""The kernel benchmark's tables, on synthetic rows."""

import importlib

import pandas as pd
import pytest

from tests import REPOSITORY_ROOT


@pytest.fixture
def standing(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "benchmarks")
    return importlib.import_module("standing")


def make_split_rows(**times_us):
    """Return a row per runner for one large case whose floor is 10 µs. A negative time marks a failure."""
    columns = {"suite": "models", "family": "concat", "phase": "split", "dtype": "float16", "case": "a"}
    columns |= {"device": "a GPU", "seed": 0, "bytes": 1e8, "floor_us": 10, "call_us": 50}
    rows = [
        columns | {"runner": runner, "status": "pass" if time_us > 0 else "fail", "device_us": abs(time_us)}
        for runner, time_us in times_us.items()
    ]
    return pd.DataFrame(rows).eval("floor_share = floor_us / device_us")


@pytest.mark.parametrize(
    ("times_us", "expected"),
    [
        ({"torch": 50, "compile": 30, "triton": 12}, "2.50"),
        ({"torch": 50, "compile": 30, "triton": 20}, "**1.50**"),
        ({"torch": 50, "compile": 15, "triton": 12}, "1.25 (1.50)"),
        ({"torch": 48, "compile": -15, "triton": 12}, "4.00"),
    ],
)
def test_goal_is_evaluated_against_best_passing_peer(standing, times_us, expected):
    table = standing.format_goals_table(standing.join_peer_times(make_split_rows(**times_us)))
    assert f"| 2 × best peer | models |  | {expected} |" in table


@pytest.mark.parametrize(("time_us", "lost_count"), [(20.9, 0), (21.1, 1)])
def test_case_is_lost_beyond_five_percent(standing, time_us, lost_count):
    table = standing.format_ratios_table(standing.join_peer_times(make_split_rows(torch=20, triton=time_us)))
    assert f"| {lost_count} of 1 |" in table
