"""`opstudy run`: reports, invalid input, crashes, signals and resuming."""

import json
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

import opstudy
from opstudy.cli.app import app
from opstudy.families import FAMILY_NAMES
from tests import REPOSITORY_ROOT
from tests.batch.helpers import write_minimal_notebook

slow = pytest.mark.slow
PARAMS = "family: concat\nsuites:\n  mine:\n    - grid: {shapes: [[1x2], [2x2], [3x2], [4x2]]}\n"
RUNNERS = """
import ctypes, os, pathlib, resource, subprocess, opstudy, psutil, torch

def crash_or_hang(case, t):
    row_count, is_forward = case.shapes[0][0], not t.sources[0].requires_grad
    if is_forward and row_count == 1:
        ctypes.string_at(0)
    while is_forward and row_count == 2:
        pass
    return torch.cat(t.sources, 1)

def always_exit(case, t):
    os._exit(0)

def decline(case, t):
    raise opstudy.Unsupported("never")

def hang_on_third_case(case, t):
    from lazy_kernel import concat
    with open("calls", "a") as calls:
        calls.write(str(case.shapes[0][0]))
    if case.shapes[0][0] == 3 and not os.path.exists("go"):
        child = subprocess.Popen(["sleep", "300"])
        pathlib.Path("pids").write_text(f"{os.getpid()} {child.pid}")
        ctypes.PyDLL(None).sleep(300)
    return concat(t.sources)

leaked = []

def exhaust_memory(case, t):
    if case.shapes[0][0] == 2:
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**27, -1))
        while True:
            leaked.append(torch.empty(2**20, dtype=torch.uint8))
    return torch.cat(t.sources, 1) + (case.shapes[0][0] == 4)
"""
RUN = ["run", "--dtype", "fp32", "--device", "cpu", "--out", "out"]
COMMAND = [sys.executable, "-m", "opstudy", *RUN]
HANGING_RUN = "--params untimed.yaml --runner runners.py:hang_on_third_case"


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    directory = tmp_path / "é {a} b"
    directory.mkdir()
    (directory / "mine.yaml").write_text(PARAMS)
    (directory / "untimed.yaml").write_text(PARAMS.replace("mine", "edge"))
    (directory / "runners.py").write_text(RUNNERS)
    (directory / "lazy_kernel.py").write_text(
        "import torch\ndef concat(sources): return torch.cat(sources, 1)"
    )
    write_minimal_notebook(directory / "notebooks/concat.ipynb")
    monkeypatch.chdir(directory)
    return directory


def run_command(arguments):
    return CliRunner().invoke(app, [*RUN, *arguments.split()], catch_exceptions=False)


def run_process(arguments, **options):
    return subprocess.run(
        [*COMMAND, *arguments.split()], capture_output=True, text=True, timeout=400, **options
    )


def get_statuses(runner):
    return opstudy.load("out").frame.query("runner == @runner").status.tolist()


def start_hanging_run():
    """Return the command's process, and the kernel and its child once the runner hangs."""
    process = subprocess.Popen([*COMMAND, *HANGING_RUN.split()])
    for _ in range(1200):
        if Path("pids").exists() and (pids := Path("pids").read_text()):
            return process, [psutil.Process(int(pid)) for pid in pids.split()]
        time.sleep(0.1)
    process.kill()
    pytest.fail("the runner never started")


def find_survivors(processes):
    _, alive = psutil.wait_procs(processes, timeout=5)
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


