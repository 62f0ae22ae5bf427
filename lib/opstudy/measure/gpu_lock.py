"""A lock on a GPU between processes: shared for checking while memory lasts, and exclusive for timing.

The lock is SLOT_COUNT lock files. A shared holder takes a number in proportion to its memory, and an
exclusive holder takes all.
"""

import hashlib
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import torch
from filelock import BaseFileLock, FileLock, Timeout

from opstudy.core.device import get_memory_capacity, release_memory

# Not TMPDIR, which differs between the shells and the scheduler jobs that use one GPU.
LOCK_ROOT = Path("/tmp")
SLOT_COUNT = 32
# The slots cover this fraction of the memory. The rest is for the contexts and caches of waiting processes.
SHARED_MEMORY_FRACTION = 0.6
MAX_CACHED_BYTES = 2**28
POLL_SECONDS = 0.02
# How long an exclusive request yields to shared holders, and a shared request to exclusive ones.
EXCLUSIVE_YIELD_SECONDS, SHARED_YIELD_SECONDS = 300, 45
# Acquiring can take longer than checking a small case, so a shared lock is held this long across cases.
SHARED_HOLD_SECONDS = 1


@contextmanager
def hold_slots(directory: Path, slot_count: int) -> Iterator[None]:
    """Hold `slot_count` of the lock files in `directory`.

    A request of the same kind as the current holders queues for its slots at once. One of the other kind
    only polls for free slots until its yield time is over. Exclusive holders therefore follow each other,
    and shared ones run together; alternating would give each shared holder the whole device.
    """
    is_exclusive = slot_count == SLOT_COUNT
    deadline = time.monotonic() + (EXCLUSIVE_YIELD_SECONDS if is_exclusive else SHARED_YIELD_SECONDS)
    exclusive_flag = FileLock(directory / "exclusive")
    with ExitStack() as exit_stack:
        while True:
            # Only the holder of `gate` acquires slots, so two requests cannot deadlock on partial sets.
            with FileLock(directory / "gate").acquire(poll_interval=POLL_SECONDS):
                blocking = is_locked(exclusive_flag) == is_exclusive or time.monotonic() > deadline
                if (blocking or is_exclusive) and acquire_slots(directory, slot_count, exit_stack, blocking):
                    if is_exclusive:
                        exit_stack.enter_context(exclusive_flag.acquire(poll_interval=POLL_SECONDS))
                    break
                exit_stack.close()
            time.sleep(5 * POLL_SECONDS)
        yield


def is_locked(lock: BaseFileLock) -> bool:
    with suppress(Timeout), lock.acquire(blocking=False):
        return False
    return True


def acquire_slots(directory: Path, slot_count: int, exit_stack: ExitStack, blocking: bool) -> bool:
    """Acquire `slot_count` locks into `exit_stack`. Unless `blocking`, return False at a locked slot."""
    remaining_slots = list(range(SLOT_COUNT))
    while True:
        for slot in list(remaining_slots):
            try:
                exit_stack.enter_context(FileLock(directory / str(slot)).acquire(blocking=False))
            except Timeout:
                if not blocking:
                    return False
                continue
            remaining_slots.remove(slot)
            if SLOT_COUNT - len(remaining_slots) == slot_count:
                return True
        time.sleep(POLL_SECONDS)


def get_slot_count(device: torch.device, byte_count: float) -> int:
    fraction = byte_count / (SHARED_MEMORY_FRACTION * get_memory_capacity(device))
    return max(1, math.ceil(min(fraction, 1) * SLOT_COUNT))


def needs_exclusive_lock(device: torch.device, byte_count: float) -> bool:
    return get_slot_count(device, byte_count) == SLOT_COUNT


@cache
def get_lock_directory(device: torch.device) -> Path:
    identity = f"{psutil.Process().username()} {torch.cuda.get_device_properties(device).uuid}"
    return LOCK_ROOT / f"opstudy-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"


@contextmanager
def lock_gpu(device: torch.device, byte_count: float = math.inf) -> Iterator[None]:
    """Lock `device` for work that allocates `byte_count` bytes, by default exclusively. A CPU has no lock."""
    if device.type != "cuda":
        yield
        return
    directory = get_lock_directory(device)
    directory.mkdir(mode=0o700, exist_ok=True)
    with hold_slots(directory, get_slot_count(device, byte_count)), torch.cuda.device(device):
        yield
        release_memory(device, MAX_CACHED_BYTES)


class SharedGpuLock(ExitStack):
    """`lock_gpu` for a series of cases. It stays acquired while consecutive cases need as many slots."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self._slot_count, self._expiry_time = device, 0, 0.0

    def acquire(self, byte_count: float) -> None:
        if self.device.type != "cuda":
            return
        slot_count = get_slot_count(self.device, byte_count)
        if slot_count == self._slot_count and time.monotonic() < self._expiry_time:
            release_memory(self.device, 2 * MAX_CACHED_BYTES)
            return
        self.close()
        self.enter_context(lock_gpu(self.device, byte_count))
        self._slot_count, self._expiry_time = slot_count, time.monotonic() + SHARED_HOLD_SECONDS
        self.callback(setattr, self, "_slot_count", 0)
