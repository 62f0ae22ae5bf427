"""RunData: the pass criterion, merging, and reading and writing results files."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import opstudy
from opstudy.core.run_data import merge_reports, read_reports
from opstudy.rendering.index import format_csv, render_index
from opstudy.rendering.summary import summarize_statuses
from tests import REPOSITORY_ROOT
from tests.rendering.helpers import CEILINGS, make_results, make_row

STORED = json.loads(make_results(make_row()).to_json())


@pytest.mark.parametrize("status", ["unsupported", "skipped"])
@pytest.mark.parametrize("other_rows", [[], [make_row("torch")]], ids=["alone", "beside torch"])
def test_runner_without_checked_row_does_not_pass(status, other_rows):
    results = make_results(*other_rows, make_row("mine", status=status))
    assert not results.passed
    assert results.unchecked.to_dict("records") == [
        {"family": "pooling", "dtype": "float32", "runner": "mine", "phase": "forward"}
    ]
    headline = summarize_statuses(results)
    assert headline.kind != "pass"
    assert "mine was checked on no forward case." in headline.text
    assert "--phase" not in headline.text


@pytest.mark.parametrize(("status", "has_remedy"), [("unsupported", True), ("skipped", False)])
def test_headline_names_unchecked_phase_and_remedy(status, has_remedy):
    results = make_results(make_row("mine"), make_row("mine", "train", status), make_row("torch", "train"))
    text = summarize_statuses(results).text
    assert not results.passed
    assert "mine was checked on no train case." in text
    assert ('phases=["forward"] or --phase forward' in text) == has_remedy


def test_runner_may_decline_some_cases():
    assert make_results(make_row(), make_row(case="b", status="unsupported")).passed


def test_default_runner_is_exempt_only_if_another_runner_passed_that_phase():
    rows = [make_row(), make_row("triton", status="unsupported")]
    default_runners = ["torch", "triton"]
    assert make_results(*rows, default_runners=default_runners).passed
    results = make_results(*rows, make_row(phase="train", status="skipped"), default_runners=default_runners)
    assert results.unchecked[["runner", "phase"]].values.tolist() == [["torch", "train"]]


ROW_STRATEGY = st.builds(
    make_row,
    st.sampled_from(["torch", "mine"]),
    st.sampled_from(["forward", "train"]),
    st.sampled_from(["pass", "pass", "pass", "unsupported", "skipped", "fail"]),
)
REPORT_STRATEGY = st.builds(
    lambda rows, default_runners: make_results(*rows, default_runners=default_runners),
    st.lists(ROW_STRATEGY, min_size=1, max_size=4),
    st.sampled_from([[], ["mine"], ["torch", "mine"]]),
)


@given(st.lists(REPORT_STRATEGY, min_size=1, max_size=3))
def test_merged_reports_pass_exactly_when_each_report_passes(reports):
    merged = merge_reports([merge_reports(reports[:2]), *reports[2:]])
    assert merged.passed == all(report.passed for report in reports)
    assert merged.passed == (summarize_statuses(merged).kind == "pass")


def test_editing_frame_changes_no_verdict_page_or_file(tmp_path):
    results = make_results(make_row(params={"window": [2]}), make_row("mine", status="fail"))

    def render_outputs():
        results.to_html(tmp_path / "page.html")
        reports = {"one": results}
        page = (tmp_path / "page.html").read_text()
        return page, results.to_json(), repr(results), render_index(reports), format_csv(reports)

    expected = render_outputs()
    results.frame["status"] = "pass"
    results.frame.params[0]["window"].append(3)
    del results.frame["runner"]
    assert results.frame.status.tolist() == ["pass", "pass"]
    assert len(results.failures) == 1
    assert render_outputs() == expected


def test_merged_environment_describes_every_report(tmp_path):
    first = make_results(make_row(), seed=0, python="3.12")
    differences = {"device": "other", "torch": "2.12", "date": "2026-05-06T00:00:00+00:00", "seed": 1}
    second = make_results(make_row(), python="3.12", ceilings=CEILINGS | {"copy_us": [3, 4]}, **differences)
    first.save(tmp_path / "a.json")
    second.save(tmp_path / "b.json")
    opstudy.load(tmp_path).save(tmp_path / "merged.json")
    merged = opstudy.load(tmp_path / "merged.json")
    expected = {
        "device": "GPU, other",
        "torch": "2.11, 2.12",
        "python": "3.12",
        "ceilings": None,
        "seed": None,
    }
    assert {key: merged.environment[key] for key in expected} == expected
    assert merged.environment["date"] == "2026-03-04T05:06:07+00:00/2026-05-06T00:00:00+00:00"
    assert [report.environment for report in merged.split_reports()] == [
        first.environment,
        second.environment,
    ]


@pytest.mark.parametrize("name", ["notes.json", "notes-float32.json"])
@pytest.mark.parametrize(
    "text",
    ["{}", "[1]", "3", '{"format":"csv","rows":[]}', '{"format":1}', '{"format":2,"environment":"ci"}', None],
)
def test_unrelated_json_file_is_ignored(tmp_path, name, text):
    make_results(make_row()).save(tmp_path / "pooling-float32.json")
    (tmp_path / "log.json").write_text('{"line": 1}\n{"line": 2}\n')
    (tmp_path / "._pooling-float32.json").write_bytes(b"\0\5\26\7")
    if text is None:
        (tmp_path / name).mkdir()
    else:
        (tmp_path / name).write_text(text)
    assert list(read_reports(tmp_path)) == ["pooling-float32"]
    assert opstudy.load(tmp_path).passed


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("lstm-float32.json", ""),
        ("lstm-float32.json", "\0" * 100),
        ("lstm-float32.json", "{}"),
        ("mine.json", json.dumps(STORED)[:60]),
        ("mine.json", json.dumps(STORED, indent=2)[:-9]),
        ("mine.json", json.dumps({key: STORED[key] for key in ("environment", "rows", "exhibits")})),
        ("mine.json", json.dumps(STORED | {"rows": [make_row(status="fine")]})),
        ("mine.json", json.dumps(STORED | {"rows": [{"status": "pass"}]})),
        ("mine.json", json.dumps(STORED | {"environment": None})),
        ("mine.json", json.dumps(STORED | {"exhibits": None})),
    ],
    ids=lambda value: repr(value[-16:]),
)
def test_damaged_results_file_is_an_error(tmp_path, name, text):
    make_results(make_row()).save(tmp_path / "pooling-float32.json")
    (tmp_path / "lstm-float32.html").touch()
    (tmp_path / name).write_text(text)
    with pytest.raises(opstudy.UsageError, match=f"{name} .* damaged"):
        opstudy.load(tmp_path)


@pytest.mark.parametrize("method", ["save", "to_html"])
def test_output_path_is_expanded_and_validated(tmp_path, monkeypatch, method):
    monkeypatch.setenv("HOME", str(tmp_path))
    write = getattr(make_results(make_row()), method)
    write("~/output")
    assert (tmp_path / "output").stat().st_size > 0
    with pytest.raises(opstudy.UsageError, match=r"there is no directory .*absent"):
        write("~/absent/output")
    with pytest.raises(opstudy.UsageError, match="it is a directory"):
        write(tmp_path)


def test_published_run_loads_without_default_runners():
    results = opstudy.load(REPOSITORY_ROOT / "reports/h100")
    assert len(results.split_reports()) == 17
    assert results.environment["device"] == "NVIDIA H100 80GB HBM3"
    assert results.unchecked.empty


def test_expanded_frame_has_case_fields_as_columns():
    rows = make_row(params={"window": [3, 2], "seed": 5}), make_row(family="lstm", params={"hidden": 8})
    frame = make_results(*rows).expanded_frame
    assert (frame.window[0], frame.hidden[1]) == ([3, 2], 8)
    assert (frame.seed[0], frame.seed_param[0]) == (0, 5)
    assert make_results().expanded_frame.empty
