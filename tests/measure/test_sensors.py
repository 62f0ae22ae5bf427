"""NVML readings, with a mock driver."""

import os
import time
from types import SimpleNamespace

import pynvml
import pytest
import torch

from opstudy.measure import sensors

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("running", "sample_ages", "expected"),
    [
        pytest.param(["self", 1], {"self": 0}, False, id="other process idle"),
        pytest.param(["self", 1], {"self": 0, 1: 0}, True, id="both busy"),
        pytest.param(["self", 1], {1: 0}, True, id="only other process busy"),
        pytest.param(["self", 1], {"self": 0, 1: 9.5}, False, id="busy before the lock"),
        pytest.param([1, 2], {2: 0}, False, id="another PID namespace"),
        pytest.param([1, 2], {1: 0, 2: 0}, True, id="two busy in another PID namespace"),
        pytest.param(["self"], None, False, id="not supported"),
    ],
)
def test_shared_gpu_is_detected(monkeypatch, running, sample_ages, expected):
    """`sample_ages` is the seconds since each process last ran work."""
    now, pids = time.time(), {"self": os.getpid(), 1: -1, 2: -2}

    def get_utilization(handle, since):
        if sample_ages is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [
            SimpleNamespace(pid=pids[name], smUtil=9, timeStamp=1e6 * (now + 5 - age))
            for name, age in sample_ages.items()
        ]

    processes = [SimpleNamespace(pid=pids[name]) for name in running]
    monkeypatch.setattr(sensors, "get_nvml_handle", lambda device: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetProcessUtilization", get_utilization)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda handle: processes)
    assert sensors.is_shared(GPU, since=now - 4) == expected


@pytest.mark.parametrize(("prefix", "expected"), [("GPU", "GPU-17"), ("MIG", "parent of MIG-17")])
def test_handle_is_found_for_gpu_and_mig_instance(monkeypatch, prefix, expected):
    def get_handle(uuid):
        if uuid != f"{prefix}-17":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return uuid

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="17"))
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", get_handle)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetDeviceHandleFromMigDeviceHandle", "parent of {}".format)
    assert sensors.get_nvml_handle.__wrapped__(GPU) == expected
