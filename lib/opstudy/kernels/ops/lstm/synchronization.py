"""A barrier between the programs of a cooperative launch, and other instructions that Triton lacks.

A barrier is a counter that starts at -1 and only increases, so it needs no reset between steps.
"""

import triton
import triton.language as tl

from opstudy.kernels.ops.lstm.polling import MAX_POLL_COUNT

RESET_BLOCK = tl.constexpr(4096)


@triton.jit
def reset_kernel(exchange_ptr: tl.tensor, start: tl.tensor, end: tl.tensor) -> None:
    """Set the 32-bit words from `start` to `end` to all ones: the polling sentinel, and a counter's start."""
    offsets = start + tl.program_id(0).to(tl.int64) * RESET_BLOCK + tl.arange(0, RESET_BLOCK)
    tl.store(exchange_ptr.to(tl.pointer_type(tl.int32)) + offsets, -1, offsets < end)


@triton.jit
def execute_ptx(PTX: tl.constexpr, CONSTRAINTS: tl.constexpr, arguments: tl.tuple) -> None:
    """Run `PTX` in every thread. $0 is a scratch register, and `arguments` start at $1."""
    tl.inline_asm_elementwise(PTX, CONSTRAINTS, arguments, tl.int32, is_pure=False, pack=1)


@triton.jit
def signal_barrier(counter_ptr: tl.tensor) -> None:
    """Count this program's arrival, and release its earlier stores."""
    # One thread runs the atomic for the whole program, so all threads must have issued their stores.
    tl.debug_barrier()
    tl.atomic_add(counter_ptr, 1, sem="release")


@triton.jit
def wait_barrier(counter_ptr: tl.tensor, arrival_count: tl.tensor) -> None:
    """Block until `arrival_count` arrivals in total, and acquire their stores. Trap after `MAX_POLL_COUNT`.

    Only thread 0 spins. A loop written in Triton would synchronize the whole program twice per poll.
    """
    execute_ptx(
        """{ .reg .pred p; .reg .b32 polls;
        mov.u32 polls, %tid.x; setp.ne.u32 p, polls, 0; @p bra DONE;
        POLL: ld.acquire.gpu.global.b32 $0, [$1];
        add.u32 polls, polls, 1; setp.eq.u32 p, polls, $3; @p trap;
        sub.s32 $0, $0, $2; setp.lt.s32 p, $0, -1; @p bra POLL;
        DONE: }""",
        "=r,l,r,r",
        (counter_ptr, arrival_count, MAX_POLL_COUNT),
    )
    tl.debug_barrier()


@triton.jit
def wait_cycles(CYCLES: tl.constexpr) -> None:
    execute_ptx(
        """{ .reg .pred p; .reg .b32 start; mov.u32 start, %clock;
        SPIN: mov.u32 $0, %clock; sub.u32 $0, $0, start; setp.lt.u32 p, $0, $1; @p bra SPIN; }""",
        "=r,r",
        (CYCLES,),
    )


@triton.jit
def prefetch_to_l2(base_ptr: tl.tensor, element_count: tl.tensor, is_enabled: tl.tensor) -> None:
    """Prefetch this program's slice of `element_count` elements. Thread 32 issues it, as thread 0 polls."""
    total_bytes = tl.cast(element_count, tl.int32) * (base_ptr.dtype.element_ty.primitive_bitwidth // 8)
    slice_bytes = tl.cdiv(total_bytes, 128 * tl.num_programs(0) * tl.num_programs(1)) * 128
    start = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * slice_bytes
    execute_ptx(
        """{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 32; setp.gt.and.s32 p, $2, 0, p;
        @p cp.async.bulk.prefetch.L2.global [$1], $2; }""",
        "=r,l,r",
        (
            base_ptr.to(tl.int64) + start,
            tl.where(is_enabled, tl.minimum(slice_bytes, total_bytes - start), 0),
        ),
    )
