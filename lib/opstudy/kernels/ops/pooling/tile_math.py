"""Forward and backward pooling of a tile in registers, one axis at a time.

AXIS, H and W are `AxisConstants`. An argmax is encoded as `tap_w * next_power_of_2(H.window) + tap_h`.
TAP_STRIDE is the factor of AXIS's tap in that sum.
"""

import triton
import triton.language as tl

from opstudy.kernels.ops.pooling import ptx
from opstudy.kernels.ops.pooling.window import accumulate_tap, compute_axis_divisor, is_in_range


@triton.jit
def combine_items(earlier: tl.tuple, later: tl.tuple, IS_MAX: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    """Reduce two (value, argmax) items to one. For a 16-bit DTYPE, each holds two rows, packed."""
    return (
        accumulate_tap(*earlier, *later, IS_MAX)
        if DTYPE.is_fp32()
        else ptx.accumulate_packed_max(*earlier, *later, DTYPE)
    )


@triton.jit
def pool_row(
    values: tl.tuple, argmaxes: tl.tuple, start: tl.tensor,
    TAP_STRIDE: tl.constexpr, AXIS: tl.constexpr, IS_MAX: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return the result and the argmax of each window of a row that begins at input position `start`."""
    items: tl.tuple = ()
    for src_index in tl.static_range(AXIS.src_size):
        # Leading padding ties with a value of −∞, so it takes the index of the first position in the input.
        position = tl.maximum(-start, src_index) if src_index < AXIS.masked_count else src_index
        items += ((values[src_index], argmaxes[src_index] + position * TAP_STRIDE),)
    results: tl.tuple = ()
    result_argmaxes: tl.tuple = ()
    # The van Herk algorithm, for stride 1: each window of a group combines a suffix of the group's first
    # window with a prefix of the positions after it.
    GROUP_SIZE: tl.constexpr = AXIS.window - 1 if AXIS.stride == 1 and AXIS.window > 1 else 1
    for first in tl.static_range(0, AXIS.dst_size * AXIS.stride, GROUP_SIZE * AXIS.stride):
        suffixes: tl.tuple = (items[first + AXIS.window - 1],)
        for tap in tl.static_range(AXIS.window - 2, -1, -1):
            suffixes = (combine_items(items[first + tap], suffixes[0], IS_MAX, DTYPE),) + suffixes  # noqa: RUF005
        prefix = suffixes[AXIS.window - 1]
        for shift in tl.static_range(min(GROUP_SIZE, AXIS.dst_size - first // AXIS.stride)):
            last_item = items[first + shift + AXIS.window - 1]
            prefix = combine_items(prefix, last_item, IS_MAX, DTYPE) if shift > 1 else last_item
            result, argmax = (
                combine_items(suffixes[shift], prefix, IS_MAX, DTYPE) if shift > 0 else suffixes[0]
            )
            results += (result,)
            result_argmaxes += (argmax - (first + shift) * TAP_STRIDE,)
    return results, result_argmaxes


@triton.jit
def gather_row_gradient(
    values: tl.tuple, argmaxes: tl.tuple, first_tap: tl.tensor,
    TAP_STRIDE: tl.constexpr, AXIS: tl.constexpr, IS_MAX: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return, for each dst position, the sum over the windows that cover it and the other axis's argmax.

    `first_tap` is the tap index of the first dst position in the first window. Horizontally adjacent windows
    whose maxima are in the same column also have them in the same row, so they share one remaining argmax.
    An unsigned minimum finds it, because a select would need more predicate registers than a thread has.
    """
    totals: tl.tuple = ()
    remainders: tl.tuple = ()
    for dst_index in tl.static_range(AXIS.dst_size):
        total, min_remainder = tl.zeros_like(values[0]), tl.zeros_like(argmaxes[0])
        for src_index in tl.static_range((AXIS.max_first_tap + dst_index) // AXIS.stride + 1):
            if AXIS.min_first_tap + dst_index - src_index * AXIS.stride < AXIS.window:
                base_tap = AXIS.min_first_tap if AXIS.min_first_tap == AXIS.max_first_tap else first_tap
                tap = base_tap + (dst_index - src_index * AXIS.stride)
                is_covered = is_in_range(tap, AXIS.window)
                # An argmax is one byte, so a window that does not cover the position never matches 256.
                tap = tl.where(is_covered, tap, 256).to(tl.uint32)
                mask = argmaxes[src_index] // TAP_STRIDE == tap if IS_MAX else is_covered
                remainder = argmaxes[src_index] - tap * TAP_STRIDE
                # The first window initializes the sum, and later ones add to it.
                if (
                    src_index == 0
                    or AXIS.min_first_tap + dst_index - (src_index - 1) * AXIS.stride >= AXIS.window
                ):
                    total, min_remainder = tl.where(mask, values[src_index], total), remainder
                else:
                    total = tl.where(mask, total + values[src_index], total)
                    min_remainder = tl.minimum(min_remainder, remainder)
        totals += (total,)
        remainders += (min_remainder,)
    return totals, remainders


@triton.jit
def pack_rows(low_row: tl.tuple, high_row: tl.tuple) -> tl.tuple:
    """Pack two rows of 16-bit values into one row of 32-bit words."""
    words: tl.tuple = ()
    for index in tl.static_range(len(low_row)):
        low, high = low_row[index].to(tl.int16, bitcast=True), high_row[index].to(tl.int16, bitcast=True)
        words += (ptx.pack_halves(low, high),)
    return words


@triton.jit
def unpack_rows(words: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    low_row: tl.tuple = ()
    high_row: tl.tuple = ()
    for index in tl.static_range(len(words)):
        low, high = ptx.unpack_halves(words[index])
        low_row += (low.to(DTYPE, bitcast=True),)
        high_row += (high.to(DTYPE, bitcast=True),)
    return low_row, high_row


@triton.jit
def transpose_tile(tile: tl.tuple, ROW_COUNT: tl.constexpr, COLUMN_COUNT: tl.constexpr) -> tl.tuple:
    """The counts are arguments because Triton specializes a function only on its flattened tuples."""
    columns: tl.tuple = ()
    for column in tl.static_range(COLUMN_COUNT):
        column_values: tl.tuple = ()
        for row in tl.static_range(ROW_COUNT):
            column_values += (tile[row][column],)
        columns += (column_values,)
    return columns


@triton.jit
def reduce_and_transpose(
    tile: tl.tuple, argmaxes: tl.tuple, start: tl.tensor,
    TAP_STRIDE: tl.constexpr, AXIS: tl.constexpr, IS_MAX: tl.constexpr, BACKWARD: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Pool each row, or gather its gradient, and transpose, so that a second call handles the other axis.

    A 16-bit tile is pooled two rows at a time, packed into 32-bit words.
    """
    DTYPE: tl.constexpr = tile[0][0].dtype
    result_rows: tl.tuple = ()
    argmax_rows: tl.tuple = ()
    for row in tl.static_range(0, len(tile), 1 if DTYPE.is_fp32() else 2):
        if DTYPE.is_fp32():
            if BACKWARD:
                result, argmax = gather_row_gradient(
                    tile[row], argmaxes[row], start, TAP_STRIDE, AXIS, IS_MAX
                )
            else:
                result, argmax = pool_row(tile[row], argmaxes[row], start, TAP_STRIDE, AXIS, IS_MAX, DTYPE)
            result_rows += (result,)
            argmax_rows += (argmax,)
        else:
            values = pack_rows(tile[row], tile[min(row + 1, len(tile) - 1)])
            indices = pack_rows(argmaxes[row], argmaxes[min(row + 1, len(tile) - 1)])
            # The factor 0x10001 adds the tap index to both halves of a word.
            result, argmax = pool_row(values, indices, start, TAP_STRIDE * 0x10001, AXIS, IS_MAX, DTYPE)
            result_rows += unpack_rows(result, DTYPE)
            argmax_rows += unpack_rows(argmax, tl.int16)
    return (
        transpose_tile(result_rows, len(tile), AXIS.dst_size),
        transpose_tile(argmax_rows, len(tile), AXIS.dst_size),
    )


@triton.jit
def make_zero_tile(tile: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    """Return zeros of DTYPE in the shape of `tile`."""
    row_values: tl.tuple = ()
    for _ in tl.static_range(len(tile[0])):
        row_values += (tl.zeros(tile[0][0].shape, DTYPE),)
    rows: tl.tuple = ()
    for _ in tl.static_range(len(tile)):
        rows += (row_values,)
    return rows


@triton.jit
def compute_divisors(
    first_window: tl.tensor, bounds: tl.tuple, WINDOW_COUNT: tl.constexpr, AXIS: tl.constexpr
) -> tl.tuple:
    """Return the divisors along AXIS of WINDOW_COUNT consecutive windows."""
    size, padding, counted_padding = bounds
    divisors: tl.tuple = ()
    for index in tl.static_range(WINDOW_COUNT):
        if index < AXIS.clipped_count or index >= WINDOW_COUNT - AXIS.clipped_count:
            start = (first_window + index) * AXIS.stride - padding
            divisors += (compute_axis_divisor(start, size, counted_padding, AXIS.window, 1),)
        else:
            divisors += (tl.full(first_window.shape, AXIS.window, tl.float32),)
    return divisors


@triton.jit
def apply_divisors(
    tile: tl.tuple, origin: tl.tuple, bounds_h: tl.tuple, bounds_w: tl.tuple,
    H: tl.constexpr, W: tl.constexpr, IS_FLOAT32: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Divide a tile of y or dy, which starts at output position `origin`, by its windows' divisors."""
    divisors_h = compute_divisors(origin[0], bounds_h, len(tile), H)
    divisors_w = compute_divisors(origin[1], bounds_w, len(tile[0]), W)
    rows: tl.tuple = ()
    for row in tl.static_range(len(divisors_h)):
        row_values: tl.tuple = ()
        for column in tl.static_range(len(divisors_w)):
            value, divisor = tile[row][column], divisors_h[row] * divisors_w[column]
            if IS_FLOAT32 and (H.window == 1 or W.window == 1):
                # The other axis's pass divides too, and two rounded reciprocals would bias the result.
                row_values += (tl.div_rn(value, divisor),)
            else:
                # Many windows share each axis's reciprocal.
                reciprocal = (1.0 / divisors_h[row]) * (1.0 / divisors_w[column])
                if IS_FLOAT32:
                    # One Newton step removes the bias of the two roundings.
                    reciprocal = tl.fma(tl.fma(-divisor, reciprocal, 1.0), reciprocal, reciprocal)
                row_values += (value * reciprocal,)
        rows += (row_values,)
    return rows
