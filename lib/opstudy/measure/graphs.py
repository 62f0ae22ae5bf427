"""Captures a call as a CUDA graph."""

import warnings
from contextlib import suppress
from dataclasses import dataclass

import torch

from opstudy.core.device import check_device_alive
from opstudy.core.errors import GuardError
from opstudy.core.runner import Call


@dataclass(frozen=True)
class GraphReplay:
    """Replays `graph` and returns the captured call's return value, whose tensors it overwrites."""

    graph: torch.cuda.CUDAGraph
    returned: object

    def __call__(self) -> object:
        self.graph.replay()
        return self.returned


def capture_graph(call: Call, device: torch.device) -> GraphReplay | None:
    """Return None if `call` cannot be captured. The current stream must not be the default stream."""
    graph, pool = torch.cuda.CUDAGraph(keep_graph=True), torch.cuda.graph_pool_handle()
    replay, sync_debug_mode = None, torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        graph.capture_begin(pool=pool)
        # PyTorch then raises on a synchronization, before it can invalidate the capture.
        torch.cuda.set_sync_debug_mode("error")
        try:
            with suppress(RuntimeError):
                replay = GraphReplay(graph, call())
        finally:
            torch.cuda.set_sync_debug_mode(sync_debug_mode)
            is_valid = end_capture(graph, pool, device)
    return replay if is_valid else None


def end_capture(graph: torch.cuda.CUDAGraph, pool: tuple[int, int], device: torch.device) -> bool:
    try:
        graph.capture_end()
        graph.instantiate()
    except RuntimeError as error:
        # A failed capture leaves the allocator and the random generator in capture mode until one succeeds.
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(device.index, pool)  # type: ignore[attr-defined, unused-ignore]
        empty = torch.cuda.CUDAGraph()
        empty.capture_begin()
        empty.capture_end()
        check_device_alive(device)
        if "unjoined" in str(error):
            raise GuardError(
                "unfinished work: the runner started work on another stream and did not wait"
            ) from None
        return False
    return True
