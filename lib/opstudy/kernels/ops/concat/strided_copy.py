"""The launch of the general kernel: each region's copy method, the block sizes and the table."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from opstudy.kernels.division import make_divisor_constants
from opstudy.kernels.launch import Launch, retain_if_capturing
from opstudy.kernels.ops.concat.addresses import encode_addresses, get_integer_dtype
from opstudy.kernels.ops.concat.regions import CopyDim, CopyRegion
from opstudy.kernels.ops.concat.strided_copy_kernel import (
    DIRECT,
    SHIFTED,
    TRANSPOSED,
    ZERO_FILL,
    strided_copy_kernel,
)

# Addresses are passed as kernel arguments, which hold 4 KiB. Their number is rounded up to one of these, to
# limit the number of compiled kernels. With more parts, the addresses are uploaded before each launch.
ARGUMENT_CAPACITIES = (4, 32, 128, 448)
# A copy of fewer elements is latency-bound, so one compiled kernel serves all shapes.
MIN_SPECIALIZED_NUMEL = 2**17


def is_transposed(region: CopyRegion) -> bool:
    """Return whether src and dst have different inner dimensions."""
    return min(dim.dst_stride for dim in region.dims) < region.dims[0].dst_stride


def get_max_vector_size(region: CopyRegion, limit: int) -> int:
    """Return the largest divisor of `limit` for which vectors are contiguous and aligned in src and dst."""
    src_inner, dst_inner = region.dims[0], min(region.dims, key=lambda dim: dim.dst_stride)
    if src_inner.src_stride != 1 or dst_inner.dst_stride != 1:
        return 1
    strides = [dim.src_stride for dim in region.dims if dim is not src_inner]
    strides += [dim.dst_stride for dim in region.dims if dim is not dst_inner]
    return math.gcd(limit, region.src_offset, region.dst_offset, src_inner.size, dst_inner.size, *strides)


def select_large_copy_method(region: CopyRegion, limit: int, itemsize: int, min_shifted_vectors: int) -> int:
    """Return the method for `region`, with vectors of at most `limit` elements."""
    if is_transposed(region):
        return TRANSPOSED.value
    inner, vector_size = region.dims[0], get_max_vector_size(region, limit)
    is_long = inner.src_stride == inner.dst_stride == 1 and inner.size >= min_shifted_vectors * vector_size
    return SHIFTED.value if is_long and vector_size * itemsize < 16 else DIRECT.value


def get_indexed_dims(region: CopyRegion, method: int, vector_size: int) -> list[CopyDim]:
    """Return the dimensions of the flat index. It enumerates vectors, contiguous ranges or tile rows."""
    inner, *outer_dims = region.dims
    if method in (DIRECT.value, ZERO_FILL.value):
        strides = (inner.src_stride * vector_size, inner.dst_stride * vector_size)
        return [CopyDim(inner.size // vector_size, *strides), *outer_dims]
    return sorted(outer_dims, key=lambda dim: dim.dst_stride)


def make_dim_fields(dims: list[CopyDim], rank: int, bits: int) -> list[int]:
    """Return the table's four fields per dimension, for `dims` padded to `rank`."""
    fields, previous = [], CopyDim(0, 0, 0)
    for dim in dims + [CopyDim(1, 0, 0)] * (rank - len(dims)):
        src_correction = dim.src_stride - previous.size * previous.src_stride
        dst_correction = dim.dst_stride - previous.size * previous.dst_stride
        fields += [src_correction, dst_correction, *make_divisor_constants(dim.size, bits)[1:]]
        previous = dim
    return fields


def get_offset_bound(region: CopyRegion) -> int:
    """Return an upper bound on the region's flat indices and offsets."""
    src_bound = region.src_offset + sum(dim.size * dim.src_stride for dim in region.dims)
    dst_bound = region.dst_offset + sum(dim.size * dim.dst_stride for dim in region.dims)
    return max(region.numel, src_bound, dst_bound)


def build_table(region_fields: list[list[int]], chunk_counts: list[int], bits: int) -> tuple[Tensor, int]:
    """Return the table on the CPU and the number of rounds. A region has one row per chunk of a round.

    All regions advance at the same relative rate, so cache lines that two of them share stay in L2.
    """
    round_count = cdiv(sum(chunk_counts), max(32, 16 * len(region_fields)))
    row_counts = np.array([cdiv(chunk_count, round_count) for chunk_count in chunk_counts])
    unsigned_fields = [[field % 2**bits for field in fields] for fields in region_fields]
    table = np.array(unsigned_fields, f"uint{bits}").repeat(row_counts, axis=0)
    table[:, 3] = np.concatenate([np.arange(row_count) for row_count in row_counts])
    table[:, 4] = row_counts.repeat(row_counts)
    return torch.from_numpy(table), round_count


