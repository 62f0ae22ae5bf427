"""Correct variants of concat, and variants with one injected fault each."""

from collections.abc import Callable

import torch
from torch import Tensor

from opstudy.core.family import Variants
from opstudy.core.tensors import Tensors
from opstudy.families.concat.case import ConcatCase
from opstudy.families.concat.layouts import BLOCK_SIZES
from opstudy.families.concat.reference import concat_sources
from opstudy.families.concat.runners import run_concat
from opstudy.families.fault_helpers import Transform, apply_fault, flush_subnormals, zero_last_column


def transform_sources(transform: Transform) -> Callable[[ConcatCase, Tensors], Tensor]:
    """Return a runner that applies `transform` to each source before concatenating."""
    return lambda case, t: run_concat(case, t.replace(sources=[transform(source) for source in t.sources]))


def reverse_sources(case: ConcatCase, t: Tensors) -> Tensor:
    return run_concat(
        case.copy_with(shapes=case.shapes[::-1], layouts=case.layouts[::-1]),
        t.replace(sources=t.sources[::-1]),
    )


def write_nonzero_padding(case: ConcatCase, t: Tensors) -> Tensor:
    y = run_concat(case, t)
    if case.out_layout in BLOCK_SIZES and case.out_shape[1] % BLOCK_SIZES[case.out_layout]:
        y[:, -1, :, :, -1] = 1
    return y


def read_as_nchw(x: Tensor) -> Tensor:
    is_nhwc = x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last)
    return x.movedim(1, -1).reshape(x.shape) if is_nhwc else x


CORRECT_VARIANTS: Variants = {
    "torch.cat": run_concat,
    "one copy per source": lambda case, t: concat_sources(case, t.sources),
}

FAULTS: Variants = {
    "sources in reverse order": reverse_sources,
    "last element of each row not copied": transform_sources(zero_last_column),
    "NHWC source read as NCHW": transform_sources(read_as_nchw),
    "block padding not zeroed": write_nonzero_padding,
    "subnormals flushed to zero": transform_sources(flush_subnormals),
    "values rounded to float16": transform_sources(lambda x: x.half().to(x.dtype)),
    "split offset too high by one": transform_sources(
        lambda x: apply_fault(x, gradient=lambda dx: dx.roll(-1))
    ),
}
