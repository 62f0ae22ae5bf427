"""Plain Triton equivalents of the pooling kernels' inline PTX, which the interpreter cannot run."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
import triton.language as tl

from opstudy.kernels.ops.pooling import functional, ptx
from opstudy.kernels.ops.pooling.window import accumulate_tap

# One buffer is enough: programs run sequentially, and each copies an allocation out before the next one.
SHARED_MEMORY = torch.zeros(2**20, dtype=torch.uint8)


def pack_halves(low, high):
    return (low.to(tl.int32) & 0xFFFF) | (high.to(tl.int32) << 16)


def unpack_halves(word):
    return word.to(tl.int16), (word >> 16).to(tl.int16)


def accumulate_packed_max(accumulator, argmax, value, tap, dtype):
    def to_float32(half):
        return half.to(dtype, bitcast=True).to(tl.float32)

    halves = zip(*map(unpack_halves, (accumulator, argmax, value, tap)), strict=True)
    maxima, argmaxes = zip(
        *(
            accumulate_tap(to_float32(a), a_index, to_float32(b), b_index, True)
            for a, a_index, b, b_index in halves
        ),
        strict=True,
    )
    maximum_bits = (maximum.to(dtype).to(tl.int16, bitcast=True) for maximum in maxima)
    return pack_halves(*maximum_bits), pack_halves(*argmaxes)


def get_shared_pointer(address, dtype):
    return (address.to(tl.int64) + SHARED_MEMORY.data_ptr()).to(tl.pointer_type(dtype))


def allocate_shared(byte_count):
    """Allocate at the end of the buffer, so that `store_shared` detects an overflow."""
    SHARED_MEMORY.fill_(0xAB)
    return tl.cast(len(SHARED_MEMORY) - int(byte_count), tl.int32)


def store_shared(address, value, mask):
    assert not (mask.handle.data & (address.handle.data >= len(SHARED_MEMORY))).any()
    tl.store(get_shared_pointer(address, value.dtype), value, mask)


def copy_from_shared(global_address, shared_address, mask, byte_count):
    assert not (global_address.handle.data[mask.handle.data] % byte_count).any()
    offsets = tl.arange(0, byte_count)[None, :]
    values = tl.load(get_shared_pointer(shared_address + offsets, tl.uint8), mask)
    tl.store((global_address + offsets).to(tl.pointer_type(tl.uint8)), values, mask)


def prefetch_l2(ptr, numel, mask):
    """Do nothing, because a prefetch does not affect results."""


@contextmanager
def emulate_ptx():
    """Make pooling plan for Hopper, and replace the functions of `ptx` with those of this module."""
    functions = (
        pack_halves,
        unpack_halves,
        accumulate_packed_max,
        allocate_shared,
        store_shared,
        copy_from_shared,
        prefetch_l2,
    )
    with (
        patch.object(functional, "has_hopper_ptx", return_value=True),
        patch.multiple(ptx, **{function.__name__: function for function in functions}),
    ):
        yield
