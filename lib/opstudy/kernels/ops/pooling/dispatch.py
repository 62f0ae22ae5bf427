"""Kernel selection for a pooling call, and the launches of the loop and global-average kernels."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from opstudy.kernels.launch import Launch
from opstudy.kernels.ops.pooling.axis import PoolingAxis
from opstudy.kernels.ops.pooling.global_average_kernel import (
    global_average_backward_kernel,
    global_average_kernel,
)
from opstudy.kernels.ops.pooling.loop_kernel import loop_kernel
from opstudy.kernels.ops.pooling.pooling_pass import BLOCK_SIZE, MEDIUM_NUMEL, PoolingPass
from opstudy.kernels.ops.pooling.tile_pass import MAX_1D_WINDOW, MAX_2D_WINDOW, TilePass

MAX_GLOBAL_AVERAGE_AREA = 4096
# For a window with more taps, one pass per axis is faster than a 2-D loop.
MAX_LOOP_TAPS = 25


class LoopPass(PoolingPass):
    """Any window, with one thread per element of dst."""

    def make_launch(self, src_strides: tuple[int, ...], has_argmax: bool, backward: bool) -> Launch:
        height_axis, width_axis = self.axes
        (batch, channels, *image_size), _ = self.get_dst_shape_and_strides(backward)
        dst_numel = batch * channels * math.prod(image_size)

        def get_loop_arguments(axis: PoolingAxis) -> tuple[int, ...]:
            max_covering_windows = min(cdiv(axis.span, axis.stride), axis.output_size)
            max_src_count = max_covering_windows if backward else min(axis.window, axis.size)
            return *self.get_axis_arguments(axis), axis.window, axis.stride, axis.dilation, max_src_count

        is_column_window = width_axis.window == 1 and height_axis.window > 3
        block_shape = (1, 8) if width_axis.window > 3 else (8, 1) if is_column_window else (3, 3)
        return Launch(
            loop_kernel,
            (cdiv(dst_numel, BLOCK_SIZE),),
            *(self.uniform_divisor if backward else None, dst_numel, int(self.channels_last)),
            *((*image_size, channels) if self.channels_last else (channels, *image_size)),
            *(*src_strides, *get_loop_arguments(height_axis), *get_loop_arguments(width_axis)),
            *(*block_shape, self.mode == "max", backward, BLOCK_SIZE),
        )


class GlobalAveragePass(PoolingPass):
    """An NCHW average whose window is the entire plane."""

    def __call__(self, src: Tensor, argmax: Tensor | None, backward: bool) -> Tensor:
        return super().__call__(src.contiguous(), argmax, backward)

    def make_launch(self, src_strides: tuple[int, ...], has_argmax: bool, backward: bool) -> Launch:
        plane_count, area = self.batch * self.channels, self.axes[0].size * self.axes[1].size
        if backward:
            numel, block_size = plane_count * area, 16 * BLOCK_SIZE
            return Launch(global_average_backward_kernel, (cdiv(numel, block_size),), numel, area, block_size)
        # Each thread sums eight taps, which shortens the reduction across threads.
        block_taps = cdiv(next_power_of_2(area), 8)
        block_planes = cdiv(2 * BLOCK_SIZE, block_taps)
        grid = (cdiv(plane_count, block_planes),)
        return Launch(global_average_kernel, grid, plane_count, area, block_planes, block_taps)


def is_identity(axis: PoolingAxis) -> bool:
    return (axis.window, axis.stride, axis.padding) == (1, 1, 0)


def make_identity(axis: PoolingAxis, size: int) -> PoolingAxis:
    return replace(axis, size=size, window=1, stride=1, padding=0, dilation=1)


def select_passes(
    mode: str,
    batch: int,
    channels: int,
    axes: tuple[PoolingAxis, PoolingAxis],
    channels_last: bool,
    dtype: torch.dtype,
    uses_ptx: bool,
) -> tuple[PoolingPass, ...]:
    """Return one pass for both axes, or a width pass and a height pass with a float32 intermediate."""
    height_axis, width_axis = axes
    area = height_axis.size * width_axis.size
    is_small = batch * channels * area < MEDIUM_NUMEL

    def select_single_pass(
        axes: tuple[PoolingAxis, PoolingAxis], dtypes: tuple[torch.dtype, torch.dtype]
    ) -> PoolingPass | None:
        """Return the pass for `axes`, or None if they need two."""
        fields = (mode, batch, channels, axes, channels_last, dtypes, uses_ptx)
        is_1d = any(map(is_identity, axes))
        # The tile kernel is compiled per window and stride, so small tensors use it only for common ones.
        should_specialize = not is_small or all(axis.window in (2, 3) and axis.stride <= 2 for axis in axes)
        # Wide windows share partial results only at stride 1. At other strides they compile very slowly.
        can_unroll = all(axis.dilation == 1 for axis in axes) and all(
            max(axis.window, axis.stride) <= MAX_2D_WINDOW
            or (is_1d and axis.stride == 1 and axis.window <= MAX_1D_WINDOW)
            for axis in axes
        )
        if can_unroll and should_specialize and (tile_pass := TilePass(*fields)).fits_int32_thread_index():
            return tile_pass
        tap_count = axes[0].window * axes[1].window
        return LoopPass(*fields) if tap_count <= max(MAX_LOOP_TAPS, axes[0].window, axes[1].window) else None

    is_global = all((axis.window, axis.padding, axis.dilation) == (axis.size, 0, 1) for axis in axes)
    if is_global and area <= MAX_GLOBAL_AVERAGE_AREA and mode != "max" and not channels_last and not is_small:
        return (GlobalAveragePass(mode, batch, channels, axes, channels_last, (dtype, dtype), uses_ptx),)
    if single_pass := select_single_pass(axes, (dtype, dtype)):
        return (single_pass,)
    # Width first: the other order would find the first maximum in column-major order.
    width_pass = select_single_pass(
        (make_identity(height_axis, height_axis.size), width_axis), (dtype, torch.float32)
    )
    height_pass = select_single_pass(
        (height_axis, make_identity(width_axis, width_axis.output_size)), (torch.float32, dtype)
    )
    assert width_pass and height_pass
    return width_pass, height_pass
