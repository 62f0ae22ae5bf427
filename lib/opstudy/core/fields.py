"""Field types for cases, with validators for the notations that params files allow."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

MAX_TENSORS = 10_000
MAX_RANK = 8


def as_shape(value: Any) -> Any:
    """Convert [2, 3], "2x3" or a single size to a tuple."""
    if isinstance(value, str):
        if not re.fullmatch(r"\s*\d+(\s*[xX×]\s*\d+)*\s*", value):
            raise ValueError(f"{value!r} is not a shape; write it as 2x3x4 or [2, 3, 4]")
        return tuple(int(size) for size in re.findall(r"\d+", value))
    return as_tuple(value)


def as_pair(value: Any) -> Any:
    sizes = as_shape(value)
    if len(sizes) not in (1, 2):
        raise ValueError(f"expected one size, or two for height and width, not {value!r:.60}")
    return sizes * 2 if len(sizes) == 1 else sizes


def as_shapes(value: Any) -> Any:
    """Convert a list of shapes to a tuple, expanding "768x768*12" and "[768]*12" to twelve shapes."""
    items = as_tuple(value)
    if len(items) > 1 and all(re.fullmatch(r"\s*[-+\d.]+\s*", str(item)) for item in items):
        raise ValueError(
            f"{list(items)} could be one shape or several; write [{list(items)}] for one tensor, "
            f"or {[[item] for item in items]} for {len(items)}"
        )
    uses_x = any(isinstance(item, str) and re.search("[xX×]", item) for item in items)
    shapes: list[Any] = []
    for item in items:
        repetition = re.fullmatch(r"\s*(.+?)\s*\*\s*([1-9]\d*)\s*", item) if isinstance(item, str) else None
        shape, count = (repetition[1], int(repetition[2])) if repetition else (item, 1)
        # 768*12 repeats a vector only if the list shows that its author writes matrices with x.
        if repetition and shape.isdigit() and (not uses_x or count >= int(shape)):
            raise ValueError(
                f"{item} could be a matrix or {count} vectors; write {shape}x{count} for the matrix, "
                f"or '[{shape}]*{count}', with the quotes, for the vectors"
            )
        if len(shapes) + count > MAX_TENSORS:
            raise ValueError(f"a case has at most {MAX_TENSORS:,} tensors")
        shapes += [shape.strip("[]") if repetition else shape] * count
    return tuple(shapes)


def as_tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


Size = Annotated[int, Field(gt=0, lt=2**48)]
Count = Annotated[int, Field(ge=0, lt=2**48)]
Pair = Annotated[tuple[Size, Size], BeforeValidator(as_pair)]
Shape = Annotated[tuple[Count, ...], Field(max_length=MAX_RANK), BeforeValidator(as_shape)]
Shapes = Annotated[tuple[Shape, ...], Field(min_length=1), BeforeValidator(as_shapes)]
View = Literal["dense", "offset", "strided", "transposed", "padded"]
