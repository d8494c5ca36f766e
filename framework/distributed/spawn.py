"""Starts the ranks of one node. Unlike torchrun, this waits for a save of any length, and keeps their exit status."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from framework.distributed.environment import LOOPBACK, Launch
from framework.system import limits
from framework.system.errors import UserError

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
RANK_LAUNCHERS = ("torchrun", "deepspeed", "pretrain run")  # The ranks are their child processes.

_GRACE_SECONDS = 3
"""How long the other ranks get to report an error after one of them has failed."""


def spawn(
    command: Sequence[str],
    ranks: int,
    node: Launch | None = None,
    *,
    stdout: int | None = None,
    received: set[int] | None = None,
) -> int:
    """Run `command` once for each of this machine's ranks, and return the status of the first that fails, or 0.

    If a launcher has started this process once on each of several nodes, `node` gives this node's rank among them.
    The signals that are forwarded to the ranks are added to `received`.
    """
    if ranks > limits.RANKS_A_HOST:
        raise UserError(f"--nproc is {ranks:,}, which is past the limit of {limits.RANKS_A_HOST:,} on one machine")
    node = node or Launch()
    shared, first = _rendezvous_variables(node) | {"PRETRAIN_LAUNCHER": "pretrain run"}, node.rank * ranks
    launches = (Launch(None, first + index, node.size * ranks, index) for index in range(ranks))
    # In a process group of its own, a rank gets a Ctrl-C only once, when this process forwards it.
    workers = [
        subprocess.Popen(command, env=os.environ | shared | each.variables(ranks), stdout=stdout, process_group=0)
        for each in launches
    ]
    received = set() if received is None else received

    def forward(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            sys.exit(128 + number)
        received.add(number)
        for worker in workers:
            worker.send_signal(number)

    handlers = {number: signal.signal(number, forward) for number in STOP_SIGNALS}
    try:
        status = _first_failure(workers, first)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return 128 - status if status < 0 else status


def _rendezvous_variables(node: Launch) -> dict[str, str]:
    if node.local_rank or node.launcher in RANK_LAUNCHERS:
        raise UserError(
            f"--nproc: {node.launcher} starts the ranks already. Leave --nproc out, or start one task on each node."
        )
    if node.size > 1:
        return {"MASTER_ADDR": node.address or "", "MASTER_PORT": str(node.port or "")}
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(probe.getsockname()[1])}


def _first_failure(workers: list[subprocess.Popen[bytes]], first_rank: int) -> int:
    while not any(statuses := [worker.poll() for worker in workers]) and None in statuses:
        time.sleep(0.05)
    # A rank that a signal ended is the cause of the others' failures.
    status = min(filter(None, statuses), default=0)
    if status < 0:
        rank = first_rank + statuses.index(status)
        print(f"error: rank {rank} was ended by {signal.Signals(-status).name}", file=sys.stderr)
    with suppress(subprocess.TimeoutExpired):
        workers[0].wait(_GRACE_SECONDS)
    return status
