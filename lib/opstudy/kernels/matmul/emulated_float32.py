"""float32 matmul on TF32 tensor cores, whose operands have 11 significant bits (3xTF32).

Each operand is split into a high and a low part, and a·b is computed as high·high + high·low + low·high.
"""

import triton
import triton.language as tl

# Operands are scaled by this factor, so that the low part of a subnormal value does not underflow.
OPERAND_SCALE = tl.constexpr(2.0**24)


@triton.jit
def split_high_low(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the parts of `x * OPERAND_SCALE`. The high part is rounded here, as tensor cores truncate."""
    x *= OPERAND_SCALE
    high = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return high, x - high


# fmt: off
@triton.jit
def unscale_or_recompute(
    accumulator: tl.tensor, a_ptrs: tl.tensor, stride_ak: tl.tensor, mask_m: tl.tensor,
    b_ptrs: tl.tensor, stride_bk: tl.tensor, mask_n: tl.tensor, K: tl.tensor,
) -> tl.tensor:
    # fmt: on
    """Remove `OPERAND_SCALE` from `accumulator`, or recompute the tile in float32 if it is not finite.

    An infinity cannot be split, and a large value overflows when scaled. `a_ptrs` and `b_ptrs` point to the
    first element along K of each row of A and each column of B.
    """
    accumulator *= 1 / (OPERAND_SCALE * OPERAND_SCALE)
    is_nonfinite = ~(tl.abs(accumulator) < float("inf"))
    if tl.max(tl.max(is_nonfinite.to(tl.int32), 1), 0):
        # Zeros in the accumulator's layout, for both Triton and Gluon.
        accumulator = is_nonfinite.to(tl.float32) * 0
        for k in range(K):
            a = tl.load(a_ptrs + tl.cast(k, tl.int64) * stride_ak, mask_m, other=0)
            accumulator += a * tl.load(b_ptrs + tl.cast(k, tl.int64) * stride_bk, mask_n, other=0)
    return accumulator
