"""The comparison of two runs: its classification of rows, its verdict, its page and its command."""

import json
import os
import re

import nbformat
import numpy as np
import papermill
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from opstudy import UsageError, compare
from opstudy.cli.app import app
from opstudy.compare import runs
from opstudy.compare.timing import classify_timings
from opstudy.core.locations import BUNDLED_DIRECTORY
from opstudy.results import Results

SECTIONS = [getattr(compare, name) for name in compare.__all__ if name not in ("Comparison", "load")]
KEY = {"family": "pooling", "dtype": "float16", "suite": "models", "runner": "torch", "phase": "forward"}
STEADY = {
    "status": "pass",
    "detail": "",
    "spread": 0.01,
    "samples": 5,
    "method": "cupti, graph",
    "device": "GPU",
}
CPU = {"method": "wall clock"}


def make_row(case="a", us=100.0, **columns):
    return KEY | STEADY | {"case": str(case), "device_us": us} | columns


def make_run(*rows, **environment):
    return Results(
        {"device": "GPU", "torch": "2.11", "date": "2026-03-04T05:06:07+00:00"} | environment, list(rows)
    )


def compare_rows(old, new, **options):
    return compare.Comparison([make_run(*old)], [make_run(*new)], **options)


def render_sections(comparison):
    return "".join(section(comparison).text for section in SECTIONS)


def save_run(directory, results):
    directory.mkdir(parents=True)
    results.save(directory / "pooling-float16.json")
    (directory / "results.csv").touch()
    return str(directory)


def make_gpu_rows(seed, slowdown=1.0):
    """Return rows from 1 µs to 10 ms, whose times differ between seeds by up to 4% or 0.6 µs."""
    random, times = np.random.default_rng(seed), np.geomspace(1, 1e4, 400)
    jitter = np.maximum(0.3, 0.0195 * times) * random.uniform(-1, 1, len(times))
    return [
        make_row(case, us * slowdown, spread=random.uniform(0, 0.018))
        for case, us in enumerate(times + jitter)
    ]


def make_cpu_run(seed, threads, is_slow=lambda row: False, copy_us=1.0):
    """Return a run whose times differ between seeds by up to a factor of 2, times 100 where `is_slow`."""
    random = np.random.default_rng(seed)
    rows = [
        make_row(case, 100 * random.uniform(1, 2), family=family, runner=runner, phase=phase, **CPU)
        | {"spread": random.uniform(0, 0.2)}
        for family in ("pooling", "lstm")
        for runner in ("torch", "mine")
        for phase in ("forward", "train")
        for case in range(6)
    ]
    rows = [row | {"device_us": 100 * row["device_us"]} if is_slow(row) else row for row in rows]
    ceilings = {"copy_bytes": [1024], "copy_us": [copy_us], "tflop_per_s": {}}
    return make_run(*rows, threads=threads, ceilings=ceilings)


@pytest.mark.parametrize("seed", range(5))
def test_equal_gpu_runs_flag_no_row(seed):
    comparison = compare_rows(make_gpu_rows(seed), make_gpu_rows(seed + 100))
    assert set(comparison.frame.change) == {"same", "too noisy to say"}
    assert not comparison.got_worse
    assert comparison.verdict.kind == "pass"


@pytest.mark.parametrize(("kernel_us", "expected"), [(41, "too noisy to say"), (45, "slower")])
def test_wider_gaps_between_same_kernels_are_no_slowdown(kernel_us, expected):
    columns = {"method": "events, graph", "kernels": 11}
    old, new = make_row(us=40.5, kernel_us=40.7, **columns), make_row(us=45, kernel_us=kernel_us, **columns)
    assert classify_timings(make_run(old).frame, make_run(new).frame).timing.tolist() == [expected]


