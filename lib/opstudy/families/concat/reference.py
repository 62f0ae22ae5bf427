"""Concat and split. They only move values, so their results must be exact."""

from collections.abc import Iterator
from itertools import accumulate

from torch import Tensor

from opstudy.core.noisy import Noisy
from opstudy.core.tensors import Tensors
from opstudy.families.concat.case import ConcatCase
from opstudy.families.concat.layouts import convert_to_layout, unblock_channels


def iter_slices(case: ConcatCase, y: Tensor) -> Iterator[Tensor]:
    """Yield each source's slice of `y`. Its offset is the total size of the sources before it."""
    offsets = accumulate(case.sizes, initial=0)
    return (y.narrow(case.axis, offset, size) for size, offset in zip(case.sizes, offsets, strict=False))


def concat_sources(case: ConcatCase, sources: list[Tensor]) -> Tensor:
    y = sources[0].new_empty(case.out_shape)
    for destination, source, layout in zip(iter_slices(case, y), sources, case.layouts, strict=True):
        destination.copy_(unblock_channels(source, destination.shape, layout))
    return convert_to_layout(y, case.out_layout)


def split_tensor(case: ConcatCase, y: Tensor) -> list[Tensor]:
    slices = iter_slices(case, unblock_channels(y, case.out_shape, case.out_layout))
    return list(map(convert_to_layout, slices, case.layouts))


def compute_reference(case: ConcatCase, t: Tensors, phase: str) -> Tensors:
    if phase == "split":
        return Tensors(pieces=[Noisy(part) for part in split_tensor(case, t.y.raw)])
    return Tensors(y=Noisy(concat_sources(case, [source.raw for source in t.sources])))
