"""The fields of a concat case, its inputs and its minimum work."""

import math
from typing import Annotated, Any, ClassVar

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from opstudy.core.case import Case, InvalidCaseError, format_list, format_value
from opstudy.core.fields import Shapes, as_tuple
from opstudy.core.phases import Work
from opstudy.core.tensors import Draw, Tensors, get_storage_dtype
from opstudy.families.concat.layouts import Layout, convert_to_layout, get_stored_shape

Layouts = Annotated[tuple[Layout, ...], BeforeValidator(as_tuple)]


def get_default_layouts(fields: dict[str, Any]) -> Any:
    return ("nchw",) * len(fields.get("shapes", ()))


def get_default_out_layout(fields: dict[str, Any]) -> Any:
    return fields["layouts"][0] if fields.get("layouts") else "nchw"


class ConcatCase(Case):
    operands: ClassVar = ("sources", "y")

    shapes: Shapes
    axis: int = 1
    layouts: Layouts = Field(default_factory=get_default_layouts)
    out_layout: Layout = Field(default_factory=get_default_out_layout)

    def model_post_init(self, context: object) -> None:
        first, source_count = self.shapes[0], len(self.shapes)
        if len(self.layouts) not in (1, source_count):
            raise InvalidCaseError(
                f"{len(self.layouts)} layouts for {source_count} sources; give one, or one for each"
            )
        self.set_derived_fields(layouts=self.layouts * (source_count // len(self.layouts)))
        if not -len(first) <= self.axis < len(first):
            raise InvalidCaseError(f"shape {format_value(first)} has no axis {self.axis}")
        if len(first) != 4 and {*self.layouts, self.out_layout} != {"nchw"}:
            raise InvalidCaseError(f"shape {format_value(first)} needs four axes for any layout but nchw")
        for shape in self.shapes:
            if len(shape) != len(first) or self._resize_axis(shape, 0) != self._resize_axis(first, 0):
                raise InvalidCaseError(
                    f"shapes {format_value(first)} and {format_value(shape)} "
                    f"may differ on axis {self.axis} only"
                )

    def format_id_parts(self) -> dict[str, str]:
        layouts = self.layouts[0] if len(set(self.layouts)) == 1 else format_list(self.layouts)
        return {
            "shapes": format_list(self.shapes),
            "layouts": layouts if self._is_explicit("layouts") else "",
            "out_layout": f"to_{self.out_layout}" if self._is_explicit("out_layout") else "",
        }

    @property
    def sizes(self) -> list[int]:
        """The size of each source along `axis`."""
        return [shape[self.axis] for shape in self.shapes]

    @property
    def out_shape(self) -> tuple[int, ...]:
        """The logical shape of the concatenated tensor."""
        return self._resize_axis(self.shapes[0], sum(self.sizes))

    def _resize_axis(self, shape: tuple[int, ...], size: int) -> tuple[int, ...]:
        axis = self.axis % len(shape)
        return (*shape[:axis], size, *shape[axis + 1 :])


def draw_inputs(case: ConcatCase, draw: Draw) -> Tensors:
    """Return the `sources` to concatenate, and an unrelated `y` to split."""

    def sample(count: int) -> Tensor:
        if draw.dtype == "int8":
            return draw.uniform(count, low=-128, high=127.99).floor_()
        values = draw.normal(count)
        values[1:2] = torch.finfo(draw.storage).tiny / 4  # A copy must not flush a subnormal.
        return values

    def draw_tensor(shape: tuple[int, ...], layout: str) -> Tensor:
        return convert_to_layout(draw.fill_vector(math.prod(shape), sample).view(shape), layout)

    sources = list(map(draw_tensor, case.shapes, case.layouts))
    return Tensors(sources=sources, y=draw_tensor(case.out_shape, case.out_layout))


def count_work(case: ConcatCase, dtype: str, phase: str) -> Work:
    """Return the bytes of reading every element once, and of writing the outputs with their padding."""
    written_shapes = [get_stored_shape(case.out_shape, case.out_layout)]
    if phase == "split":
        written_shapes = list(map(get_stored_shape, case.shapes, case.layouts))
    element_count = math.prod(case.out_shape) + sum(map(math.prod, written_shapes))
    return Work(element_count * get_storage_dtype(dtype).itemsize)


def estimate_memory(case: ConcatCase, dtype: str) -> int:
    return 2 * (count_work(case, dtype, "forward").bytes + count_work(case, dtype, "split").bytes)