def test_ten_percent_gpu_slowdown_is_flagged():
    comparison = compare_rows(make_gpu_rows(0), make_gpu_rows(1, slowdown=1.1))
    assert comparison.got_worse
    assert comparison.frame.query("old_us > 10").change.eq("slower").mean() > 0.97


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        (make_row(), make_row(us=110), "slower"),
        (make_row(), make_row(us=90), "faster"),
        (make_row(), make_row(us=104), "same"),
        (make_row(us=2), make_row(us=2.4), "too noisy to say"),
        (make_row(us=2), make_row(us=3), "slower"),
        (make_row(spread=0.2), make_row(us=115), "too noisy to say"),
        (make_row(spread=0.2), make_row(), "too noisy to say"),
        (make_row(spread=0.2), make_row(us=200), "slower"),
        (make_row(), make_row(us=115, caveat="noisy, throttled"), "too noisy to say"),
        (make_row(clock_mhz=1980), make_row(us=112, clock_mhz=1755), "too noisy to say"),
        (make_row(clock_mhz=1980), make_row(us=112, clock_mhz=1755, device="another"), "slower"),
        (make_row(), make_row(us=112, method="events, graph"), "too noisy to say"),
        (make_row(method="events, graph"), make_row(us=110, method="events, graph"), "slower"),
        (
            make_row(us=10, method="events, graph"),
            make_row(us=11, method="events, graph"),
            "too noisy to say",
        ),
        (make_row(kernels=3, kernel_us=99), make_row(us=110, kernels=None, kernel_us=None), "slower"),
        (make_row(**CPU), make_row(us=250, **CPU), "too noisy to say"),
        (make_row(**CPU), make_row(us=1000, **CPU), "slower"),
        (make_row(us=None), make_row(us=None), "not timed"),
        (make_row(us=0), make_row(), "not timed"),
        (make_row(), make_row(status="fail"), "newly failing"),
        (make_row(status="unsupported"), make_row(status="crash"), "newly failing"),
        (make_row(status="fail"), make_row(us=900), "newly passing"),
        (make_row(status="fail"), make_row(us=900, status="timeout"), "still failing"),
        (make_row(), make_row(us=None, status="skipped"), "no longer checked"),
        (make_row(status="fail"), make_row(us=None, status="unsupported"), "no longer checked"),
    ],
)
def test_compare_classifies_row_change(old, new, change):
    comparison = compare_rows([old], [new])
    assert list(comparison.frame.change) == [change]
    assert comparison.got_worse == (change in ("slower", "newly failing", "no longer checked"))
    assert comparison.got_worse == (comparison.verdict.kind == "fail")
    assert change in compare.all_rows(comparison).text


@pytest.mark.parametrize(
    ("old_status", "new_status", "label"),
    [
        ("pass", None, "No longer checked"),
        ("fail", None, "No longer checked"),
        ("pass", "unsupported", "No longer checked"),
        ("pass", "skipped", "No longer checked"),
        (None, "fail", "Newly failing"),
        (None, "crash", "Newly failing"),
        (None, "pass", None),
        (None, "unsupported", None),
        ("unsupported", None, None),
    ],
)
def test_row_checked_in_one_run_is_named_unless_common_rows(old_status, new_status, label):
    old, new = (
        [make_row(), make_row("extra", status=status)] if status else [make_row()]
        for status in (old_status, new_status)
    )
    comparison = compare_rows(old, new)
    assert comparison.got_worse == bool(label)
    if label:
        assert f"{label}: pooling float16 models extra torch forward." in comparison.remarks
        assert f"{label}: 1 row" in compare.correctness(comparison).text
    restricted = compare_rows(old, new, common_rows=True)
    assert (restricted.verdict.kind, restricted.frame.case.tolist()) == ("pass", ["a"])
    assert "Excluded by --common-rows: 1 row" in compare.headline(restricted).text


def test_common_rows_keeps_regressions_and_needs_a_checked_row(tmp_path):
    assert compare_rows([make_row()], [make_row(status="fail")], common_rows=True).got_worse
    old = save_run(tmp_path / "old", make_run(make_row()))
    new = save_run(tmp_path / "new", make_run(make_row(status="unsupported")))
    with pytest.raises(UsageError, match="no checked row in common"):
        compare.load(old, new, common_rows=True)


