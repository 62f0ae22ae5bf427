"""The conclusions and plots of the family notebooks' own questions."""

import re

import pytest

from opstudy import report
from opstudy.families import FAMILY_NAMES
from tests.rendering.helpers import make_results, make_row, make_timed_row
from tests.report.helpers import run_report_cells

LSTM_PARAMS = {"hidden": 256, "batch": 16, "steps": 10, "input_mode": "linear"}


def make_sweep_rows(field, values, times_us, runner="torch", **columns):
    return [
        make_timed_row(runner, device_us=time_us, case=str(value), params={field: value}, **columns)
        for value, time_us in zip(values, times_us, strict=True)
    ]


def test_pooling_states_growth_of_passing_runners_and_escapes_names(render_questions):
    runner, windows = "_<b>$x^$", [[2, 2], [33, 33]]
    rows = make_sweep_rows("window", windows, [2, 50], runner)
    rows += make_sweep_rows("window", windows, [1, 1], "wrong", status="fail")
    html = render_questions(make_results(make_row(runner), make_row("wrong")), rows)
    assert "<p>Forward: _&lt;b&gt;$x^$ takes 25× as long at window 33 as at 2.</p>" in html
    assert '<img alt="Forward: _&lt;b&gt;' in html


def test_concat_names_best_and_worst_layout(render_questions):
    rows = make_sweep_rows("name", ["odd sizes", "aligned", "mixed layouts"], [2, 1.25, 10])
    html = render_questions(make_results(make_row(family="concat")), rows)
    assert "torch ranges from 80% of the limit (aligned) to 10% (mixed layouts)" in html


@pytest.mark.parametrize(
    ("device_type", "last_bound", "expected"),
    [
        ("cuda", "memory", "torch is not launch-bound from width 512 on"),
        ("cuda", "launch", "torch is still launch-bound at width 512"),
        ("cpu", None, "torch takes 4× as long at width 512 as at 8"),
    ],
)
def test_rnn_cell_states_where_launch_overhead_ends(render_questions, device_type, last_bound, expected):
    rows = make_sweep_rows("hidden", [8, 32], [2, 2], bound="launch")
    rows += make_sweep_rows("hidden", [512], [8], bound=last_bound)
    assert expected in render_questions(
        make_results(make_row(family="rnn_cell"), device_type=device_type), rows
    )


def test_lstm_classifies_bounds_and_compares_tf32(render_questions):
    rows = [
        make_timed_row(
            device_us=time_us, family="lstm", case=str(hidden), params=LSTM_PARAMS | {"hidden": hidden}
        )
        for hidden, time_us in [(256, 30), (1536, 40), (4096, 50), (8192, 2)]
    ]
    sweep_rows = [make_timed_row(device_us=30), make_timed_row("torch-tf32", status="fail", score=40)]
    html = render_questions(make_results(*rows), sweep_rows)
    assert dict(re.findall(r"<p>([\w ]+) bounds 1 of 4 forward cases: hidden size ([\d,]+),", html)) == {
        "The barrier": "256",
        "The L2 cache": "1,536",
        "Memory": "4,096",
        "Arithmetic": "8,192",
    }
    assert "torch-tf32 is 3× as fast as torch, and scores 40 against 0.3" in html


@pytest.mark.parametrize("family", FAMILY_NAMES)
@pytest.mark.parametrize("status", ["pass", "fail", "unsupported"])
def test_questions_state_requirement_without_timed_rows(render_questions, family, status):
    html = render_questions(
        make_results(make_row(status=status, family=family, params=LSTM_PARAMS), ceilings=None)
    )
    assert "This section needs" in html
    assert "<img" not in html


def test_plot_legend_keeps_names_that_start_with_underscore():
    with report.create_plot("title", "x", "y", "alt") as plot:
        plot.axes.plot([1, 2], label="_mine")
        plot.axes.plot([2, 1])
    assert [text.get_text() for text in plot.axes.figure.legends[0].get_texts()] == [" _mine"]


@pytest.mark.slow
def test_adam_finds_float16_underflow_and_shares_sections_with_to_html(tmp_path):
    variables, html = run_report_cells("adam", dtype="float16", runners=["torch"], device="cpu")
    results = variables["results"]
    (_, smallest_gradient_error), *_, (_, largest_gradient_error) = results.exhibits["second_moment_error"][
        "torch"
    ]
    assert smallest_gradient_error == 1
    assert largest_gradient_error < 2**-10
    assert "torch from 1 to" in html
    stored = results.to_json()
    results.to_html(tmp_path / "page.html")
    assert report.render_body(results).text in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert results.to_json() == stored
