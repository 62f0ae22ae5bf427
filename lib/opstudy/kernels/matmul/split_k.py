"""Deterministic split-K reduction within the launch that computes the partial tiles.

The work items that share an output tile are peers. Each stores its partial tile in the workspace, increments
the tile's arrival counter, and polls the counter. When all have arrived, each reduces some blocks of the
tile, adding the partial tiles in a fixed order. After `MAX_POLL_COUNT` polls a peer sets `TIMEOUT_FLAG` and
exits, and the last to arrive then reduces the whole tile. So the peers need not be resident together.

A counter has 64 bits: `COUNTER_TAG` in bits 9 to 63, `TIMEOUT_FLAG` in bit 8, and the count in bits 0 to 7.
Zeroing the counters would take another launch, so a word without the tag counts as zero. The last peer
clears the tag, so that it never remains in freed memory.
"""

import triton
import triton.language as tl

from opstudy.kernels.matmul.problem import unpack_problem

# Random bits. As float32, both halves are NaNs with payloads that no arithmetic produces.
COUNTER_TAG = tl.constexpr(0x7FA5C93B_7F96E200)
TIMEOUT_FLAG = tl.constexpr(256)


# fmt: off
@triton.jit
def find_split_k_peers(
    work_id: tl.tensor, is_second: tl.tensor, work_counts: tl.tuple, tile_count: tl.tensor,
    IS_SUMMED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    # fmt: on
    """Return the work id of the first peer, and the number of peers. Their ids are `tile_count` apart.

    If `IS_SUMMED`, both problems have one output, so the peers come from both.
    """
    if IS_SUMMED:
        start, count = 0, work_counts[0] + work_counts[1]
    else:
        start = tl.where(is_second, work_counts[0], 0)
        count = tl.where(is_second, work_counts[1], work_counts[0])
    return start + (work_id - start) % tile_count, count // tile_count


@triton.jit
def count_arrivals(counter: tl.tensor) -> tl.tensor:
    """Return the count in a counter's value. Without the tag, return 256, which exceeds any peer count."""
    has_tag = counter & -2 * TIMEOUT_FLAG == COUNTER_TAG
    return tl.where(has_tag, counter & (TIMEOUT_FLAG - 1), TIMEOUT_FLAG).to(tl.int32)


@triton.jit
def wait_for_peers(
    counter_ptr: tl.tensor, earlier_value: tl.tensor, split_k: tl.tensor, MAX_POLL_COUNT: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The split-K barrier. Return whether all peers arrived, and the first block and block stride to reduce.

    `earlier_value` is the counter's value at any earlier time in this launch.
    """
    # Initialize the counter. Only the first swap can succeed: the tag then stays until all peers arrive.
    expected = tl.where(count_arrivals(earlier_value) < split_k, 0, earlier_value)
    tl.atomic_cas(counter_ptr, expected, tl.cast(COUNTER_TAG, tl.int64), sem="relaxed")
    # One thread runs the atomic for the whole program, so all threads must have stored the partial tile.
    tl.debug_barrier()
    counter = tl.atomic_add(counter_ptr, 1, sem="acq_rel") + 1
    arrival_rank, poll_count = count_arrivals(counter), 0
    reduces_all = (count_arrivals(counter) == split_k) & (counter & TIMEOUT_FLAG != 0)
    # The last peer clears the tag, which the polling peers read as complete.
    tl.atomic_xchg(counter_ptr, 0, arrival_rank == split_k, sem="relaxed")
    while (count_arrivals(counter) < split_k) & (poll_count < MAX_POLL_COUNT):
        poll_count += 1
        # The final poll sets the flag in the same atomic, so the last peer cannot miss a timeout.
        flag = tl.where(poll_count == MAX_POLL_COUNT, TIMEOUT_FLAG, 0)
        counter = tl.atomic_or(counter_ptr, flag, sem="acquire")
    is_complete = count_arrivals(counter) >= split_k
    return is_complete, tl.where(reduces_all, 0, split_k - arrival_rank), tl.where(reduces_all, 1, split_k)


# fmt: off
@triton.jit
def reduce_partial_tiles(
    counter_ptr: tl.tensor, earlier_value: tl.tensor, partials_ptr: tl.tensor, partial_stride: tl.tensor,
    split_k: tl.tensor, block_offsets: tl.tensor,
    c_ptr: tl.tensor, problem: tl.tuple, start_m: tl.tensor, start_n: tl.tensor,
    bias0_ptr: tl.tensor, bias1_ptr: tl.tensor, epilogue_arguments: tl.tuple, EPILOGUE: tl.constexpr,
    reduction: tl.tuple, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:
    # fmt: on
    """Wait for the peers, then reduce this work item's blocks of the tile at (`start_m`, `start_n`) into C.

    A partial tile is flat, in C's order, and a block is a run of its elements. The caller supplies a block's
    `block_offsets` because Gluon needs a layout for them. `reduction` is from `plan_split_k_reduction`.
    """
    IS_COLUMN_MAJOR: tl.constexpr = reduction[0]
    MAX_SPLIT_K: tl.constexpr = reduction[2]
    REDUCE_BLOCK: tl.constexpr = block_offsets.shape[0]
    is_complete, first_block, block_stride = wait_for_peers(counter_ptr, earlier_value, split_k, reduction[3])
    M, N, _, _, _, c_strides = unpack_problem(problem)
    remaining_size = (N - start_n) * BLOCK_M if IS_COLUMN_MAJOR else (M - start_m) * BLOCK_N
    used_size = tl.minimum(remaining_size, BLOCK_M * BLOCK_N)
    block_count = is_complete * tl.cdiv(used_size.to(tl.int32), REDUCE_BLOCK)
    for block in range(first_block, block_count, block_stride):
        offsets = block * REDUCE_BLOCK + block_offsets
        offsets_m = start_m + (offsets % BLOCK_M if IS_COLUMN_MAJOR else offsets // BLOCK_N)
        offsets_n = start_n + (offsets // BLOCK_M if IS_COLUMN_MAJOR else offsets % BLOCK_N)
        # ".cg" bypasses L1, which is not coherent with the stores of other SMs.
        total = tl.load(partials_ptr + offsets, cache_modifier=".cg")
        for split in tl.static_range(1, MAX_SPLIT_K):
            partial_ptrs = partials_ptr + split * partial_stride + offsets
            total += tl.load(partial_ptrs, split < split_k, other=0, cache_modifier=".cg")
        mask = (offsets_m < M) & (offsets_n < N)
        if EPILOGUE is not None:
            total = EPILOGUE(total, offsets_m, offsets_n, mask, bias0_ptr, bias1_ptr, epilogue_arguments)
        tl.store(c_ptr + offsets_m * c_strides[0] + offsets_n * c_strides[1], total, mask)
