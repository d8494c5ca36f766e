"""The threads that keep `checkpoint.mirror` up to date. Training never waits for them until the job ends."""

import logging
import math
import threading
import time
from concurrent.futures import wait
from dataclasses import replace

from framework.checkpoint.manifest import checkpoints_in
from framework.checkpoint.mirror import ForeignMirrorError, Mirror
from framework.checkpoint.resume_point import ResumePoint
from framework.checkpoint.upload import MirrorUpdater, Transfer
from framework.errors import Failure, RunError
from framework.storage.remote import Location
from framework.storage.retry import cause_of, retry, retry_seconds
from framework.threads import in_background
from framework.training.job import Job

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0
_CLOSING_SECONDS = 5


class Mirroring:
    """Rank 0 decides what goes up. The first rank of each node sends a share of it, since one link would be slow."""

    def __init__(self, job: Job, point: ResumePoint) -> None:
        """This is a collective call. If the job resumes from the mirror, it fetches the run's history."""
        self.mirror, self._world, self._nodes = Mirror(job.config), job.world, len(set(job.world.hosts))
        self._uploaders = job.world.for_thread("mirror") if self._nodes > 1 else None
        self.updater = MirrorUpdater(self.mirror, job.lease_id, self._send)
        self._changed = threading.Condition()
        self._newest: Location | None = None
        self._requests = self._served = 0
        self._failed_at, self._is_closing = -math.inf, False
        job.world.run_on_rank0(lambda: self._open(point))
        self._working = in_background(self._lead if job.world.is_rank0 else self._follow)

    def _open(self, point: ResumePoint) -> None:
        """A job that has its checkpoint on its disk claims the mirror in the background, which may be unreachable."""
        if point.is_mirrored or not checkpoints_in(self.mirror.folder.checkpoints):
            retry(self.updater.claim, f"write to {self.mirror.url}")
        if point.is_mirrored:
            self.mirror.restore_history()

    def request(self, newest: Location) -> None:
        """Any thread of rank 0 may call this, once the checkpoint's milestones are exported."""
        with self._changed:
            self._newest, self._requests = newest, self._requests + 1
            self._changed.notify_all()

    def catch_up(self, newest: Location) -> bool:
        """Wait until the mirror has all, or an outage has outlasted the retries. This is a collective call."""

        def wait_for_mirror() -> bool:
            deadline = time.monotonic() + retry_seconds()
            self.request(newest)
            with self._changed:
                self._changed.wait_for(lambda: self._served == self._requests or self._failed_at > deadline)
            if self._served != self._requests:
                log.warning(
                    f"{self.mirror.url} is not up to date, so keep {self.mirror.folder.path}. The next start of this "
                    "run uploads what is missing, even if the run has finished."
                )
            return self._served == self._requests

        return self._world.run_on_rank0(wait_for_mirror)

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
            has_worked = self._attempt(newest, warn=is_new)
            pause = math.inf if has_worked else _FIRST_PAUSE if is_new else min(2 * pause, _LONGEST_PAUSE)
            with self._changed:
                self._served = tried if has_worked else self._served
                self._changed.notify_all()
        if self._uploaders:
            self._uploaders.run_on_rank0(lambda: None)

    def _attempt(self, newest: Location, *, warn: bool) -> bool:
        try:
            self.updater.update(newest)
        except Exception as error:  # noqa: BLE001 - No fault of the mirror may end the training.
            is_final = isinstance(error, ForeignMirrorError)
            self._failed_at = math.inf if is_final else time.monotonic()
            if warn and not self._is_closing:
                log.warning("The mirror lacks %s, and training goes on: %s", newest.name, cause_of(error))
            return False
        self._failed_at = -math.inf
        return True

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
        """The names of the files that this rank has sent, and why it could not send the rest."""
        sent: list[str] = []
        if not self._world.is_first_on_host:
            return sent, None
        try:
            for name in replace(transfer, names=transfer.names[self._world.node :: self._nodes]).run():
                sent.append(name)
                if self._is_closing:
                    raise RunError("the job is ending")
        except Exception as error:  # noqa: BLE001 - It goes to rank 0, and a library's own kind may not pickle.
            return sent, error if isinstance(error, Failure | FileNotFoundError) else RunError(cause_of(error))
        return sent, None
