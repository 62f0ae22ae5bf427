"""The four memory layouts of an image tensor, and conversion to and from logical N×C×H×W indexing."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Layout = Literal["nchw", "nhwc", "nChw8c", "nChw16c"]
# Channels per block. A blocked tensor has the shape [N, ⌈C/block⌉, H, W, block] and is padded with zeros.
BLOCK_SIZES = {"nChw8c": 8, "nChw16c": 16}


def get_stored_shape(shape: tuple[int, ...], layout: str) -> tuple[int, ...]:
    """Return the shape of the tensor that stores the logical `shape` in `layout`."""
    if layout not in BLOCK_SIZES:
        return shape
    return (shape[0], -(-shape[1] // BLOCK_SIZES[layout]), *shape[2:], BLOCK_SIZES[layout])


def get_memory_format(layout: str) -> torch.memory_format:
    return torch.channels_last if layout == "nhwc" else torch.contiguous_format


def unblock_channels(x: Tensor, shape: tuple[int, ...], layout: str) -> Tensor:
    """Return `x`, which is stored in `layout`, with its logical `shape`."""
    return x.movedim(-1, 2).flatten(1, 2)[:, : shape[1]] if layout in BLOCK_SIZES else x


def block_channels(x: Tensor, layout: str) -> Tensor:
    """Return the logical tensor `x` with the stored shape of `layout`, but with any strides."""
    if layout not in BLOCK_SIZES:
        return x
    _, block_count, _, _, block_size = get_stored_shape(x.shape, layout)
    if padding := block_count * block_size - x.shape[1]:
        x = F.pad(x, (0, 0, 0, 0, 0, padding))
    return x.unflatten(1, (block_count, block_size)).movedim(2, -1)


def convert_to_layout(x: Tensor, layout: str) -> Tensor:
    """Return the logical tensor `x` with the stored shape and the strides of `layout`."""
    return block_channels(x, layout).contiguous(memory_format=get_memory_format(layout))
