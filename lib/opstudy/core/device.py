"""Device selection and device properties."""

import platform
import re
import shutil
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import pynvml
import torch

from opstudy.core.errors import DeviceLostError, UsageError

CGROUP = Path("/sys/fs/cgroup")


def resolve_device(requested: str | torch.device | None = None) -> torch.device:
    """Return the `requested` device, by default the accelerator. Raises UsageError if it does not exist."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device_count = torch.accelerator.device_count() if accelerator else 0
    available = ["cpu", *(f"{accelerator.type}:{index}" for index in range(device_count) if accelerator)]
    name = str(requested or accelerator or "cpu").strip().lower()
    if accelerator and name in (accelerator.type, "gpu"):
        name = f"{accelerator.type}:{torch.accelerator.current_device_index()}"
    if name not in available:
        raise UsageError(
            f"no device {str(requested)!r} here; choose from {', '.join(available)}. "
            f"{describe_unusable_gpu()}".strip()
        )
    return torch.device(name)


def describe_unusable_gpu() -> str:
    """Return a sentence if the machine has a GPU driver that this torch cannot use, or else nothing."""
    if torch.accelerator.is_available() or not (shutil.which("nvidia-smi") or Path("/dev/kfd").exists()):
        return ""
    return f"There is a GPU, but torch {torch.__version__} cannot use it: see pytorch.org/get-started."


def get_device_name(device: torch.device) -> str:
    if device.type in ("cuda", "xpu"):
        return str(torch.get_device_module(device).get_device_name(device))
    if device.type != "cpu":
        return device.type.upper()
    with suppress(OSError):
        if model := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return f"{model[1]} (CPU)"
    return f"{platform.machine()} (CPU)"


def describe_device(device: torch.device) -> str:
    return f"Device: {get_device_name(device)} ({device}). {describe_unusable_gpu()}".strip()


def get_environment(device: torch.device) -> dict[str, Any]:
    """Return the device name and library versions. No value identifies the machine or its user."""
    environment = {
        "device": get_device_name(device),
        "device_type": device.type,
        "opstudy": get_package_version("opstudy"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    if device.type == "cpu":
        return environment | {"threads": torch.get_num_threads()}
    environment |= {
        "triton": get_package_version("triton"),
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
    }
    if device.type == "cuda":
        environment |= {"cudnn": torch.backends.cudnn.version(), "driver": get_driver_version()}
    return {name: value for name, value in environment.items() if value}


def get_driver_version() -> str | None:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    return None


def get_package_version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def check_device_alive(device: torch.device) -> None:
    """Raise DeviceLostError if `device` can no longer run a kernel."""
    try:
        torch.ones(1, device=device).item()
        synchronize(device)
    except torch.OutOfMemoryError:
        return
    except RuntimeError as error:
        raise DeviceLostError(f"the device's context was lost: {str(error).splitlines()[0]}") from error


def get_memory_capacity(device: torch.device) -> int:
    """Return the bytes available to a case. A GPU's lock can exclude all other reports."""
    if device.type in ("cuda", "xpu"):
        return int(0.97 * torch.get_device_module(device).get_device_properties(device).total_memory)
    available = psutil.virtual_memory().available
    for limit in (CGROUP / "memory.max", CGROUP / "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            available = min(available, int(limit.read_text()) - psutil.Process().memory_info().rss)
    return int(0.8 * available)


def release_memory(device: torch.device, max_cached_bytes: int = 0) -> None:
    """Empty PyTorch's caching allocator if it reserves more than `max_cached_bytes`."""
    if device.type in ("cuda", "xpu") and torch.accelerator.memory_reserved(device) > max_cached_bytes:
        torch.accelerator.empty_cache()
