"""The section on where a model's time goes."""

import re

from opstudy import Results
from opstudy.rendering.model_time import compute_budgets, render_model_time, select_model_rows


def make_row(family, case, phase, runner, device_us, calls=1, **overrides):
    names = {"family": family, "case": case, "phase": phase, "runner": runner, "device_us": device_us}
    return (
        {"dtype": "float32", "suite": "traced", "status": "pass", "params": {"calls": calls}}
        | names
        | overrides
    )


def test_model_time_sums_families_but_not_dtypes():
    rows = [
        make_row("pooling", "a", "forward", "torch", 10, calls=3),
        make_row("pooling", "a", "forward", "quick", 6, calls=3),
        make_row("pooling", "a", "forward", "wrong", 1, calls=3),
        make_row("pooling", "a", "train", "torch", 30, calls=3),
        make_row("pooling", "a", "train", "wrong", 1, calls=3, status="fail"),
        make_row("pooling", "b", "forward", "torch", None, status="unsupported"),
        make_row("pooling", "b", "forward", "quick", 500),
        make_row("concat", "c", "forward", "torch", 5),
        make_row("concat", "c", "split", "torch", 7),
        make_row("adam", "d", "step", "torch", 100),
        make_row("adam", "d", "step", "quick", 200),
        make_row("pooling", "a", "forward", "torch", 2, calls=3, dtype="float16"),
        make_row("pooling", "e", "forward", "torch", 999, suite="quick"),
    ]
    totals = compute_budgets(select_model_rows(Results({}, rows).frame))
    assert [(total.title, total.spent, total.saved, total.untimed) for total in totals] == [
        ("Forward pass in float32", 35, 12, 1),
        ("Training step in float32", 202, 0, 0),
        ("Forward pass in float16", 6, 0, 0),
    ]
    assert re.search(
        r"spends 35 µs.\s+The fastest .* 12 µs \(34%\)", render_model_time(Results({}, rows)).text
    )


def test_model_time_needs_a_model_and_a_baseline():
    def render_text(runner, device_us, **overrides):
        return render_model_time(
            Results({}, [make_row("pooling", "<a>", "forward", runner, device_us, **overrides)])
        ).text

    assert render_text("torch", 1, suite="quick") == ""
    assert "&lt;a&gt;" in render_text("torch", 1, suite="mine", calls=2)
    assert "no passing row" in render_text("mine", 1)
    assert "no passing row" in render_text("torch", None)
