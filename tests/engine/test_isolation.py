"""`study` on the suites where PyTorch corrupts memory."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import opstudy
from opstudy.engine import tasks

pytestmark = pytest.mark.slow


def test_pooling_edge_suite_leaves_process_alive():
    script = """
import opstudy
runners = {"renamed": "torch"}
frame = opstudy.study("pooling", suite="edge", runners=runners, case="2x3x*-max-*-d*", device="cpu").frame
assert len(frame) == 40 and (frame.status == "pass").sum() >= 32, frame.status
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-2000:]


def test_library_runner_is_isolated_and_user_runner_is_not(monkeypatch):
    checked_runners, process_ids, check = set(), set(), tasks.Task.check

    def record_check(task, **options):
        checked_runners.add(task.runner.name)
        return check(task, **options)

    def my_pool(case, t):
        process_ids.add(os.getpid())
        return F.avg_pool2d(t.x, case.window)

    monkeypatch.setattr(tasks.Task, "check", record_check)
    results = opstudy.study(
        "pooling", "float16", "edge", ["torch", my_pool], case="1x2x260x300-avg-*", device="cpu"
    )
    assert (checked_runners, process_ids) == ({"my_pool"}, {os.getpid()})
    assert results.frame.runner.tolist() == ["torch", "my_pool"] * 4
    if torch.__version__.startswith("2.13"):
        assert "got 0, expected" in " ".join(results.failures.query("runner == 'torch'").detail)


def test_edge_suite_finds_faults_in_pytorch_adam():
    failures = opstudy.study("adam", "float16", "edge", ["torch", "torch-foreach"], device="cpu").failures
    assert "NaN or Inf" in " ".join(failures.query("runner == 'torch-foreach'").detail)
    if torch.__version__.startswith("2.13"):
        assert "stray write" in " ".join(failures.query("runner == 'torch'").detail)
