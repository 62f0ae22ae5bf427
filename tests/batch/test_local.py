"""Spreading jobs over local GPUs."""

import threading
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from opstudy.batch import local
from opstudy.batch.request import Request

GPUS = [torch.device("cuda", index) for index in range(3)]


def simulate_host(monkeypatch, core_count, memory_job_count):
    process = SimpleNamespace(cpu_affinity=lambda: range(core_count))
    memory = SimpleNamespace(available=memory_job_count * local.HOST_BYTES_PER_JOB)
    monkeypatch.setattr(
        local, "psutil", SimpleNamespace(Process=lambda: process, virtual_memory=lambda: memory)
    )
    monkeypatch.setattr(local, "get_memory_capacity", lambda device: 80 * 10**9)


@pytest.mark.parametrize(
    ("core_count", "memory_job_count", "expected"),
    [(5, 99, [2, 2, 2]), (64, 4, [2, 1, 1]), (1, 0, [1, 1, 1])],
)
def test_slots_are_spread_evenly_and_every_gpu_has_one(monkeypatch, core_count, memory_job_count, expected):
    simulate_host(monkeypatch, core_count, memory_job_count)
    slots = local.assign_worker_slots(GPUS)
    assert slots[:3] == GPUS
    assert [slots.count(gpu) for gpu in GPUS] == expected


def test_waiting_jobs_leave_memory_for_largest_case(monkeypatch):
    simulate_host(monkeypatch, 64, 64)
    huge, quick = (
        local.get_free_gpu_bytes(GPUS, Request(suites=[name]).build_jobs()) for name in ("huge", "quick")
    )
    assert (
        len(local.assign_worker_slots(GPUS[:1], huge)) < 17 < len(local.assign_worker_slots(GPUS[:1], quick))
    )


def test_cpu_has_one_slot(monkeypatch):
    simulate_host(monkeypatch, 64, 64)
    cpu = torch.device("cpu")
    assert local.assign_worker_slots([cpu]) == [cpu]
    assert local.assign_worker_slots([cpu, *GPUS]).count(cpu) == 1


def test_jobs_run_concurrently_one_per_slot(monkeypatch, tmp_path):
    simulate_host(monkeypatch, 1, 0)
    barrier = threading.Barrier(len(GPUS), timeout=20)

    def produce_report(job, device, *_):
        barrier.wait()
        return {"device": device}

    monkeypatch.setattr(local, "produce_report", produce_report)
    finished = local.execute_locally(
        GPUS, Request(families=["lstm", "pooling"]).build_jobs(), tmp_path, print
    )
    assert Counter(get_files()["device"] for _, get_files in finished) == {str(gpu): 2 for gpu in GPUS}
