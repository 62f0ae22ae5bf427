"""Connects to a Dask cluster, and finds the workers that can produce reports."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from distributed import Client

from opstudy.batch.worker import query_device
from opstudy.core.device import get_package_version
from opstudy.core.errors import UsageError

RESOURCE = "GPU"
CONNECT_TIMEOUT_SECONDS = 5
# Without the last two options a worker serves HTTP on every network interface.
WORKER_HINT = (
    f"start one per GPU with: dask worker ADDRESS --nthreads 1 --resources {RESOURCE}=1 "
    "--no-dashboard --dashboard-address 127.0.0.1:0"
)


@dataclass(frozen=True)
class Worker:
    # The value of `--device` on the worker's machine.
    device: str
    device_name: str
    warning: str
    # All of its GPU resource, so that no other client's task shares the device.
    resources: dict[str, float]


class Cluster:
    def __init__(self, client: Client, device: str) -> None:
        self.client, self.device = client, device
        # By address: the worker, or the reason that it is rejected.
        self._workers: dict[str, Worker | str] = {}

    def refresh_workers(self) -> dict[str, Worker]:
        """Query the workers that have joined since the last call, and return `usable_workers`."""
        present = self.client.scheduler_info(n_workers=-1).get("workers", {})
        self._workers = {address: worker for address, worker in self._workers.items() if address in present}
        new_addresses = []
        for address in present.keys() - self._workers.keys():
            if self.device == "cpu" or present[address]["resources"].get(RESOURCE):
                new_addresses.append(address)
            else:
                self._workers[address] = (
                    f"it declares no {RESOURCE} resource; {WORKER_HINT}, or add --device cpu"
                )
        if new_addresses:
            replies = self.client.run(query_device, self.device, workers=new_addresses, on_error="return")
            for address, reply in replies.items():
                self._workers[address] = parse_worker_reply(reply, present[address]["resources"])
        return self.usable_workers

    @property
    def usable_workers(self) -> dict[str, Worker]:
        return {address: worker for address, worker in self._workers.items() if isinstance(worker, Worker)}

    @property
    def rejections(self) -> list[str]:
        return [
            f"{address}: {reason}" for address, reason in self._workers.items() if isinstance(reason, str)
        ]


def parse_worker_reply(reply: dict[str, Any] | Exception, resources: dict[str, float]) -> Worker | str:
    """Return the worker that `query_device` described, or the reason that it cannot be used."""
    if isinstance(reply, Exception):
        return f"it cannot run opstudy ({type(reply).__name__}: {reply}); install opstudy[fleet] there"
    if "error" in reply:
        return str(reply["error"])
    if reply.get("opstudy") != (version := get_package_version("opstudy")):
        return f"it has opstudy {reply.get('opstudy')}; install {version} there, as here"
    gpu_resources = {name: amount for name, amount in resources.items() if name == RESOURCE}
    return Worker(reply["name"], reply["device"], reply["warning"], gpu_resources)


@contextmanager
def connect_cluster(address: str, devices: Sequence[str]) -> Iterator[Cluster]:
    """Raises UsageError unless the scheduler at `address` answers and has a usable worker."""
    if len(set(devices)) > 1:
        raise UsageError("with --scheduler, give at most one --device: it applies to every worker")
    if not address.strip():
        raise UsageError("--scheduler is empty; give an address such as tcp://127.0.0.1:8786")
    # Failures are raised as exceptions, which hold everything that the log would.
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
    try:
        client = Client(address.strip(), timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise UsageError(
            f"cannot reach a Dask scheduler at {address} ({error}); give the address that it printed"
        ) from None
    try:
        cluster = Cluster(client, devices[0].strip().lower() if devices else "")
        if not cluster.refresh_workers():
            reasons = cluster.rejections or [f"none has joined; {WORKER_HINT}"]
            raise UsageError("\n  ".join([f"the cluster at {address} has no suitable worker:", *reasons]))
        yield cluster
    finally:
        client.close()
