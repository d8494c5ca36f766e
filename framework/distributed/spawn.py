"""Starting the ranks of one machine. Unlike torchrun, this gives a save all the time it needs, and keeps the status."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

from framework import limits
from framework.cluster.environment import Launch
from framework.errors import UserError

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)

_LAST_WORDS_SECONDS = 3
"""How long the other ranks get to report, after one of them has failed."""


def spawn(command: Sequence[str], ranks: int, node: Launch | None = None) -> int:
    """Run `command` once for each of this machine's ranks, and return the status of the first that fails, or 0.

    `node` is this machine's place, if a launcher has started one such process on each of several.
    """
    if ranks > limits.RANKS_A_HOST:
        raise UserError(f"--nproc is {ranks:,}, which is past the limit of {limits.RANKS_A_HOST:,} on one machine")
    node = node or Launch()
    shared, first = _meeting_place(node) | {"PRETRAIN_LAUNCHER": "pretrain run"}, node.rank * ranks
    places = (Launch(None, first + index, node.size * ranks, index) for index in range(ranks))
    # In a process group of its own, a rank gets a Ctrl-C once, from us.
    workers = [
        subprocess.Popen(command, env=os.environ | shared | place.variables(ranks), process_group=0) for place in places
    ]
    received: set[int] = set()

    def forward(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            sys.exit(128 + number)
        received.add(number)
        for worker in workers:
            worker.send_signal(number)

    for number in STOP_SIGNALS:
        signal.signal(number, forward)
    try:
        status = _first_failure(workers, first)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    return 128 - status if status < 0 else status


def _meeting_place(node: Launch) -> dict[str, str]:
    if node.local_rank or node.launcher in ("torchrun", "deepspeed", "pretrain run"):
        raise UserError(
            f"--nproc: {node.launcher} starts the ranks already. Leave --nproc out, or start one task on each node."
        )
    if node.size > 1:
        return {"MASTER_ADDR": node.address or "", "MASTER_PORT": str(node.port or "")}
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    if sys.platform == "linux" and "GLOO_SOCKET_IFNAME" not in os.environ:
        place["GLOO_SOCKET_IFNAME"] = "lo"
    return place


def _first_failure(workers: list[subprocess.Popen[bytes]], first_rank: int) -> int:
    while not any(statuses := [worker.poll() for worker in workers]) and None in statuses:
        time.sleep(0.05)
    # A rank that a signal ended is the cause of the others' failures.
    status = min(filter(None, statuses), default=0)
    if status < 0:
        rank = first_rank + statuses.index(status)
        print(f"error: rank {rank} was ended by {signal.Signals(-status).name}", file=sys.stderr)
    deadline = time.monotonic() + _LAST_WORDS_SECONDS
    while workers[0].poll() is None and time.monotonic() < deadline:
        time.sleep(0.05)
    return status
