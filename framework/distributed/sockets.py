"""The open files that a job's connections need. Many systems allow a process 1,024 unless it asks for more."""

import resource
import socket

from framework.system.errors import UserError

_FOR_EACH_PEER = 7
"""The rendezvous, four gloo groups, and the training groups."""
_FOR_THE_REST = 256
_PLENTY = 2**16


def open_files_needed(ranks: int) -> int:
    return _FOR_THE_REST + _FOR_EACH_PEER * ranks


def allow_sockets(ranks: int) -> None:
    """Raise this process's soft limit, or refuse a job that the hard limit cannot hold."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = open_files_needed(ranks)
    if hard != resource.RLIM_INFINITY and hard < needed:
        raise UserError(
            f"A job of {ranks:,} ranks needs {needed:,} open files in each process, but {socket.gethostname()} allows "
            f"{hard:,}. Raise `ulimit -Hn` there. Slurm passes on the limit of the shell that submits the job."
        )
    wanted = max(needed, _PLENTY)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
