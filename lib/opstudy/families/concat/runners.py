"""The built-in concat and split runners: PyTorch, torch.compile and Triton."""

from functools import partial

import torch
from torch import Tensor

from opstudy import kernels
from opstudy.core.runner import (
    Call,
    compile_function,
    make_compile_runner,
    make_library_runner,
    make_triton_runner,
    prepared,
)
from opstudy.core.tensors import Tensors
from opstudy.families.concat.case import ConcatCase
from opstudy.families.concat.layouts import (
    BLOCK_SIZES,
    block_channels,
    convert_to_layout,
    get_memory_format,
    get_stored_shape,
    unblock_channels,
)


def can_concat_as_stored(case: ConcatCase) -> bool:
    """Return whether all tensors have one block size, and no block padding would end up between channels."""
    block_sizes = {BLOCK_SIZES.get(layout, 0) for layout in (*case.layouts, case.out_layout)}
    if block_sizes == {0} or len(block_sizes) > 1:
        return block_sizes == {0}
    return case.axis % 4 != 1 or all(size % BLOCK_SIZES[case.out_layout] == 0 for size in case.sizes[:-1])


def run_concat(case: ConcatCase, t: Tensors) -> Tensor:
    sources = list(map(unblock_channels, t.sources, case.shapes, case.layouts))
    return convert_to_layout(torch.cat(sources, case.axis), case.out_layout)


def run_split(case: ConcatCase, t: Tensors) -> list[Tensor]:
    views = unblock_channels(t.y, case.out_shape, case.out_layout).split(case.sizes, case.axis)
    return [
        block_channels(view, layout).clone(memory_format=get_memory_format(layout))
        for view, layout in zip(views, case.layouts, strict=True)
    ]


def prepare_torch(case: ConcatCase, t: Tensors, phase: str) -> Call:
    if not can_concat_as_stored(case):
        return prepare_torch_clone(case, t, phase)
    axis = case.axis % len(case.out_shape)
    sizes = [source.shape[axis] for source in t.sources]

    def make_allocator(shape: tuple[int, ...], layout: str) -> Call:
        options = {"dtype": t.y.dtype, "device": t.y.device, "memory_format": get_memory_format(layout)}
        return partial(torch.empty, get_stored_shape(shape, layout), **options)

    allocate_y = make_allocator(case.out_shape, case.out_layout)
    part_allocators = list(map(make_allocator, case.shapes, case.layouts))

    def split_as_stored() -> list[Tensor]:
        parts = [allocate() for allocate in part_allocators]
        torch.split_with_sizes_copy(t.y, sizes, axis, out=parts)
        return parts

    return split_as_stored if phase == "split" else lambda: torch.cat(t.sources, axis, out=allocate_y())


def prepare_torch_clone(case: ConcatCase, t: Tensors, phase: str) -> Call:
    return partial(run_split if phase == "split" else run_concat, case, t)


def prepare_compiled(case: ConcatCase, t: Tensors, phase: str) -> Call:
    run = compile_function(run_split if phase == "split" else run_concat, case, t.y.dtype, t.y.device)
    return partial(run, case, t)


def prepare_triton(case: ConcatCase, t: Tensors, phase: str) -> Call:
    # The cached plans' tables are in device memory, which a faulty runner may have overwritten.
    kernels.clear_caches("concat")
    if phase == "split":
        channel_count = case.out_shape[1] if case.out_layout in BLOCK_SIZES else None
        split_y = partial(kernels.split, t.y, case.sizes, case.axis)
        return partial(split_y, layout=case.out_layout, out_layouts=case.layouts, channels=channel_count)
    channel_counts = [shape[1] for shape in case.shapes] if BLOCK_SIZES.keys() & case.layouts else None
    return partial(
        kernels.concat,
        t.sources,
        case.axis,
        layouts=case.layouts,
        out_layout=case.out_layout,
        channels=channel_counts,
    )


RUNNERS = (
    make_library_runner(
        "torch",
        prepared(prepare_torch),
        "torch.cat and split_with_sizes_copy. "
        "PyTorch has no blocked layouts, so converting between layouts takes extra copies.",
    ),
    make_library_runner(
        "torch-clone", prepared(prepare_torch_clone), "torch.cat without out=, and split followed by clone."
    ),
    make_compile_runner(prepare_compiled, "The calls of torch-clone under torch.compile."),
    make_triton_runner(prepared(prepare_triton), "One kernel launch for all sources, in any layouts."),
)