@slow
def test_every_notebook_gives_a_complete_report(directory):
    Path("notebooks/concat.ipynb").unlink()
    process = run_process("")
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.startswith("Device: ")
    report_files = {
        f"{family}-float32.{suffix}" for family in FAMILY_NAMES for suffix in ("html", "ipynb", "json")
    }
    assert {path.name for path in Path("out").iterdir()} == report_files | {"index.html", "results.csv"}
    assert opstudy.load("out").passed
    for path in Path("out").iterdir():
        text = path.read_text()
        private_texts = (str(directory.parent), str(REPOSITORY_ROOT), sys.prefix, "/tmp/")
        assert not any(private in text for private in private_texts), path
        if path.name.endswith("float32.html"):
            assert all(f">{heading}</h2>" in text for heading in ("Is it right?", "How fast?", "All rows"))
            assert 'src="http' not in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lsmt", "unknown family 'lsmt' (did you mean 'lstm'?)"),
        ("--dtype fp8", "unknown dtype 'fp8'"),
        ("lstm --dtype int8", "unknown dtype 'int8'"),
        ("--suite ful", "suite 'ful' (did you mean 'full'?)"),
        ("--runner trition", "unknown runner 'trition'"),
        ("--runner torch-foreech", "did you mean 'torch-foreach'?"),
        ("--runner runners.py:decline", "needs one family"),
        pytest.param("concat --runner runners.py:absent", "has no function 'absent'", marks=slow),
        pytest.param("concat --runner absent.py:f", "cannot load runner absent.py:f", marks=slow),
        ("adam --phase forward", "unknown phase 'forward'"),
        ("--device cuda:99", "no device 'cuda:99'"),
        ("--params absent.yaml", "absent.yaml: No such file"),
        ("lstm --params mine.yaml", "has no lstm cases"),
        ("--case nothing*", "no case matches"),
        ("--resume", "no unfinished run"),
        ("concat --out mine.yaml/below", "cannot write to mine.yaml/below"),
    ],
)
def test_invalid_input_gets_one_message_before_any_work(arguments, message):
    result = CliRunner().invoke(app, ["run", *arguments.split()])
    assert result.exit_code == 2
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert not Path("reports").exists()


@slow
@pytest.mark.parametrize(
    "arguments", ["--suite ful", "--params absent.yaml", "--params mine.yaml --suite min"]
)
def test_wrong_suite_or_file_is_refused_without_torch(arguments):
    Path("torch.py").write_text("raise SystemExit(9)")
    assert run_process(arguments).returncode == 2


@slow
def test_list_counts_cases():
    assert "full (549)" in CliRunner().invoke(app, ["list"]).stdout


def test_notebook_without_batch_parameter_is_refused():
    notebook = Path("notebooks/concat.ipynb")
    notebook.write_text(notebook.read_text().replace("batch=batch", ""))
    assert "does not pass batch=batch" in run_command("concat").stderr


@slow
def test_notebook_that_drops_a_parameter_gives_no_report():
    notebook = Path("notebooks/concat.ipynb")
    notebook.write_text(notebook.read_text().replace("runners=runners, ", ""))
    result = run_command("--params untimed.yaml --runner torch")
    assert result.exit_code == 3
    assert "report.run got runners=None" in result.stdout


@pytest.mark.parametrize("name", ["index.html", "results.csv", "concat-float32.html", "concat-float32.json"])
@pytest.mark.parametrize("option", ["", "--resume"])
def test_existing_file_is_not_replaced(name, option):
    Path("out").mkdir()
    Path("out", name).write_text("the user's own")
    result = run_command(f"--params mine.yaml {option}")
    assert result.exit_code == 2
    assert f"out already holds {name}; choose another --out, or add --overwrite" in result.stderr
    assert [(path.name, path.read_text()) for path in Path("out").iterdir()] == [(name, "the user's own")]


@slow
def test_later_run_adds_reports_but_replaces_only_with_overwrite():
    Path("out").mkdir()
    Path("out/notes.json").write_text(json.dumps({"format": "A4"}))
    assert run_command("--params untimed.yaml --runner torch").exit_code == 0
    assert run_command("--params untimed.yaml --runner torch --case 1x2").exit_code == 2
    assert len(opstudy.load("out").rows) == 8
    Path("out/concat-float32.json").rename("out/concat-float16.json")
    for path in Path("out").glob("concat-float32.*"):
        path.unlink()
    assert run_command("--params untimed.yaml --runner torch --case 1x2").exit_code == 0
    assert (
        run_command("--params untimed.yaml --runner torch --case 1x2 --phase forward --overwrite").exit_code
        == 0
    )
    assert len(Path("out/results.csv").read_text().splitlines()) == 1 + 8 + 1


