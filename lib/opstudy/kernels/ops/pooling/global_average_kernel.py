"""Global average pooling of a contiguous NCHW tensor, viewed as a [plane_count, AREA] matrix.

Adjacent threads read adjacent taps. With one thread per output, the loads would not be coalesced. The unused
third parameter of both kernels is the argmax that `PoolingPass` passes.
"""

import triton
import triton.language as tl


@triton.jit
def global_average_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, _: None, plane_count: tl.tensor,
    AREA: tl.constexpr, BLOCK_PLANES: tl.constexpr, BLOCK_TAPS: tl.constexpr,
) -> None:  # fmt: skip
    first_plane = tl.program_id(0).to(tl.int64) * BLOCK_PLANES
    plane_offsets, tap_offsets = tl.arange(0, BLOCK_PLANES), tl.arange(0, BLOCK_TAPS)[None, :]
    plane_mask = plane_offsets < tl.minimum(plane_count - first_plane, BLOCK_PLANES).to(tl.int32)
    x_ptr += first_plane * AREA + (plane_offsets[:, None] * AREA + tap_offsets)
    accumulator = tl.zeros((BLOCK_PLANES, BLOCK_TAPS), tl.float32)
    for start in tl.static_range(0, AREA, BLOCK_TAPS):
        values = tl.load(x_ptr + start, plane_mask[:, None] & (tap_offsets < AREA - start), 0.0)
        accumulator += values.to(tl.float32)
    tl.store(y_ptr + first_plane + plane_offsets, tl.sum(accumulator, 1) * (1.0 / AREA), plane_mask)


@triton.jit
def global_average_backward_kernel(
    dy_ptr: tl.tensor, dx_ptr: tl.tensor, _: None, numel: tl.tensor,
    AREA: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    offsets = tl.program_id(0).to(numel.dtype) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    dx_ptrs = dx_ptr + offsets
    dy = tl.load(dy_ptr + offsets // AREA, offsets < numel).to(tl.float32)
    tl.store(dx_ptrs, dy * (1.0 / AREA), offsets < numel)
