"""Readers that convert calls of PyTorch's functions to cases.

A reader takes the function's result, then its arguments under PyTorch's parameter names.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opstudy.importers.call import (
    NO_FAMILY,
    NOT_DENSE,
    Call,
    UnsupportedCallError,
    get_dense_layout,
    make_call,
)
from opstudy.importers.pooling import THREE_DIMENSIONS, get_adaptive_window, make_call_for_tensor
from opstudy.importers.recurrent import BATCH_FIRST, DROPOUT, PROJECTION, RAGGED, make_layer_calls

Reader = Callable[..., list[Call]]
# Ops without a reader that a user would expect in a trace. They are listed in `left_out`.
RELATED_OPS = re.compile(r"pool[123]d|^(quantized_)?(gru|lstm|rnn)")
# The positional parameters after `padding`.
POOL_OPTIONS = {
    "max": ("dilation", "ceil_mode"),
    "avg": ("ceil_mode", "count_include_pad", "divisor_override"),
}
ADAPTIVE = "recorded as the equivalent fixed window, for which PyTorch may select another kernel"


def get_first_tensor(value: Any) -> Tensor:
    tensor: Tensor = value if isinstance(value, Tensor) else value[0]
    return tensor


def read_pool(mode: str, rank: int, result: Any, *args: Any, **kwargs: Any) -> list[Call]:
    names = ("input", "kernel_size", "stride", "padding", *POOL_OPTIONS[mode])
    arguments = dict(zip(names, args, strict=False)) | kwargs
    return [make_call_for_tensor(mode, rank, arguments["input"], arguments["kernel_size"], arguments)]


def read_adaptive_pool(mode: str, rank: int, result: Any, input: Tensor, *_: Any, **__: Any) -> list[Call]:
    if rank == 3:
        raise UnsupportedCallError(THREE_DIMENSIONS)
    input_size, output_size = input.shape[-rank:], get_first_tensor(result).shape[-rank:]
    window, stride = zip(*map(get_adaptive_window, input_size, output_size), strict=True)
    arguments = {"stride": stride, "count_include_pad": False}
    return [make_call_for_tensor(mode, rank, input, window, arguments, {ADAPTIVE: True})]


def read_cat(
    result: Tensor, tensors: Sequence[Tensor], dim: int = 0, axis: int | None = None, **_: Any
) -> list[Call]:
    # torch.cat ignores an empty 1-D tensor among tensors of any rank.
    sources = [source for source in tensors if source.dim() == result.dim()]
    if any(source.is_nested or source.layout != torch.strided for source in sources):
        raise UnsupportedCallError("opstudy has no sparse or nested tensors")
    if any(source.dtype != result.dtype for source in sources):
        raise UnsupportedCallError("the call converts between dtypes, and a case has one dtype")
    *layouts, out_layout = (get_dense_layout(tensor.shape, tensor.stride()) for tensor in (*sources, result))
    call = make_call(
        "concat",
        result.dtype,
        {NOT_DENSE: None in (*layouts, out_layout)},
        shapes=[source.shape for source in sources],
        axis=int(dim if axis is None else axis) % result.dim(),
        layouts=[layout or "nchw" for layout in layouts],
        out_layout=out_layout or "nchw",
    )
    return [call]


def read_stack(
    result: Tensor, tensors: Sequence[Tensor], dim: int = 0, axis: int | None = None, **_: Any
) -> list[Call]:
    dim = dim if axis is None else axis
    return read_cat(result, [source.unsqueeze(dim) for source in tensors], dim)


def read_fixed_axis_stack(
    dim: int, add_axes: Callable[[Tensor], Tensor], result: Tensor, tensors: Any, **_: Any
) -> list[Call]:
    return read_cat(result, list(map(add_axes, tensors)), min(dim, result.dim() - 1))


def read_sequence(cell_type: str, result: Any, x: Tensor, *args: Any) -> list[Call]:
    """Read either overload that nn.LSTM and nn.RNN call: for a packed sequence, or for a tensor."""
    if isinstance(args[3], bool):
        batch_sizes, state, _, bias, layer_count, dropout, training, bidirectional = args
        if batch_sizes[0] != batch_sizes[-1]:
            raise UnsupportedCallError(RAGGED)
        steps, batch, batch_first = len(batch_sizes), int(batch_sizes[0]), False
    else:
        state, _, bias, layer_count, dropout, training, bidirectional, batch_first = args
        steps, batch = (x.shape[1], x.shape[0]) if batch_first else x.shape[:2]
    if cell_type == "lstm" and state[0].shape != state[1].shape:
        raise UnsupportedCallError(PROJECTION)
    return make_layer_calls(
        cell_type,
        get_first_tensor(result).dtype,
        {BATCH_FIRST: batch_first, DROPOUT: dropout > 0 and training and layer_count > 1},
        batch=batch,
        steps=steps,
        input_size=x.shape[-1],
        hidden=get_first_tensor(state).shape[-1],
        bias=bias,
        layer_count=layer_count,
        direction_count=2 if bidirectional else 1,
    )


def read_cell(cell_type: str, result: Any, *args: Any, **kwargs: Any) -> list[Call]:
    arguments = dict(zip(("input", "hx", "w_ih", "w_hh", "b_ih", "b_hh"), args, strict=False)) | kwargs
    return make_layer_calls(
        cell_type,
        get_first_tensor(result).dtype,
        {"recorded as an LSTM of one step": cell_type == "lstm"},
        batch=arguments["input"].shape[0],
        steps=1,
        input_size=arguments["input"].shape[1],
        hidden=get_first_tensor(result).shape[1],
        bias=any(arguments.get(name) is not None for name in ("b_ih", "b_hh")),
    )


def reject_call(*_: Any, **__: Any) -> list[Call]:
    raise UnsupportedCallError(NO_FAMILY)


READERS: dict[str, Reader] = {
    **dict.fromkeys(("cat", "concat", "concatenate"), read_cat),
    **dict.fromkeys(("vstack", "row_stack"), partial(read_fixed_axis_stack, 0, torch.atleast_2d)),
    "hstack": partial(read_fixed_axis_stack, 1, torch.atleast_1d),
    "dstack": partial(read_fixed_axis_stack, 2, torch.atleast_3d),
    "column_stack": partial(read_fixed_axis_stack, 1, lambda x: x if x.dim() > 1 else x.reshape(-1, 1)),
    "stack": read_stack,
}
for name in ("lstm", "rnn_tanh", "rnn_relu"):
    READERS[name] = partial(read_sequence, name.removeprefix("rnn_"))
    READERS[f"{name}_cell"] = partial(read_cell, name.removeprefix("rnn_"))
for rank in (1, 2, 3):
    READERS[f"max_pool{rank}d"] = partial(read_pool, "max", rank)
    READERS[f"avg_pool{rank}d"] = partial(read_pool, "avg", rank)
    READERS[f"adaptive_max_pool{rank}d"] = partial(read_adaptive_pool, "max", rank)
    READERS[f"adaptive_avg_pool{rank}d"] = partial(read_adaptive_pool, "avg", rank)


def get_reader(op: str) -> Reader | None:
    return READERS.get(op.removesuffix("_with_indices"), reject_call if RELATED_OPS.search(op) else None)
