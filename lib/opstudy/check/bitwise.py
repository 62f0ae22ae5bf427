"""Bitwise comparison and checksums of many tensors, with few launches and few synchronizations.

While reports share a GPU, each synchronization lasts until every other process has had its time slice. So
the kernels are queued at once, and their results are read after a synchronization that is needed anyway.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from opstudy.core.tensors import CHUNK_SIZE, Tensors, iter_chunks, view_as_integers

# Two tensors of one shape and dtype on one device.
TensorPair = tuple[Tensor, Tensor]

# Up to this many elements, concatenating a tensor with others costs less than processing it separately.
MAX_GROUPED_DEVICE_ELEMENTS, MAX_GROUPED_HOST_ELEMENTS = 2**19, 2**10
# Up to this many bytes, a CRC of the data costs less than a CRC of its row and column sums.
MAX_DIRECT_CHECKSUM_BYTES = 2**16
CHECKSUM_COLUMN_COUNT = 1021


def group_tensors(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """Yield lists of indices: each large tensor alone, and small ones by dtype and device, up to a chunk."""
    open_groups: dict[object, tuple[list[int], int]] = {}
    for index, tensor in enumerate(tensors):
        if tensor.numel() > (MAX_GROUPED_HOST_ELEMENTS if tensor.is_cpu else MAX_GROUPED_DEVICE_ELEMENTS):
            yield [index]
            continue
        group, size = open_groups.pop(key := (tensor.dtype, tensor.is_cpu), ([], 0))
        group.append(index)
        if (size := size + tensor.numel()) > CHUNK_SIZE - MAX_GROUPED_DEVICE_ELEMENTS:
            yield group
        else:
            open_groups[key] = group, size
    yield from (group for group, _ in open_groups.values())


def concatenate_group(tensors: Sequence[Tensor], group: list[int]) -> Tensor:
    """Return a single tensor unchanged, or several flattened and concatenated."""
    if len(group) == 1:
        return tensors[group[0]]
    return torch.cat([x if x.ndim == 1 else x.reshape(-1) for x in map(tensors.__getitem__, group)])


def permute_to_memory_order(pair: TensorPair) -> TensorPair:
    """Permute channels_last tensors, so that flattening them makes no copy."""
    a, b = pair
    if a.ndim == 4 and a.stride(1) == 1 == b.stride(1) and a.stride(3) > 1:
        return a.permute(0, 2, 3, 1), b.permute(0, 2, 3, 1)
    return pair


def prepare_host_copy(vectors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
    """Concatenate the device vectors now, and return a function that copies all `vectors` to the host.

    That function launches no kernel, so it needs no time slice. Pinned memory would be no faster, and
    freeing it aborts the process if a runner has invalidated the context.
    """
    device_vectors = [vector for vector in vectors if not vector.is_cpu]
    if not device_vectors:
        return lambda: list(vectors)
    if len(vectors) == 1:
        return lambda: [vectors[0].cpu()]
    concatenated, sizes = torch.cat(device_vectors), [vector.numel() for vector in device_vectors]
    host_vectors = [vector if vector.is_cpu else None for vector in vectors]

    def copy_to_host() -> list[Tensor]:
        parts = iter(concatenated.cpu().split_with_sizes(sizes))
        return [next(parts) if vector is None else vector for vector in host_vectors]

    return copy_to_host


def is_equal_on_host(a: Tensor, b: Tensor) -> bool:
    """NumPy compares several times as fast as torch.equal does."""
    return np.array_equal(view_as_integers(a).numpy(), view_as_integers(b).numpy())


class BitwiseComparison:
    """Compares `pairs` at construction. The tensors may change before the result is read."""

    def __init__(self, pairs: Sequence[TensorPair]) -> None:
        all_a, all_b = zip(*map(permute_to_memory_order, pairs), strict=True) if pairs else ((), ())
        self._sizes = [a.numel() for a in all_a]
        self._pending: list[tuple[list[int], Tensor, Tensor | None]] = []
        for group in group_tensors(all_a):
            a, b = concatenate_group(all_a, group), concatenate_group(all_b, group)
            if not (a.is_cpu and is_equal_on_host(a, b)):
                mismatches = view_as_integers(a) != view_as_integers(b)
                self._pending.append((group, mismatches.any(), mismatches if len(group) > 1 else None))

    def find_unequal(self) -> list[int]:
        """Return the indices of the pairs that differed. This launches no kernel."""
        indices = []
        for group, has_mismatch, mismatches in self._pending:
            if not has_mismatch:
                continue
            if mismatches is None:
                indices += group
                continue
            parts = mismatches.cpu().split([self._sizes[index] for index in group])
            indices += [index for index, part in zip(group, parts, strict=True) if part.any()]
        return sorted(indices)


def pair_by_name(a: Tensors, b: Tensors) -> list[TensorPair]:
    b_by_name = dict(b.leaves())
    return [(tensor, b_by_name[name]) for name, tensor in a.leaves()]


def has_same_names_and_dtypes(a: Tensors, b: Tensors) -> bool:
    return [(name, x.dtype) for name, x in a.leaves()] == [(name, x.dtype) for name, x in b.leaves()]


def is_identical(a: Tensors, b: Tensors) -> bool:
    return has_same_names_and_dtypes(a, b) and not BitwiseComparison(pair_by_name(a, b)).find_unequal()


def start_checksum(tensors: Tensors) -> Callable[[], int]:
    """Queue the row and column sums of `tensors`, and return a function that reads their CRC."""
    leaves, parts = [tensor for _, tensor in tensors.leaves()], []
    for tensor in (concatenate_group(leaves, group) for group in group_tensors(leaves)):
        for chunk in iter_chunks(tensor.shape):
            data = (tensor[chunk] if chunk else tensor).reshape(-1)
            if data.stride(0) != 1 or data.storage_offset() * data.itemsize % 8:
                data = data.clone(memory_format=torch.contiguous_format)
            data = data.view(torch.uint8)
            if data.numel() <= MAX_DIRECT_CHECKSUM_BYTES:
                parts.append(data.clone() if data.is_cpu else data)
                continue
            row_bytes = 8 * CHECKSUM_COLUMN_COUNT
            matrix_bytes = data.numel() // row_bytes * row_bytes
            matrix = data[:matrix_bytes].view(torch.int64).view(-1, CHECKSUM_COLUMN_COUNT)
            parts += [*(matrix.sum(axis).view(torch.uint8) for axis in (0, 1)), data[matrix_bytes:].clone()]
    copy_to_host = prepare_host_copy(parts)
    return lambda: zlib.crc32(b"".join(part.numpy().tobytes() for part in copy_to_host()))