def test_editing_frame_does_not_change_verdict():
    comparison = compare_rows([make_row()], [make_row(status="fail")])
    comparison.frame["change"] = "same"
    assert comparison.got_worse


@pytest.mark.parametrize("threads", [1, 8])
@pytest.mark.parametrize(
    "columns",
    [
        {"phase": "train"},
        {"family": "lstm"},
        {"runner": "mine"},
        {"family": "lstm", "runner": "mine", "phase": "forward"},
        {"case": "3"},
        {"family": "lstm", "runner": "mine", "phase": "train", "case": "3"},
    ],
    ids=lambda columns: "-".join(columns),
)
def test_hundredfold_cpu_slowdown_is_flagged(columns, threads):
    def is_slow(row):
        return columns.items() <= row.items()

    old, new = make_cpu_run(0, threads), make_cpu_run(1, threads, is_slow, copy_us=1.5)
    comparison = compare.Comparison([old], [new])
    assert comparison.got_worse
    assert len(comparison.rows("slower")) == sum(map(is_slow, new.rows))


@settings(max_examples=10)
@given(st.integers(0, 1000), st.sampled_from([1, 8]))
def test_equal_cpu_runs_are_inconclusive_and_not_worse(seed, threads):
    comparison = compare.Comparison([make_cpu_run(seed, threads)], [make_cpu_run(seed + 1, threads)])
    assert not comparison.got_worse
    assert comparison.verdict.kind == "none"
    assert comparison.verdict.text.startswith("Inconclusive")


@pytest.mark.parametrize("sign", ["copy times", "faster row", "scatter"])
def test_contended_threads_excuse_single_rows_but_not_a_whole_phase(sign):
    def compare_slowdown(is_slow):
        old = make_cpu_run(
            0, 8, lambda row: sign == "faster row" and row["case"] + row["phase"] == "0forward"
        )
        new = make_cpu_run(1, 8, is_slow, copy_us=3.5 if sign == "copy times" else 1)
        if sign == "scatter":
            new.rows[0]["spread"] = 5
        return compare.Comparison([old], [new])

    assert compare_slowdown(lambda row: row["case"] == "3").verdict.kind == "none"
    assert compare_slowdown(lambda row: row["phase"] == "train").got_worse


@pytest.mark.parametrize("stalled_count", [1, 4])
def test_stall_in_some_wall_clock_rows_is_inconclusive(stalled_count):
    old = [make_row(case, **CPU) for case in range(6)]
    new = [make_row(case, 8000 if case < stalled_count else 100, **CPU) for case in range(6)]
    comparison = compare_rows(old, new)
    assert not comparison.got_worse
    assert comparison.verdict.text.startswith("Inconclusive")
    assert re.match(rf"{stalled_count} noisy rows? took over 3 times as long", comparison.remarks[-1])


def test_uniformly_busy_machine_is_no_slowdown():
    def make_reports(us):
        ceilings = {"copy_bytes": [1024], "copy_us": [us], "tflop_per_s": {}}
        return [make_run(make_row(us=us, **CPU), ceilings=ceilings)]

    assert not compare.Comparison(make_reports(100), make_reports(900)).got_worse


def test_untimed_run_makes_no_claim_about_speed():
    text = compare_rows([make_row()], [make_row(us=None)]).verdict.text
    assert text == "No new failure in the 1 row that both runs have. No time was compared."


def test_unpaired_rows_are_listed_and_duplicates_are_paired_in_order():
    duplicates = [make_row("a"), make_row("a", 5)]
    comparison = compare_rows(
        [*duplicates, make_row("removed")], [make_row("added", status="fail"), *duplicates]
    )
    assert list(comparison.frame.change) == ["only in new", "only in old", "same", "same"]
    assert comparison.verdict.text == "1 new failure and 0 slowdowns. 1 row no longer checked."


def test_environment_section_shows_differences_in_any_report():
    new = [make_run(make_row(), torch="2.12"), make_run(make_row("b"), torch="2.13", cudnn=9)]
    html = compare.environment(compare.Comparison([make_run(make_row())], new)).text
    assert "torch 2.11 2.12, 2.13 cudnn none 9 The same in both: device GPU" in re.sub(
        r"(<.*?>|\s)+", " ", html
    )


