"""Pooling cases from the descriptions that other libraries use: an output size, or a tensor's strides."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from opstudy.core.case import format_value
from opstudy.core.fields import as_tuple
from opstudy.importers.call import NOT_DENSE, Call, Changes, UnsupportedCallError, get_dense_layout, make_call

ONE_DIMENSION = "1-D pooling is recorded as 2-D with a height of 1"
THREE_DIMENSIONS = "opstudy has no 3-D pooling"


def make_call_for_output_size(dtype: str, output_size: Sequence[int], **fields: Any) -> Call:
    """Choose the `ceil_mode` that gives `output_size`. A case has the same padding at both ends."""
    for ceil_mode in (False, True):
        try:
            call = make_call("pooling", dtype, ceil_mode=ceil_mode, **fields)
        except UnsupportedCallError:
            # A window that is larger than the padded input can be valid with ceil_mode.
            if ceil_mode:
                raise
            continue
        if call.case.out_shape[2:] != tuple(output_size):  # type: ignore[attr-defined]
            continue
        if ceil_mode and fields["mode"] == "avg_inclusive":
            raise UnsupportedCallError("the divisor counts extra padding at the end, unlike with ceil_mode")
        return call
    size_text = format_value(tuple(output_size))
    raise UnsupportedCallError(f"an output of {size_text} needs different padding at the two ends")


def make_call_for_tensor(
    mode: str, rank: int, x: Tensor, window: Any, arguments: Mapping[str, Any], changes: Changes | None = None
) -> Call:
    """Describe pooling over the last `rank` axes of `x`. `arguments` have PyTorch's names and defaults."""
    if rank == 3:
        raise UnsupportedCallError(THREE_DIMENSIONS)
    if arguments.get("divisor_override"):
        raise UnsupportedCallError("the pooling family has no divisor_override")
    if mode == "avg" and arguments.get("count_include_pad", True):
        mode = "avg_inclusive"
    fields = {name: arguments[name] for name in ("padding", "dilation", "ceil_mode") if name in arguments}
    fields |= {"mode": mode, "window": window, "stride": arguments.get("stride") or window}
    x = x if x.dim() == rank + 2 else x.unsqueeze(0)
    if rank == 1:
        x = x.unsqueeze(2)
        for name, height in {"window": 1, "stride": 1, "padding": 0, "dilation": 1}.items():
            fields[name] = (height, *as_tuple(fields.get(name, height)))
    layout = get_dense_layout(x.shape, x.stride())
    changes = {**(changes or {}), ONE_DIMENSION: rank == 1, NOT_DENSE: not layout}
    return make_call("pooling", x.dtype, changes, shape=x.shape, layout=layout or "nchw", **fields)


def get_adaptive_window(input_size: int, output_size: int) -> tuple[int, int]:
    """Return the window and stride that are equivalent to adaptive pooling along one axis."""
    indices = range(output_size)
    spans = [(i * input_size // output_size, -(-(i + 1) * input_size // output_size)) for i in indices]
    window = spans[0][1] if spans else 0
    stride = spans[1][0] if output_size > 1 else window
    if not stride or spans != [(i * stride, i * stride + window) for i in indices]:
        raise UnsupportedCallError(
            f"adaptive pooling from {input_size} to {output_size} has no fixed window and stride"
        )
    return window, stride
