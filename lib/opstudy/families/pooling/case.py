"""The fields of a pooling case, its inputs and its minimum work."""

import math
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from opstudy.core.case import Case, InvalidCaseError, format_value
from opstudy.core.fields import Count, Pair, Shape, as_pair
from opstudy.core.phases import Work
from opstudy.core.tensors import CHUNK_SIZE, Draw, Tensors, get_storage_dtype
from opstudy.families.pooling.geometry import Axis

INDEX_BYTES = {"uint8": 1, "uint16": 2, "uint32": 4, "uint64": 8}


def find_narrowest_index_dtype(position_count: int) -> str:
    """Return the narrowest dtype whose largest value, which is reserved as in MIOpen, exceeds the count."""
    return next((name for name, size in INDEX_BYTES.items() if 256**size - 1 > position_count), "uint64")


def get_default_index_dtype(fields: dict[str, Any]) -> Any:
    extent = fields.get("shape", ())[2:] if fields.get("index") == "image" else fields.get("window", ())
    return find_narrowest_index_dtype(math.prod(extent))


class PoolCase(Case):
    operands: ClassVar = ("x", "dy")

    shape: Shape
    mode: Literal["max", "avg", "avg_inclusive"]
    window: Pair
    stride: Pair = Field(default_factory=lambda fields: fields.get("window"))
    padding: Annotated[tuple[Count, Count], BeforeValidator(as_pair)] = (0, 0)
    dilation: Pair = (1, 1)
    ceil_mode: bool = False
    layout: Literal["nchw", "nhwc"] = "nchw"
    index: Literal["mask", "image"] = "mask"
    index_dtype: Literal["uint8", "uint16", "uint32", "uint64"] = Field(
        default_factory=get_default_index_dtype
    )
    data: Literal["normal", "negative", "ties", "infinite", "nan"] = "normal"

    def model_post_init(self, context: object) -> None:
        if len(self.shape) != 4 or 0 in self.shape[1:]:
            raise ValueError(f"shape {format_value(self.shape)} must be NxCxHxW, and only N may be 0")
        if any(axis.output_size < 1 for axis in self.axes):
            spans = tuple(axis.span for axis in self.axes)
            padded_sizes = tuple(axis.size + 2 * axis.padding for axis in self.axes)
            raise InvalidCaseError(
                f"window {format_value(spans)} is larger than the padded input {format_value(padded_sizes)}; "
                "reduce window or increase padding"
            )
        if self.mode != "max":
            # An average has no indices. The default of index_dtype depends on index, which is reset first.
            self.set_derived_fields(index="mask")
            self.set_derived_fields(index_dtype=self.get_default("index_dtype"))
        narrowest = self.get_default("index_dtype")
        if INDEX_BYTES[self.index_dtype] < INDEX_BYTES[narrowest]:
            raise InvalidCaseError(
                f"{self.index_dtype} cannot hold these {self.index} indices; use {narrowest}"
            )

    def format_id_parts(self) -> dict[str, str]:
        def format_pair(prefix: str, sizes: tuple[int, int]) -> str:
            return prefix + format_value(sizes[0] if sizes[0] == sizes[1] else sizes)

        return {
            "shape": format_value(self.shape),
            "window": format_pair("k", self.window),
            "stride": format_pair("s", self.stride),
            "padding": format_pair("p", self.padding) if self._is_explicit("padding") else "",
            "dilation": format_pair("d", self.dilation) if self._is_explicit("dilation") else "",
            "ceil_mode": "ceil" if self.ceil_mode else "",
        }

    @property
    def axes(self) -> tuple[Axis, Axis]:
        """The geometry of the height axis and of the width axis."""
        fields = self.shape[2:], self.window, self.stride, self.padding, self.dilation, (self.ceil_mode,) * 2
        height, width = map(Axis, (-2, -1), *fields)
        return height, width

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.shape[:2], *(axis.output_size for axis in self.axes))

    @property
    def memory_format(self) -> torch.memory_format:
        return torch.channels_last if self.layout == "nhwc" else torch.contiguous_format


def draw_inputs(case: PoolCase, draw: Draw) -> Tensors:
    x = draw.normal(*case.shape)
    apply_data_pattern(case, x.flatten(0, 1), draw)
    dy = draw.normal(*case.out_shape, scale=1 if case.mode == "max" else math.sqrt(math.prod(case.window)))
    return draw.stored(x=x, dy=dy).map(lambda tensor: tensor.contiguous(memory_format=case.memory_format))


def apply_data_pattern(case: PoolCase, planes: Tensor, draw: Draw) -> None:
    """Modify the normal samples in `planes`, of shape [N·C, H, W], in place as `case.data` specifies."""
    if case.data == "negative":
        planes.abs_().add_(1).neg_()
    elif case.data == "ties":
        planes.sign_()
    elif case.data in ("infinite", "nan"):
        non_finite = math.nan if case.data == "nan" else -math.inf
        planes.masked_fill_(draw.uniform(*planes.shape) < 0.03, non_finite)
        planes[::2, : (planes.shape[1] + 1) // 2] = non_finite
    elif case.mode == "max":
        # The planes cycle through: maximum at the first element, all negative, ties, maximum at the last.
        planes[0::4, 0, 0] = 8
        planes[1::4].abs_().neg_()
        planes[2::4].mul_(2).round_().div_(2)
        planes[3::4, -1, -1] = 8


def count_work(case: PoolCase, dtype: str, phase: str) -> Work:
    """Return the bytes of accessing each tensor once. Max pooling's train phase also stores its indices."""
    itemsize, output_count = get_storage_dtype(dtype).itemsize, math.prod(case.out_shape)
    # With stride > window, the elements of x between the windows are not read.
    read_sizes = [min(axis.size, axis.output_size * axis.window) for axis in case.axes]
    read_count = math.prod(case.shape[:2]) * math.prod(read_sizes)
    if phase == "forward":
        return Work((read_count + output_count) * itemsize)
    index_size = INDEX_BYTES[find_narrowest_index_dtype(math.prod(case.window))] if case.mode == "max" else 0
    element_count = read_count + 2 * output_count + math.prod(case.shape)
    return Work(element_count * itemsize + 2 * output_count * index_size)


def estimate_memory(case: PoolCase, dtype: str) -> int:
    itemsize = get_storage_dtype(dtype).itemsize
    plane_size = math.prod(axis.size + 2 * axis.padding for axis in case.axes)
    x_size, y_size = math.prod(case.shape[:2]) * plane_size, math.prod(case.out_shape)
    return (x_size + y_size) * 5 * itemsize + y_size * 24 + min(x_size, max(CHUNK_SIZE, plane_size)) * 160
