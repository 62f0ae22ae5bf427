"""What pages say about the conditions of a run: devices, phases, TF32 and missing times."""

import html

import pytest

import opstudy
from opstudy.core.run_data import merge_reports, read_reports
from opstudy.rendering import sections
from opstudy.rendering.conditions import TF32_NOTE
from opstudy.rendering.index import render_index
from opstudy.rendering.model_time import render_model_time
from tests import REPOSITORY_ROOT
from tests.rendering.helpers import make_results, make_row, make_timed_row


def render_headline_and_index(results):
    return [html.unescape(text) for text in (sections.headline(results).text, render_index({"one": results}))]


def test_results_from_two_devices_name_both_and_are_not_ranked_together():
    first = make_results(make_timed_row("torch", suite="traced"))
    second = make_results(
        make_timed_row("torch", device_us=1, suite="traced", device="other"),
        make_timed_row("mine", device_us=2, suite="traced", device="other"),
        device="other",
        torch="2.12",
        date="2026-05-06T00:00:00+00:00",
    )
    merged = merge_reports([first, second])
    headline, index = sections.headline(merged).text, render_index({"first": first, "second": second})
    for text in (headline, index):
        assert "GPU, other" in text
        assert "GPU: 2026-03-04 · torch 2.11" in text
        assert "other: 2026-05-06 · torch 2.12" in text
    assert "as fast as" not in headline
    assert all(f'href="./{name}.html"' in index for name in ("first", "second"))
    assert all(f"float32, on {device}:" in render_model_time(merged).text for device in ("GPU", "other"))


def test_reports_from_two_days_show_both_dates():
    later = make_results(make_row(case="b"), date="2026-03-09T00:00:00+00:00", ceilings=None)
    merged = merge_reports([make_results(make_timed_row()), later])
    assert "2026-03-04 to 2026-03-09 · torch 2.11" in sections.headline(merged).text
    assert "share of the limit" in sections.speed(merged).text


def test_repro_code_of_merged_results_quotes_built_in_runner():
    failing = make_results(make_row(status="fail"), runners={"torch": "F.max_pool2d"})
    merged = merge_reports([failing, make_results(make_row(family="lstm"))])
    assert "runners=['torch']" in sections.format_repro_code(merged, next(merged.failures.itertuples()))


@pytest.mark.parametrize(
    ("phases", "is_partial"),
    [(["forward"], True), (["train"], True), (["forward", "train"], False), (["step"], False)],
)
def test_pages_state_phase_selection(phases, is_partial):
    for text in render_headline_and_index(make_results(*(make_row(phase=phase) for phase in phases))):
        assert (f"Only the {phases[0]} phase was run." in text) == is_partial


@pytest.mark.parametrize(
    ("device_type", "columns", "expected"),
    [
        ("cuda", {}, True),
        ("cpu", {}, False),
        ("cuda", {"dtype": "float16"}, False),
        ("cuda", {"flops": 0}, False),
        ("cuda", {"status": "fail"}, False),
    ],
)
def test_tf32_note_accompanies_float32_matmul_times_on_gpu(device_type, columns, expected):
    results = make_results(make_timed_row(**{"flops": 100} | columns), device_type=device_type)
    assert [TF32_NOTE in text for text in render_headline_and_index(results)] == [expected] * 2


def test_published_run_states_tf32():
    reports = read_reports(REPOSITORY_ROOT / "reports/h100")
    assert render_index(reports).count(", with TF32 off") == 2
    for name in ("lstm-float32", "rnn_cell-float32"):
        assert TF32_NOTE in html.unescape(sections.headline(reports[name]).text)


@pytest.mark.parametrize(
    ("columns", "environment", "reason"),
    [
        ({}, {"triton_interpreter": True}, "interpreter"),
        ({}, {"triton_interpreter": True, "ceilings": None}, "interpreter"),
        ({"suite": "edge"}, {"ceilings": None}, "Cases from edge are checked but never timed"),
        ({}, {"ceilings": None}, "timed=False"),
        ({"status": "fail"}, {}, "No passing row was timed"),
    ],
)
def test_speed_section_gives_reason_for_missing_times(columns, environment, reason):
    text = sections.speed(make_results(make_row(**columns), **environment)).text
    assert reason in text
    assert ("edge" in text) == ("suite" in columns)


def test_interpreter_is_named_when_other_rows_are_timed():
    results = make_results(make_timed_row(), make_row("triton"), triton_interpreter=True)
    assert all("Triton's interpreter" in text for text in render_headline_and_index(results))


def test_untimed_study_does_not_blame_suite():
    results = opstudy.study(
        "concat", cases=[{"shapes": ["1x2"]}], runners=["torch"], device="cpu", timed=False
    )
    assert "timed=False" in sections.speed(results).text


def test_page_renders_timed_rows_without_kernel_counts(tmp_path):
    results = make_results(make_timed_row(kernels=3, kernel_us=9.0), make_timed_row("mine", device_us=5))
    results.to_html(tmp_path / "page.html")
    assert "mine is fastest, 2× as fast as torch" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_results_without_rows_render(tmp_path):
    results = make_results()
    results.to_html(tmp_path / "page.html")
    assert all(
        "Nothing was checked." in text for text in (results._repr_html_(), render_index({"one": results}))
    )
