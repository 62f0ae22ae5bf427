"""Jobs on a real Dask cluster of CPU workers on the loopback address, and on a mock cluster."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from distributed import Client, LocalCluster
from typer.testing import CliRunner

import opstudy
from opstudy.batch import fleet
from opstudy.batch.cluster import WORKER_HINT, connect_cluster, parse_worker_reply
from opstudy.batch.request import Request
from opstudy.batch.worker import JOB_FILE
from opstudy.cli.app import app
from opstudy.core.errors import ReportError
from tests import REPOSITORY_ROOT
from tests.batch.helpers import write_minimal_notebook

slow = pytest.mark.slow
PARAMS = "family: concat\nsuites:\n  edge:\n    - {shapes: [[1, 2, 3, 3], [1, 1, 3, 3]]}\n"
# Its first call records its PID and hangs, which gives a test the time to interfere.
RUNNER = """
import os, pathlib, time
from joining import join

def my_concat(case, t):
    assert "MALLOC_TRIM_THRESHOLD_" not in os.environ
    pid_file = pathlib.Path({pid_file!r})
    pid_file.with_name("called").touch()
    if not pid_file.exists():
        pid_file.write_text(str(os.getpid()))
        time.sleep(300)
    return join(t.sources, case.axis)
"""
RUN = ["run", "--params", "cases.yaml", "--runner", "kernels/my_runner.py:my_concat", "--out", "out"]


def start_cluster(**options):
    return LocalCluster(
        host="127.0.0.1", dashboard_address="127.0.0.1:0", threads_per_worker=2, silence_logs=50, **options
    )


@pytest.fixture(scope="module")
def cluster():
    with start_cluster(n_workers=1, resources={"GPU": 1}, env={"CUDA_VISIBLE_DEVICES": ""}) as cluster:
        yield cluster


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working directory that the workers do not search."""
    (tmp_path / "kernels").mkdir()
    (tmp_path / "cases.yaml").write_text(PARAMS)
    (tmp_path / "kernels/my_runner.py").write_text(RUNNER.format(pid_file=str(tmp_path / "pid")))
    (tmp_path / "kernels/joining.py").write_text("from torch import cat as join")
    write_minimal_notebook(tmp_path / "notebooks/concat.ipynb")
    monkeypatch.chdir(tmp_path)
    # Dask sets this in the process that starts a local cluster, too.
    monkeypatch.delenv("MALLOC_TRIM_THRESHOLD_", raising=False)


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def hanging_run(cluster, project):
    """A run of two reports, and the kernel in which its first report hangs."""
    arguments = [*RUN, "--dtype", "float32", "--dtype", "float16", "--scheduler", cluster.scheduler_address]
    with subprocess.Popen(
        [sys.executable, "-m", "opstudy", *arguments], stdout=subprocess.PIPE, text=True
    ) as run:
        try:
            wait_until(lambda: run.poll() is not None or (Path("pid").exists() and Path("pid").read_text()))
            assert run.poll() is None, run.communicate()[0]
            yield run, psutil.Process(int(Path("pid").read_text()))
        finally:
            run.kill()


@slow
def test_job_of_killed_worker_runs_again(cluster, hanging_run):
    run, kernel = hanging_run
    with Client(cluster, set_as_default=False) as client:
        assert sum(map(len, client.processing().values())) == 1
        (worker_pid,) = client.run(os.getpid).values()
    Path("kernels").rename("moved")
    os.kill(worker_pid, signal.SIGKILL)
    output = run.communicate(timeout=180)[0]
    assert run.returncode == 0, output
    assert has_ended(kernel)
    results = opstudy.load("out")
    assert results.passed
    assert set(results.frame.dtype) == {"float32", "float16"}
    assert set(results.frame.runner) == {"my_concat"}
    assert f"Device: {results.frame.device[0]} (1 worker)" in output
    assert Path("out/concat-float16.html").exists()


@slow
def test_interrupt_cancels_jobs_on_cluster(cluster, hanging_run):
    run, kernel = hanging_run
    run.send_signal(signal.SIGINT)
    assert run.wait(30) == 130
    wait_until(lambda: has_ended(kernel), 20)
    assert not cluster.scheduler.tasks


