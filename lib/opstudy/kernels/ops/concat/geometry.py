"""The validated shapes and layouts of a concat, or of the split that inverts it."""

from dataclasses import dataclass
from numbers import Integral

from opstudy.kernels.ops.concat.layouts import LAYOUTS, Shape


@dataclass(frozen=True)
class ConcatGeometry:
    """A concatenated tensor of logical `shape`, divided along the non-negative `axis` into parts."""

    shape: Shape
    layout: str
    axis: int
    part_sizes: tuple[int, ...]
    part_layouts: tuple[str, ...]

    def __post_init__(self) -> None:
        for layout in (*self.part_layouts, self.layout):
            if layout not in LAYOUTS:
                raise ValueError(f"unknown layout {layout!r}; choose from {', '.join(LAYOUTS)}")
            if layout != "nchw" and len(self.shape) != 4:
                raise ValueError(f"layout {layout} needs four axes; got {len(self.shape)}")

    @property
    def part_shapes(self) -> list[Shape]:
        return [replace_size(self.shape, self.axis, size) for size in self.part_sizes]


def replace_size(shape: Shape, axis: int, size: int) -> Shape:
    return tuple(size if index == axis else old_size for index, old_size in enumerate(shape))


def normalize_axis(axis: int, shape: Shape) -> int:
    """Return `axis` as a non-negative index into `shape`."""
    if not isinstance(axis, Integral) or axis not in range(-len(shape), len(shape)):
        raise ValueError(f"shape {list(shape)} has no axis {axis!r}")
    return int(axis) % len(shape)


def make_concat_geometry(
    shapes: list[Shape], axis: int, layouts: tuple[str, ...], out_layout: str
) -> ConcatGeometry:
    """Return the geometry of concatenating sources of logical `shapes`, or raise ValueError."""
    axis = normalize_axis(axis, shapes[0])
    for shape in shapes:
        if len(shape) <= axis or shape != replace_size(shapes[0], axis, shape[axis]):
            raise ValueError(f"shapes {list(shapes[0])} and {list(shape)} may differ on axis {axis} only")
    sizes = tuple(shape[axis] for shape in shapes)
    return ConcatGeometry(replace_size(shapes[0], axis, sum(sizes)), out_layout, axis, sizes, layouts)


def make_split_geometry(
    shape: Shape, sizes: tuple[int, ...], axis: int, layout: str, out_layouts: tuple[str, ...]
) -> ConcatGeometry:
    """Return the geometry of splitting a tensor of logical `shape`, or raise ValueError."""
    axis = normalize_axis(axis, shape)
    if not all(isinstance(size, Integral) and size >= 0 for size in sizes):
        raise ValueError(f"sizes must be integers greater than or equal to 0; got {list(sizes)}")
    if not sizes or sum(sizes) != shape[axis]:
        raise ValueError(f"sizes {list(sizes)} do not add up to axis {axis} of shape {list(shape)}")
    if len(out_layouts) == 1:
        out_layouts *= len(sizes)
    if len(out_layouts) != len(sizes):
        raise ValueError(f"out_layouts needs 1 or {len(sizes)} entries; got {len(out_layouts)}")
    return ConcatGeometry(shape, layout, axis, tuple(map(int, sizes)), out_layouts)
