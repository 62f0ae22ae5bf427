"""Integer division by a multiplication and a shift. GPUs have no integer divider, so `//` is slow."""

import triton
import triton.language as tl


def make_divisor_constants(divisor: int, bits: int = 32) -> tuple[int, int, int]:
    """Return `divisor`, `multiplier` and `shift` for `fast_divmod`. The multiplier wraps to signed `bits`."""
    shift, sign_bit = (divisor - 1).bit_length(), 2 ** (bits - 1)
    multiplier = 2**bits * (2**shift - divisor) // divisor + 1
    return divisor, (multiplier + sign_bit) % 2**bits - sign_bit, shift


@triton.jit
def fast_divide(n: tl.tensor, multiplier: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Return `n // divisor` in the dtype of `multiplier`, int32 or int64. `n` must be in [0, its maximum]."""
    UNSIGNED: tl.constexpr = tl.uint64 if multiplier.dtype.primitive_bitwidth == 64 else tl.uint32
    high = tl.umulhi(n.to(UNSIGNED), multiplier.to(UNSIGNED)) + n.to(UNSIGNED)
    return (high >> shift.to(UNSIGNED)).to(multiplier.dtype)


@triton.jit
def fast_divmod(n: tl.tensor, divisor: tl.tensor, multiplier: tl.tensor, shift: tl.tensor) -> tl.tuple:
    """Return `divmod(n, divisor)`, within the limits of `fast_divide`."""
    quotient = fast_divide(n, multiplier, shift)
    return quotient, n - quotient * divisor
