"""A program's tile of a step's matmul: `block_m` weight rows times the vectors of `block_n` batch rows.

A matrix is passed as a tuple of the pointers to each row's first element, the row mask, and the stride along
K. Its tiles are [rows, BLOCK_K]. With `warp_split_k` they are [num_warps, rows, BLOCK_K / num_warps], so that
`tl.dot` is a batched matmul with one batch entry per warp.

The first `resident_chunks` chunks of the weights stay on chip across steps, and the rest are streamed.
"""

import triton
import triton.language as tl

from opstudy.kernels.ops.lstm.polling import poll_tiles


@triton.jit
def make_bounds_mask(offsets: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Return `offsets < SIZE`, which the compiler folds to true if `BLOCK` divides `SIZE`."""
    return (offsets < SIZE) | (SIZE // BLOCK * BLOCK == SIZE)


# fmt: off
@triton.jit
def locate_tile(
    matrix: tl.tuple, start_k: tl.tensor, BLOCK_K: tl.constexpr, K: tl.constexpr, TILING: tl.constexpr,
) -> tl.tuple:
    # fmt: on
    """Return the pointers and the mask of the tile at `start_k`."""
    row_ptrs, row_mask, stride_k = matrix
    if TILING.warp_split_k:
        WARP_K: tl.constexpr = BLOCK_K // TILING.num_warps
        warp_starts = start_k + tl.arange(0, TILING.num_warps)[:, None, None] * WARP_K
        offsets_k = warp_starts + tl.arange(0, WARP_K)[None, None, :]
    else:
        offsets_k = start_k + tl.arange(0, BLOCK_K)[None, :]
    return row_ptrs + offsets_k * stride_k, row_mask & make_bounds_mask(offsets_k, K, BLOCK_K)


# fmt: off
@triton.jit
def load_tile(
    matrix: tl.tuple, start_k: tl.tensor, BLOCK_K: tl.constexpr, K: tl.constexpr, TILING: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    ptrs, mask = locate_tile(matrix, start_k, BLOCK_K, K, TILING)
    # ".cg" bypasses L1, which is not coherent with the stores of other SMs.
    return tl.load(ptrs, mask, other=0, cache_modifier=".cg")


@triton.jit
def make_zero_tile(
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DTYPE: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    return tl.zeros((TILING.num_warps, ROWS, COLUMNS) if TILING.warp_split_k else (ROWS, COLUMNS), DTYPE)


@triton.jit
def load_resident_weights(weights: tl.tuple, K: tl.constexpr, TILING: tl.constexpr) -> tl.tuple:
    chunks: tl.tuple = ()
    for index in tl.static_range(TILING.resident_chunks):
        tile = load_tile(weights, index * TILING.chunk_k, TILING.chunk_k, K, TILING)
        chunks += (pin_to_registers(tile, TILING) if index < TILING.register_chunks else tile,)
    return chunks


@triton.jit
def pin_to_registers(tile: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """Return the 16-bit `tile` unchanged, but held in registers.

    Triton keeps a loaded `tl.dot` operand in shared memory, unless it depends on the result of another
    `tl.dot`. So the tile is ORed with a product of zeros.
    """
    zeros = tl.dot(
        make_zero_tile(TILING.block_m, 16, tile.dtype, TILING),
        make_zero_tile(16, tile.shape[-1], tile.dtype, TILING),
    )
    bits = zeros.to(tile.dtype).to(tl.int16, bitcast=True) | tile.to(tl.int16, bitcast=True)
    tile = bits.to(tile.dtype, bitcast=True)
    # The impure move stops the compiler from sinking the OR to its use, which would keep the zeros live.
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile], tile.dtype, is_pure=False, pack=2)


@triton.jit
def accumulate_dot(
    accumulator: tl.tensor, weights: tl.tensor, vectors: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    """The weights are operand A, because tensor cores need a larger M than N."""
    return tl.dot(weights, vectors.trans(), accumulator, input_precision=TILING.precision)


# fmt: off
@triton.jit
def compute_step_matmul(
    resident_weights: tl.tuple, weights: tl.tuple, vectors: tl.tuple, iteration: tl.tensor,
    K: tl.constexpr, TILING: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """Return vectors · weightsᵀ as a float32 [block_n, block_m] tile. With polling, wait for the vectors."""
    vector_chunks: tl.tuple = ()
    if TILING.uses_polling:
        chunk_ptrs: tl.tuple = ()
        masks: tl.tuple = ()
        for chunk in tl.static_range(TILING.resident_chunks):
            ptrs, mask = locate_tile(vectors, chunk * TILING.chunk_k, TILING.chunk_k, K, TILING)
            chunk_ptrs += (ptrs,)
            masks += (mask,)
        vector_chunks = poll_tiles(chunk_ptrs, masks, TILING.num_warps)
    accumulator = make_zero_tile(TILING.block_m, TILING.block_n, tl.float32, TILING)
    for chunk in tl.static_range(TILING.resident_chunks):
        # Prefetch one chunk. More would spill registers.
        for next_chunk in tl.static_range(len(vector_chunks), min(chunk + 2, TILING.resident_chunks)):
            vector_chunks += (load_tile(vectors, next_chunk * TILING.chunk_k, TILING.chunk_k, K, TILING),)
        accumulator = accumulate_dot(accumulator, resident_weights[chunk], vector_chunks[chunk], TILING)
    RESIDENT_K: tl.constexpr = TILING.resident_chunks * TILING.chunk_k
    if RESIDENT_K < K:
        BLOCK_K: tl.constexpr = TILING.block_k
        BLOCK_COUNT: tl.constexpr = (K - RESIDENT_K + BLOCK_K - 1) // BLOCK_K
        # Odd steps run in reverse, so that they start with the weights that are still in L2.
        is_reversed = iteration % 2 * TILING.alternates_direction
        first_k = RESIDENT_K + is_reversed * ((BLOCK_COUNT - 1) * BLOCK_K)
        k_increment = (1 - 2 * is_reversed) * BLOCK_K
        for block in tl.range(BLOCK_COUNT, num_stages=TILING.num_stages):
            start_k = first_k + block * k_increment
            weight_tile = load_tile(weights, start_k, BLOCK_K, K, TILING)
            vector_tile = load_tile(vectors, start_k, BLOCK_K, K, TILING)
            accumulator = accumulate_dot(accumulator, weight_tile, vector_tile, TILING)
    if TILING.warp_split_k:
        partials = accumulator.permute(2, 1, 0).reshape(TILING.block_n * TILING.block_m, TILING.num_warps)
        return sum_rows(partials).reshape(TILING.block_n, TILING.block_m)
    else:
        return accumulator.T


@triton.jit
def sum_rows(matrix: tl.tensor) -> tl.tensor:
    """Sum along axis 1. `tl.split` moves a row into one thread in one layout conversion, unlike `tl.sum`."""
    if matrix.shape[1] == 1:
        return matrix
    else:
        even, odd = tl.split(matrix.reshape(matrix.shape[0], matrix.shape[1] // 2, 2))
        return sum_rows(even + odd)
