"""The checkpoint that a job starts from: the run's newest, or else its parent's."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from framework.checkpoint.manifest import Checkpoint, Damaged, checkpoints_in
from framework.config import Config
from framework.errors import RunError, UserError
from framework.folder import RunFolder
from framework.state import State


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
        return State.from_json(self.continued.manifest["state"]) if self.continued else State()


def find_origin(config: Config) -> Origin:
    problems = []
    for path in reversed(checkpoints_in(RunFolder(config.run.dir).checkpoints)):
        try:
            return Origin(Checkpoint.open(path), is_own=True)
        except Damaged as damage:
            problems.append(damage)
    if problems:
        raise all_damaged(problems)
    if config.run.init_from is None:
        return Origin()
    try:
        return Origin(Checkpoint.find(config.run.init_from), weights_only=config.run.init_weights_only)
    except UserError as error:
        raise UserError(f"run.init_from: {error}") from None


def all_damaged(problems: list[Damaged]) -> RunError:
    lines = ["Every checkpoint is damaged:", *map(str, problems)]
    return RunError("\n  ".join(lines) + "\nRestore one from a backup, or choose a new run.dir to start again.")
