"""The base class of pooling passes, which allocates their results and caches their launches."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from opstudy.kernels.launch import Launch
from opstudy.kernels.ops.pooling.axis import PoolingAxis

# The threads of a program with Triton's default of four warps.
BLOCK_SIZE = 128
# From MEDIUM_NUMEL input elements on, kernels are specialized for the window and the padding.
# From LARGE_NUMEL on, the tile shape is also tuned to the image size.
MEDIUM_NUMEL, LARGE_NUMEL = 2**17, 2**22


@dataclass(frozen=True, eq=False)
class PoolingPass:
    """A pooling operation that takes one launch forward and one backward."""

    mode: str
    batch: int
    channels: int
    # The height axis and the width axis.
    axes: tuple[PoolingAxis, PoolingAxis]
    channels_last: bool
    # The dtypes of x and y.
    dtypes: tuple[torch.dtype, torch.dtype]
    uses_ptx: bool

    def __call__(self, src: Tensor, argmax: Tensor | None, backward: bool) -> Tensor:
        """Compute y from x and write `argmax` unless it is None, or compute dx from dy and `argmax`."""
        launch, shape, strides = prepare_launch(self, src.stride(), argmax is not None, backward)
        dst = src.new_empty_strided(shape, strides, dtype=self.dtypes[not backward])
        launch(src, dst, argmax)
        return dst

    def make_launch(self, src_strides: tuple[int, ...], has_argmax: bool, backward: bool) -> Launch:
        """Return a launch that takes `src`, `dst` and `argmax`."""
        raise NotImplementedError

    def get_dst_shape_and_strides(self, backward: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the shape and strides of dx if `backward`, and otherwise of y."""
        height, width = (axis.size if backward else axis.output_size for axis in self.axes)
        channels = self.channels
        image_strides = (1, width * channels, channels) if self.channels_last else (height * width, width, 1)
        return (self.batch, channels, height, width), (channels * height * width, *image_strides)

    @cached_property
    def argmax_numel_and_dtype(self) -> tuple[int, torch.dtype]:
        """The argmax is a flat tensor in y's memory order, of the narrowest dtype that indexes a window."""
        tap_count = self.axes[0].window * self.axes[1].window
        dtype = torch.uint8 if tap_count <= 2**8 else torch.int16 if tap_count <= 2**15 else torch.int32
        return math.prod(self.get_dst_shape_and_strides(backward=False)[0]), dtype

    def allocate_argmax(self, x: Tensor) -> Tensor | None:
        numel, dtype = self.argmax_numel_and_dtype
        return x.new_empty(numel, dtype=dtype) if self.mode == "max" else None

    def get_counted_padding(self, axis: PoolingAxis) -> int:
        return axis.padding if self.mode == "avg_inclusive" else 0

    def get_axis_arguments(self, axis: PoolingAxis) -> tuple[int, int, int, int]:
        """Return the arguments that both the loop kernel and the tile kernel take for each axis."""
        return axis.size, axis.output_size, axis.padding, self.get_counted_padding(axis)

    @property
    def input_numel(self) -> int:
        return self.batch * self.channels * self.axes[0].size * self.axes[1].size

    @property
    def uniform_divisor(self) -> float | None:
        """The divisor of an average, if it is the same for all windows."""
        is_uniform = all(
            max(axis.padding, axis.overhang) <= self.get_counted_padding(axis) for axis in self.axes
        )
        return float(self.axes[0].window * self.axes[1].window) if is_uniform and self.mode != "max" else None


@lru_cache(maxsize=4096)
def prepare_launch(
    pooling_pass: PoolingPass, src_strides: tuple[int, ...], has_argmax: bool, backward: bool
) -> tuple[Launch, tuple[int, ...], tuple[int, ...]]:
    """Return the launch of `pooling_pass`, and the shape and strides of its result."""
    launch = pooling_pass.make_launch(src_strides, has_argmax, backward)
    return launch, *pooling_pass.get_dst_shape_and_strides(backward)
