"""Starting the ranks of one node, for `--nproc` and for the trials of a sweep."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from framework.distributed.environment import LOOPBACK, RANK_LAUNCHERS, STOP_SIGNALS, Launch
from framework.system import limits
from framework.system.errors import UserError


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

    This is torchrun's process supervisor without its agent, which listens on every interface, hides the ranks' exit
    status, and reports a failure after any signal, even if the ranks have saved.
    """
    environments = _environments_of(ranks, node or Launch())
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

    program, *arguments = command if stdout is None else ["sh", "-c", f'exec "$@" >&{stdout}', "sh", *command]
    received = set() if received is None else received

    def forward(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            sys.exit(128 + number)
        received.add(number)
        for handler in workers.subprocess_handlers.values():
            handler.proc.send_signal(number)

    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # The ranks report their own errors.
    os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = ""  # Its handlers raise, and also catch SIGHUP under nohup.
    of_ranks = dict.fromkeys(environments, tuple(arguments))
    with ExitStack() as stack:
        early: list[int] = []  # Signals wait here until all ranks exist, so that none is left running alone.
        for number in STOP_SIGNALS:
            stack.callback(signal.signal, number, signal.signal(number, lambda each, _: early.append(each)))
        workers: Any = start_processes("rank", program, of_ranks, environments, DefaultLogsSpecs(os.devnull))
        stack.callback(workers.close, signal.SIGKILL)
        for number in STOP_SIGNALS:
            signal.signal(number, forward)
        for each in early:
            forward(each, None)
        result = workers.wait(period=0.05)
    if not result.failures:
        return 0
    # The supervisor ends the others with SIGTERM, or with SIGKILL, and lists them after the rank that failed first.
    first = next(iter(result.failures.values()))
    if first.exitcode > 0:
        return first.exitcode
    print(f"error: rank {environments[first.local_rank]['RANK']} was ended by {first.signal_name()}", file=sys.stderr)
    return 128 - first.exitcode


def _environments_of(ranks: int, node: Launch) -> dict[int, dict[str, str]]:
    """The variables of each of a node's ranks, by its local rank."""
    if ranks > limits.RANKS_A_HOST:
        raise UserError(f"--nproc is {ranks:,}, which is past the limit of {limits.RANKS_A_HOST:,} on one machine")
    if node.local_rank or node.launcher in RANK_LAUNCHERS:
        raise UserError(
            f"--nproc: {node.launcher} starts the ranks already. Leave --nproc out, or start one task on each node."
        )
    address, port = node.address, node.port
    if node.size == 1:
        with socket.create_server((LOOPBACK, 0)) as probe:
            address, port = probe.getsockname()
    launches = (
        Launch(None, node.rank * ranks + local, node.size * ranks, local, address, port) for local in range(ranks)
    )
    return {each.local_rank: each.variables(ranks) | {"PRETRAIN_LAUNCHER": "pretrain run"} for each in launches}
