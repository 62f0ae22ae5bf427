"""The tensors that a runner receives: private copies with the case's strides, surrounded by guard bands."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from opstudy.check.bitwise import TensorPair
from opstudy.core.case import Case
from opstudy.core.fields import View
from opstudy.core.tensors import Tensors, view_as_integers

# Repeated, this byte is a finite number in every dtype. A NaN would survive a stray read-modify-write.
CANARY_BYTE = 0x3B
# A multiple of every alignment that a kernel may assume.
GUARD_BAND_BYTES = 512
ROW_PADDING = 3


def compute_strides(meta: Tensor, view: View) -> list[int]:
    innermost_first = sorted(range(meta.ndim), key=lambda axis: (meta.stride(axis), -axis))
    if view == "transposed":
        innermost_first.reverse()
    strides, stride = [0] * meta.ndim, 2 if view == "strided" else 1
    for axis in innermost_first:
        strides[axis] = stride
        stride *= max(meta.shape[axis], 1)
        if view == "padded" and axis == innermost_first[0]:
            stride += ROW_PADDING
    return strides


def make_canaries(byte_count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((byte_count,), CANARY_BYTE, dtype=torch.uint8, device=device).view(dtype)


class GuardedTensor:
    """One tensor inside a buffer whose other bytes are canaries."""

    def __init__(self, meta: Tensor, view: View, get_canaries: Callable[..., Tensor]) -> None:
        strides = meta.stride() if view in ("dense", "offset") else compute_strides(meta, view)
        max_offset = sum((size - 1) * stride for size, stride in zip(meta.shape, strides, strict=True))
        span = max_offset + 1 if meta.numel() else 0
        offset = GUARD_BAND_BYTES // meta.itemsize + (1 if view == "offset" else 0)
        sizes = [offset, span, GUARD_BAND_BYTES // meta.itemsize]
        buffer = make_canaries(sum(sizes) * meta.itemsize, meta.dtype, meta.device)
        # `set_` shares the buffer without making the tensor a view, which a user's tensor would not be.
        self.tensor = meta.new_empty(0).set_(buffer.untyped_storage(), offset, meta.shape, strides)
        # The bands have the tensor's dtype, so one launch compares them together with it.
        head, interior, tail = buffer.split_with_sizes(sizes)
        self._bands = [(band, get_canaries(band.nbytes, meta.dtype, meta.device)) for band in (head, tail)]
        self._interior_with_gaps = interior if span > meta.numel() else None

    def get_canary_pairs(self) -> list[TensorPair]:
        """Return pairs that are equal unless a canary was overwritten."""
        if self._interior_with_gaps is None:
            return self._bands
        canary = int.from_bytes(bytes([CANARY_BYTE] * self.tensor.itemsize))
        interior_count, tensor_count = (
            (view_as_integers(tensor) != canary).sum() for tensor in (self._interior_with_gaps, self.tensor)
        )
        return [*self._bands, (interior_count, tensor_count)]


class GuardedInputs:
    """A case's inputs as guarded tensors. `load` changes their values and nothing else."""

    def __init__(self, case: Case, metas: Tensors) -> None:
        # The cache is per instance: if it were global, one runner's stray write could fail the others.
        get_canaries = cache(make_canaries)
        self._guarded_tensors = metas.map_named(
            lambda name, meta: GuardedTensor(
                meta, case.view if case.viewed in ("all", name) else "dense", get_canaries
            )
        )
        self.t = self._guarded_tensors.map(lambda guarded: guarded.tensor)
        # These aliases have their own version counters. Writing through them changes no address, identity
        # or `_version` of `t`, so a runner that caches by any of those returns a stale result and fails.
        self.aliases = {name: tensor.data for name, tensor in self.t.leaves()}
        self._names_by_storage = {x.untyped_storage().data_ptr(): name for name, x in self.aliases.items()}

    def find_aliased_input(self, tensor: Tensor) -> str | None:
        """Return the name of the input whose storage `tensor` shares, if any."""
        return self._names_by_storage.get(tensor.untyped_storage().data_ptr())

    def load(self, values: Tensors) -> None:
        for name, value in values.leaves():
            self.aliases[name].copy_(value)

    def get_canary_pairs(self) -> list[tuple[str, TensorPair]]:
        guarded_tensors = self._guarded_tensors.leaves()
        return [(name, pair) for name, guarded in guarded_tensors for pair in guarded.get_canary_pairs()]
