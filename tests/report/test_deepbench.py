"""The LSTM notebook's table of measured times beside those that DeepBench published."""

from tests.rendering.helpers import make_results, make_timed_row

PUBLISHED_COLUMN = "V100, published"


def make_lstm_results(input_mode):
    params = {"hidden": 256, "batch": 16, "steps": 150, "input_mode": input_mode}
    return make_results(make_timed_row("torch", "train", 700.0, family="lstm", call_us=777.0, params=params))


def test_skip_mode_row_is_compared_with_sum_of_published_passes(render_questions):
    html = render_questions(make_lstm_results("skip"))
    assert all(text in html for text in (PUBLISHED_COLUMN, "9,836", "777", "torch is 12.7× as fast"))


def test_linear_input_is_not_compared(render_questions):
    assert PUBLISHED_COLUMN not in render_questions(make_lstm_results("linear"))
