"""Compiling before the checks."""

import os
import subprocess
import sys

import pytest

from tests import REPOSITORY_ROOT

SCRIPT = """
from tests.kernels import ahead_of_time
from opstudy.engine import precompile
from opstudy.engine.journal import Journal
from opstudy.engine.plan import build_plan
from opstudy.engine.tasks import iter_case_tasks
from opstudy.kernels.async_compile import collect_compilations
from opstudy.measure.gpu_lock import SharedGpuLock

ahead_of_time.install_fake_driver(ahead_of_time.TARGETS["sm_90"])
precompile.needs_precompiling = lambda *_: True
grid = {"shape": "1x2x8x8", "window": 2, "grid": {"mode": ["avg", "max"]}}
runners = [lambda case, t: 1 / 0, "triton"]
plan = build_plan("pooling", runners=runners, cases=grid, phases="train", device="cpu")
journal = Journal()
cases = list(iter_case_tasks(plan, 2**30))


def count_uncompiled_kernels():
    with collect_compilations() as compilations:
        for tasks in cases:
            list(tasks.values())[-1].make_call().load_and_invoke()
    return len(compilations)


assert count_uncompiled_kernels() == 4
with precompile.precompile(cases, SharedGpuLock(plan.device), journal) as wait_for_kernels:
    for case_index, expected_count in enumerate([2, 0]):
        wait_for_kernels(case_index)
        assert journal.running_step is None
        assert count_uncompiled_kernels() == expected_count
"""


@pytest.mark.slow
def test_precompile_compiles_forward_and_backward_and_ignores_errors():
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", SCRIPT]
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-2000:]
