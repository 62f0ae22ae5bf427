"""The Python interface."""

import json
import re
import socket
import sys
from dataclasses import replace
from functools import partial

import pandas
import pytest
import torch
import torch.nn.functional as F

import opstudy
from opstudy.core.ceilings import Ceilings
from opstudy.families import get_family
from opstudy.rendering.index import format_csv
from tests import REPOSITORY_ROOT

CASES = [{"shape": [1, 2, 6, 6], "window": 2, "grid": {"mode": ["max", "avg"]}}]


def my_pool(case, t):
    if case.mode != "max":
        raise opstudy.Unsupported("max pooling only")
    return F.max_pool2d(t.x, case.window, case.stride, case.padding, case.dilation, case.ceil_mode)


def add_one(case, t):
    return my_pool(case, t) + 1


def double_gradient(case, t):
    return my_pool(case, t.replace(x=2 * t.x - t.x.detach()))


def decline(case, t):
    raise opstudy.Unsupported("never")


def run_study(*runners, **options):
    return opstudy.study("pooling", "fp16", cases=CASES, runners=runners, device="cpu", **options)


@pytest.fixture(scope="module")
def results():
    return run_study("torch", my_pool, add_one)


def test_plain_function_is_checked_and_timed(results):
    rows = results.frame[results.frame.runner == "my_pool"]
    assert rows.status.tolist() == ["pass", "pass", "unsupported", "unsupported"]
    row = rows.iloc[0]
    assert (row.bytes, row.method) == (2 * (72 + 18), "wall clock")
    assert row.gb_per_s == pytest.approx(row.bytes / row.device_us / 1e3, rel=1e-3)
    assert row.floor_share == pytest.approx(row.floor_us / row.device_us, rel=1e-3)
    assert not results.passed


def test_runner_that_declines_every_case_does_not_pass():
    assert not run_study(decline, timed=False).passed
    assert not run_study("torch", decline, timed=False).passed
    with pytest.raises(AssertionError, match="decline checked nothing"):
        opstudy.assert_correct(decline, "pooling")


def test_default_runner_may_decline_every_case():
    results = opstudy.study("pooling", case="2x5x13x17-avg-*", device="cpu", timed=False)
    assert set(results.frame.status[results.frame.runner == "torch-indexed"]) == {"unsupported"}
    assert results.passed


def test_assert_correct_names_failed_rows():
    opstudy.assert_correct(my_pool, "pooling", dtype="float16")
    with pytest.raises(AssertionError, match=r"add_one failed 2 of 4 rows\n.*y: 18 of 18 elements wrong"):
        opstudy.assert_correct(add_one, "pooling", cases=CASES)


@pytest.mark.parametrize(
    "enter_mode",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.set_grad_enabled(False),
        lambda: torch.autocast("cpu"),
    ],
)
def test_gradients_are_checked_in_any_caller_mode(enter_mode):
    with enter_mode():
        expected_grad_mode = torch.is_grad_enabled()
        results = run_study(my_pool, double_gradient, timed=False)
        assert results.inspect(3).status == "fail"
        opstudy.assert_correct("torch", "rnn_cell", cases=[{"batch": 2, "input_size": 3, "hidden": 4}])
        assert torch.is_grad_enabled() == expected_grad_mode
    assert results.frame.status[:4].tolist() == ["pass", "pass", "pass", "fail"]


@pytest.mark.parametrize(
    ("family", "cases", "runner", "phase"),
    [
        ("pooling", CASES, lambda case, t: my_pool(case, t).detach(), "train"),
        ("concat", [{"shapes": ["2x3", "2x4"]}], lambda case, t: torch.cat(t.sources, 1).detach(), "split"),
    ],
)
def test_detached_output_fails_unless_forward_only(family, cases, runner, phase):
    with pytest.raises(AssertionError, match=rf'missing phase {phase}: .*phases=\["forward"\]'):
        opstudy.assert_correct(runner, family, cases=cases)
    results = opstudy.study(family, cases=cases, runners=[runner], phases=["forward"], timed=False)
    assert results.passed
    assert set(results.frame.phase) == {"forward"}


def test_declining_a_whole_phase_does_not_pass():
    @opstudy.prepared
    def prepare_forward(case, t, phase):
        if phase == "train":
            raise opstudy.Unsupported("no backward kernel")
        return lambda: my_pool(case, t)

    with pytest.raises(AssertionError, match=r"checked nothing in train; .*phases=\['forward'\]"):
        opstudy.assert_correct(prepare_forward, "pooling", cases=CASES)


