"""Pairwise test generation: a small set of rows that covers every pair of values from two axes."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence

CANDIDATE_COUNT = 50
# One value index per axis.
Row = tuple[int, ...]


def generate_pairwise_rows(
    axis_lengths: Sequence[int], is_valid: Callable[[Row], bool] = lambda row: True
) -> Iterator[Row]:
    """Yield valid rows greedily. A pair is skipped if none of its `CANDIDATE_COUNT` random rows is valid."""
    if len(axis_lengths) < 2:
        yield from filter(is_valid, itertools.product(*map(range, axis_lengths)))
        return
    axes = [[(axis, index) for index in range(length)] for axis, length in enumerate(axis_lengths)]
    uncovered = dict.fromkeys(
        pair for a, b in itertools.combinations(axes, 2) for pair in itertools.product(a, b)
    )
    # Only `random()` keeps its sequence across Python versions, and case ids must not change.
    draw_uniform = random.Random(0).random

    def draw_row(fixed: dict[int, int]) -> Row:
        return tuple(fixed.get(axis, int(draw_uniform() * size)) for axis, size in enumerate(axis_lengths))

    def count_uncovered_pairs(row: Row) -> int:
        return sum(pair in uncovered for pair in itertools.combinations(enumerate(row), 2))

    while uncovered:
        target_pair = next(iter(uncovered))
        candidates = [draw_row(dict(target_pair)) for _ in range(CANDIDATE_COUNT)]
        candidates.sort(key=count_uncovered_pairs, reverse=True)
        if row := next(filter(is_valid, candidates), None):
            yield row
            for pair in itertools.combinations(enumerate(row), 2):
                uncovered.pop(pair, None)
        uncovered.pop(target_pair, None)