def test_names_are_escaped():
    name = "<img src=x>$\\frac$"
    old = make_run(make_row(name, runner=name), make_row("b", runner=name), device=name)
    new_rows = make_row(name, 200, runner=name), make_row("b", runner=name, status="fail", detail=name)
    assert "<img src=x>" not in render_sections(compare.Comparison([old], [make_run(*new_rows, torch=name)]))


@pytest.mark.slow
def test_command_writes_one_page_without_paths(tmp_path):
    old = save_run(tmp_path / "café {before}", make_run(make_row("a"), make_row("b")))
    new = save_run(tmp_path / "it's after", make_run(make_row("a", 110), make_row("b"), torch="2.12"))
    result = CliRunner().invoke(app, ["compare", old, new, "--out", str(tmp_path / "out")])
    assert result.exit_code == 1, result.output
    assert "0 new failures and 1 slowdown" in result.output
    (page_path,) = (tmp_path / "out").iterdir()
    html = page_path.read_text(encoding="utf-8")
    assert html.index("1 slowdown") < html.index("2.12") < html.index("data:image/png")
    assert tmp_path.name not in html
    assert not re.search(r"https?://", html)


@pytest.mark.slow
def test_equal_runs_exit_with_0(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory = save_run(tmp_path / "run", make_run(make_row()))
    assert CliRunner().invoke(app, ["compare", directory, f"{directory}/pooling-float16.json"]).exit_code == 0
    assert list(tmp_path.glob("reports/*/compare.html"))


def format_results_file(**parts):
    return json.dumps(json.loads(make_run(make_row()).to_json()) | parts)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "holds no opstudy results"),
        (format_results_file()[:40], "damaged"),
        (format_results_file(format=2), "format 2"),
        (format_results_file(rows=[3]), "damaged"),
        (format_results_file(rows=[make_row(us="fast")]), "damaged"),
        (format_results_file(rows=[make_row(status="fine")]), "damaged"),
        (format_results_file(environment=None), "damaged"),
        (format_results_file(rows=[]), "no row in common"),
        (format_results_file(rows=[make_row("other")]), "no row in common"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_bad_input_exits_with_2_and_writes_nothing(tmp_path, text, cause):
    valid, invalid = save_run(tmp_path / "valid", make_run(make_row())), tmp_path / "invalid"
    invalid.mkdir()
    if text:
        (invalid / "pooling-float16.json").write_text(text)
    result = CliRunner().invoke(app, ["compare", valid, str(invalid), "--out", str(tmp_path / "out")])
    assert (result.exit_code, (tmp_path / "out").exists()) == (2, False)
    assert cause in result.output


def test_load_defaults_to_latest_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "BUNDLED_DIRECTORY", tmp_path)
    monkeypatch.chdir(tmp_path)
    assert "nothing to compare yet" in render_sections(compare.load())
    assert compare.load().frame.empty
    first = save_run(tmp_path / "reports/first", make_run(make_row()))
    assert list(compare.load().frame.change) == ["same"]
    save_run(tmp_path / "reports/second", make_run(make_row(us=50)))
    os.utime(f"{first}/results.csv", (0, 0))
    assert list(compare.load().frame.change) == ["faster"]
    unrelated = save_run(tmp_path / "reports/third", make_run(make_row("other")))
    assert list(compare.load(new=unrelated).frame.change) == ["same"]


@pytest.mark.slow
def test_notebook_runs_with_default_parameters(tmp_path):
    notebook = nbformat.read(BUNDLED_DIRECTORY / "notebooks/compare.ipynb", as_version=4)
    assert sum("parameters" in cell.metadata.get("tags", ()) for cell in notebook.cells) == 1
    assert not any(cell.get("outputs") for cell in notebook.cells)
    executed = papermill.execute_notebook(notebook, None, cwd=tmp_path, language="python", progress_bar=False)
    assert "Did anything break" in nbformat.writes(executed)
