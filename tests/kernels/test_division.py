"""Integer division by a multiplication and a shift."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.support import DEVICE

pytest.importorskip("triton")
import triton
import triton.language as tl

from opstudy.kernels.division import fast_divmod, make_divisor_constants


@triton.jit
def divmod_kernel(dividends_ptr, constants_ptr, out_ptr, COUNT: tl.constexpr):
    offsets = tl.arange(0, COUNT)
    divisor, multiplier, shift = (
        tl.load(constants_ptr),
        tl.load(constants_ptr + 1),
        tl.load(constants_ptr + 2),
    )
    quotient, remainder = fast_divmod(tl.load(dividends_ptr + offsets), divisor, multiplier, shift)
    tl.store(out_ptr + 2 * offsets, quotient)
    tl.store(out_ptr + 2 * offsets + 1, remainder)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@given(data=st.data())
def test_fast_divmod_is_exact(dtype, data):
    bits, max_value = torch.iinfo(dtype).bits, torch.iinfo(dtype).max
    near_powers_of_two = [2**power + offset for power in range(1, bits - 1) for offset in (-1, 0, 1)]
    divisor = data.draw(st.integers(1, max_value) | st.sampled_from([*near_powers_of_two, max_value]))
    # The multiplier's error grows with the dividend, and first changes the quotient just below a multiple.
    max_multiple = max_value // divisor * divisor
    dividends = [0, 1, divisor - 1, divisor, max_multiple - 1, max_multiple, max_value]
    dividends.append(data.draw(st.integers(0, max_value)))
    out = torch.empty(len(dividends), 2, dtype=dtype, device=DEVICE)
    constants = out.new_tensor(make_divisor_constants(divisor, bits))
    divmod_kernel[(1,)](out.new_tensor(dividends), constants, out, len(dividends))
    assert out.tolist() == [list(divmod(dividend, divisor)) for dividend in dividends]
