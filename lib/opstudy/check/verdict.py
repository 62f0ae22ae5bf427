"""The acceptance rule: errors, in units of σ, must have a small maximum, a small RMS and no bias."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch import Tensor

from opstudy.check.bitwise import BitwiseComparison, prepare_host_copy
from opstudy.core.noisy import Noisy
from opstudy.core.tensors import iter_chunks

MAX_Z_LIMIT, RMS_LIMIT, BIAS_LIMIT, SAMPLING_MARGIN = 8, 0.75, 0.15, 4
# Represents an infinite score, which strict JSON cannot hold.
INFINITE_SCORE = 1e9


@dataclass(frozen=True, order=True)
class Score:
    """The largest ratio of a statistic to its limit, and the name of that statistic. Up to 1 passes."""

    value: float = 0
    statistic: str = "maximum"

    @property
    def passed(self) -> bool:
        return self.value <= 1


def compute_z_scores(actual: Tensor, expected: Noisy) -> Tensor:
    """Return z = (actual − expected) / σ. It is infinite where an exact or non-finite value is missed."""
    value, sigma = actual.double(), expected.get_variance().sqrt()
    z = ((value - expected.value) / sigma).nan_to_num_(math.inf, math.inf, -math.inf)
    is_match = (value == expected.value) | (value.isnan() & expected.value.isnan())
    if actual.is_floating_point():
        # Overflow is the correct rounding of a value that may lie beyond the dtype's range.
        may_overflow = expected.value * value.sign() + MAX_Z_LIMIT * sigma > torch.finfo(actual.dtype).max
        is_match |= value.isinf() & may_overflow
    return z.masked_fill_(is_match, 0)


def compute_score(actual: Tensor, expected: Noisy) -> Score:
    return compute_scores([(actual, expected)])[0]


def compute_scores(pairs: Sequence[tuple[Tensor, Noisy]]) -> list[Score]:
    """Score (actual, expected) pairs with one synchronization. A large tensor scores as its worst chunk."""
    exact_pairs = {
        index: (actual, expected.raw)
        for index, (actual, expected) in enumerate(pairs)
        if expected.variance is None
        and (actual.dtype, actual.device) == (expected.raw.dtype, expected.raw.device)
    }
    comparison = BitwiseComparison(list(exact_pairs.values()))

    def iter_chunk_pairs(indices: Iterable[int]) -> Iterator[tuple[int, Tensor, Noisy]]:
        for index in indices:
            actual, expected = pairs[index]
            for chunk in iter_chunks(actual.shape) if actual.numel() else ():
                yield index, actual[chunk], expected[chunk]

    inexact = [index for index in range(len(pairs)) if index not in exact_pairs]
    device_sums = [
        _reduce_finite_errors(actual, expected) for _, actual, expected in iter_chunk_pairs(inexact)
    ]
    host_sums = [sums.tolist() for sums in prepare_host_copy(device_sums)()]
    unequal = [list(exact_pairs)[position] for position in comparison.find_unequal()]
    scores = [Score()] * len(pairs)
    for (index, actual, expected), sums in zip_longest(iter_chunk_pairs(inexact + unequal), host_sums):
        if not (sums and sum(sums[:2]) < MAX_Z_LIMIT * INFINITE_SCORE):
            sums = _reduce_errors(actual, expected).tolist()
        scores[index] = max(scores[index], _score_sums(sums, expected.error_source_count))
    return scores


def _reduce_finite_errors(actual: Tensor, expected: Noisy) -> Tensor:
    """`_reduce_errors` in a third of the passes. Where the two would differ, this gives NaN or a huge z."""
    variance = expected.get_variance()
    z = (actual - expected.value).div_(variance.sqrt().clamp_min_(torch.finfo(torch.float64).tiny))
    return _reduce_z_scores(actual, expected, z, variance > 0)


def _reduce_errors(actual: Tensor, expected: Noisy) -> Tensor:
    is_inexact = (expected.get_variance() > 0) & expected.value.isfinite()
    return _reduce_z_scores(actual, expected, compute_z_scores(actual, expected), is_inexact)


def _reduce_z_scores(actual: Tensor, expected: Noisy, z: Tensor, is_inexact: Tensor) -> Tensor:
    max_norm, l2_norm = (torch.linalg.vector_norm(z, order) for order in (math.inf, 2))
    signed_sum = z.mul_(expected.value.sign()).nansum() if actual.itemsize == 2 else z.new_zeros(())
    return torch.stack(
        [max_norm, l2_norm, signed_sum, is_inexact.sum(dtype=z.dtype), expected.distinct_count]
    )


def _score_sums(sums: list[float], source_count: float) -> Score:
    """Equal values share one error, as do multiples of one factor, so neither counts as a new sample."""
    max_norm, l2_norm, signed_sum, count, distinct_count = sums
    if max_norm >= MAX_Z_LIMIT * INFINITE_SCORE:
        return Score(INFINITE_SCORE)
    count, margin = max(count, 1), SAMPLING_MARGIN / math.sqrt(min(distinct_count, source_count))
    rms = l2_norm / math.sqrt(count) / (RMS_LIMIT + margin)
    bias = abs(signed_sum / count) / (BIAS_LIMIT + margin)
    worst = max(Score(max_norm / MAX_Z_LIMIT), Score(rms, "RMS"), Score(bias, "bias"))
    return min(worst, Score(INFINITE_SCORE))
