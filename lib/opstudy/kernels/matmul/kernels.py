"""The tiled matmul kernel for any GPU. All offsets have 64 bits.

In the three main loops, `a_ptrs` is [BLOCK_M, 1] and `b_ptrs` is [1, BLOCK_N]. They point to the first
element along K of each row of A and each column of B. Each loop returns a float32 [BLOCK_M, BLOCK_N] tile.
"""

import triton
import triton.language as tl

from opstudy.kernels.matmul.emulated_float32 import split_high_low, unscale_or_recompute
from opstudy.kernels.matmul.problem import decode_work_item, unpack_problem
from opstudy.kernels.matmul.split_k import find_split_k_peers, reduce_partial_tiles


# fmt: off
@triton.jit
def accumulate_with_fma(
    a_ptrs: tl.tensor, stride_ak: tl.tensor, mask_m: tl.tensor,
    b_ptrs: tl.tensor, stride_bk: tl.tensor, mask_n: tl.tensor, K: tl.tensor, BLOCK_K: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """The main loop for small N, where tensor cores would only add a round trip through shared memory."""
    BLOCK_N: tl.constexpr = b_ptrs.shape[1]
    accumulator = tl.zeros((a_ptrs.shape[0], BLOCK_N, BLOCK_K), tl.float32)
    # With a small BLOCK_K, unrolling keeps enough loads in flight.
    UNROLL: tl.constexpr = 32 // BLOCK_N if BLOCK_N > 1 and BLOCK_K <= 64 else 1
    for start_k in tl.range(0, K, BLOCK_K, loop_unroll_factor=UNROLL):
        offsets_k = start_k + tl.arange(0, BLOCK_K)[None, None, :]
        mask_k = offsets_k < K
        a = tl.load(a_ptrs[:, :, None] + offsets_k * stride_ak, mask_m[:, :, None] & mask_k, other=0)
        b = tl.load(b_ptrs[:, :, None] + offsets_k * stride_bk, mask_n[:, :, None] & mask_k, other=0)
        accumulator += a.to(tl.float32) * b.to(tl.float32)
    return tl.sum(accumulator, 2)


# fmt: off
@triton.jit
def accumulate_with_dot(
    a_ptrs: tl.tensor, stride_ak: tl.tensor, mask_m: tl.tensor,
    b_ptrs: tl.tensor, stride_bk: tl.tensor, mask_n: tl.tensor, K: tl.tensor,
    BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """The default main loop, which Triton pipelines."""
    offsets_k = tl.arange(0, BLOCK_K)
    a_tile_ptrs = a_ptrs + offsets_k[None, :] * stride_ak
    b_tile_ptrs = b_ptrs + offsets_k[:, None] * stride_bk
    accumulator = tl.zeros((a_ptrs.shape[0], b_ptrs.shape[1]), tl.float32)
    for start_k in range(0, K, BLOCK_K):
        a = tl.load(a_tile_ptrs, mask_m & (offsets_k[None, :] < K - start_k), other=0)
        b = tl.load(b_tile_ptrs, (offsets_k[:, None] < K - start_k) & mask_n, other=0)
        if PRECISION == "16-bit":
            accumulator = tl.dot(a, b, accumulator)
        elif PRECISION == "ieee":
            accumulator = tl.dot(a.to(tl.float32), b.to(tl.float32), accumulator, input_precision="ieee")
        else:
            a_high, a_low = split_high_low(a)
            b_high, b_low = split_high_low(b)
            # Tensor cores truncate as they accumulate, so each iteration starts from zero, small terms first.
            cross_terms = tl.dot(a_high, b_low, tl.dot(a_low, b_high, input_precision="tf32"), "tf32")
            accumulator += tl.dot(a_high, b_high, cross_terms, "tf32")
        a_tile_ptrs += BLOCK_K * stride_ak
        b_tile_ptrs += BLOCK_K * stride_bk
    return accumulator


# fmt: off
@triton.jit
def accumulate_with_prefetch(
    a_ptrs: tl.tensor, stride_ak: tl.tensor, mask_m: tl.tensor,
    b_ptrs: tl.tensor, stride_bk: tl.tensor, mask_n: tl.tensor, K: tl.tensor, BLOCK_K: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """The main loop for scalar 16-bit loads, double-buffered here: Triton pipelines no load under 4 bytes."""
    offsets_k = tl.arange(0, BLOCK_K)
    a_tile_ptrs = a_ptrs + offsets_k[None, :] * stride_ak
    b_tile_ptrs = b_ptrs + offsets_k[:, None] * stride_bk
    a = tl.load(a_tile_ptrs, mask_m & (offsets_k[None, :] < K), other=0)
    b = tl.load(b_tile_ptrs, (offsets_k[:, None] < K) & mask_n, other=0)
    accumulator = tl.zeros((a_ptrs.shape[0], b_ptrs.shape[1]), tl.float32)
    for start_k in tl.range(BLOCK_K, K + BLOCK_K, BLOCK_K, num_stages=1):
        mask_k = offsets_k < K - start_k
        next_a = tl.load(a_tile_ptrs + start_k * stride_ak, mask_m & mask_k[None, :], other=0)
        next_b = tl.load(b_tile_ptrs + start_k * stride_bk, mask_k[:, None] & mask_n, other=0)
        accumulator = tl.dot(a, b, accumulator)
        a, b = next_a, next_b
    return accumulator


# fmt: off
@triton.jit
def compute_tile(
    a_ptr: tl.tensor, b_ptr: tl.tensor, problem: tl.tuple, offsets_m: tl.tensor, offsets_n: tl.tensor,
    start_k: tl.tensor, length_k: tl.tensor, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """Return A[offsets_m, :] · B[:, offsets_n] in float32, over `length_k` elements from `start_k`."""
    M, N, _, a_strides, b_strides, _ = unpack_problem(problem)
    stride_ak, stride_bk = tl.cast(a_strides[1], tl.int64), tl.cast(b_strides[0], tl.int64)
    a_ptrs = a_ptr + (offsets_m * a_strides[0] + start_k * stride_ak)
    b_ptrs = b_ptr + (offsets_n * b_strides[1] + start_k * stride_bk)
    operands = (a_ptrs, stride_ak, offsets_m < M, b_ptrs, stride_bk, offsets_n < N, length_k)
    HAS_SCALAR_LOADS: tl.constexpr = problem[9][1]
    if PRECISION == "fma":
        accumulator = accumulate_with_fma(*operands, BLOCK_K)
    elif PRECISION == "16-bit" and HAS_SCALAR_LOADS:
        accumulator = accumulate_with_prefetch(*operands, BLOCK_K)
    else:
        accumulator = accumulate_with_dot(*operands, BLOCK_K, PRECISION)
    if PRECISION == "3xtf32":
        accumulator = unscale_or_recompute(accumulator, *operands)
    return accumulator


# fmt: off
@triton.jit
def matmul_kernel(
    a0_ptr: tl.tensor, b0_ptr: tl.tensor, c0_ptr: tl.tensor,
    a1_ptr: tl.tensor, b1_ptr: tl.tensor, c1_ptr: tl.tensor,
    workspace_ptr: tl.tensor, bias0_ptr: tl.tensor, bias1_ptr: tl.tensor,
    problems: tl.tuple, work_counts: tl.tuple, k_per_split: tl.tuple, reduction: tl.tuple,
    epilogue_arguments: tl.tuple, EPILOGUE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> None:
    # fmt: on
    """Compute one or two matmuls, with one program per work item. The first problem's items come first.

    `work_counts`, `k_per_split` and `BLOCK_K` have an entry per problem. The workspace is None without
    split-K. Otherwise it holds a partial tile per work item, then the arrival counters, indexed by the first
    peer's work id. With an `EPILOGUE`, the two matmuls are summed and it is applied to the sum.
    """
    a_ptrs, b_ptrs, c_ptrs = (a0_ptr, a1_ptr), (b0_ptr, b1_ptr), (c0_ptr, c1_ptr)
    TILE_SIZE: tl.constexpr = BLOCK_M * BLOCK_N
    pid = tl.program_id(0)
    for index in tl.static_range(len(problems)):
        work_id = pid - index * work_counts[0]
        if (work_id >= 0) & (work_id < work_counts[index]):
            M, N, _, _, _, c_strides = unpack_problem(problems[index])
            start_m, start_n, start_k, length_k, tile_count = decode_work_item(
                work_id, problems[index], k_per_split[index], BLOCK_M, BLOCK_N
            )
            local_m, local_n = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_N)[None, :]
            offsets_m, offsets_n = start_m + local_m, start_n + local_n
            if workspace_ptr is not None:
                first_peer, split_k = find_split_k_peers(
                    pid, index == 1, work_counts, tile_count, EPILOGUE is not None
                )
                counters_ptr = workspace_ptr + (work_counts[0] + work_counts[1]) * TILE_SIZE
                counter_ptr = counters_ptr.to(tl.pointer_type(tl.int64)) + first_peer
                # Loaded here so that the main loop hides the latency.
                earlier_value = tl.load(counter_ptr, volatile=True)
            accumulator = compute_tile(
                a_ptrs[index], b_ptrs[index], problems[index], offsets_m, offsets_n, start_k, length_k,
                BLOCK_K[index], PRECISION,
            )  # fmt: skip
            if workspace_ptr is None:
                offsets = offsets_m * c_strides[0] + offsets_n * c_strides[1]
                tl.store(c_ptrs[index] + offsets, accumulator, (offsets_m < M) & (offsets_n < N))
            else:
                offsets = local_m + local_n * BLOCK_M if reduction[0] else local_m * BLOCK_N + local_n
                tl.store(workspace_ptr + pid * TILE_SIZE + offsets, accumulator)
                partials_ptr = workspace_ptr + first_peer * TILE_SIZE
                reduce_partial_tiles(
                    counter_ptr, earlier_value, partials_ptr, tile_count * TILE_SIZE,
                    split_k, tl.arange(0, reduction[1]), c_ptrs[index], problems[index], start_m, start_n,
                    bias0_ptr, bias1_ptr, epilogue_arguments, EPILOGUE, reduction, BLOCK_M, BLOCK_N,
                )  # fmt: skip
