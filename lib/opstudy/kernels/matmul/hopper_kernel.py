"""The float32 matmul kernel for Hopper, in Gluon. Warp specialization overlaps operand splitting with MMA.

A program has three warpgroups. The producer splits tiles of B into high and low parts, and stores them in a
ring buffer in shared memory, K-major as `wgmma` requires. Each of the two consumers splits 64 rows of A in
registers and multiplies. The consumers share no barrier, so one splits while the other uses the tensor cores.

Each slot of the ring has two mbarriers. The producer arrives on `full` after writing the slot, and both
consumers arrive on `empty` after reading it. `iteration` counts K iterations across work items: its remainder
by `RING_SLOTS` is the slot, and the parity of its quotient is the mbarrier's phase.

A and B are both loaded as [rows, BLOCK_K] tiles, so a row of B's tile is a column of B.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from opstudy.kernels.matmul.emulated_float32 import split_high_low, unscale_or_recompute
from opstudy.kernels.matmul.problem import decode_work_item, unpack_problem
from opstudy.kernels.matmul.split_k import find_split_k_peers, reduce_partial_tiles

# The rows of a tile, and of each consumer's half of it.
BLOCK_M, CONSUMER_M = gl.constexpr(128), gl.constexpr(64)
BLOCK_K = gl.constexpr(32)
# The buffers for asynchronous copies from global memory, per warpgroup.
NUM_STAGES = gl.constexpr(4)
RING_SLOTS = gl.constexpr(3)


@gluon.constexpr_function
def make_copy_layout(rows: int, is_k_major: bool, vector_width: int, num_warps: int) -> gl.BlockedLayout:
    """Consecutive lanes follow the axis that is contiguous in global memory, so that loads coalesce."""
    lanes = min(32, (32 if is_k_major else rows) // vector_width)
    if is_k_major:
        return gl.BlockedLayout([1, vector_width], [32 // lanes, lanes], [num_warps, 1], [1, 0])
    return gl.BlockedLayout([vector_width, 1], [lanes, 32 // lanes], [1, num_warps], [0, 1])


@gluon.constexpr_function
def make_producer_layout(block_n: int, is_k_major: bool, num_warps: int) -> gl.BlockedLayout:
    """A thread holds 4 elements along K and, to transpose B, up to 4 along N. Both accesses vectorize."""
    elements_along_n = 1 if is_k_major else min(4, block_n // 4 // num_warps)
    return gl.BlockedLayout([elements_along_n, 4], [4, 8], [num_warps, 1], [1, 0])


@gluon.constexpr_function
def make_mma_layout(block_n: int, instruction_k: int) -> gl.NVMMADistributedLayout:
    """The accumulator of a warpgroup's `wgmma`. `instruction_k` is 8 for TF32 and 16 for bfloat16."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, block_n, instruction_k])


@gluon.jit
def allocate_stages(ROWS: gl.constexpr, IS_K_MAJOR: gl.constexpr, TRANSPOSED_LAYOUT: gl.constexpr) -> Any:
    """Allocate an operand's copy buffers, swizzled so that reading them causes no bank conflict."""
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(4, 1, 8, [1, 0]) if IS_K_MAJOR else TRANSPOSED_LAYOUT
    return gl.allocate_shared_memory(gl.float32, [NUM_STAGES, ROWS, BLOCK_K], LAYOUT)


# fmt: off
@gluon.jit
def start_tile_copy(
    stages: gl.shared_memory_descriptor, base_ptr: gl.tensor, strides: gl.tuple, row_count: gl.tensor,
    length_k: gl.tensor, k_block: gl.tensor, access: gl.tuple,
) -> None:
    # fmt: on
    """Start copying tile `k_block` into its stage, as one commit group. Masked elements become 0."""
    ROWS: gl.constexpr = stages.shape[1]
    LAYOUT: gl.constexpr = make_copy_layout(ROWS, access[0], access[1], gl.num_warps())
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    offsets_k = gl.arange(0, BLOCK_K, gl.SliceLayout(0, LAYOUT))[None, :]
    base_ptr += gl.cast(k_block, gl.int64) * BLOCK_K * strides[1]
    remaining_k = length_k - k_block * BLOCK_K
    mask = (rows < row_count) & (offsets_k < remaining_k)
    # Scalar copies have too many offsets to keep in registers. Adding a zero that the compiler cannot
    # constant-fold stops it from hoisting them out of the loop.
    opaque_zero = remaining_k >> 30 if access[1] == 1 else 0
    ptrs = base_ptr + ((rows + opaque_zero) * strides[0] + (offsets_k + opaque_zero) * strides[1])
    async_copy.async_copy_global_to_shared(stages.index(k_block % NUM_STAGES), ptrs, mask)
    async_copy.commit_group()