@slow
def test_resumed_job_runs_no_finished_row_again(cluster, project):
    Path("pid").touch()
    Path("journals").mkdir()
    runners = ["kernels/my_runner.py:my_concat"]
    jobs = Request(params=Path("cases.yaml"), dtypes=["float32"], runners=runners).build_jobs()
    with connect_cluster(cluster.scheduler_address, []) as connection:
        for is_first_run in (True, False):
            ((_, get_files),) = fleet.execute_on_fleet(connection, jobs, Path("journals"), lambda *_: None)
            assert get_files()["concat-float32.json"].count('"status":"pass"') == 2
            assert Path("called").exists() == is_first_run
            Path("called").unlink(missing_ok=True)


def get_refusal(address, *options):
    result = CliRunner().invoke(app, ["run", "concat", "--scheduler", address, *options])
    assert result.exit_code == 2, result.output
    return result.output


@slow
@pytest.mark.parametrize(("worker_count", "cause"), [(0, "none has joined"), (1, "declares no GPU resource")])
def test_cluster_without_gpu_worker_is_refused(worker_count, cause):
    with start_cluster(
        n_workers=worker_count, resources={"gpu": 1}, processes=False, protocol="tcp"
    ) as cluster:
        assert cause in get_refusal(cluster.scheduler_address)


@slow
def test_worker_without_device_is_refused(cluster):
    assert "no device 'cuda' here" in get_refusal(cluster.scheduler_address, "--device", "cuda")


def test_worker_with_another_version_or_none_is_rejected():
    assert "has opstudy 0.0.1" in parse_worker_reply({"opstudy": "0.0.1"}, {})
    assert "cannot run opstudy" in parse_worker_reply(ModuleNotFoundError("opstudy"), {})


def test_documented_dask_commands_serve_no_public_http():
    manual = (REPOSITORY_ROOT / "docs/fleet.md").read_text().replace("\\\n", "")
    commands = [line for line in manual.splitlines() if "dask worker " in line or "dask scheduler " in line]
    assert len(commands) == 2
    assert all(
        "--no-dashboard --dashboard-address 127.0.0.1:0" in command for command in [*commands, WORKER_HINT]
    )


def test_unreachable_scheduler_is_refused(monkeypatch):
    monkeypatch.setattr("opstudy.batch.cluster.CONNECT_TIMEOUT_SECONDS", 0.5)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        assert "cannot reach a Dask scheduler" in get_refusal(address)
        assert "at most one --device" in get_refusal(address, "--device", "cuda:0", "--device", "cuda:1")
    assert "is empty" in get_refusal(" ")


@slow
def test_module_runner_is_packed_with_only_its_imports(project, monkeypatch):
    Path("kernels/unused.py").touch()
    monkeypatch.chdir("kernels")
    (job,) = Request(
        families=["concat"], dtypes=["float32"], runners=["torch", "my_runner:my_concat"]
    ).build_jobs()
    files = fleet.pack_job(job, "cpu")
    assert pickle.loads(files.pop(JOB_FILE))[0].runners == ["torch", "my_runner:my_concat"]
    assert set(files) == {"my_runner.py", "joining.py"}


class MockCluster:
    """A cluster and its client. Each of its `worker_count` workers is lost as soon as it gets a job."""

    status = "running"

    def __init__(self, worker_count):
        self.client, self.worker_count, self.lost_count = self, worker_count, 0
        self.subscribe_topic = self.cancel = lambda *_: None

    def refresh_workers(self):
        worker = SimpleNamespace(device="cpu", resources={})
        return {f"worker {self.lost_count}": worker} if self.lost_count < self.worker_count else {}

    def submit(self, task, **_):
        self.lost_count += 1
        return SimpleNamespace(release=lambda: None)


@pytest.mark.parametrize(("worker_count", "cause"), [(9, "3 workers in a row"), (1, "no suitable worker")])
def test_losing_workers_ends_in_an_error(monkeypatch, tmp_path, worker_count, cause):
    monkeypatch.setattr(fleet, "REPLACEMENT_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(fleet, "POLL_SECONDS", 0.01)
    jobs = Request(families=["concat"], dtypes=["float32"]).build_jobs()
    ((_, get_files),) = fleet.execute_on_fleet(MockCluster(worker_count), jobs, tmp_path, lambda *_: None)
    with pytest.raises(ReportError, match=cause):
        get_files()
