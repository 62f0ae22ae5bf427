"""The split-K reduction of the backward recurrence: a reduce-scatter among `split_k` consecutive programs.

Each of these peers stores its partial tile in its workspace, and sums one range of columns from all of them.

A program's workspace, in 32-bit words, is a cache line for the batch group's barrier, a cache line for the
peers' barrier, and two partial tiles. Only the first program's copy of each barrier is used. Steps alternate
between the two tiles, because a peer can be one step ahead but not two.
"""

import triton
import triton.language as tl

from opstudy.kernels.ops.lstm.polling import poll_tagged_tiles
from opstudy.kernels.ops.lstm.synchronization import signal_barrier, wait_barrier, wait_cycles

CACHE_LINE_WORDS = tl.constexpr(32)
# The delay before the first poll, which is cheaper than a poll that precedes the peers' stores. Programs
# have more skew after a barrier than after polling.
DELAY_CYCLES_AFTER_POLLING, DELAY_CYCLES_AFTER_BARRIER = tl.constexpr(350), tl.constexpr(600)


@triton.constexpr_function
def count_workspace_words(block_n: int, block_m: int, split_k: int) -> int:
    """Return the size of one program's workspace."""
    return 2 * CACHE_LINE_WORDS.value + (2 * block_n * block_m if split_k > 1 else 0)


@triton.jit
def reduce_scatter_partials(
    partial: tl.tensor, workspace_ptr: tl.tensor, iteration: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    """Return this program's columns of the sum of its peers' [block_n, block_m] `partial` tiles.

    `workspace_ptr` is the workspace of the batch group's first program.
    """
    STRIDE: tl.constexpr = count_workspace_words(TILING.block_n, TILING.block_m, TILING.split_k)
    COLUMNS: tl.constexpr = TILING.block_m // TILING.split_k
    rank = tl.program_id(0) % TILING.split_k
    first_peer_ptr = workspace_ptr + (tl.program_id(0) - rank) * STRIDE
    tiles_ptr = first_peer_ptr + 2 * CACHE_LINE_WORDS
    rows = iteration % 2 * TILING.block_n + tl.arange(0, TILING.block_n)[:, None]
    row_ptrs = tiles_ptr + rows * TILING.block_m
    store_ptrs = row_ptrs + rank * STRIDE + tl.arange(0, TILING.block_m)[None, :]
    load_ptrs: tl.tuple = ()
    for peer in tl.static_range(TILING.split_k):
        load_ptrs += (row_ptrs + peer * STRIDE + rank * COLUMNS + tl.arange(0, COLUMNS)[None, :],)
    # Without the addition, ptxas of CUDA 12.8 removes an MMA whose result is only read as integers.
    words = (partial + 0.0).to(tl.int32, bitcast=True)
    # With streamed weights (block_k > 0), the skew between programs makes polling slower than a barrier.
    if TILING.block_k == 0:
        # The tag flips each time that a tile is reused. The reset leaves it at 1.
        tag = iteration // 2 % 2
        tl.store(store_ptrs, words & -2 | tag)
        wait_cycles(DELAY_CYCLES_AFTER_POLLING if TILING.uses_polling else DELAY_CYCLES_AFTER_BARRIER)
        partials = [tagged ^ tag for tagged in poll_tagged_tiles(load_ptrs, tag, TILING.num_warps)]
    else:
        tl.store(store_ptrs, words)
        signal_barrier(first_peer_ptr + CACHE_LINE_WORDS)
        wait_barrier(first_peer_ptr + CACHE_LINE_WORDS, (iteration + 1) * TILING.split_k)
        partials = [tl.load(ptrs, volatile=True) for ptrs in load_ptrs]
    total = partials[0].to(tl.float32, bitcast=True)
    for peer in tl.static_range(1, TILING.split_k):
        total += partials[peer].to(tl.float32, bitcast=True)
    return total
