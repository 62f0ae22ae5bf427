"""Evaluates a batched reference on one chunk of the batch at a time, to bound its float64 memory."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from opstudy.core.noisy import MatmulAccumulator, Noisy
from opstudy.core.tensors import CHUNK_SIZE, Tensors


def evaluate_in_chunks(
    formula: Callable[[Tensors], Tensors],
    t: Tensors,
    batch_axes: Mapping[str, int],
    batch_size: int,
    row_size: int,
) -> Tensors:
    """Return `formula(t)`, where one row of the batch needs intermediates of `row_size` elements.

    `batch_axes` has the batch axis of each batched input and output. Every other output must be a
    MatmulAccumulator, which is summed over the chunks.
    """
    rows_per_chunk = max(1, 4 * CHUNK_SIZE // row_size)
    if rows_per_chunk >= batch_size:
        return formula(t).map(finish_accumulation)

    def get_chunk(start: int, name: str, tensor: Noisy) -> Noisy:
        if name not in batch_axes:
            return tensor
        length = min(rows_per_chunk, batch_size - start)
        return tensor.moved(lambda x: x.narrow(batch_axes[name], start, length))

    outputs: dict[str, Any] = {}
    for start in range(0, batch_size, rows_per_chunk):
        for name, chunk in formula(t.map_named(partial(get_chunk, start))).leaves():
            if name in batch_axes:
                if name not in outputs:
                    outputs[name] = allocate_batch(chunk, batch_axes[name], batch_size)
                destination = get_chunk(start, name, outputs[name])
                destination.raw.copy_(chunk.value)
                destination.get_variance().copy_(chunk.get_variance())
            elif name in outputs:
                outputs[name] += chunk
            else:
                outputs[name] = chunk
    return Tensors(**outputs).map(finish_accumulation)


def allocate_batch(chunk: Noisy, axis: int, batch_size: int) -> Noisy:
    value = chunk.value.new_empty((*chunk.shape[:axis], batch_size, *chunk.shape[axis + 1 :]))
    return Noisy(value, torch.empty_like(value), chunk.dtype)


def finish_accumulation(output: Noisy | MatmulAccumulator) -> Noisy:
    return output.compute_total() if isinstance(output, MatmulAccumulator) else output
