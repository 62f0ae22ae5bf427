"""The two CUDA driver calls that PyTorch does not expose. On ROCm they do nothing."""

import ctypes
from functools import cache

import torch


@cache
def load_driver() -> ctypes.CDLL | None:
    return ctypes.CDLL("libcuda.so.1") if torch.version.cuda else None


def reset_persisting_l2() -> None:
    """Make persisting L2 lines evictable. An access-policy window would otherwise survive the flush."""
    if driver := load_driver():
        driver.cuCtxResetPersistingL2Cache()


def count_graph_nodes(graph: torch.cuda.CUDAGraph) -> int | None:
    """Return the number of kernels, copies and memsets in `graph`."""
    if not (driver := load_driver()):
        return None
    node_count = ctypes.c_size_t()
    status = driver.cuGraphGetNodes(ctypes.c_void_p(graph.raw_cuda_graph()), None, ctypes.byref(node_count))
    return None if status else node_count.value
