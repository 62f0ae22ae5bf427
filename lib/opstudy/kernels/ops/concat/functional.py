"""Concat and split as differentiable functions. Each is the gradient of the other."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from opstudy.kernels.autograd import resolve_gradients, resolve_operands
from opstudy.kernels.ops.concat.geometry import make_concat_geometry, make_split_geometry
from opstudy.kernels.ops.concat.layouts import Shape, get_logical_shape
from opstudy.kernels.ops.concat.plan import ConcatPlan

ShapeDtypeDevice = tuple[Shape, torch.dtype, torch.device]


@lru_cache(maxsize=1024)
def plan_concat(
    source_metas: tuple[ShapeDtypeDevice, ...],
    axis: int,
    layouts: str | tuple[str, ...],
    out_layout: str | None,
    channels: tuple[int, ...] | None,
) -> ConcatPlan:
    if not source_metas:
        raise ValueError("concat needs at least one source")
    shapes, dtypes, devices = zip(*source_metas, strict=True)
    if len(set(dtypes)) > 1 or len(set(devices)) > 1:
        actual = sorted({f"{dtype} on {device}" for _, dtype, device in source_metas})
        raise ValueError(f"sources must have one dtype and device; got {' and '.join(actual)}")
    layouts = (layouts,) * len(shapes) if isinstance(layouts, str) else layouts
    channel_counts = (None,) * len(shapes) if channels is None else channels
    if not len(layouts) == len(channel_counts) == len(shapes):
        raise ValueError(f"layouts and channels need an entry for each of the {len(shapes)} sources")
    logical_shapes = list(map(get_logical_shape, shapes, layouts, channel_counts))
    geometry = make_concat_geometry(logical_shapes, axis, layouts, out_layout or layouts[0])
    return ConcatPlan(geometry, dtypes[0], devices[0])


@lru_cache(maxsize=1024)
def plan_split(
    y_meta: ShapeDtypeDevice,
    sizes: tuple[int, ...],
    axis: int,
    layout: str,
    out_layouts: str | tuple[str, ...],
    channels: int | None,
) -> ConcatPlan:
    shape, dtype, device = y_meta
    logical_shape = get_logical_shape(shape, layout, channels)
    out_layouts = (out_layouts,) if isinstance(out_layouts, str) else out_layouts
    return ConcatPlan(make_split_geometry(logical_shape, sizes, axis, layout, out_layouts), dtype, device)


class ConcatFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: ConcatPlan, *parts: Tensor) -> Tensor:
        ctx.plan = plan
        return plan.run_concat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *SplitFunction.apply(ctx.plan, *resolve_gradients(gradient))


class SplitFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: ConcatPlan, concatenated: Tensor) -> tuple[Tensor, ...]:
        ctx.plan = plan
        return plan.run_split(concatenated)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        return None, ConcatFunction.apply(ctx.plan, *resolve_gradients(*gradients))


def concat(
    sources: Iterable[Tensor],
    axis: int = 0,
    *,
    layouts: str | Iterable[str] = "nchw",
    out_layout: str | None = None,
    channels: Iterable[int] | None = None,
) -> Tensor:
    """Concatenate `sources` along `axis` in one launch, preserving every bit.

    Args:
        sources: Tensors of one real dtype and one device, with any strides.
        axis: The axis to concatenate along. For a blocked layout, it indexes [N, C, H, W].
        layouts: One layout for all sources, or one per source: "nchw" (row-major, of any rank), "nhwc",
            "nChw8c" or "nChw16c". The last two are blocked, with shape [N, ⌈C/b⌉, H, W, b] for b = 8 or 16.
        out_layout: The result's layout. Defaults to that of the first source.
        channels: The C of each source. It is needed only if a blocked source has padding channels.

    Returns:
        A new tensor that is contiguous in `out_layout`, and differentiable to any order.

    Raises:
        ValueError: An argument is invalid, or the sources' shapes, dtypes or devices do not match.
        NotImplementedError: A source has a forward-mode tangent.
    """
    sources = resolve_operands(*sources)
    source_metas = tuple([(source.shape, source.dtype, source.device) for source in sources])
    layouts = layouts if isinstance(layouts, str) else tuple(layouts)
    plan = plan_concat(source_metas, axis, layouts, out_layout, None if channels is None else tuple(channels))
    if torch.is_grad_enabled() and any(source.requires_grad for source in sources):
        return ConcatFunction.apply(plan, *sources)
    return plan.run_concat(sources)


def split(
    y: Tensor,
    sizes: Iterable[int],
    axis: int = 0,
    *,
    layout: str = "nchw",
    out_layouts: str | Iterable[str] | None = None,
    channels: int | None = None,
) -> tuple[Tensor, ...]:
    """Invert `concat`: copy consecutive parts of `y` into new tensors, in one launch.

    Args:
        y: A tensor of a real dtype, with any strides.
        sizes: The size of each part along `axis`.
        axis: The axis to split. For a blocked layout, it indexes [N, C, H, W].
        layout: The layout of `y`. `concat` lists the choices.
        out_layouts: One layout for all parts, or one per part. Defaults to `layout`.
        channels: The C of `y`. It is needed only if `y` is blocked and has padding channels.

    Returns:
        The parts, each contiguous in its layout, and differentiable to any order.

    Raises:
        ValueError: An argument is invalid, or `sizes` do not add up to the size of `axis`.
        NotImplementedError: `y` has a forward-mode tangent.
    """
    (y,) = resolve_operands(y)
    out_layouts = layout if out_layouts is None else out_layouts
    out_layouts = out_layouts if isinstance(out_layouts, str) else tuple(out_layouts)
    plan = plan_split((y.shape, y.dtype, y.device), tuple(sizes), axis, layout, out_layouts, channels)
    return SplitFunction.apply(plan, y) if y.requires_grad and torch.is_grad_enabled() else plan.run_split(y)
