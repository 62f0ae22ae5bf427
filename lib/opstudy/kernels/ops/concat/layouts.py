"""The memory layouts of concat's tensors.

A tensor's logical shape is the one that is concatenated, such as [N, C, H, W]. Its physical shape is that of
the `torch.Tensor`. They differ only in a blocked layout, which stores channel `c` at
`[n, c // block_size, h, w, c % block_size]` and fills the last block with zeros.
"""

import torch
from triton import cdiv

Shape = tuple[int, ...]

CHANNEL_BLOCK_SIZES = {"nChw8c": 8, "nChw16c": 16}
LAYOUTS = ("nchw", "nhwc", *CHANNEL_BLOCK_SIZES)


def get_logical_shape(physical_shape: Shape, layout: str, channels: int | None) -> Shape:
    """Return the logical shape of a tensor in `layout`. `channels` defaults to all stored channels."""
    if layout not in CHANNEL_BLOCK_SIZES:
        return tuple(physical_shape)
    if len(physical_shape) == 5 and physical_shape[4] == CHANNEL_BLOCK_SIZES[layout]:
        batch, block_count, height, width, block_size = physical_shape
        capacity = block_count * block_size
        if channels is None or channels in range(max(capacity - block_size + 1, 0), capacity + 1):
            return batch, capacity if channels is None else int(channels), height, width
    suffix = "" if channels is None else f" of {channels} channels"
    raise ValueError(f"shape {list(physical_shape)} is not that of an {layout} tensor{suffix}")


def get_shape_and_strides(logical_shape: Shape, layout: str) -> tuple[Shape, Shape]:
    """Return the physical shape and the strides of a tensor that is contiguous in `layout`."""
    shape = logical_shape
    if block_size := CHANNEL_BLOCK_SIZES.get(layout):
        batch, channels, height, width = logical_shape
        shape = (batch, cdiv(channels, block_size), height, width, block_size)
    memory_format = torch.channels_last if layout == "nhwc" else torch.contiguous_format
    return shape, torch.empty(shape, device="meta", memory_format=memory_format).stride()