class StridedCopy:
    """The launch of `strided_copy_kernel`, whose module describes the table's layout."""

    def __init__(
        self,
        regions: list[CopyRegion],
        is_split: bool,
        itemsize: int,
        alignment: int,
        device: torch.device,
        num_warps: int = 4,
    ) -> None:
        numel, block_words = sum(region.numel for region in regions), 256 * num_warps
        is_small = numel < MIN_SPECIALIZED_NUMEL

        def select_method(region: CopyRegion, limit: int) -> int:
            if region.is_zero_fill:
                return ZERO_FILL.value
            return (
                DIRECT.value if is_small else select_large_copy_method(region, limit, itemsize, block_words)
            )

        limit = 1 if is_small else max(alignment // itemsize, 1)
        unshifted = [region for region in regions if select_method(region, limit) != SHIFTED.value]
        vector_size = math.gcd(limit, *(get_max_vector_size(region, limit) for region in unshifted))
        # If one region narrows the vectors, SHIFTED is faster even for the aligned ranges of another.
        methods = [select_method(region, vector_size) for region in regions]
        pairs = list(zip(regions, methods, strict=True))
        self.max_part_id = max(region.part_id for region in regions)
        # Short programs keep accesses in memory order. But narrow vectors need more loads in flight, and
        # selecting among many addresses must be amortized.
        is_simple = vector_size * itemsize == 16 and self.max_part_id <= ARGUMENT_CAPACITIES[0]
        vectors_per_thread = 1 if is_simple else min(64 // (vector_size * itemsize), 16)
        if 8 * sum(region.numel for region, method in pairs if method == DIRECT.value) < numel:
            # The registers of a rarely used method must not limit occupancy.
            vectors_per_thread = min(vectors_per_thread, 4)
        block_vectors = 32 * num_warps * (2 if is_small else vectors_per_thread)
        max_columns = max(
            (region.dims[0].size for region, method in pairs if method == TRANSPOSED.value), default=0
        )
        column_choices = (4, 8, 16, 32) if vector_size == 1 else (4, 16, 64)
        block_columns = next((size for size in column_choices if size >= max_columns), column_choices[-1])
        block_rows = min(8192 // itemsize, 2048 * vector_size) // block_columns if max_columns else 0
        # A chunk's number of flat indices, and its number of elements along the inner dimension.
        chunk_shapes = {
            SHIFTED.value: (1, block_words * 8 // itemsize),
            TRANSPOSED.value: (block_rows, block_columns),
        }

        indexed_dims = [get_indexed_dims(region, method, vector_size) for region, method in pairs]
        rank = max(2, *map(len, indexed_dims))
        rank = max(rank, 5) if is_small or rank > 3 else rank
        bits = 32 if max(map(get_offset_bound, regions)) < 2**31 - 2**24 else 64
        chunk_counts, region_fields = [], []
        for (region, method), dims in zip(pairs, indexed_dims, strict=True):
            inner, index_count = region.dims[0], math.prod(dim.size for dim in dims)
            indices_per_chunk, segment_size = chunk_shapes.get(method, (block_vectors, inner.size))
            segment_count = cdiv(inner.size, segment_size)
            chunk_counts.append(cdiv(index_count, indices_per_chunk) * segment_count)
            tensor_ids = [0, region.part_id] if is_split else [region.part_id, 0]
            header = [method, *tensor_ids, 0, 0, index_count, segment_count, inner.size]
            header += [region.src_offset, region.dst_offset, inner.src_stride, inner.dst_stride]
            region_fields.append(header + make_dim_fields(dims, rank, bits))
        table, round_count = build_table(region_fields, chunk_counts, bits)
        self.table = table.to(device)

        capacity = next((capacity for capacity in ARGUMENT_CAPACITIES if capacity >= self.max_part_id), None)
        self.unused_addresses = (
            None if capacity is None else encode_addresses([0] * (capacity - self.max_part_id))
        )
        self.launch = Launch(
            strided_copy_kernel,
            (round_count * len(table),),
            *(len(table), get_integer_dtype(itemsize), rank, vector_size, block_vectors),
            *(block_words if SHIFTED.value in methods else 0, block_rows, block_columns),
            num_warps=num_warps,
        )

    def __call__(self, concatenated: Tensor, part_addresses: Sequence[int]) -> None:
        addresses = encode_addresses([concatenated.data_ptr(), *part_addresses[: self.max_part_id]])
        if self.unused_addresses is not None:
            retain_if_capturing(self.table)
            self.launch(self.table, addresses + self.unused_addresses, None)
        else:
            # An upload from pinned memory is asynchronous, and a CUDA graph can replay it.
            pinned = torch.tensor(addresses, device="cpu", pin_memory=not concatenated.is_cpu)
            retain_if_capturing(self.table, pinned)
            self.launch(self.table, addresses[:1], pinned.to(concatenated.device, non_blocking=True))
