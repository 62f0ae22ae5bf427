"""Tensor addresses as integer kernel arguments, so that one compiled kernel serves any set of tensors."""

from collections.abc import Iterable

import triton
import triton.language as tl

# An address is encoded as 2·address + ADDRESS_TAG. That is always odd and needs 64 bits, so Triton never
# specializes on it.
ADDRESS_TAG = tl.constexpr(2**62 + 1)


def get_integer_dtype(itemsize: int) -> tl.dtype:
    """Return the dtype in which elements of `itemsize` bytes are copied. Integers preserve every bit."""
    return tl.dtype(f"int{8 * itemsize}")


def encode_addresses(addresses: Iterable[int]) -> tuple[int, ...]:
    tag = ADDRESS_TAG.value
    return tuple([2 * address + tag for address in addresses])


@triton.jit
def decode_address(encoded_address: tl.tensor) -> tl.tensor:
    return (encoded_address - ADDRESS_TAG) >> 1


@triton.jit
def to_aligned_pointer(address: tl.tensor, DTYPE: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(address.to(tl.pointer_type(DTYPE)), ALIGNMENT)
