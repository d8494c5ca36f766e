"""The checkpoint that a job starts from: the run's newest, or else its parent's."""

import json
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from framework.checkpoint.manifest import MANIFEST, Checkpoint, CorruptCheckpointError, checkpoints_in, name_of
from framework.checkpoint.state import State
from framework.config import Config
from framework.config.train import TrainStage
from framework.data.demand import Demand, drawn_rows, renamed_phases, renamed_stocks, todays_names
from framework.data.listing import pin_dataset
from framework.data.order import ORDER_VERSION
from framework.data.schedule import Past, start_key
from framework.distributed.world import World
from framework.plan import Plan
from framework.run.mirror import Mirror, quarantine_mirrored
from framework.system import hub
from framework.system.errors import RunError, UserError
from framework.system.files import L, exists, rename, unused_name, write_text
from framework.system.remote import Location, RemotePath, locate
from framework.system.retry import retry
from framework.system.run_folder import RunFolder, read_optional_json

T = TypeVar("T")


@dataclass(frozen=True)
class ResumePoint:
    """What a job starts from, as far as a manifest tells. `Saver.restore` falls back from damaged tensors."""

    checkpoint: Checkpoint | None = None
    is_own: bool = False
    """Whether the checkpoint is the run's own, and not that of the parent in `run.init_from`."""
    weights_only: bool = False
    own: tuple[Location, ...] = ()
    """All of the run's checkpoints, oldest first. One on the disk comes after its copy in the mirror."""

    @property
    def is_mirrored(self) -> bool:
        """Whether the job resumes from the run's mirror."""
        return self.is_own and self.checkpoint is not None and isinstance(self.checkpoint.path, RemotePath)

    @property
    def continued(self) -> Checkpoint | None:
        """The checkpoint whose optimizer and place in the data are kept."""
        return None if self.weights_only else self.checkpoint

    @property
    def is_branch(self) -> bool:
        return self.continued is not None and not self.is_own

    @property
    def plan(self) -> Plan:
        """The plan of the job that wrote the checkpoint. A resume keeps what `auto` chose there, where it can."""
        return self.continued.manifest.plan if self.continued else Plan()

    @property
    def saved_keys(self) -> Collection[str] | None:
        """Those of the tensors that the job will load, if it loads any."""
        return self.checkpoint.manifest.tensors if self.checkpoint else None

    @property
    def precision(self) -> str | None:
        """The precision of the steps so far. An import has taken none."""
        return self.plan.precision if self.continued and not self.continued.is_imported else None

    @property
    def known_sources(self) -> set[str]:
        """The paths of the sources that the run has read before, as a stored config spells them."""
        return self.continued.config.data.paths if self.continued else set()

    @property
    def order(self) -> int:
        return self.continued.order if self.continued else ORDER_VERSION

    def demand(self, config: Config, *, may_grow: bool = True) -> Demand:
        """What the run asks of its sources from here on."""
        names = todays_names(self.continued.config.data, config.data) if self.continued else {}
        saved = self.continued.manifest.identity.stocks if self.continued else {}
        draws = partial(drawn_rows, config, self.past(config), renamed_phases(self.state.data, names), self.step)
        # A run from before `max_tokens` has had all of each source.
        whole = names.values() if self.continued and not saved else ()
        rows, ahead = (
            {name: each for name, each in found.items() if name not in whole} for found in (draws(), draws(ahead=True))
        )
        stocks = renamed_stocks(saved, names)
        return Demand(config.run.seed, self.order, self.known_sources, stocks, rows, ahead, may_grow)

    def parent_record(self, config: Config) -> dict[str, Any]:
        """The content of parent.json. It is empty if the job does not start from a parent."""
        if self.is_own or not self.checkpoint:
            return {}
        return {"init_from": str(config.run.init_from), "step": self.checkpoint.step}

    @property
    def model_folder(self) -> Path | None:
        """The folder that has the tokenizer that the weights were trained with."""
        return self.checkpoint.run.model if self.checkpoint else None

    @property
    def state(self) -> State:
        return self.continued.manifest.state if self.continued else State()

    @property
    def step(self) -> int:
        return self.state.progress.step

    @property
    def inherited_starts(self) -> tuple[str, ...]:
        """A start in % moves with a run's own duration, but a branch keeps it where its parent had it."""
        in_percent = tuple(key for key in self.plan.starts if key.endswith("%"))
        return in_percent if self.is_branch else self.plan.inherited_starts

    def past(self, config: Config) -> Past:
        """What the steps so far have fixed, although the duration or the data may have changed since."""
        if not self.continued:
            return Past()
        old, new, plan = self.continued.config.train, config.train, self.plan
        has_same_length = (old.duration, old.stages) == (new.duration, new.stages)
        kept = {*self.inherited_starts, *(key for key in plan.starts if key.endswith("%") and has_same_length)}
        starts = {key: step for key, step in plan.starts.items() if step < self.step or key in kept}
        step = self.step if plan.rates else 0
        return Past(starts, step, [(start, rates) for start, rates in plan.rates if start < step])

    def pin_hub_commits(self, config: Config) -> dict[str, str]:
        """Pin the commits that the run began with, and today's of the repositories that are new to it."""
        hub.pin(self.continued.manifest.hub if self.continued else {})
        hub.pin(read_optional_json(RunFolder(config.run.dir).hub_commits))
        for name in (config.model.pretrained, config.model.config, config.tokenizer.pretrained):
            if isinstance(name, str):
                hub.model_commit(name)
        for source in (*config.data.sources, *config.data.validation_sources.values()):
            pin_dataset(source, as_prepared=source.path in self.known_sources)
        return hub.pins()


