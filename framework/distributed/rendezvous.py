"""How the ranks find each other, and the checks that they can form one job."""

import ipaddress
import json
import logging
import os
import socket
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from framework.distributed.environment import LOOPBACK, Launch, uses_agents_store
from framework.system.errors import RunError, UserError, first_line

log = logging.getLogger(__name__)
_JOIN_TIMEOUT = timedelta(minutes=30)
_REMINDER_SECONDS = 60
GPU_ADVICE = "Run nvidia-smi there, check that torch is a CUDA build, or exclude the node."
DUMP_KEY = "exception_dump"
"""The key in the ranks' store at which a thread of torch's writes the flight recorder's files, without the GIL."""


class RankInfo(NamedTuple):
    """What a rank registers at the rendezvous."""

    rank: int
    size: int
    host: str
    on_loopback: bool
    """Whether gloo would offer its peers an address that only this host can reach."""
    on_gpu: bool = False


def rendezvous(launch: Launch, on_gpu: bool = False) -> dist.Store:
    """Wait until every rank has registered, and return the store that they share.

    torch's own rendezvous listens on every interface, and waits in silence if the ranks cannot form one job.
    """
    if not (launch.address and launch.port):
        raise UserError(f"The {launch.size} ranks need MASTER_ADDR and MASTER_PORT, to reach rank 0's host")
    serves = launch.rank == 0 and not uses_agents_store()
    options: dict[str, Any] = {"timeout": _JOIN_TIMEOUT, "wait_for_workers": False, "multi_tenant": True}
    try:
        if serves and launch.is_on_one_machine:
            options["master_listen_fd"] = socket.create_server((LOOPBACK, launch.port)).detach()
        server = dist.TCPStore(str(launch.store_address), launch.port, is_master=serves, **options)
        if launch.rank == 0:  # torchrun's store outlasts an attempt that hung.
            server.delete_key(DUMP_KEY)
        store = dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", server)
        _register_and_wait(store, RankInfo(launch.rank, launch.size, socket.gethostname(), _on_loopback(), on_gpu))
    except (dist.DistError, OSError) as error:
        place = f"{launch.address}, port {launch.port}"
        raise RunError(f"The rendezvous of {launch.size} ranks at {place} failed: {first_line(error)}") from None
    return store


def _register_and_wait(store: dist.Store, me: RankInfo) -> None:
    store.append("ranks", json.dumps(me) + "\n")  # type: ignore[attr-defined]
    started, reminders = time.monotonic(), 0
    while missing := missing_ranks([RankInfo(*json.loads(line)) for line in store.get("ranks").splitlines()]):
        waited = time.monotonic() - started
        ranks = f"rank {', '.join(map(str, missing[:16]))}{' and more' if len(missing) > 16 else ''}"
        if waited > _JOIN_TIMEOUT.total_seconds():
            raise TimeoutError(f"{ranks} did not join")
        if waited // _REMINDER_SECONDS > reminders:
            reminders += 1
            log.warning("Still waiting for %s of the %d", ranks, me.size)
        time.sleep(0.02 + me.size / 500)  # Each poll transfers the whole list.


def missing_ranks(ranks: Sequence[RankInfo]) -> list[int]:
    """The ranks that have not registered yet. Raises if those that have cannot form one job."""
    first, hosts = ranks[0], dict[int, str]()
    several_hosts = any(info.host != first.host for info in ranks)
    cpu_hosts = sorted({info.host for info in ranks if not info.on_gpu})
    if cpu_hosts and any(info.on_gpu for info in ranks):
        raise RunError(f"CUDA does not work on {', '.join(cpu_hosts)}, while other ranks have a GPU. {GPU_ADVICE}")
    for rank, size, host, on_loopback, _ in ranks:
        if size != first.size:
            raise UserError(
                f"{first.host} was started as part of {first.size} ranks, but {host} as part of {size}. "
                "Give every node the same number of nodes, and of ranks on a node."
            )
        if rank in hosts:
            raise UserError(f"Rank {rank} was started on {hosts[rank]} and on {host}. Give each node its own rank.")
        if on_loopback and several_hosts:
            raise UserError(
                f"{host} would offer the other nodes its loopback address, which they cannot reach. Set "
                "GLOO_SOCKET_IFNAME to the interface between the nodes, such as eth0 (`ip -br address` lists them)."
            )
        hosts[rank] = host
    return [rank for rank in range(first.size) if rank not in hosts]


def _on_loopback() -> bool:
    if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
        return interface == "lo"
    try:
        address = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)[0][4][0]
    except socket.gaierror:  # gloo then falls back to loopback.
        return True
    return ipaddress.ip_address(address).is_loopback
