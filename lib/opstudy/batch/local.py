"""Executes jobs on this machine's devices."""

import itertools
import math
import queue
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from threading import Event

import psutil
import torch

from opstudy.batch.job import FinishedJob, Job, JobProgressCallback
from opstudy.batch.produce import produce_report
from opstudy.core.device import get_memory_capacity

# The host memory of one report's process, and its GPU memory while it waits for the GPU lock.
HOST_BYTES_PER_JOB, IDLE_GPU_BYTES_PER_JOB = 3 * 2**30, 3 * 2**29


def assign_worker_slots(devices: Sequence[torch.device], free_bytes: float = math.inf) -> list[torch.device]:
    """Return the device of each job that may run concurrently. A CPU has one slot, and a GPU at least one."""
    gpus = [device for device in devices if device.type == "cuda"]
    if not gpus:
        return list(devices)
    core_limit = 1 + len(psutil.Process().cpu_affinity())
    host_memory_limit = psutil.virtual_memory().available // HOST_BYTES_PER_JOB
    slot_count = int(
        min(core_limit, host_memory_limit, len(gpus) * (1 + free_bytes / IDLE_GPU_BYTES_PER_JOB))
    )
    return [*devices, *itertools.islice(itertools.cycle(gpus), max(0, slot_count - len(devices)))]


def get_free_gpu_bytes(devices: Sequence[torch.device], jobs: Sequence[Job]) -> float:
    """Return the GPU memory beside the largest case that fits, which is all that waiting jobs may hold."""
    capacity = min((get_memory_capacity(device) for device in devices if device.type == "cuda"), default=0)
    sizes = (size for job in jobs for size in job.case_bytes if size <= capacity)
    return capacity - max(sizes, default=0) if capacity else math.inf


def execute_locally(
    devices: Sequence[torch.device],
    jobs: Sequence[Job],
    journal_directory: Path,
    on_progress: JobProgressCallback,
) -> Generator[FinishedJob, None, None]:
    free_slots: queue.SimpleQueue[torch.device] = queue.SimpleQueue()
    for device in assign_worker_slots(devices, get_free_gpu_bytes(devices, jobs)):
        free_slots.put(device)
    stop = Event()

    def execute_job(job: Job) -> dict[str, str]:
        device = free_slots.get()
        try:
            return produce_report(job, str(device), journal_directory, partial(on_progress, job.name), stop)
        finally:
            free_slots.put(device)

    executor = ThreadPoolExecutor(free_slots.qsize())
    try:
        futures = {executor.submit(execute_job, job): job for job in jobs}
        yield from ((futures[future], future.result) for future in as_completed(futures))
    finally:
        stop.set()
        executor.shutdown(cancel_futures=True)
