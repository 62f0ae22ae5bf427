"""Readers for the public functions of opstudy.kernels.

These functions do not dispatch to a TorchFunctionMode, but the torch calls inside them do. The tracer
therefore finds them on the call stack, and each reader takes the local variables of the function's frame.
"""

import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor

from opstudy.importers.call import NOT_DENSE, Call, UnsupportedCallError, get_dense_layout, make_call
from opstudy.importers.pooling import make_call_for_tensor


def list_kernel_frames() -> list[FrameType]:
    """Return the frames of the current stack that belong to opstudy.kernels, outermost first."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())][::-1]
    return [frame for frame in frames if frame.f_globals.get("__name__", "").startswith("opstudy.kernels.")]


def read_pool(mode: str, /, x: Tensor, window: Any, **arguments: Any) -> list[Call]:
    return [make_call_for_tensor(mode, 2, x, window, arguments)]


def read_lstm(x: Tensor, h0: Tensor, w_ih: Tensor | None, bias: Tensor | None, **_: Any) -> list[Call]:
    sizes = dict(zip(("steps", "batch", "input_size"), x.shape, strict=True), hidden=h0.shape[1])
    input_mode = "skip" if w_ih is None else "linear"
    return [make_call("lstm", x.dtype, {}, **sizes, bias=bias is not None, input_mode=input_mode)]


def read_rnn_cell(
    x: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor, activation: str, **_: Any
) -> list[Call]:
    sizes = dict(zip(("batch", "input_size", "hidden", "state_size"), (*x.shape, *w_hh.shape), strict=True))
    bias = "row" if b_ih.dim() == b_hh.dim() == 1 else "batch"
    changes = {"a bias of shape [H] is recorded as [B, H]": b_ih.dim() != b_hh.dim()}
    return [make_call("rnn_cell", x.dtype, changes, **sizes, activation=activation, bias=bias)]


def get_shape_and_layout(tensor: Tensor, layout: str, channels: int | None) -> tuple[list[int], str | None]:
    """Return the logical shape, and the layout: `layout` if it is blocked, else the one that strides give."""
    if layout in ("nchw", "nhwc"):
        return list(tensor.shape), get_dense_layout(tensor.shape, tensor.stride())
    batch, block_count, height, width, block_size = tensor.shape
    return [batch, block_count * block_size if channels is None else channels, height, width], layout


def read_concat(
    sources: Sequence[Tensor], axis: int, layouts: Any, out_layout: str | None, channels: Any, **_: Any
) -> list[Call]:
    if not isinstance(sources, Sequence):
        raise UnsupportedCallError("reading an iterator of sources would consume it; pass a list")
    layouts = [layouts] * len(sources) if isinstance(layouts, str) else layouts
    shapes_and_layouts = map(get_shape_and_layout, sources, layouts, channels or [None] * len(sources))
    shapes, actual_layouts = zip(*shapes_and_layouts, strict=True)
    fields: dict[str, Any] = {
        "shapes": shapes,
        "axis": axis % len(shapes[0]),
        "out_layout": out_layout or layouts[0],
    }
    changes = {NOT_DENSE: None in actual_layouts}
    layouts = [layout or "nchw" for layout in actual_layouts]
    return [make_call("concat", sources[0].dtype, changes, **fields, layouts=layouts)]


def read_split(
    y: Tensor, sizes: Sequence[int], axis: int, layout: str, out_layouts: Any, channels: Any, **_: Any
) -> list[Call]:
    if not isinstance(sizes, Sequence):
        raise UnsupportedCallError("reading an iterator of sizes would consume it; pass a list")
    shape, actual_layout = get_shape_and_layout(y, layout, channels)
    axis %= len(shape)
    shapes = [[*shape[:axis], size, *shape[axis + 1 :]] for size in sizes]
    layouts: dict[str, Any] = {"layouts": out_layouts or layout, "out_layout": actual_layout or "nchw"}
    changes = {"recorded as a concat case, whose split phase it is": True, NOT_DENSE: not actual_layout}
    return [make_call("concat", y.dtype, changes, shapes=shapes, axis=axis, **layouts)]


READERS: dict[str, Callable[..., list[Call]]] = {
    "max_pool2d": partial(read_pool, "max"),
    "avg_pool2d": partial(read_pool, "avg"),
    "lstm": read_lstm,
    "rnn_cell": read_rnn_cell,
    "concat": read_concat,
    "split": read_split,
}


def read_kernel_call(name: str, variables: Mapping[str, Any]) -> list[Call]:
    if name not in READERS:
        raise UnsupportedCallError(f"only calls to {', '.join(READERS)} are recorded")
    return READERS[name](**variables)
