"""The PyTorch settings under which runners are checked and timed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from opstudy.core.torch_state import PRECISION_SWITCHES, get_precision, preserve_torch_state, set_precision


@contextmanager
def override_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set `owner.name` to `value` for the block. An equal value is not written, so it keeps inheriting."""
    previous = getattr(owner, name)
    if previous != value:
        setattr(owner, name, value)
    try:
        yield
    finally:
        if previous != value:
            setattr(owner, name, previous)


@contextmanager
def disable_tf32(dtype: str) -> Iterator[None]:
    """Turn TF32 off for the block if `dtype` is stored as float32.

    16-bit studies keep cuDNN's TF32 switch, without which cuDNN does not use tensor cores for bfloat16.
    """
    with preserve_torch_state(), ExitStack() as stack:
        if dtype in ("float32", "amp"):
            torch.set_float32_matmul_precision("highest")
            for switch in PRECISION_SWITCHES:
                if get_precision(*switch) != "ieee":
                    set_precision(*switch, "ieee")
            stack.enter_context(derive_cudnn_allow_tf32())
        yield


@contextmanager
def derive_cudnn_allow_tf32() -> Iterator[None]:
    """Make `cudnn.allow_tf32` and `cudnn.flags` read the `fp32_precision` switch.

    PyTorch raises when the legacy flag disagrees with that switch. Clearing the flag instead would stop
    cuDNN's switches from inheriting `torch.backends.fp32_precision` for the rest of the process.
    """

    def is_tf32_allowed(*_: object) -> bool:
        return get_precision("cuda", "conv") == "tf32"

    allow_tf32 = vars(type(torch.backends.cudnn))["allow_tf32"]
    with (
        patch.object(allow_tf32, "getter", is_tf32_allowed),
        patch.object(torch._C, "_get_cudnn_allow_tf32", is_tf32_allowed),
    ):
        yield


@contextmanager
def apply_study_settings(dtype: str, device: torch.device) -> Iterator[None]:
    """Make a study independent of the caller's grad mode and autocast, and restore the caller's state."""
    with (
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        torch.inference_mode(False),
        torch.enable_grad(),
        # Handing a backward pass to autograd's worker thread can take longer than the pass, and erratically.
        # A network pays for that once per pass, not once per op.
        torch.autograd.set_multithreading_enabled(False),
        disable_tf32(dtype),
    ):
        # Inside a `torch.autocast` block, a runner's own block would never clear its cache of cast weights.
        for device_type in ("cpu", "cuda"):
            torch.set_autocast_enabled(device_type, False)
        yield