def test_dict_names_two_partials_of_one_function():
    def shift(case, t, offset):
        return my_pool(case, t) + offset

    runners = {"exact": partial(shift, offset=0), "shifted": partial(shift, offset=1)}
    results = opstudy.study("pooling", cases=CASES, runners=runners, timed=False)
    assert results.frame[["runner", "status"]][:2].values.tolist() == [["exact", "pass"], ["shifted", "fail"]]
    assert results.inspect(1).runner == "shifted"


def test_unknown_phase_is_refused():
    with pytest.raises(opstudy.UsageError, match="unknown pooling phase 'foward'"):
        run_study("torch", phases="foward")


def test_prepared_setup_runs_once_per_phase():
    phases = []

    @opstudy.prepared
    def set_up(case, t, phase):
        phases.append(phase)
        return lambda: my_pool(case, t)

    assert run_study(set_up, timed=False).passed
    assert phases == ["forward", "train"] * 2


def test_plain_concat_splits_through_its_gradient():
    def cat(case, t):
        return torch.cat(t.sources, case.axis)

    frame = opstudy.study("concat", cases=[{"shapes": ["1x3x2", "1x4x2"]}], runners=[cat]).frame
    assert frame[["phase", "status"]].values.tolist() == [["forward", "pass"], ["split", "pass"]]


@pytest.mark.parametrize(
    ("action", "detail"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (sys.exit, "sys.exit"),
        (lambda: pytest.skip("no kernel"), "Skipped: no kernel"),
        (lambda: torch.empty(2**60, dtype=torch.int8), "allocate"),
    ],
)
def test_runner_exception_affects_only_its_rows(action, detail):
    frame = run_study(lambda case, t: action(), "torch").frame
    assert frame.status.tolist() == ["error", "pass"] * 4
    assert detail in frame.detail[0]


@pytest.mark.parametrize("function_name", ["reference", "inputs"])
def test_family_exception_is_not_charged_to_runner(function_name):
    family = replace(get_family("pooling"), **{function_name: lambda *_: 1 / 0})
    with pytest.raises(
        opstudy.UsageError, match=f"`{function_name}` raised ZeroDivisionError on case 1x2x6x6"
    ):
        opstudy.study(family, cases=CASES, runners=["torch"], timed=False)


def test_case_too_large_for_memory_is_skipped_with_its_size():
    results = opstudy.study("lstm", cases=[{"batch": 10**6, "steps": 10**4, "hidden": 10**4}])
    assert results.rows[0]["status"] == "skipped"
    assert re.match(r"needs about [\d,.]+ GB", results.rows[0]["detail"])
    assert results.inspect(0).status == "skipped"


def test_rows_in_triton_interpreter_are_not_timed():
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("the interpreter is off where there is a GPU")
    options = {"cases": [{"shapes": ["2x3", "2x4"]}], "phases": "forward"}
    results = opstudy.study("concat", runners=["triton", "torch"], **options)
    assert results.passed
    assert results.frame.device_us.isna().tolist() == [True, False]
    assert results.environment["triton_interpreter"]


def test_inspect_returns_tensors_of_row(results):
    inspection = results.inspect(results.failures.iloc[0])
    assert inspection.error.y.round().unique().tolist() == [1]
    assert torch.equal(inspection.inputs.x, opstudy.inputs(inspection.case, "float16", "cpu").x)
    assert torch.equal(inspection.reference.y, opstudy.reference(inspection.case, inspection.inputs))
    assert "<img" in inspection._repr_html_()


def test_inspect_in_place_op():
    inspection = opstudy.study("adam", cases=[{"shapes": [3], "steps": 2}], timed=False).inspect(0)
    assert inspection.status == "pass"
    assert inspection.outputs.step.item() == inspection.inputs.step.item() + 1 >= 2


@pytest.mark.parametrize("wrong_call_index", range(12))
def test_inspect_status_and_tensors_come_from_one_run(results, wrong_call_index):
    call_indices = iter(range(10**6))

    def fail_once(case, t):
        return my_pool(case, t) + (next(call_indices) == wrong_call_index)

    inspection = results.inspect(0, runner=fail_once)
    assert (inspection.status == "pass") == (inspection.summary.score.max() <= 1)


def test_inspect_does_not_run_unsupported_runner():
    case = {"batch": 1, "steps": 1, "hidden": 2}
    inspection = opstudy.study("lstm", cases=[case], runners=["torch-tf32"], device="cpu").inspect(0)
    assert (inspection.status, vars(inspection.outputs)) == ("unsupported", {})
    assert "unsupported" in inspection._repr_html_()