@gluon.jit
def interleave_as_bfloat16(even: gl.tensor, odd: gl.tensor) -> gl.tensor:
    """Interleave along K. A's (low, high) times B's (high, low) gives both cross terms in one MMA."""
    return gl.join(even, odd).to(gl.bfloat16).reshape(even.shape[0], 2 * BLOCK_K)


@gluon.jit
def select_problem(work_id: gl.tensor, problems: gl.tuple, work_counts: gl.tuple) -> tuple[Any, ...]:
    """Return whether `work_id` belongs to the second problem, its id within its problem, and that problem."""
    is_second, problem = work_id >= work_counts[0], ()
    for field in gl.static_range(len(problems[0])):
        first, second = problems[0][field], problems[len(problems) - 1][field]
        problem += ((gl.where(is_second, second[0] * second[1], first[0] * first[1]), 1),)  # type: ignore[assignment]
    return is_second, work_id - is_second * work_counts[0], problem


# fmt: off
@gluon.jit
def run_producer(
    b_ptrs: gl.tuple, problems: gl.tuple, work_counts: gl.tuple, k_per_split: gl.tensor, ring: gl.tuple,
    b_access: gl.tuple,
) -> None:
    # fmt: on
    """Fill the ring with the high and low parts of B's tiles."""
    high_slots, low_slots, full, empty = ring
    BLOCK_N: gl.constexpr = high_slots.shape[1]
    LAYOUT: gl.constexpr = make_producer_layout(BLOCK_N, b_access[0], gl.num_warps())
    stages, iteration = allocate_stages(BLOCK_N, b_access[0], gl.SwizzledSharedLayout(4, 4, 8, [0, 1])), 0
    for work_id in range(gl.program_id(0), work_counts[0] + work_counts[1], gl.num_programs(0)):
        is_second, local_id, problem = select_problem(work_id, problems, work_counts)
        _M, N, _K, _a_strides, b_strides, _c_strides = unpack_problem(problem)
        _start_m, start_n, start_k, length_k, _tile_count = decode_work_item(
            local_id, problem, k_per_split, BLOCK_M, BLOCK_N
        )
        b_ptr = gl.where(is_second, b_ptrs[1], b_ptrs[0]) + start_k * b_strides[0] + start_n * b_strides[1]
        source = (b_ptr, (b_strides[1], b_strides[0]), (N - start_n).to(gl.int32), length_k)
        for stage in gl.static_range(NUM_STAGES):
            start_tile_copy(stages, *source, stage, b_access)
        for k_block in range(gl.cdiv(length_k, BLOCK_K)):
            slot = iteration % RING_SLOTS
            async_copy.wait_group(NUM_STAGES - 1)
            # The inverted phase lets the first pass over the ring proceed without a consumer.
            mbarrier.wait(empty.index(slot), (iteration // RING_SLOTS & 1) ^ 1)
            high, low = split_high_low(stages.index(k_block % NUM_STAGES).load(LAYOUT))
            high_slots.index(slot).store(high)
            low_slots.index(slot).store(
                interleave_as_bfloat16(high, low) if low_slots.dtype == gl.bfloat16 else low
            )
            # `wgmma` reads through the async proxy, which needs the fence. One thread arrives for all.
            hopper.fence_async_shared()
            gl.thread_barrier()
            mbarrier.arrive(full.index(slot))
            start_tile_copy(stages, *source, k_block + NUM_STAGES, b_access)
            iteration += 1
        # Drain the copies beyond K before the next work item reuses the stages.
        async_copy.wait_group(0)


@gluon.jit
def start_mma(a_high: gl.tensor, a_low: gl.tensor, ring: gl.tuple, slot: gl.tensor) -> Any:
    """Issue one iteration's MMAs. Tensor cores truncate sums, so these start from zero, small terms first."""
    b_high, b_low = ring[0].index(slot).permute((1, 0)), ring[1].index(slot).permute((1, 0))
    BLOCK_N: gl.constexpr = b_high.shape[1]
    LAYOUT: gl.constexpr = make_mma_layout(BLOCK_N, 256 // b_low.dtype.primitive_bitwidth)
    zeros = gl.zeros((CONSUMER_M, BLOCK_N), gl.float32, LAYOUT)
    if b_low.dtype == gl.bfloat16:
        cross_terms = hopper.warpgroup_mma(a_low, b_low, zeros, use_acc=False, is_async=True)
        # This does not block. It yields a tensor to convert to the TF32 layout, which has the same registers.
        cross_terms = hopper.warpgroup_mma_wait(1, deps=[cross_terms])
        cross_terms = gl.convert_layout(cross_terms, make_mma_layout(BLOCK_N, 8), assert_trivial=True)
    else:
        cross_terms = hopper.warpgroup_mma(a_low, b_high, zeros, use_acc=False, is_async=True)
        cross_terms = hopper.warpgroup_mma(a_high, b_low, cross_terms, is_async=True)
    return hopper.warpgroup_mma(a_high, b_high, cross_terms, is_async=True)


# fmt: off
@gluon.jit
def run_consumer(
    a_ptrs: gl.tuple, b_ptrs: gl.tuple, c_ptrs: gl.tuple, problems: gl.tuple, work_counts: gl.tuple,
    k_per_split: gl.tensor, ring: gl.tuple, a_access: gl.tuple, workspace_ptr: gl.tensor, reduction: gl.tuple,
    epilogue_inputs: gl.tuple, EPILOGUE: gl.constexpr, CONSUMER_INDEX: gl.constexpr,
) -> None:
    # fmt: on
    """Compute one half of each tile. Under split-K, each half has its own arrival counter and reduction."""
    high_slots, low_slots, full, empty = ring
    BLOCK_N: gl.constexpr = high_slots.shape[1]
    TILE_SIZE: gl.constexpr = BLOCK_M * BLOCK_N
    MMA_LAYOUT: gl.constexpr = make_mma_layout(BLOCK_N, 8)
    A_LAYOUT: gl.constexpr = gl.DotOperandLayout(0, MMA_LAYOUT, 1)
    A_BF16_LAYOUT: gl.constexpr = gl.DotOperandLayout(0, make_mma_layout(BLOCK_N, 16), 2)
    stages, iteration = allocate_stages(CONSUMER_M, a_access[0], gl.SwizzledSharedLayout(8, 1, 4, [0, 1])), 0
    for work_id in range(gl.program_id(0), work_counts[0] + work_counts[1], gl.num_programs(0)):
        is_second, local_id, problem = select_problem(work_id, problems, work_counts)
        M, N, _K, a_strides, b_strides, c_strides = unpack_problem(problem)
        start_m, start_n, start_k, length_k, tile_count = decode_work_item(
            local_id, problem, k_per_split, BLOCK_M, BLOCK_N
        )
        start_m += CONSUMER_INDEX * CONSUMER_M
        if workspace_ptr is not None:
            first_peer, split_k = find_split_k_peers(
                work_id, is_second, work_counts, tile_count, EPILOGUE is not None
            )
            counters_ptr = workspace_ptr + (work_counts[0] + work_counts[1]) * TILE_SIZE
            counter_ptr = counters_ptr.to(gl.pointer_type(gl.int64)) + 2 * first_peer + CONSUMER_INDEX
            earlier_value = gl.load(counter_ptr, volatile=True)

        a_ptr = gl.where(is_second, a_ptrs[1], a_ptrs[0]) + start_k * a_strides[1]
        source = (a_ptr + start_m * a_strides[0], a_strides, (M - start_m).to(gl.int32), length_k)
        for stage in gl.static_range(NUM_STAGES - 1):
            start_tile_copy(stages, *source, stage, a_access)
        accumulator = gl.zeros((CONSUMER_M, BLOCK_N), gl.float32, MMA_LAYOUT)
        for k_block in range(gl.cdiv(length_k, BLOCK_K)):
            slot = iteration % RING_SLOTS
            async_copy.wait_group(NUM_STAGES - 2)
            high, low = split_high_low(stages.index(k_block % NUM_STAGES).load(A_LAYOUT))
            if low_slots.dtype == gl.bfloat16:
                low = gl.convert_layout(interleave_as_bfloat16(low, high), A_BF16_LAYOUT, assert_trivial=True)
            mbarrier.wait(full.index(slot), iteration // RING_SLOTS & 1)
            pending = start_mma(high, low, ring, slot)
            start_tile_copy(stages, *source, k_block + NUM_STAGES - 1, a_access)
            # `high` and `low` are dependencies so that their registers stay live until the MMAs finish.
            product = hopper.warpgroup_mma_wait(0, deps=[pending, high, low])[0]
            # One thread arrives for the warpgroup, so all four warps must have finished reading the slot.
            gl.thread_barrier()
            mbarrier.arrive(empty.index(slot))
            accumulator += product
            iteration += 1
        async_copy.wait_group(0)

        local_m = gl.arange(0, CONSUMER_M, gl.SliceLayout(1, MMA_LAYOUT))[:, None]
        local_n = gl.arange(0, BLOCK_N, gl.SliceLayout(0, MMA_LAYOUT))[None, :]
        offsets_m, offsets_n = start_m.to(gl.int32) + local_m, start_n.to(gl.int32) + local_n
        mask_m, mask_n = offsets_m < M, offsets_n < N
        offsets_m, offsets_n = offsets_m.to(gl.int64), offsets_n.to(gl.int64)
        b_ptr = gl.where(is_second, b_ptrs[1], b_ptrs[0]) + start_k * b_strides[0]
        a_row_ptrs, b_column_ptrs = a_ptr + offsets_m * a_strides[0], b_ptr + offsets_n * b_strides[1]
        accumulator = unscale_or_recompute(
            accumulator, a_row_ptrs, a_strides[1], mask_m, b_column_ptrs, b_strides[0], mask_n, length_k
        )
        c_ptr = gl.where(is_second, c_ptrs[1], c_ptrs[0])
        if workspace_ptr is None:
            c_tile_ptrs = c_ptr + offsets_m * c_strides[0] + offsets_n * c_strides[1]
            gl.store(c_tile_ptrs, accumulator, mask_m & mask_n)
        else:
            partials_ptr = workspace_ptr + CONSUMER_INDEX * CONSUMER_M * BLOCK_N
            offsets = local_m + local_n * CONSUMER_M if reduction[0] else local_m * BLOCK_N + local_n
            gl.store(partials_ptr + work_id * TILE_SIZE + offsets, accumulator)
            block_offsets = gl.arange(
                0, reduction[1], gl.BlockedLayout([min(4, reduction[1] // 128)], [32], [4], [0])
            )
            reduce_partial_tiles(
                counter_ptr, earlier_value, partials_ptr + first_peer * TILE_SIZE, tile_count * TILE_SIZE,
                split_k, block_offsets, c_ptr, problem, start_m, start_n,
                *epilogue_inputs, EPILOGUE, reduction, CONSUMER_M, BLOCK_N,
            )  # fmt: skip


# fmt: off
@gluon.jit
def hopper_matmul_kernel(
    a0_ptr: gl.tensor, b0_ptr: gl.tensor, c0_ptr: gl.tensor,
    a1_ptr: gl.tensor, b1_ptr: gl.tensor, c1_ptr: gl.tensor,
    workspace_ptr: gl.tensor, bias0_ptr: gl.tensor, bias1_ptr: gl.tensor,
    problems: gl.tuple, work_counts: gl.tuple, k_per_split: gl.tensor, reduction: gl.tuple,
    epilogue_arguments: gl.tuple, EPILOGUE: gl.constexpr,
    BLOCK_N: gl.constexpr, PRECISION: gl.constexpr, a_access: gl.tuple, b_access: gl.tuple,
) -> None:
    # fmt: on
    """A persistent `matmul_kernel`: each program loops over work items. Offsets within a tile have 32 bits.

    `a_access` and `b_access` hold whether the operand is K-major in memory, and its vector width.
    """
    # The 128-byte swizzle of `wgmma` operands. One row of a slot has 128 bytes in either dtype.
    TF32_LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 32)
    BF16_LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    high_slots = gl.allocate_shared_memory(gl.float32, [RING_SLOTS, BLOCK_N, BLOCK_K], TF32_LAYOUT)
    if PRECISION == "tf32+bf16":
        low_slots = gl.allocate_shared_memory(gl.bfloat16, [RING_SLOTS, BLOCK_N, 2 * BLOCK_K], BF16_LAYOUT)
    else:
        low_slots = gl.allocate_shared_memory(gl.float32, [RING_SLOTS, BLOCK_N, BLOCK_K], TF32_LAYOUT)
    full = gl.allocate_shared_memory(gl.int64, [RING_SLOTS, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [RING_SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(RING_SLOTS):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(empty.index(slot), count=2)
    a_ptrs, b_ptrs, c_ptrs = (a0_ptr, a1_ptr), (b0_ptr, b1_ptr), (c0_ptr, c1_ptr)
    ring = (high_slots, low_slots, full, empty)
    # The argument tuples are inline: assigning one to a variable turns its constexprs into run-time values.
    # The producer is the default partition, because as a worker it makes the consumers spill registers.
    gl.warp_specialize([
        (run_producer, (b_ptrs, problems, work_counts, k_per_split, ring, b_access)),
        (run_consumer, (a_ptrs, b_ptrs, c_ptrs, problems, work_counts, k_per_split, ring, a_access,
                        workspace_ptr, reduction, (bias0_ptr, bias1_ptr, epilogue_arguments), EPILOGUE, 0)),
        (run_consumer, (a_ptrs, b_ptrs, c_ptrs, problems, work_counts, k_per_split, ring, a_access,
                        workspace_ptr, reduction, (bias0_ptr, bias1_ptr, epilogue_arguments), EPILOGUE, 1)),
    ], [4, 4], [200, 200])
