"""A GPU's clock and utilization, from NVML. Other devices have no readings."""

import os
import time
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import pynvml
import torch

# NVML's throttle reasons for the power cap, hardware slowdowns and thermal limits.
THROTTLE_REASONS = 0x04 | 0x08 | 0x20 | 0x40 | 0x80
# The longest interval that one utilization sample covers.
SAMPLE_SECONDS = 1.1


@cache
def get_nvml_handle(device: torch.device) -> Any:
    pynvml.nvmlInit()
    uuid = torch.cuda.get_device_properties(device).uuid
    with suppress(pynvml.NVMLError):
        return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    # A MIG instance has no clock of its own, so its parent GPU is read.
    return pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(
        pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
    )


@cache
def get_max_clock(device: torch.device) -> int:
    return int(pynvml.nvmlDeviceGetMaxClockInfo(get_nvml_handle(device), pynvml.NVML_CLOCK_SM))


def read_clock(device: torch.device) -> tuple[int | None, bool | None]:
    """Return the SM clock in MHz and whether it is throttled.

    A reading is reused for 0.25 s, because a query takes longer than timing a small kernel.
    """
    return _query_clock(device, int(4 * time.monotonic())) if device.type == "cuda" else (None, None)


@lru_cache(maxsize=1)
def _query_clock(device: torch.device, time_bucket: int) -> tuple[int | None, bool | None]:
    with suppress(pynvml.NVMLError):
        handle = get_nvml_handle(device)
        clock_mhz = pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM)
        if clock_mhz >= 0.95 * get_max_clock(device):
            return clock_mhz, False
        return clock_mhz, bool(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle) & THROTTLE_REASONS)
    return None, None


def is_shared(device: torch.device, since: float) -> bool:
    """Return whether another process has recently run work on the GPU, after the time `since`."""
    return device.type == "cuda" and _query_sharing(device, since, int(2 * time.monotonic()))


@lru_cache(maxsize=1)
def _query_sharing(device: torch.device, since: float, time_bucket: int) -> bool:
    start = max(since + SAMPLE_SECONDS, time.time() - SAMPLE_SECONDS)
    if start > time.time():
        return False
    with suppress(pynvml.NVMLError):
        handle = get_nvml_handle(device)
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, int(start * 1e6))
        busy_pids = {sample.pid for sample in samples if sample.smUtil and sample.timeStamp > start * 1e6}
        if len(busy_pids) != 1 or os.getpid() in busy_pids:
            return len(busy_pids) > 1
        # In a container NVML may report this process under another PID, which may be the busy one.
        return os.getpid() in {process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)}
    return False