def test_inspect_raises_runner_exception(results):
    with pytest.raises(ZeroDivisionError):
        results.inspect(0, runner=lambda case, t: 1 / 0)


def test_inspect_refuses_crashed_row(results):
    with pytest.raises(opstudy.UsageError, match="status is crash"):
        results.inspect(results.rows[0] | {"status": "crash"})


def test_results_round_trip_through_json(results, tmp_path):
    results.save(tmp_path / "results.json")
    stored = json.loads((tmp_path / "results.json").read_text(), parse_constant=pytest.fail)
    assert list(stored) == ["format", "environment", "rows", "exhibits"]
    loaded = opstudy.load(tmp_path)
    assert loaded.frame.equals(results.frame)
    assert loaded.inspect(0).status == "pass"


def test_repro_code_reproduces_failure(results):
    from opstudy.rendering.sections import format_repro_code

    for row in results.failures.itertuples():
        *setup, last_line = format_repro_code(results, row).splitlines()
        namespace = {"add_one": add_one}
        exec("\n".join(setup), namespace)
        inspection = eval(last_line, namespace)
        assert (inspection.phase, inspection.detail) == (row.phase, row.detail)


def test_page_escapes_user_text_and_holds_no_host_details(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "node-417")

    def raise_markup(case, t):
        if case.mode == "avg":
            raise ValueError(
                f"<script>alert(1)</script> in {REPOSITORY_ROOT / 'secret' / 'a.py'} on node-417"
            )
        return my_pool(case, t)

    raise_markup.__name__ = "=1+<img src=x onerror=alert(1)>$x^$"
    results = opstudy.study("pooling", cases=[CASES[0] | {"name": "@<b>$_$"}], runners=[raise_markup])
    results.to_html(tmp_path / "page.html")
    page, table = (tmp_path / "page.html").read_text(), format_csv({"one": results})
    for text in ("<script>alert", "<img src=x", "@<b>", str(REPOSITORY_ROOT), "secret", "node-417"):
        assert text not in page
    assert ",'=1+" in table
    assert ",'@<b>" in table


def test_to_html_runs_no_op_and_changes_no_results(tmp_path):
    calls = []
    family = replace(get_family("pooling"), faults={"recorded": lambda case, t: calls.append(case)})
    results = opstudy.study(family, cases=CASES, runners=["torch"], timed=False)
    expected = results.to_json()
    results.to_html(tmp_path / "page.html")
    assert (results.to_json(), calls) == (expected, [])


def test_floor_is_slower_of_copy_and_arithmetic():
    ceilings = Ceilings([1000, 3000], [1, 2], {"float32": 2})
    assert [ceilings.get_memory_us(size) for size in (0, 10, 2000, 6000)] == [0, 1, 1.5, 4]
    assert ceilings.get_floor_us(opstudy.Work(10, 8_000_000), "amp") == 4


def test_manual_example_family_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    manual = (REPOSITORY_ROOT / "docs/families.md").read_text()
    exec(re.search(r"```python\n(.*?)```", manual, re.S)[1], namespace)
    assert namespace["results"].passed
    assert "opstudy caught 1 of 1" in (tmp_path / "softmax.html").read_text()


def test_lstm_runner_flattens_bfloat16_weights(monkeypatch):
    recorded = []
    cudnn_globals = torch.backends.cudnn.is_acceptable.__globals__
    expected = set(cudnn_globals["CUDNN_TENSOR_DTYPES"])
    monkeypatch.setattr(
        torch.nn.LSTM,
        "flatten_parameters",
        lambda _: recorded.append(set(cudnn_globals["CUDNN_TENSOR_DTYPES"])),
    )
    opstudy.assert_correct(
        "torch", "lstm", "bfloat16", cases=[{"batch": 1, "steps": 1, "hidden": 2}], device="cpu"
    )
    assert torch.bfloat16 in recorded[-1]
    assert cudnn_globals["CUDNN_TENSOR_DTYPES"] == expected


def test_published_run_loads_completely():
    directory = REPOSITORY_ROOT / "reports/h100"
    published = opstudy.load(directory)
    assert len(published.frame.groupby(["family", "dtype"])) == 17
    assert len(published.rows) == len(pandas.read_csv(directory / "results.csv"))
    smallest_index = published.frame.query("family == 'rnn_cell' and runner == 'torch'").bytes.idxmin()
    assert published.inspect(smallest_index).status == "pass"
    assert "H100" in published._repr_html_()