def known_start(stage: TrainStage, past: Past) -> float:
    """The number of steps before a stage, or infinity if only the data can tell."""
    stated = stage.start.amount if stage.start.unit == "steps" or not stage.start.amount else math.inf
    return past.starts.get(start_key("train", stage.start), stated)


def stages_begun(config: Config, past: Past, step: int) -> int:
    """How many of `train.stages` are known to have taken a step, by the end of `step`."""
    begun = (count for count, stage in enumerate(config.train.stages, 1) if known_start(stage, past) < step)
    return max(begun, default=0)


def record_hub_commits(folder: RunFolder) -> None:
    """Checkpoints have the commits too. This file serves until the first one is there."""
    if commits := hub.pins():
        write_text(folder.hub_commits, json.dumps(commits, indent=1) + "\n")


def find_start(config: Config, world: World | None = None) -> ResumePoint:
    """Find the resume point on rank 0, and pin the hub's repositories to its run's commits on every rank."""

    def look() -> tuple[ResumePoint, dict[str, str]]:
        point = find_resume_point(config)
        return point, point.pin_hub_commits(config)

    point, commits = world.run_on_rank0(look) if world else look()
    hub.pin(commits)
    return point


def find_resume_point(config: Config) -> ResumePoint:
    folder = RunFolder(config.run.dir)
    local = checkpoints_in(folder.checkpoints)
    paths: Sequence[Location] = Mirror(config).resume_candidates(local) if config.checkpoint.mirror else local
    if not (local or exists(folder.final)):
        _refuse_lost_checkpoints(folder, has_copy=bool(paths))
    if paths:
        return ResumePoint(newest_intact(paths, Checkpoint.open)[0], is_own=True, own=tuple(paths))
    if config.run.init_from is None:
        return ResumePoint()
    try:
        return ResumePoint(_parent_of(config, folder), weights_only=config.run.init_weights_only)
    except UserError as error:
        raise UserError(f"run.init_from: {error}") from None


def _parent_of(config: Config, folder: RunFolder) -> Checkpoint:
    """The step that the run's first job took, although a parent that is still training has newer ones."""
    pinned, parent = read_optional_json(folder.parent), locate(str(config.run.init_from))
    if config.checkpoint.mirror and not pinned and (owner := retry(Mirror(config).owner, "reach checkpoint.mirror")):
        pinned = owner.parent
    if pinned.get("init_from") != str(config.run.init_from) or not exists(parent / "checkpoints"):
        return Checkpoint.find(parent)
    if not exists((path := parent / "checkpoints" / name_of(pinned["step"])) / MANIFEST):
        raise UserError(
            f"the run began with {path}, which is gone. To begin with another of the parent's checkpoints, name that."
        )
    return Checkpoint.open(path)


def _refuse_lost_checkpoints(folder: RunFolder, *, has_copy: bool) -> None:
    """A disk that is not mounted looks like a run that has yet to save."""
    place = folder.checkpoints
    is_dangling = place.is_symlink() and not place.exists()
    dangling = f"is a link to {place.readlink()}, which is not there" if is_dangling else ""
    saves = [row["step"] for row in folder.events if row.get("event") in ("import", "checkpoint", "resume")]
    if saves and not has_copy:
        raise RunError(
            f"The run has saved step {max(saves)}, but {place} {dangling or 'holds no checkpoint'}. Nothing was "
            "changed. Mount its disk, or restore a checkpoint. To start again from step 1 on purpose, choose another "
            f"run.dir, or delete {folder.events.path}."
        )
    if dangling:
        raise RunError(f"{place} {dangling}. Mount its disk, make that folder, or remove the link.")


def newest_intact(paths: Sequence[L], load: Callable[[L], T]) -> tuple[T, dict[L, CorruptCheckpointError]]:
    """Fall back from the newest checkpoint until one loads. The corrupt ones on the way are returned too.

    If all are corrupt they stay where they are, so that the next start cannot take the folder for a new run.
    """
    corrupt: dict[L, CorruptCheckpointError] = {}
    for path in reversed(paths):
        try:
            return load(path), corrupt
        except CorruptCheckpointError as error:
            corrupt[path] = error
    lines = ["Every checkpoint is damaged:", *map(str, corrupt.values())]
    raise RunError("\n  ".join(lines) + "\nRestore one from a backup, or choose a new run.dir to start again.")


def quarantine(path: Location) -> str:
    """Set a damaged checkpoint aside, and return its new name."""
    if isinstance(path, RemotePath):
        return quarantine_mirrored(path)
    return rename(path, unused_name(path.with_name(f"damaged-{path.name}"))).name
