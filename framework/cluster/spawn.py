"""Starting the ranks of one machine. Unlike torchrun, this gives a save all the time it needs, and keeps the status."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

from framework.cluster.environment import Launch

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)

_LAST_WORDS_SECONDS = 3
"""How long the other ranks get to report, after one of them has failed."""


def spawn(command: Sequence[str], ranks: int) -> int:
    """Run `command` once for each rank, and return the status of the first that fails, or 0."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shared["PRETRAIN_LAUNCHER"] = "pretrain run"
    if sys.platform == "linux" and "GLOO_SOCKET_IFNAME" not in os.environ:
        shared["GLOO_SOCKET_IFNAME"] = "lo"
    workers = [
        # In a process group of its own, a rank gets a Ctrl-C once, from us.
        subprocess.Popen(
            command, env=os.environ | shared | Launch(None, rank, ranks, rank).variables(ranks), process_group=0
        )
        for rank in range(ranks)
    ]
    interrupted = False

    def forward(number: int, _frame: object) -> None:
        nonlocal interrupted
        if number == signal.SIGINT and interrupted:
            sys.exit(128 + number)
        interrupted |= number == signal.SIGINT
        for worker in workers:
            worker.send_signal(number)

    for number in STOP_SIGNALS:
        signal.signal(number, forward)
    try:
        return _first_failure(workers)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def _first_failure(workers: list[subprocess.Popen[bytes]]) -> int:
    while not any(statuses := [worker.poll() for worker in workers]) and None in statuses:
        time.sleep(0.05)
    # A rank that a signal ended is the cause of the others' failures.
    status = min(filter(None, statuses), default=0)
    if status < 0:
        print(f"error: rank {statuses.index(status)} was ended by {signal.Signals(-status).name}", file=sys.stderr)
    deadline = time.monotonic() + _LAST_WORDS_SECONDS
    while workers[0].poll() is None and time.monotonic() < deadline:
        time.sleep(0.05)
    return 128 - status if status < 0 else status
