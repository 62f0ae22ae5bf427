"""The GPU lock, between threads."""

import tempfile
import threading
import time
from types import SimpleNamespace

import torch
from filelock import FileLock

from opstudy.measure.gpu_lock import SLOT_COUNT, get_lock_directory, hold_slots, is_locked


def start_threads(target, slot_counts):
    threads = [threading.Thread(target=target, args=(slot_count,)) for slot_count in slot_counts]
    for thread in threads:
        thread.start()
    return threads


def test_exclusive_gpu_lock_blocks_shared_locks(tmp_path):
    holders, totals = [], []

    def hold_repeatedly(slot_count):
        for _ in range(10):
            with hold_slots(tmp_path, slot_count):
                holders.append(slot_count)
                time.sleep(0.005)
                totals.append(sum(holders))
                holders.remove(slot_count)

    for thread in start_threads(hold_repeatedly, (1, 1, 9, 9, SLOT_COUNT)):
        thread.join()
    assert len(totals) == 50
    assert max(totals) == SLOT_COUNT


def test_shared_request_yields_to_queued_exclusive_request(tmp_path):
    order = []

    def hold_once(slot_count):
        with hold_slots(tmp_path, slot_count):
            order.append(slot_count)

    with hold_slots(tmp_path, SLOT_COUNT):
        threads = start_threads(hold_once, (1, SLOT_COUNT))
        # Only a queued exclusive request holds the gate continuously.
        while not all(is_locked(FileLock(tmp_path / "gate")) for _ in range(1000)):
            time.sleep(0.01)
    for thread in threads:
        thread.join()
    assert order == [SLOT_COUNT, 1]


def test_lock_directory_does_not_depend_on_tmpdir(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="17"))
    expected = get_lock_directory.__wrapped__(torch.device("cuda", 0))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    assert get_lock_directory.__wrapped__(torch.device("cuda", 0)) == expected
