"""Max and average pooling as differentiable functions."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from opstudy.kernels.autograd import first_order_backward, resolve_operands
from opstudy.kernels.hardware import has_hopper_ptx
from opstudy.kernels.ops.pooling.axis import PoolingAxis
from opstudy.kernels.ops.pooling.dispatch import select_passes
from opstudy.kernels.ops.pooling.pooling_pass import PoolingPass

Size = int | Sequence[int]
# The kernels compute positions along an axis in 32 bits.
MAX_AXIS_SIZE = 2**30


def max_pool2d(
    x: Tensor,
    window: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Return the maximum of each window of `x`.

    A window that contains a NaN gives NaN, and one that contains only padding gives −∞. The gradient is
    deterministic. It goes to the first maximum in row-major order, or to the last NaN.

    Args:
        x: An [N, C, H, W] tensor of float32, float16 or bfloat16, with any strides.
        window: The window's size. Like the next three parameters, an integer or a (height, width) pair.
        stride: The distance between windows. Defaults to `window`.
        padding: The padding on each side of `x`.
        dilation: The distance between the elements of a window.
        ceil_mode: Whether to round the output size up instead of down.

    Returns:
        A new [N, C, H_out, W_out] tensor, which is channels_last if `x` is.

    Raises:
        ValueError: An argument is invalid, or the window is larger than the padded input.
        NotImplementedError: `x` has a forward-mode tangent. Differentiating the gradient raises it too.
    """
    return run_pooling(x, "max", ceil_mode, window, stride, padding, dilation)


def avg_pool2d(
    x: Tensor,
    window: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    dilation: Size = 1,
) -> Tensor:
    """Return the average of each window of `x`, accumulated in float32.

    The divisor includes `padding` if `count_include_pad` is true, but never the positions beyond it that
    `ceil_mode` adds. A window that contains only padding gives 0. The gradient is deterministic.

    `x`, `window`, `stride`, `padding`, `ceil_mode`, `dilation`, the result and the exceptions are as in
    `max_pool2d`.
    """
    mode = "avg_inclusive" if count_include_pad else "avg"
    return run_pooling(x, mode, ceil_mode, window, stride, padding, dilation)


def parse_pair(name: str, size: Size, min_value: int) -> tuple[int, ...]:
    sizes = tuple(size) if isinstance(size, tuple | list) else (size, size)
    match sizes:
        case (int(height), int(width)) if height >= min_value and width >= min_value:
            return height, width
    raise ValueError(f"{name} must be an integer of at least {min_value}, or a pair of them, not {size!r}")


def parse_window_parameters(
    window: Size, stride: Size | None, padding: Size, dilation: Size
) -> tuple[tuple[int, ...], ...]:
    """Return each parameter as a validated (height, width) pair."""
    window = parse_pair("window", window, 1)
    stride = window if stride is None else parse_pair("stride", stride, 1)
    return window, stride, parse_pair("padding", padding, 0), parse_pair("dilation", dilation, 1)


def run_pooling(x: Tensor, mode: str, ceil_mode: bool, *window_parameters: Any) -> Tensor:
    """Pool `x`. Validation costs as much as a launch, so it is done in the cached `plan_passes`."""
    (x,) = resolve_operands(x)
    cache_key = (x.shape, x.stride(), x.dtype, x.device, mode, bool(ceil_mode))
    try:
        passes = plan_passes(*cache_key, *window_parameters)
    except TypeError:  # A parameter is a list, which is not hashable.
        passes = plan_passes(*cache_key, *parse_window_parameters(*window_parameters))
    if x.requires_grad and torch.is_grad_enabled():
        return PoolingFunction.apply(x, passes)
    for pooling_pass in passes:
        x = pooling_pass(x, None, backward=False)
    return x


@lru_cache(maxsize=1024, typed=True)
def plan_passes(
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    mode: str,
    ceil_mode: bool,
    *window_parameters: Any,
) -> tuple[PoolingPass, ...]:
    """Validate a call and return its passes, in forward order."""
    if len(shape) != 4:
        raise ValueError(f"x must have four dimensions, [N, C, H, W], not {len(shape)}")
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"x must be float32, float16 or bfloat16, not {dtype}")
    if 0 in shape[1:]:
        raise ValueError(f"x has shape {tuple(shape)}, but only its first dimension may be empty")
    pairs = parse_window_parameters(*window_parameters)
    height_axis, width_axis = (
        PoolingAxis(size, window, stride, padding, dilation if window > 1 else 1, ceil_mode)
        for size, window, stride, padding, dilation in zip(shape[2:], *pairs, strict=True)
    )
    for name, axis in (("height", height_axis), ("width", width_axis)):
        if axis.padded_size + axis.stride > MAX_AXIS_SIZE:
            raise ValueError(
                f"padded {name} {axis.padded_size:,} plus stride {axis.stride:,} "
                f"must not exceed {MAX_AXIS_SIZE:,}"
            )
        if axis.output_size < 1:
            raise ValueError(
                f"the window spans {axis.span} positions, but the padded {name} is {axis.padded_size}; "
                "reduce window or increase padding"
            )
    x = torch.empty_strided(shape, strides, device="meta")
    channels_last = not x.is_contiguous() and (
        x.is_contiguous(memory_format=torch.channels_last) or strides[1] < strides[3]
    )
    return select_passes(
        mode, shape[0], shape[1], (height_axis, width_axis), channels_last, dtype, has_hopper_ptx(device)
    )


class PoolingFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, passes: tuple[PoolingPass, ...]) -> Tensor:
        argmaxes = [pooling_pass.allocate_argmax(x) for pooling_pass in passes]
        for pooling_pass, argmax in zip(passes, argmaxes, strict=True):
            x = pooling_pass(x, argmax, backward=False)
        ctx.passes = passes
        ctx.save_for_backward(*argmaxes)
        return x

    @staticmethod
    @first_order_backward
    def backward(ctx: Any, argmaxes: tuple[Tensor, ...], gradient: Tensor) -> tuple[Tensor, None]:
        for pooling_pass, argmax in zip(ctx.passes[::-1], argmaxes[::-1], strict=True):
            gradient = pooling_pass(gradient, argmax, backward=True)
        return gradient, None
