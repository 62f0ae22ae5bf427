"""Random cases of realistic sizes, which measure the kernels on shapes that they were not tuned for."""

import math
from collections.abc import Callable
from random import Random
from typing import Any

Fields = dict[str, Any]


def draw_size(random: Random, low: float, high: float) -> int:
    """Return an integer from `low` to `high` whose logarithm is uniformly distributed."""
    return round(math.exp(random.uniform(math.log(low), math.log(high))))


def draw_batch_size(random: Random, sample_size: int) -> int:
    return max(1, draw_size(random, 1e5, 1e8) // sample_size)


def draw_pooling_case(random: Random) -> Fields:
    side, channels, window = (
        draw_size(random, 7, 224),
        draw_size(random, 3, 1024),
        random.choice([2, 3, 3, 5]),
    )
    return {
        "shape": [draw_batch_size(random, channels * side**2), channels, side, side],
        "mode": random.choice(["max", "avg", "avg_inclusive"]),
        "window": window,
        "stride": random.choice([1, 2]),
        "padding": random.choice([0, window // 2]),
        "layout": random.choice(["nchw", "nhwc"]),
    }


def draw_concat_case(random: Random) -> Fields:
    side, channels = (
        draw_size(random, 1, 112),
        [draw_size(random, 1, 512) for _ in range(draw_size(random, 2, 24))],
    )
    batch = draw_batch_size(random, sum(channels) * side**2)
    return {
        "shapes": [[batch, channel_count, side, side] for channel_count in channels],
        "layouts": random.choice(["nchw", "nhwc"]),
    }


def draw_adam_case(random: Random) -> Fields:
    column_count = draw_size(random, 30, 4096)
    shapes = [[draw_size(random, 1, column_count), column_count] for _ in range(draw_size(random, 1, 40))]
    options = {name: random.random() < 0.5 for name in ("decoupled", "amsgrad")}
    return {"shapes": shapes, "eps": 1e-6, "steps": 2, "start_step": 100, "device_step": True, **options}


def draw_lstm_case(random: Random) -> Fields:
    sizes = {"batch": draw_size(random, 1, 256), "steps": draw_size(random, 20, 60)}
    return {"hidden": draw_size(random, 100, 4096), "bias": random.random() < 0.5, **sizes}


def draw_rnn_cell_case(random: Random) -> Fields:
    sizes = {name: draw_size(random, 16, 4096) for name in ("input_size", "hidden")}
    return {"batch": draw_size(random, 1, 256), "activation": random.choice(["tanh", "relu"]), **sizes}


DRAWS: dict[str, Callable[[Random], Fields]] = {
    "adam": draw_adam_case,
    "concat": draw_concat_case,
    "lstm": draw_lstm_case,
    "pooling": draw_pooling_case,
    "rnn_cell": draw_rnn_cell_case,
}
