"""The worker processes that compile kernels in parallel."""

import os
import time
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from opstudy.kernels import async_compile
from opstudy.kernels.async_compile import Compilation, compile_in_parallel

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def two_workers_with_fake_driver(monkeypatch):
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda process: [0, 1])
    driver = SimpleNamespace(active=SimpleNamespace(launcher_cls=lambda src, metadata: None))
    monkeypatch.setattr(triton.runtime, "driver", driver)


def write_pid(path):
    """A fake compilation that records which process ran it."""
    path.write_text(str(os.getpid()))
    return SimpleNamespace(src=None, metadata=None)


def compile_all(compilations):
    with compile_in_parallel(compilations) as finished:
        assert list(finished) == compilations


def test_kernels_are_divided_among_workers(tmp_path):
    paths = [tmp_path / name for name in "abcde"]
    compile_all([Compilation(partial(write_pid, path), print) for path in paths])
    worker_pids = {int(path.read_text()) for path in paths}
    assert len(worker_pids - {os.getpid()}) == 2
    assert not any(map(psutil.pid_exists, worker_pids))


def test_early_kernels_are_ready_while_later_ones_compile(tmp_path):
    children_before = psutil.Process().children()
    functions = [
        partial(write_pid, tmp_path / "a"),
        partial(write_pid, tmp_path / "b"),
        partial(time.sleep, 600),
    ]
    with compile_in_parallel([Compilation(function, print) for function in functions]) as finished:
        for name in "ab":
            next(finished)
            assert (tmp_path / name).exists()
    assert set(psutil.Process().children()) <= set(children_before)


@pytest.mark.parametrize(
    "fail", [lambda: 1 / 0, lambda: os._exit(1), lambda: time.sleep(600)], ids=["raises", "exits", "hangs"]
)
def test_failed_worker_does_not_affect_other_workers(tmp_path, monkeypatch, fail):
    monkeypatch.setattr(async_compile, "COMPILE_TIMEOUT_SECONDS", 3)
    children_before = psutil.Process().children()
    compile_all([Compilation(fail, print), Compilation(partial(write_pid, tmp_path / "other"), print)])
    assert (tmp_path / "other").exists()
    assert set(psutil.Process().children()) <= set(children_before)