@slow
def test_run_keeps_the_journal_of_another_unfinished_report():
    journal = Path("out/.journal/lstm-float32-1-2.jsonl")
    journal.parent.mkdir(parents=True)
    journal.touch()
    assert run_command("--params untimed.yaml --runner torch --case 1x2").exit_code == 0
    assert list(journal.parent.glob("*.json*")) == [journal]


@slow
def test_runner_that_declines_every_case_is_named_and_exits_1():
    result = run_command("--params untimed.yaml --runner runners.py:decline --runner torch")
    assert result.exit_code == 1
    assert "decline " in result.stdout.splitlines()[1].split("Not checked:")[0]


@slow
def test_crash_or_hang_affects_only_its_row():
    result = run_command("--params untimed.yaml --runner runners.py:crash_or_hang --runner torch --timeout 5")
    assert result.exit_code == 1, result.output
    assert get_statuses("crash_or_hang") == ["crash", "pass", "timeout"] + ["pass"] * 5
    assert get_statuses("torch") == ["pass"] * 8
    assert "SIGSEGV" in opstudy.load("out").rows[0]["detail"]


@slow
def test_crash_or_hang_on_import_affects_only_that_runner():
    Path("crashing.py").write_text("import ctypes\nctypes.string_at(0)")
    Path("hanging.py").write_text("while True: pass")
    runners = "--runner crashing.py:first --runner hanging.py:second --runner torch"
    result = run_command(f"--params untimed.yaml {runners} --timeout 5")
    assert result.exit_code == 1, result.output
    assert [set(get_statuses(name)) for name in ("first", "second", "torch")] == [
        {"crash"},
        {"timeout"},
        {"pass"},
    ]
    assert "while importing the runner" in opstudy.load("out").rows[0]["detail"]


@slow
def test_exhausted_memory_affects_only_its_row():
    result = run_command(
        "--params mine.yaml --runner runners.py:exhaust_memory --runner torch --phase forward"
    )
    assert result.exit_code == 1, result.output
    assert get_statuses("exhaust_memory") == ["pass", "error", "pass", "fail"]
    assert get_statuses("torch") == ["pass"] * 4


@slow
def test_three_consecutive_crashes_retire_a_runner():
    assert run_command("--params untimed.yaml --runner runners.py:always_exit").exit_code == 1
    assert opstudy.load("out").frame.detail.str.contains("retired").tolist() == [False] * 3 + [True] * 5


@slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_leaves_no_process(signal_number):
    process, descendants = start_hanging_run()
    process.send_signal(signal_number)
    assert process.wait(timeout=20) == 130
    assert not find_survivors(descendants)


@slow
@pytest.mark.parametrize(("edit", "rerun_cases", "status"), [("", "34", "pass"), (" + 1", "1234", "fail")])
def test_resume_repeats_finished_rows_only_if_an_imported_module_changed(edit, rerun_cases, status):
    process, (kernel, child) = start_hanging_run()
    process.kill()
    process.wait()
    child.kill()
    assert not find_survivors([kernel])
    Path("calls").unlink()
    Path("go").touch()
    Path("lazy_kernel.py").write_text(Path("lazy_kernel.py").read_text() + edit)
    assert run_command(f"{HANGING_RUN} --resume").exit_code == (0 if status == "pass" else 1)
    assert set(Path("calls").read_text()) == set(rerun_cases)
    assert get_statuses("hang_on_third_case")[::2] == [status] * 4
    assert get_statuses("hang_on_third_case")[1::2] == ["pass"] * 4


@slow
def test_full_disk_damages_no_earlier_report():
    assert run_command("--params untimed.yaml").exit_code == 0
    expected = {path: path.read_bytes() for path in Path("out").glob("*.*")}
    Path("notebooks/concat.ipynb").unlink()
    limit = (60_000, 60_000)
    process = run_process(
        "--params mine.yaml --overwrite", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    )
    assert process.returncode == 3
    assert "cannot write to out: File too large" in process.stdout
    assert "Traceback" not in process.stderr
    assert {path: path.read_bytes() for path in Path("out").glob("*.*") if path.is_file()} == expected
