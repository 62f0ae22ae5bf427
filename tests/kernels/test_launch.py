"""`Launch` validates its grid, and launches compiled kernels directly."""

import weakref
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

import triton

from opstudy.kernels.launch import Launch


@triton.jit
def empty_kernel(x_ptr):
    pass


@pytest.mark.parametrize("grid", [(2**31,), (1, 65_536), (1, 1, 65_536), (2**16, 2**15)])
def test_grid_beyond_limits_raises(grid):
    with pytest.raises(ValueError, match=r"empty_kernel: grid .* exceeds CUDA's limits"):
        Launch(empty_kernel, grid)


@pytest.mark.parametrize("grid", [(2**31 - 1, 1, 1), (1, 65_535, 1), (1, 1, 65_535)])
def test_grid_at_limits_is_accepted(grid):
    assert Launch(empty_kernel, grid).grid == grid


class FakeCompiledKernel:
    function, packed_metadata = 1234, ()

    def __init__(self, direct_calls):
        self.run = lambda *arguments: direct_calls.append(arguments)


class FakeKernel:
    """A kernel without a cache, so that only a `Launch` can keep its compiled kernels alive."""

    def __init__(self):
        self.compiled_references, self.options, self.direct_calls = [], [], []

    def __getitem__(self, grid):
        def dispatch_kernel(*arguments, **options):
            compiled = FakeCompiledKernel(self.direct_calls)
            self.compiled_references.append(weakref.ref(compiled))
            self.options.append(options)
            return compiled

        return dispatch_kernel


@pytest.fixture
def fake_kernel(monkeypatch):
    driver = SimpleNamespace(active=SimpleNamespace(get_current_stream=lambda device: "stream"))
    monkeypatch.setattr(triton.runtime, "driver", driver)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    return FakeKernel()


def test_direct_launch_keeps_compiled_kernel_alive(fake_kernel):
    launch, x = Launch(fake_kernel, (3,), 7), torch.zeros(4)
    launch(x)
    launch(x)
    (reference,) = fake_kernel.compiled_references
    assert reference() is not None
    assert fake_kernel.direct_calls == [(3, 1, 1, "stream", 1234, (), None, None, None, x.data_ptr(), 7)]


def test_each_pointer_alignment_is_dispatched_once(fake_kernel):
    launch, x = Launch(fake_kernel, (1,)), torch.zeros(8)
    for offset in (0, 1, 4, 2):
        launch(x[offset:])
    assert len(fake_kernel.compiled_references) == len(fake_kernel.direct_calls) == 2


def test_launch_requests_fused_multiply_add(fake_kernel):
    Launch(fake_kernel, (1,), num_warps=2)(torch.zeros(4))
    assert fake_kernel.options == [{"enable_fp_fusion": True, "num_warps": 2}]
