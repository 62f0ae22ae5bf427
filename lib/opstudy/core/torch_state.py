"""PyTorch's process-wide settings: saving them, and restoring those that a runner changed."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

BACKENDS: Any = torch.backends
# (backend, op) of each `fp32_precision` switch. A switch inherits from the "all" entries before it.
PRECISION_SWITCHES = [
    ("generic", "all"),
    *((backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
]


@dataclass(frozen=True)
class Setting:
    getter: Callable[[], Any]
    setter: Callable[[Any], object]

    @classmethod
    def from_attribute(cls, owner: object, name: str) -> "Setting":
        return cls(partial(getattr, owner, name), partial(setattr, owner, name))

    def get_value(self) -> Any:
        """Return None where PyTorch refuses to read a legacy flag that disagrees with `fp32_precision`."""
        with suppress(RuntimeError):
            return self.getter()
        return None


def get_precision(backend: str, op: str) -> str:
    return torch._C._get_fp32_precision_getter(backend, op)


def set_precision(backend: str, op: str, precision: str) -> None:
    """Set an `fp32_precision` switch, letting it inherit `precision` if its parent has that value."""
    torch._C._set_fp32_precision_setter(backend, op, "none")
    if get_precision(backend, op) != precision:
        torch._C._set_fp32_precision_setter(backend, op, precision)


def is_flushing_denormals() -> bool:
    """PyTorch has no getter for `set_flush_denormal`, which also governs Python's own floats."""
    return sys.float_info.min / 2 == 0


def set_default_device(device: torch.device) -> None:
    # An explicit "cpu" would install a function mode that slows every call down.
    torch.set_default_device(None if device.type == "cpu" else device)


SETTINGS = [
    Setting(torch.get_default_dtype, torch.set_default_dtype),
    Setting(torch.get_default_device, set_default_device),
    Setting(torch.is_grad_enabled, torch.set_grad_enabled),
    Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    Setting(torch.get_num_threads, torch.set_num_threads),
    Setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    Setting(is_flushing_denormals, torch.set_flush_denormal),
    *(
        Setting(partial(torch.is_autocast_enabled, name), partial(torch.set_autocast_enabled, name))
        for name in ("cpu", "cuda")
    ),
    *(Setting.from_attribute(BACKENDS.cudnn, name) for name in ("enabled", "benchmark", "deterministic")),
    Setting.from_attribute(BACKENDS.mkldnn, "enabled"),
    *(
        Setting(getattr(BACKENDS.cuda, f"{name}_sdp_enabled"), getattr(BACKENDS.cuda, f"enable_{name}_sdp"))
        for name in ("flash", "mem_efficient", "math", "cudnn")
    ),
    Setting.from_attribute(BACKENDS.cuda.matmul, "allow_fp16_accumulation"),
    Setting.from_attribute(BACKENDS.cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    Setting.from_attribute(BACKENDS.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    *(Setting(partial(get_precision, *key), partial(set_precision, *key)) for key in PRECISION_SWITCHES),
    Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    Setting(torch._C._get_cudnn_allow_tf32, torch._C._set_cudnn_allow_tf32),
]


def get_torch_state() -> list[Any]:
    """Return the value of each entry of SETTINGS."""
    return [setting.get_value() for setting in SETTINGS]


def set_torch_state(state: Sequence[Any]) -> None:
    """Write the values in `state` that differ from the current ones. Others keep inheriting."""
    # Writing a legacy TF32 flag overwrites some `fp32_precision` switches, which the second pass restores.
    for _ in range(2):
        if get_torch_state() == state:
            return
        for setting, value in zip(SETTINGS, state, strict=True):
            if value is not None and setting.get_value() != value:
                setting.setter(value)


@contextmanager
def preserve_torch_state() -> Iterator[None]:
    """Restore PyTorch's settings on exit."""
    state = get_torch_state()
    try:
        yield
    finally:
        set_torch_state(state)


@contextmanager
def seed_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators of the CPU and of `device` for the block, and then restore their state."""
    devices = [] if device.type in ("cpu", "meta") else [device]
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"):
        torch.default_generator.manual_seed(seed)
        for accelerator in devices:
            state = torch.Generator(accelerator).manual_seed(seed).get_state()
            torch.get_device_module(accelerator).set_rng_state(state, accelerator)
        yield
