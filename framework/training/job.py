"""One start of a run: its ranks, its lease on the folder, its logs, and how its failure is reported."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from framework.config import Config, dump_config
from framework.distributed.environment import read_launch
from framework.distributed.watchdog import Watchdog, write_records_in
from framework.distributed.world import World
from framework.engine import adopt_accelerator
from framework.engine.hardware import compute_settings
from framework.run.retention import clear_drafts, recover_folder
from framework.system import hub, lease
from framework.system.errors import DivergenceError, Failure, RunError, UserError, first_line, is_out_of_memory
from framework.system.files import entries, exists, fenced
from framework.system.logs import log_to_console, log_to_file
from framework.system.retry import io_failure
from framework.system.run_folder import RunFolder, StopCause, make_writable
from framework.user_code import importing_once

log = logging.getLogger(__name__)

SHARING_SECONDS = 10
"""How long a network file system may take to show a new file."""

_REMEDIES = (
    "set model.gradient_checkpointing=true, move train.deepspeed up (zero2, zero3, zero3_offload), raise "
    "parallel.sequence. `pretrain plan` shows what fits."
)


@dataclass
class Job:
    config: Config
    folder: RunFolder
    world: World
    watchdog: Watchdog
    lease_id: str
    """This job's name in the lease and in its drafts."""
    started: float
    resources: ExitStack
    """What is closed when the job ends, last in first out."""
    _logs: ExitStack
    has_begun: bool = False

    def begin(self) -> None:
        """Start the log file and mark the run as running. Before this, the job has only leased and tidied it."""
        name = "train.log" if self.world.is_rank0 else f"logs/rank-{self.world.rank:05d}.log"
        if folder := self.config.log.dir:
            self.world.run_on_rank0(lambda: make_writable(folder, "log.dir"))
        self._logs.enter_context(log_to_file(self.config.log_dir / name))
        self.has_begun = True
        log.info(self.world.describe())
        self.world.run_on_rank0(self._clear_up)

    def _clear_up(self) -> None:
        clear_drafts(self.folder)
        if exists(self.folder.stop_file) and not entries(self.folder.stop_file):
            log.warning("Removing %s, which is older than this job", self.folder.stop_file)
        self.folder.remove_stop_file()
        hosts = list(dict.fromkeys(self.world.hosts))
        self.folder.update_status(state="running", cause=None, reason=None, seconds_left=None, hosts=hosts)


@contextmanager
def open_job(config: Config, accelerator: Any) -> Iterator[Job]:
    folder = RunFolder(config.run.dir)
    started, launch = time.perf_counter(), read_launch(config.run.dir)
    log_to_console(launch.rank)
    write_records_in(config.log_dir / "logs")
    world = World.join(launch, adopt_accelerator(accelerator))
    log_to_console(world.rank)
    with ExitStack() as outer:
        outer.enter_context(hub.pinning())
        outer.enter_context(importing_once())
        outer.enter_context(compute_settings(config.train, world.device, world.local_size))
        watchdog = outer.enter_context(Watchdog(config.run, world))
        _check_same_config(config, world)
        token = world.run_on_rank0(lambda: _take_folder(folder, outer))
        world.run_on_all(lambda: _check_shared(folder, token, world))
        outer.enter_context(fenced(lease.Fence(folder.lease, token)))
        job = Job(config, folder, world, watchdog, token, started, ExitStack(), outer)
        try:
            with job.resources:
                yield job
        except Exception as error:
            failure = _explained(error, config)
            if job.has_begun:
                log.error("%s", failure or error, exc_info=failure is not error, extra={"file_only": True})
            if job.has_begun and world.is_rank0:
                cause = StopCause.DIVERGENCE if isinstance(error, DivergenceError) else None
                with suppress(OSError, RunError):  # The disk may be what failed. The error itself is raised below.
                    if job.folder.status().state != "stopped":  # Nothing may requeue a stopped run.
                        job.folder.record_failure(cause, str(failure or first_line(error)))
            if failure in (None, error):
                raise
            raise failure from error


def _check_same_config(config: Config, world: World) -> None:
    mine = dump_config(config).splitlines()
    first = world.run_on_rank0(lambda: mine)

    def compare() -> None:
        for theirs, line in zip_longest(first, mine, fillvalue=""):
            if line != theirs:
                raise UserError(
                    f"Rank {world.rank} on {world.hosts[world.rank]} has '{line.strip()}' where rank 0 has "
                    f"'{theirs.strip()}'. Start every rank with the same config and overrides."
                )

    world.run_on_all(compare)


def _take_folder(folder: RunFolder, held: ExitStack) -> str:
    folder.refuse_others_files()
    folder.create()
    token = held.enter_context(lease.hold(folder.lease))
    recover_folder(folder)
    return token


def _check_shared(folder: RunFolder, token: str, world: World) -> None:
    deadline = time.monotonic() + SHARING_SECONDS
    while (lease.owner_of(folder.lease) or {}).get("token") != token:
        if time.monotonic() > deadline:
            raise UserError(
                f"run.dir: {world.hosts[world.rank]} does not see what {world.hosts[0]} writes in "
                f"{folder.path.resolve()}. Put the run on a file system that all nodes share."
            )
        time.sleep(0.2)


def _explained(error: Exception, config: Config) -> Failure | None:
    """A message with advice, for the failures that a traceback would not help with."""
    if isinstance(error, Failure):
        return error
    if is_out_of_memory(error):
        return out_of_memory(error)
    if config.parallel.uses_fsdp and "mixed torch.Tensor and DTensor" in str(error):
        return UserError(
            "FSDP2 gathers a block's weights only while that block is called, and the model or a callback uses them "
            f"at another time. Call the block itself, or use ZeRO-2 instead. ({first_line(error)})"
        )
    if isinstance(error, RuntimeError) and re.search("Connection (closed|reset) by peer|Broken pipe", str(error)):
        return RunError(f"Another rank has died. Its log is in {config.log_dir}, as train.log or under logs/.")
    return io_failure(error)


def out_of_memory(error: Exception, first_remedy: str = "") -> UserError:
    return UserError(f"Out of memory. In this order: {first_remedy}{_REMEDIES} ({first_line(error)})")
