"""The patch to Triton's interpreter."""

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder

from opstudy.kernels.launch import Launch


@triton.jit
def masked_fill_kernel(out_ptr, count):
    offsets = tl.arange(0, 4)
    mask = (offsets < count) & (tl.program_id(0) == 0)
    assert mask.handle.data.dtype == bool
    tl.store(out_ptr + offsets, 1 + tl.program_id(0), mask)


@pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="it inspects the interpreter's arrays")
def test_scalar_comparison_broadcasts_as_booleans_only_during_launch():
    out, original_binary_op = torch.zeros(4, dtype=torch.int32), InterpreterBuilder.binary_op
    Launch(masked_fill_kernel, (2,), 3)(out)
    assert out.tolist() == [1, 1, 1, 0]
    assert InterpreterBuilder.binary_op is original_binary_op
