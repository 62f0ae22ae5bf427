"""Restoration of a model's state and of the random number generators after a forward pass."""

import copy
import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


@contextmanager
def preserve_state(model: nn.Module, inputs: Iterable[Any]) -> Iterator[None]:
    tensors = [*model.parameters(), *model.buffers()]
    devices = {value.device for value in (*tensors, *inputs) if isinstance(value, Tensor)}
    with ExitStack() as exit_stack:
        exit_stack.callback(random.setstate, random.getstate())
        exit_stack.callback(np.random.set_state, np.random.get_state())
        exit_stack.enter_context(torch.random.fork_rng(devices=[]))
        for device in devices - {torch.device("cpu")}:
            exit_stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        for module in model.modules():
            # Shallow copies cover the training flag, hooks, buffers and caches in a list or dict.
            for value in (vars(module), *vars(module).values()):
                if isinstance(value, dict | list):
                    exit_stack.callback(restore_items, value, copy.copy(value))
        for tensor in tensors:
            if not tensor.is_meta:
                # The copy is in host memory, because a second model might not fit on the device.
                exit_stack.callback(restore_values, tensor, tensor.detach().to("cpu", copy=True))
        yield


def restore_items(container: Any, saved: Any) -> None:
    if isinstance(container, list):
        container[:] = saved
    # An unmodified dict is not written, because it can be a read-only subclass.
    elif list(container) != list(saved) or any(container[key] is not saved[key] for key in saved):
        container.clear()
        container.update(saved)


def restore_values(tensor: Tensor, saved: Tensor) -> None:
    """Write through `.data`, which keeps the version counter, so that an existing graph can run backward."""
    if tensor.layout != torch.strided or tensor.shape != saved.shape:
        tensor.data = saved.to(tensor.device)
    elif not torch.equal(tensor.cpu(), saved):
        tensor.data.copy_(saved)
