"""A report's sentences about speed, on synthetic rows."""

import pandas as pd
import pytest

from opstudy.rendering.summary import describe_speed


def make_frame(**times):
    shared_fields = {
        "family": "concat",
        "dtype": "int8",
        "suite": "quick",
        "phase": "split",
        "status": "pass",
    }
    return pd.DataFrame(
        shared_fields | {"runner": name, "case": case, "device_us": us, "call_us": us, "floor_share": 0.5}
        for name, runner_times in times.items()
        for case, us in enumerate(runner_times)
    )


@pytest.mark.parametrize(
    ("times", "claim"),
    [
        ({"torch": [4]}, "torch runs"),
        ({"torch": [4, 4], "triton": [2, 2]}, "triton is fastest, 2× as fast as torch over 2 cases,"),
        ({"torch": [2], "triton": [6]}, "torch is fastest, 3× as fast as triton over 1 case,"),
        ({"torch": [100], "triton": [99]}, "triton is level with torch,"),
        (
            {"torch": [198], "compile": [100], "triton": [99]},
            "triton is level with compile, 2× as fast as torch over 1 case,",
        ),
    ],
)
def test_sentence_names_the_fastest_runner(times, claim):
    assert describe_speed(make_frame(**times)) == [f"Split: {claim} at 50% of the hardware's limit."]


def test_sentence_notes_when_another_runner_is_faster_on_most_cases():
    (sentence,) = describe_speed(make_frame(torch=[90, 9, 9], triton=[10, 10, 10]))
    assert sentence.startswith("Split: triton is fastest")
    assert sentence.endswith("But torch wins the most cases: 2 of 3.")
