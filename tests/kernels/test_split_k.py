"""The split-K barrier of the matmul kernels."""

import pytest
import torch

from tests.kernels.support import DEVICE

pytest.importorskip("triton")
import triton
import triton.language as tl

from opstudy.kernels.matmul import matmul
from opstudy.kernels.matmul.split_k import COUNTER_TAG, TIMEOUT_FLAG, wait_for_peers


@triton.jit
def barrier_kernel(counter_ptr, earlier_value_ptr, out_ptr):
    is_complete, first_block, block_stride = wait_for_peers(counter_ptr, tl.load(earlier_value_ptr), 3, 2)
    tl.store(out_ptr, tl.where(is_complete, first_block, -1))
    tl.store(out_ptr + 1, block_stride)


def run_peer(counter, earlier_value):
    """Return the blocks, out of six, that one of three peers reduces if no other arrives while it polls."""
    out = torch.empty(2, dtype=torch.int32, device=DEVICE)
    barrier_kernel[(1,)](counter, earlier_value, out)
    first_block, block_stride = out.tolist()
    return [] if first_block < 0 else list(range(first_block, 6, block_stride))


@pytest.mark.parametrize("reads_before_first_arrival", [False, True])
@pytest.mark.parametrize(
    "initial_value", [0, -1, 2, TIMEOUT_FLAG.value, COUNTER_TAG.value - 1, COUNTER_TAG.value % 2**32 + 2]
)
def test_last_peer_reduces_all_blocks_after_timeouts(initial_value, reads_before_first_arrival):
    counter = torch.tensor([initial_value], device=DEVICE)
    earlier_value = counter.clone() if reads_before_first_arrival else counter
    assert [run_peer(counter, earlier_value) for _ in range(3)] == [[], [], [0, 1, 2, 3, 4, 5]]
    assert counter.item() == 0


def test_last_peer_reduces_only_its_blocks_while_others_poll():
    counter = torch.tensor([COUNTER_TAG.value + 2], device=DEVICE)
    assert run_peer(counter, counter) == [0, 3]
    assert counter.item() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(40, 24, 3000), (1024, 256, 9600)])
def test_concurrent_graphs_are_deterministic(sizes):
    m, n, k = sizes
    a, b = torch.randn(m, k, device=DEVICE), torch.randn(k, n, device=DEVICE)
    expected, graphs, results = matmul(a, b), [torch.cuda.CUDAGraph() for _ in range(2)], []
    for graph in graphs:
        with torch.cuda.graph(graph):
            results += [matmul(a, b) for _ in range(20)]
    torch.cuda.synchronize()
    for graph, stream in [(graph, torch.cuda.Stream()) for graph in graphs] * 3:
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected) for result in results)
