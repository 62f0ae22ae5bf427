"""`opstudy run ops.py:FAMILY`."""

import pickle
from pathlib import Path

import pytest
from typer.testing import CliRunner

import opstudy
from opstudy import compare
from opstudy.batch.fleet import pack_job
from opstudy.batch.request import Request
from opstudy.batch.worker import JOB_FILE
from opstudy.cli.app import app

OPS = """
import ctypes, opstudy, sizes
from opstudy import Tensors

class DoubleCase(opstudy.Case):
    size: opstudy.Size

def compute_reference(case, t, phase):
    from factor import FACTOR
    return Tensors(y=t.x * FACTOR)

def eager(case, t):
    return t.x + t.x

def crash_on_odd_size(case, t):
    return ctypes.string_at(0) if case.size % 2 else 2 * t.x

DOUBLE = opstudy.Family(
    name="double",
    case=DoubleCase,
    cases=[{"grid": {"size": sizes.SIZES}}],
    inputs=lambda case, draw: draw.stored(x=draw.normal(case.size)),
    outputs=lambda case, t: Tensors(y=t.x),
    reference=compute_reference,
    work=lambda case, dtype, phase: opstudy.Work(8 * case.size),
    runners=[eager],
)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/ops.py").write_text(OPS)
    (tmp_path / "src/sizes.py").write_text("SIZES = [7, 8]")
    (tmp_path / "src/factor.py").write_text("FACTOR = 2")
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_outside_family_is_isolated_reported_and_inspected(tmp_path):
    runners = ["--runner", "eager", "--runner", "src/ops.py:crash_on_odd_size"]
    arguments = ["run", f"{tmp_path}/src/ops.py:DOUBLE", *runners, "--dtype", "fp32", "--device", "cpu"]
    result = CliRunner().invoke(app, [*arguments, "--out", "out"])
    assert result.exit_code == 1, result.output
    results = opstudy.load("out")
    assert results.frame.status.tolist() == ["pass", "crash", "pass", "pass"]
    assert "opstudy run ops.py:DOUBLE" in Path("out/double-float32.html").read_text()
    assert not any(str(tmp_path) in path.read_text() for path in Path("out").iterdir())
    assert results.inspect(0, family="src/ops.py:DOUBLE").status == "pass"
    assert not compare.load("out", "out").got_worse


@pytest.mark.slow
def test_kernelbench_files_run_unchanged():
    model = "import torch\nclass {}(torch.nn.Module):\n    def forward(self, x): return {}\n"
    inputs = "def get_inputs(): return [torch.randn(8, 16)]\ndef get_init_inputs(): return []"
    Path("1_problem.py").write_text(model.format("Model", "x.sigmoid()") + inputs)
    Path("right.py").write_text(model.format("ModelNew", "1 / (1 + (-x).exp())"))
    Path("wrong.py").write_text(model.format("ModelNew", "x.sigmoid() * (1 + 9e-5)"))
    arguments = "run 1_problem.py --runner right.py --runner wrong.py --dtype fp32 --device cpu --out out"
    result = CliRunner().invoke(app, arguments.split())
    assert result.exit_code == 1, result.output
    rows = opstudy.load("out").frame[["runner", "status"]].values.tolist()
    assert rows == [["right", "pass"], ["wrong", "fail"]]


def test_outside_family_is_packed_for_a_worker():
    (job,) = Request(families=["src/ops.py:DOUBLE"], dtypes=["float32"]).build_jobs()
    files = pack_job(job, "cpu")
    assert pickle.loads(files.pop(JOB_FILE))[0].family_spec == "runners-0/ops.py:DOUBLE"
    assert set(files) == {"runners-0/ops.py", "runners-0/sizes.py"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("src/ops.py:eager", "has no opstudy.Family named 'eager'"),
        ("absent.py:DOUBLE", "cannot load family absent.py:DOUBLE"),
        ("src/ops.py", "is no KernelBench problem"),
        ("src/ops.py:DOUBLE lstm", "must be the only family"),
        ("src/ops.py:DOUBLE --suite full", "unknown double suite 'full'"),
    ],
)
def test_invalid_family_is_refused(arguments, message):
    result = CliRunner().invoke(app, ["run", *arguments.split()])
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize(("column", "name"), [("family", "concat"), ("runner", "torch")])
def test_loaded_row_imports_no_code(column, name):
    Path("marker.py").write_text("open('imported', 'w').close()")
    opstudy.study("concat", cases=[{"shapes": ["1x2"]}], runners=["torch"], timed=False).save("results.json")
    Path("results.json").write_text(Path("results.json").read_text().replace(name, "marker.py:name"))
    results = opstudy.load("results.json")
    with pytest.raises(opstudy.UsageError, match=f"not built in; pass {column}="):
        results.inspect(0)
    results.to_html("page.html")
    assert not Path("imported").exists()
