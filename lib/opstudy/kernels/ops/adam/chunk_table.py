"""The table in device memory that maps each program of the Adam kernel to a chunk of a tensor."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opstudy.kernels.ops.adam.kernels import TABLE_COLUMNS


class ListAddresses(NamedTuple):
    """The memory of a tensor list, as a cache key."""

    addresses: tuple[int, ...]
    itemsize: int


class ChunkTable(NamedTuple):
    rows: Tensor
    # The number of programs that have read the step counter. It is 0 between launches.
    arrival_counter: Tensor
    first_addresses: tuple[int, ...]
    # Whether all addresses are multiples of 16.
    is_aligned: bool


def get_list_addresses(tensors: Sequence[Tensor] | None) -> ListAddresses | None:
    if not tensors:
        return None
    return ListAddresses(tuple([tensor.data_ptr() for tensor in tensors]), tensors[0].itemsize)


@lru_cache(maxsize=32)
def get_chunk_table(
    sizes: tuple[int, ...], lists: tuple[ListAddresses | None, ...], block_size: int, device: torch.device
) -> ChunkTable:
    """Return the table for tensors of `sizes` elements. The largest tensor's chunks come first."""
    # An empty tensor has one row, so that there is always a program to increment the step counter.
    chunk_counts = np.maximum(-(-np.array(sizes) // block_size), 1)
    first_rows = chunk_counts.cumsum() - chunk_counts
    tensor_indices = np.repeat(np.arange(len(sizes)), chunk_counts)
    offsets = (np.arange(len(tensor_indices)) - first_rows[tensor_indices]) * block_size
    rows = np.zeros((len(tensor_indices), TABLE_COLUMNS.value), np.int64)
    for column, tensor_list in enumerate(lists):
        if tensor_list:
            rows[:, column] = np.array(tensor_list.addresses)[tensor_indices] + offsets * tensor_list.itemsize
    rows[:, 6] = np.minimum(np.array(sizes)[tensor_indices] - offsets, block_size)
    rows = np.roll(rows, -first_rows[np.argmax(sizes)], axis=0)
    arrival_counter = torch.zeros((), dtype=torch.int32, device=device)
    first_addresses, is_aligned = tuple(rows[0, :6].tolist()), not (rows[:, :6] % 16).any()
    return ChunkTable(torch.from_numpy(rows).to(device), arrival_counter, first_addresses, is_aligned)
