"""When to save, and seeing a save through."""

import logging
import time
from concurrent.futures import Future, wait
from typing import Any, Self

from framework import hub
from framework.callbacks.base import Callback, Run
from framework.callbacks.milestones import exports_due
from framework.checkpoint.archive import Archive
from framework.checkpoint.manifest import step_of
from framework.checkpoint.writing import Saved, Writer
from framework.data.feed import Feed
from framework.engine import Engine
from framework.state import RULES
from framework.threads import in_background

log = logging.getLogger(__name__)


class Saving(Callback):
    def __init__(self, writer: Writer, archive: Archive, engine: Engine, feed: Feed, identity: dict[str, Any]) -> None:
        self._writer, self._archive, self._engine, self._feed, self._identity = writer, archive, engine, feed, identity
        self._exports: list[str] = []
        self._writing: Future[Saved] | None = None
        self._tidying: Future[None] | None = None
        self._stall = self._waited = 0.0

    def on_start(self, run: Run) -> None:
        if run.config.stability.rollback and run.checkpoint is None:
            run.request_save()
        if run.world.is_first:
            self._tidy_next()

    def on_step(self, run: Run) -> None:
        self._exports = exports_due(run, self._feed.pace)
        if self._exports or run.at_end or run.crossed(run.config.checkpoint.every):
            run.request_save()

    @property
    def is_writing(self) -> bool:
        """On this rank. The others may be a moment ahead or behind."""
        return self._writing is not None and not self._writing.done()

    def capture(self, run: Run) -> None:
        if self._has_saved(run):
            return
        start = time.perf_counter()
        self._writer.capture(run.step, self._engine.pieces(frozen=not run.config.model.lora))
        self._stall, self._waited = time.perf_counter() - start + self._waited, 0.0
        run.log({"checkpoint/stall_seconds": self._stall})

    def commit(self, run: Run) -> None:
        if self._has_saved(run):
            return
        run.state.data = self._feed.state()
        header = {
            "world_size": run.world_size,
            "zero_stage": self._engine.layout.sharding.stage,
            "precision": self._engine.layout.precision,
            "rules": RULES,
            "hub": hub.pins(),
            "exports": self._exports,
            "identity": self._identity,
            "config": run.config.model_dump(mode="json"),
            "state": run.state.to_json(),
        }
        if run.world.is_first:
            run.folder.metrics.sync()
        self._writing = self._writer.commit(header)

    def _has_saved(self, run: Run) -> bool:
        return run.checkpoint is not None and step_of(run.checkpoint) == run.step

    def settle(self, run: Run) -> bool:
        """Wait for the save in flight, and say whether there was one. Its failure is raised on every rank."""
        writing, self._writing = self._writing, None
        if writing is None:
            return False
        start = time.perf_counter()
        saved = writing.result()
        self._waited = time.perf_counter() - start
        run.checkpoint = saved.path
        run.log({"checkpoint/write_seconds": saved.seconds, "checkpoint/bytes": saved.bytes})
        run.record(
            "checkpoint", step=saved.step, bytes=saved.bytes, stall_seconds=self._stall, write_seconds=saved.seconds
        )
        size = f"{saved.bytes / 1e6:,.1f} MB"
        log.info(
            "Saved %s: %s in %.2f s, of which training waited %.2f s", saved.path, size, saved.seconds, self._stall
        )
        return True

    def tidy(self, run: Run) -> None:
        run.world.on_first(self._tidy_next)

    def _tidy_next(self) -> None:
        """Queue behind an export that is still going on, without waiting for it."""
        earlier = self._tidying
        if earlier and earlier.done():
            earlier.result()

        def tidy() -> None:
            if earlier:
                earlier.result()
            self._archive.tidy()

        self._tidying = in_background(tidy)
        if not self._archive.may_overlap_training:
            self._tidying.result()

    def wait_until_tidy(self, run: Run) -> None:
        run.world.on_first(lambda: self._tidying and self._tidying.result())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """A job that fails still lets the save in flight finish."""
        futures: list[Any] = [self._writing, self._tidying]
        wait(filter(None, futures))
