"""A small process that ends a rank whose watchdog has fallen silent. It imports nothing of the package.

Compiled kernels are launched with the GIL held, so a GPU that waits for a stuck collective stops every Python thread.
faulthandler's timer needs no GIL either, but it would also end a job that was only suspended.
"""

import math
import os
import select
import signal
import sys
import time

STACK_SIGNAL = signal.SIGVTALRM
"""On this, faulthandler prints the rank's stack, and the rank ends."""
_TICK_SECONDS = 0.5


def _is_suspended(process: int) -> bool:
    with open(f"/proc/{process}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()[0] in b"Tt"


def _watch(process: int, rank: str, last_command: list[str]) -> None:
    """Each line of the input says for how many seconds the watchdog may be silent from then on."""
    seconds_left = math.inf
    while seconds_left > 0:
        has_news = select.select([0], [], [], _TICK_SECONDS)[0]
        if os.getppid() != process or (has_news and not (news := os.read(0, 2**16))):
            return
        if has_news:
            seconds_left = float(news.split()[-1])
        elif not _is_suspended(process):
            seconds_left -= _TICK_SECONDS
    late = f"Rank {rank} is stuck in native code, past run.step_timeout or run.io_timeout. A rank may be frozen."
    print(f"error: {late}", file=sys.stderr, flush=True)
    if last_command:
        os.spawnvp(os.P_WAIT, last_command[0], last_command)
    for number in (STACK_SIGNAL, signal.SIGKILL):
        if os.getppid() == process:
            os.kill(process, number)
            time.sleep(_TICK_SECONDS)


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):  # A scheduler sends these to all.
        signal.signal(number, signal.SIG_IGN)
    _watch(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
