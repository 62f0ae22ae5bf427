"""Checks on a call's return value and side effects. Each raises GuardError with its own message."""

import ctypes
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from opstudy.check.bitwise import BitwiseComparison, TensorPair
from opstudy.check.guard_bands import GuardedInputs
from opstudy.core.case import Case
from opstudy.core.errors import GuardError
from opstudy.core.family import Family
from opstudy.core.phases import as_sequence
from opstudy.core.tensors import Tensors, has_same_layout, view_as_integers

# Repeated, this byte is NaN or about -1.7e38 in every float dtype, and no arithmetic produces it.
POISON_BYTE = 0xFE
GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
M_PERTURB = -6

UNFINISHED_WORK = "unfinished work: an output was still being written on another stream"
STRAY_WRITE = "stray write: memory just outside {}, or between its elements, was overwritten"
INPUT_CHANGED = "input changed: the runner wrote to {}"


def validate_outputs(family: Family, case: Case, metas: Tensors, returned: Any) -> Tensors:
    """Return the outputs in `returned` by name, after validating each against its entry in `metas`."""
    values = [] if returned is None else list(as_sequence(returned))
    if len(values) != len(list(metas.leaves())):
        metas = metas.without(family.optional)
    names = [name for name, _ in metas.leaves()]
    named_values = iter(zip(names, values, strict=False))

    def make_count_error() -> GuardError:
        expected = ", ".join(names) if len(names) < 12 else f"{len(names)} tensors"
        actual = f"{len(values)} value(s)" if values else "nothing"
        return GuardError(f"wrong outputs: expected {expected}, but the runner returned {actual}")

    def validate_next(attribute: str, meta: Tensor) -> Tensor:
        # A missing value is reported last, because a malformed forward output leaves `train` no gradients.
        if not (named_value := next(named_values, None)):
            raise make_count_error()
        name, value = named_value
        # A subclass could defer its work until the checker reads it.
        if type(value) not in (Tensor, torch.nn.Parameter) or value.layout != torch.strided:
            raise GuardError(f"wrong type: {name} is a {type(value).__name__}, not a plain dense tensor")
        if value.shape != meta.shape:
            raise GuardError(f"wrong shape: {name} is {list(value.shape)}, expected {list(meta.shape)}")
        if value.dtype != meta.dtype and attribute not in family.optional:
            raise GuardError(f"wrong dtype: {name} is {value.dtype}, expected {meta.dtype}")
        if value.device != meta.device:
            raise GuardError(f"wrong device: {name} is on {value.device}, expected {meta.device}")
        if attribute in family.laid_out and case.view == "dense" and not has_same_layout(value, meta):
            raise GuardError(f"wrong layout: {name} has strides {value.stride()}, expected {meta.stride()}")
        output: Tensor = value.detach() if value.requires_grad else value
        return output

    if len(values) > len(names):
        raise make_count_error()
    return metas.map_named(validate_next)


def check_aliasing(outputs: Tensors, inputs: GuardedInputs) -> None:
    """Raise if an output shares memory with an input. A gradient may alias an upstream gradient."""
    for name, output in outputs.leaves():
        if not (input_name := inputs.find_aliased_input(output)) or not output.numel():
            continue
        is_gradient = name.startswith("d") and name[1:].partition("[")[0] in vars(inputs.t)
        if not (is_gradient and input_name in {f"d{output_name}" for output_name in vars(outputs)}):
            raise GuardError(f"aliased output: {name} shares memory with the input {input_name}")


@contextmanager
def check_side_effects(
    inputs: GuardedInputs, read_only_values: Tensors, output_pairs: Sequence[TensorPair] = ()
) -> Iterator[None]:
    """Queue the comparisons on entry, and on exit raise if one found a side effect.

    Reading the result last saves a synchronization. The GuardError replaces any exception from the block,
    which the side effect may have caused. `output_pairs` has each output before and after the device
    was synchronized.
    """
    checks = [(UNFINISHED_WORK, "", pair) for pair in output_pairs]
    checks += [(STRAY_WRITE, name, pair) for name, pair in inputs.get_canary_pairs()]
    checks += [(INPUT_CHANGED, name, (x, inputs.aliases[name])) for name, x in read_only_values.leaves()]
    comparison = BitwiseComparison([pair for _, _, pair in checks])
    try:
        yield
    finally:
        for index in comparison.find_unequal():
            message, name, _ = checks[index]
            raise GuardError(message.format(name))


@contextmanager
def poison_allocator(output_metas: Tensors) -> Iterator[None]:
    """Fill the memory that the outputs will be allocated from, so that unwritten elements stand out."""
    metas = [meta for _, meta in output_metas.leaves()]
    blocks = [x.new_full((x.nbytes,), POISON_BYTE, dtype=torch.uint8) for x in metas if not x.is_cpu]
    libc = GLIBC if len(blocks) < len(metas) else None
    del blocks
    if libc:
        libc.mallopt(M_PERTURB, POISON_BYTE ^ 0xFF)
    try:
        yield
    finally:
        if libc:
            libc.mallopt(M_PERTURB, 0)


def is_poison(tensor: Tensor) -> Tensor:
    return view_as_integers(tensor) == int.from_bytes(bytes([POISON_BYTE] * tensor.itemsize), signed=True)
