"""Evaluates a recurrence over Noisy sequences."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from opstudy.core.noisy import Noisy

NoisyTensors = Sequence[Noisy]
# (state, this step's inputs) -> (next state, this step's other outputs)
Step = Callable[[NoisyTensors, NoisyTensors], tuple[NoisyTensors, NoisyTensors]]

SEGMENT_LENGTH = 512


def scan_sequences(step: Step, state: NoisyTensors, sequences: NoisyTensors) -> NoisyTensors:
    """Apply `step` along axis 0 of `sequences`, from the initial `state`.

    Returns each state tensor and then each other output of `step`, stacked along time.
    """
    if sequences[0].shape[0] > 4 * SEGMENT_LENGTH:
        return scan_in_segments(step, state, sequences)
    history = []
    for time in range(sequences[0].shape[0]):
        state, outputs = step(state, [sequence[time] for sequence in sequences])
        history.append((*state, *outputs))
    return [Noisy.join(torch.stack, series) for series in zip(*history, strict=True)]


def scan_in_segments(step: Step, state: NoisyTensors, sequences: NoisyTensors) -> NoisyTensors:
    """Scan all segments of long `sequences` as one batch, and iterate their initial states to a fixed point.

    Each segment starts from the state in which its predecessor ended in the previous iteration. Iteration k
    is exact for the first k segments, and a contractive recurrence converges by the third.
    """
    step_count = sequences[0].shape[0]
    segment_count = math.ceil(step_count / SEGMENT_LENGTH)

    def split_segments(x: Tensor) -> Tensor:
        padded = torch.cat([x, x.new_zeros(segment_count * SEGMENT_LENGTH - step_count, *x.shape[1:])])
        return padded.unflatten(0, (segment_count, SEGMENT_LENGTH)).transpose(0, 1)

    segments = [sequence.moved(split_segments) for sequence in sequences]
    starts = [initial.moved(lambda x: x.expand(segment_count, *x.shape)) for initial in state]
    for _ in range(segment_count):
        history, previous_starts = scan_sequences(step, starts, segments), starts
        ends = [series[-1, :-1] for series in history]
        starts = [
            Noisy.join(torch.cat, [initial[None], end]) for initial, end in zip(state, ends, strict=False)
        ]
        pairs = zip(starts, previous_starts, strict=True)
        if all(torch.allclose(new.value, old.value, 1e-13, 1e-14) for new, old in pairs):
            break
    return [series.moved(lambda x: x.transpose(0, 1).flatten(0, 1)[:step_count]) for series in history]
