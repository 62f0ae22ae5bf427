"""The planners respect CUDA's grid limits. Meta tensors have the sizes without the memory."""

import math
from contextlib import contextmanager

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")
from opstudy.kernels import adam_step, lstm, rnn_cell
from opstudy.kernels.launch import Launch
from opstudy.kernels.matmul import matmul

DTYPES = st.sampled_from([torch.float32, torch.float16])


@st.composite
def draw_sizes(draw, count, max_product_bits=33):
    """Draw `count` sizes near powers of two, whose product is about 2**max_product_bits at most."""
    exponents = []
    for _ in range(count):
        exponents.append(draw(st.integers(0, min(30, max_product_bits - sum(exponents)))))
    return [max(1, 2**exponent + draw(st.integers(-1, 1))) for exponent in draw(st.permutations(exponents))]


def make_meta_tensors(dtype, *shapes):
    return [torch.empty(shape, dtype=dtype, device="meta", requires_grad=True) for shape in shapes]


@contextmanager
def assert_grids_fit(is_hopper=False):
    """Record the grids instead of launching, and compare them with the limits in CUDA's documentation."""
    grids = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Launch, "__call__", lambda launch, *arguments: grids.append(launch.grid))
        patch.setattr("opstudy.kernels.ops.lstm.tiling.has_hopper_ptx", lambda device: is_hopper)
        yield
    assert grids
    assert all(math.prod(grid) < 2**31 and max(grid[1:]) < 2**16 for grid in grids), grids


@settings(max_examples=30)
@given(draw_sizes(4), DTYPES, st.booleans())
@example([1, 64 * 65_535 + 1, 16, 16], torch.float16, False)
@example([2, 2**26, 1, 1], torch.float32, True)
def test_lstm_grids_fit(sizes, dtype, is_hopper):
    steps, batch, input_size, hidden = sizes
    hidden = min(hidden, 2**15)
    state, weights = (batch, hidden), [(4 * hidden, input_size), (4 * hidden, hidden)]
    operands = make_meta_tensors(dtype, (min(steps, 8), batch, input_size), state, state, *weights)
    with assert_grids_fit(is_hopper):
        y, _, _ = lstm(*operands)
        y.backward(torch.empty_like(y))


@settings(max_examples=30)
@given(draw_sizes(4), DTYPES)
@example([2**30, 1, 1, 1], torch.float16)
@example([1, 1, 1, 2**30], torch.float32)
def test_rnn_cell_grids_fit(sizes, dtype):
    batch, input_size, state_size, hidden = sizes
    shapes = [(batch, input_size), (batch, state_size), (hidden, input_size), (hidden, state_size)]
    with assert_grids_fit():
        y = rnn_cell(*make_meta_tensors(dtype, *shapes, (hidden,), (batch, hidden)))
        y.backward(torch.empty_like(y))


@settings(max_examples=30)
@given(draw_sizes(3, max_product_bits=35))
def test_matmul_grids_fit(sizes):
    m, n, k = sizes
    with assert_grids_fit():
        matmul(*make_meta_tensors(torch.float32, (m, k), (k, n)))


@settings(max_examples=15)
@given(draw_sizes(3, max_product_bits=26), DTYPES)
@example([2**26, 1, 1], torch.float32)
def test_adam_grids_fit(sizes, dtype):
    tensor_lists = [make_meta_tensors(dtype, *sizes) for _ in range(4)]
    with assert_grids_fit():
        adam_step(*tensor_lists, torch.zeros(()))
