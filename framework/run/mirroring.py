"""The threads that upload a run to its mirror while it trains, and the wait for them at a job's end."""

import logging
import math
import threading
import time
from concurrent.futures import wait
from contextlib import suppress
from itertools import count

from framework.checkpoint.manifest import checkpoints_in
from framework.config import Config
from framework.distributed.world import World
from framework.run.mirror import ForeignMirrorError, Mirror, first_undone, newest_history
from framework.run.resume_point import ResumePoint
from framework.run.retention import delete_after
from framework.run.upload import MirrorUpdater, Transfer
from framework.system.errors import Failure, OutageError, RunError
from framework.system.remote import Location
from framework.system.retry import cause_of, retry, retry_seconds
from framework.system.threads import in_background

log = logging.getLogger(__name__)


_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0
_CLOSING_SECONDS = _POLL_SECONDS = 5


class Mirroring:
    """The threads that upload. Training never waits for them until the job ends.

    Rank 0 decides what goes up. The first rank of each node sends a share of it, since one link would be slow.
    """

    def __init__(self, config: Config, world: World, lease_id: str, point: ResumePoint) -> None:
        """Claim the mirror, in a collective call. A job that resumes from there fetches the run's history."""
        self.mirror, self._world, self._nodes = Mirror(config), world, len(set(world.hosts))
        self._uploaders = world.for_thread("mirror") if self._nodes > 1 else None
        self.updater = MirrorUpdater(self.mirror, lease_id, point.parent_record(config), self._send)
        self._changed = threading.Condition()
        self._newest: Location | None = None
        self._requests = self._served = 0
        self._failure: tuple[float, Exception] | None = None
        """The time and the error of the latest attempt, if it failed."""
        self._in_a_hurry = self._is_closing = False
        world.run_on_rank0(lambda: self._open(point))
        self._working = in_background(self._lead if world.is_rank0 else self._follow)

    def _open(self, point: ResumePoint) -> None:
        """A job that has its checkpoint on its disk claims the mirror in the background, which may be unreachable."""
        local = checkpoints_in(self.mirror.folder.checkpoints)
        if point.is_mirrored or not local:
            retry(self.updater.claim, f"write to {self.mirror.url}")
        if point.is_mirrored:
            if (undone := first_undone(newest_history(local), point.state.history)) < math.inf:
                delete_after(self.mirror.folder, int(min(undone, point.state.progress.step)) - 1)
            self.mirror.restore_history()

    def request(self, newest: Location) -> None:
        """Ask for an upload, from any thread of rank 0, once the checkpoint's milestones are exported."""
        with self._changed:
            self._newest, self._requests = newest, self._requests + 1
            self._changed.notify_all()

    def catch_up(self, newest: Location, *, in_a_hurry: bool = False) -> None:
        """Wait until the mirror is up to date, or else fail. This is a collective call.

        A job that is `in_a_hurry` leaves out the older checkpoints that rotation would soon delete.
        """

        def wait_for_mirror() -> None:
            self._in_a_hurry = in_a_hurry
            self.request(newest)
            behind = f"{self.mirror.url} is not up to date, so keep {self.mirror.folder.path}"
            if isinstance(error := self._wait(), ForeignMirrorError):
                raise ForeignMirrorError(f"{behind}: {error}")
            if error:
                raise OutageError(f"{behind}: {cause_of(error)}. The same command uploads what is missing.")
            if damage := self.updater.damage(newest):
                raise RunError(f"{behind}: {damage}. Restore or remove that, and give the same command again.")

        self._world.run_on_rank0(wait_for_mirror)

    def _wait(self) -> Exception | None:
        """Wait for the uploads, or return why not. They may take any time while the mirror answers other requests."""
        began = answered = time.monotonic()

        def is_over() -> bool:
            failed_at, error = self._failure or (-math.inf, None)
            patience = 0 if isinstance(error, ForeignMirrorError) else retry_seconds()
            return self._served == self._requests or failed_at > began + patience

        for poll in count():
            with self._changed:
                if self._changed.wait_for(is_over, _POLL_SECONDS):
                    break
            if not poll:
                log.info("Waiting for the upload to %s", self.mirror.url)
            with suppress(Failure):  # The upload meets the same error.
                if (outage := self.mirror.outage()) and time.monotonic() - answered > retry_seconds():
                    return OutageError(f"it does not answer ({outage})")
                answered = answered if outage else time.monotonic()
        return self._failure[1] if self._failure and self._served != self._requests else None

    def close(self) -> None:
        with self._changed:
            self._is_closing = True
            self._changed.notify_all()
        wait([self._working], _CLOSING_SECONDS)

    def _lead(self) -> None:
        pause, tried = math.inf, 0

        def has_news() -> bool:
            return self._is_closing or self._requests > tried

        while True:
            with self._changed:
                is_new = self._changed.wait_for(has_news, None if math.isinf(pause) else pause)
                newest, tried = self._newest, self._requests
            if self._is_closing:
                break
            assert newest is not None
            try:
                self.updater.update(newest)
                while not has_news() and self.updater.backfill(newest, only_protected=self._in_a_hurry):
                    pass
                failure, pause = None, math.inf
            except Exception as error:  # noqa: BLE001 - No fault of the mirror may end the training.
                failure, pause = (time.monotonic(), error), _FIRST_PAUSE if is_new else min(2 * pause, _LONGEST_PAUSE)
                if is_new and not self._is_closing:
                    log.warning("The mirror is behind %s, and training continues: %s", newest.name, cause_of(error))
            with self._changed:
                self._failure, self._served = failure, self._served if failure else tried
                self._changed.notify_all()
        if self._uploaders:
            self._uploaders.run_on_rank0(lambda: None)

    def _follow(self) -> None:
        while self._uploaders and (transfer := self._uploaders.run_on_rank0(lambda: None)):
            self._uploaders.gather_to_rank0(self._send_share(transfer))

    def _send(self, transfer: Transfer) -> None:
        if self._uploaders:
            self._uploaders.run_on_rank0(lambda: transfer)
        own = self._send_share(transfer)
        outcomes = self._uploaders.gather_to_rank0(own) if self._uploaders else [own]
        sent = {name for names, _ in outcomes for name in names}
        transfer.names[:] = [name for name in transfer.names if name not in sent]
        if error := next((error for _, error in outcomes if error), None):
            raise error

    def _send_share(self, transfer: Transfer) -> tuple[list[str], Exception | None]:
        share = slice(self._world.node, None, self._nodes)
        return transfer.send(share, lambda: self._is_closing) if self._world.is_first_on_host else ([], None)
