"""The checkpoint that a job starts from: the run's newest, or else its parent's."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from framework import hub
from framework.checkpoint.legacy import as_legacy
from framework.checkpoint.manifest import Checkpoint, Damaged, checkpoints_in
from framework.config import Config
from framework.data.readers.hub import pin_dataset
from framework.errors import RunError, UserError
from framework.files import exists, write_text
from framework.folder import RunFolder, read_note
from framework.retry import retry
from framework.state import RULES, State


@dataclass(frozen=True)
class Origin:
    """What a job starts from, as far as a manifest tells."""

    checkpoint: Checkpoint | None = None
    is_own: bool = False
    weights_only: bool = False

    @property
    def continued(self) -> Checkpoint | None:
        """The checkpoint whose optimizer and place in the data are kept."""
        return None if self.weights_only else self.checkpoint

    @property
    def is_branch(self) -> bool:
        return self.continued is not None and not self.is_own

    @property
    def model_folder(self) -> Path | None:
        """Holds the tokenizer that the weights were trained with."""
        return self.checkpoint.run.model if self.checkpoint else None

    @cached_property
    def state(self) -> State:
        return State.from_json(self.continued.manifest["state"]) if self.continued else State(rules=RULES)

    def as_begun(self, config: Config) -> Config:
        """The config, with the meaning that it had when the run began."""
        return as_legacy(config) if self.state.rules == 1 else config

    def pin_hub_commits(self, config: Config) -> dict[str, str]:
        """Pin the commits that the run began with, and today's of the repositories that are new to it."""
        hub.pin(self.continued.manifest.get("hub", {}) if self.continued else {})
        hub.pin(read_note(RunFolder(config.run.dir).hub_commits))
        for name in (config.model.pretrained, config.model.config, config.tokenizer.pretrained):
            if isinstance(name, str):
                hub.model_commit(name)
        unrecorded = self.continued is not None and "hub" not in self.continued.manifest
        for source in (*config.data.sources, *config.data.validation_sources.values()):
            pin_dataset(source, as_prepared=unrecorded)
        return hub.pins()


def record_hub_commits(folder: RunFolder) -> None:
    """Checkpoints have them too. This file serves until the first one is there."""
    if commits := hub.pins():
        write_text(folder.hub_commits, json.dumps(commits, indent=1) + "\n")


def resume_here(config: Config) -> tuple[Origin, Config]:
    """For a command in one process that must see the run as its next job would."""
    origin = find_origin(config)
    origin.pin_hub_commits(config)
    return origin, origin.as_begun(config)


def find_origin(config: Config) -> Origin:
    folder, problems = RunFolder(config.run.dir), []
    for path in reversed(checkpoints_in(folder.checkpoints)):
        try:
            return Origin(Checkpoint.open(path), is_own=True)
        except Damaged as damage:
            problems.append(damage)
    if problems:
        raise all_damaged(problems)
    if not exists(folder.final):
        retry(lambda: _refuse_lost_checkpoints(folder), f"read {folder.path}")
    if config.run.init_from is None:
        return Origin()
    try:
        return Origin(Checkpoint.find(config.run.init_from), weights_only=config.run.init_weights_only)
    except UserError as error:
        raise UserError(f"run.init_from: {error}") from None


def _refuse_lost_checkpoints(folder: RunFolder) -> None:
    """A disk that is not mounted looks like a run that has yet to save."""
    place = folder.checkpoints
    dangling = (
        f"is a link to {place.readlink()}, which is not there" if place.is_symlink() and not place.exists() else ""
    )
    if saves := [row["step"] for row in folder.events if row.get("event") in ("checkpoint", "resume")]:
        raise RunError(
            f"The run has saved step {max(saves)}, but {place} {dangling or 'holds no checkpoint'}. Nothing was "
            "changed. Mount its disk, or restore a checkpoint. To start again from step 1 on purpose, choose another "
            f"run.dir, or delete {folder.events.path}."
        )
    if dangling:
        raise RunError(f"{place} {dangling}. Mount its disk, make that folder, or remove the link.")


def all_damaged(problems: list[Damaged]) -> RunError:
    lines = ["Every checkpoint is damaged:", *map(str, problems)]
    return RunError("\n  ".join(lines) + "\nRestore one from a backup, or choose a new run.dir to start again.")
