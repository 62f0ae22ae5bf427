"""The general pooling kernel. Window, stride and dilation are run-time values, so it is rarely recompiled.

An `axis` argument is the tuple (size, output size, padding, counted padding, window, stride, dilation).
An argmax is the tap's row-major index in its window.
"""

import triton
import triton.language as tl

from opstudy.kernels.ops.pooling.window import (
    accumulate_tap,
    compute_axis_divisor,
    count_taps_before,
    specialize_only,
)


@triton.jit
def find_valid_taps(output_index: tl.tensor, axis: tl.tuple) -> tl.tuple:
    """Of a window's taps inside the input, return the first one's position and tap index, and their count."""
    size, _, padding, _, window, stride, dilation = axis
    start = output_index * stride - padding
    first_tap = count_taps_before(-start, window, dilation)
    first_position = start + first_tap * dilation
    return first_position, first_tap, count_taps_before(size - start, window, dilation) - first_tap


@triton.jit
def find_covering_windows(position: tl.tensor, axis: tl.tuple) -> tl.tuple:
    """Of the windows that span `position`, return the last, the offset of `position` in it, and the count."""
    _, output_size, padding, _, window, stride, dilation = axis
    last = tl.minimum((position + padding) // stride, output_size - 1)
    offset = position + padding - last * stride
    return last, offset, tl.minimum(tl.cdiv((window - 1) * dilation + 1 - offset, stride), last + 1)


@triton.jit
def compute_divisor(output_index: tl.tensor, axis: tl.tuple) -> tl.tensor:
    size, _, padding, counted_padding, window, stride, dilation = axis
    return compute_axis_divisor(output_index * stride - padding, size, counted_padding, window, dilation)


@triton.jit
def load_block(
    ptrs: tl.tensor, strides: tl.tuple, origin: tl.tuple, counts: tl.tuple,
    OTHER: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_W: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return BLOCK_H × BLOCK_W values from `origin` on, in row-major order, with OTHER beyond `counts`.

    All loads are issued before any value is used, so their latencies overlap.
    """
    ptrs += origin[0] * strides[0] + origin[1] * strides[1]
    values: tl.tuple = ()
    for row in tl.static_range(BLOCK_H):
        element_ptrs = ptrs
        for column in tl.static_range(BLOCK_W):
            mask = (row < counts[0] - origin[0]) & (column < counts[1] - origin[1])
            values += (tl.load(element_ptrs, mask, OTHER),)
            element_ptrs += strides[1]
        ptrs += strides[0]
    return values


@specialize_only(("dilation_h", "dilation_w"))
def loop_kernel(
    src_ptr: tl.tensor, dst_ptr: tl.tensor, argmax_ptr: tl.tensor, divisor: tl.tensor, dst_numel: tl.tensor,
    channels_last: tl.tensor, size1: tl.tensor, size2: tl.tensor, size3: tl.tensor,
    src_stride_n: tl.tensor, src_stride_c: tl.tensor, src_stride_h: tl.tensor, src_stride_w: tl.tensor,
    height: tl.tensor, out_height: tl.tensor, padding_h: tl.tensor, counted_padding_h: tl.tensor,
    window_h: tl.tensor, stride_h: tl.tensor, dilation_h: tl.tensor, max_src_rows: tl.tensor,
    width: tl.tensor, out_width: tl.tensor, padding_w: tl.tensor, counted_padding_w: tl.tensor,
    window_w: tl.tensor, stride_w: tl.tensor, dilation_w: tl.tensor, max_src_columns: tl.tensor,
    BLOCK_H: tl.constexpr, BLOCK_W: tl.constexpr, IS_MAX: tl.constexpr, BACKWARD: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one element of the contiguous dst per thread. `size1` to `size3` are in dst's memory order.

    A thread reads up to `max_src_rows` × `max_src_columns` elements of src, in blocks of BLOCK_H × BLOCK_W.
    To visit taps in row-major order, a block must have one row or be as wide as the window. `divisor` is None
    unless this is the backward pass of an average whose windows all have the same divisor.
    """
    axis_h = (height, out_height, padding_h, counted_padding_h, window_h, stride_h, dilation_h)
    axis_w = (width, out_width, padding_w, counted_padding_w, window_w, stride_w, dilation_w)
    offsets = tl.program_id(0).to(dst_numel.dtype) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    # Threads beyond the end repeat the last element's loads.
    element = tl.minimum(offsets, dst_numel - 1)
    quotient2 = element // size3
    quotient1 = quotient2 // size2
    image, index1, index2, index3 = quotient1 // size1, quotient1 % size1, quotient2 % size2, element % size3
    channel = tl.where(channels_last != 0, index3, index1).to(tl.int64)
    row = tl.where(channels_last != 0, index1, index2).to(tl.int32)
    column = tl.where(channels_last != 0, index2, index3).to(tl.int32)
    src_stride_h, src_stride_w = src_stride_h.to(tl.int64), src_stride_w.to(tl.int64)
    src_ptr += image.to(tl.int64) * src_stride_n + channel * src_stride_c
    if BACKWARD:
        # Gather from the windows that cover this element, from the last one back to the first.
        last_h, last_offset_h, row_count = find_covering_windows(row, axis_h)
        last_w, last_offset_w, column_count = find_covering_windows(column, axis_w)
        src_ptr += last_h * src_stride_h + last_w * src_stride_w
        if IS_MAX:
            pixel_stride = tl.where(channels_last != 0, size3, 1).to(tl.int64)
            plane = tl.where(channels_last != 0, image, quotient1).to(tl.int64)
            argmax_ptr += ((plane * out_height + last_h) * out_width + last_w) * pixel_stride
            argmax_ptr += tl.where(channels_last != 0, channel, 0)
        accumulator = tl.zeros((BLOCK_SIZE,), tl.float32)
        for start_h in range(0, max_src_rows, BLOCK_H):
            for start_w in range(0, max_src_columns, BLOCK_W):
                block = ((start_h, start_w), (row_count, column_count))
                values = load_block(src_ptr, (-src_stride_h, -src_stride_w), *block, 0.0, BLOCK_H, BLOCK_W)
                if IS_MAX:
                    argmax_strides = (-pixel_stride * out_width, -pixel_stride)
                    argmaxes = load_block(argmax_ptr, argmax_strides, *block, 0, BLOCK_H, BLOCK_W)
                for index in tl.static_range(BLOCK_H * BLOCK_W):
                    value = values[index].to(tl.float32)
                    shift_h, shift_w = start_h + index // BLOCK_W, start_w + index % BLOCK_W
                    offset_h = last_offset_h + shift_h * stride_h
                    offset_w = last_offset_w + shift_w * stride_w
                    mask = (offset_h % dilation_h == 0) & (offset_w % dilation_w == 0)
                    if IS_MAX:
                        tap = offset_h // dilation_h * window_w + offset_w // dilation_w
                        mask &= argmaxes[index].to(tl.int32) == tap
                    elif divisor is None:
                        divisor_h = compute_divisor(last_h - shift_h, axis_h)
                        value = tl.div_rn(value, divisor_h * compute_divisor(last_w - shift_w, axis_w))
                    accumulator += tl.where(mask, value, 0.0)
        if divisor is not None:
            accumulator = tl.div_rn(accumulator, divisor)
    else:
        top, first_tap_h, row_count = find_valid_taps(row, axis_h)
        left, first_tap_w, column_count = find_valid_taps(column, axis_w)
        src_ptr += top * src_stride_h + left * src_stride_w
        tap_strides = (src_stride_h * dilation_h, src_stride_w * dilation_w)
        IDENTITY: tl.constexpr = float("-inf") if IS_MAX else 0.0
        accumulator, argmax = tl.full((BLOCK_SIZE,), IDENTITY, tl.float32), tl.zeros((BLOCK_SIZE,), tl.int32)
        for start_h in range(0, max_src_rows, BLOCK_H):
            for start_w in range(0, max_src_columns, BLOCK_W):
                block = ((start_h, start_w), (row_count, column_count))
                values = load_block(src_ptr, tap_strides, *block, IDENTITY, BLOCK_H, BLOCK_W)
                for index in tl.static_range(BLOCK_H * BLOCK_W):
                    tap = (start_h + index // BLOCK_W) * window_w + start_w + index % BLOCK_W
                    value = values[index].to(tl.float32)
                    accumulator, argmax = accumulate_tap(accumulator, argmax, value, tap, IS_MAX)
        if argmax_ptr is not None:
            tl.store(argmax_ptr + offsets, argmax + first_tap_h * window_w + first_tap_w, offsets < dst_numel)
        if not IS_MAX:
            # Multiplying by a rounded reciprocal in each of two passes would bias float32 results.
            window_divisor = compute_divisor(row, axis_h) * compute_divisor(column, axis_w)
            accumulator = tl.div_rn(accumulator, window_divisor)
    tl.store(dst_ptr + offsets, accumulator, offsets < dst_numel)
