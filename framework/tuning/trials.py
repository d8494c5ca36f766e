"""The runs of a sweep or a ladder. Each is an ordinary run, in a folder under the config's `run.dir`."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from framework.checkpoint.manifest import Checkpoint, CorruptCheckpointError, Identity, checkpoints_in
from framework.cluster.status import status_of
from framework.config import Config, load_config
from framework.config.changes import result_changes
from framework.system.errors import UserError
from framework.system.files import exists
from framework.system.jsonl import Row
from framework.system.run_folder import RunFolder, StopCause

NOT_STARTED = "not started"


@dataclass(frozen=True)
class BaseConfig:
    """What all trials share: a file or a recipe, and the overrides of the command line."""

    source: str
    overrides: tuple[str, ...]

    def load(self, *overrides: str) -> Config:
        try:
            return load_config(self.source, [*self.overrides, *overrides])
        except UserError as error:
            raise UserError(f"With {' '.join(overrides)}: {error}" if overrides else str(error)) from None

    def trial(self, name: str, overrides: Sequence[str]) -> "Trial":
        config = self.load(*overrides)
        places: dict[str, Any] = {"run.dir": config.run.dir / name}
        if config.log.dir:
            places["log.dir"] = config.log.dir / name
        if config.checkpoint.mirror:
            places["checkpoint.mirror"] = f"{config.checkpoint.mirror}/{name}"
        if wandb := config.log.wandb:
            if "WANDB_RUN_ID" in os.environ:
                raise UserError("WANDB_RUN_ID would make all trials one wandb run. Unset it.")
            group = wandb.group or os.environ.get("WANDB_RUN_GROUP")
            places["log.wandb.group"] = group or config.run.dir.resolve().name
            places["log.wandb.name"] = f"{wandb.name} {name}" if wandb.name else name
        own = [*overrides, *(as_override(key, str(value)) for key, value in places.items())]
        return Trial((self.source, *self.overrides, *own), self.load(*own))


def as_override(key: str, value: Any) -> str:
    return f"{key}={json.dumps(value, ensure_ascii=False)}"


@dataclass(frozen=True)
class Trial:
    arguments: tuple[str, ...]
    """The arguments with which `pretrain run` trains it."""
    config: Config

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.config.run.dir)

    @property
    def name(self) -> str:
        return self.config.run.dir.name

    @property
    def has_begun(self) -> bool:
        return exists(self.folder.config)

    def stored_config(self) -> Config | None:
        """The config with which it last trained."""
        return load_config(self.folder.config) if self.has_begun else None

    def refuse_changes(self, *free_keys: str, as_compared: Callable[[Config], Config] = lambda config: config) -> None:
        """Refuse a trial that trained with other settings, since it cannot be compared with the rest."""
        stored = self.stored_config()
        if stored and (changes := result_changes(as_compared(stored), as_compared(self.config), free_keys)):
            raise UserError(
                f"{self.folder.path} trained with other settings: {'; '.join(changes)}. Undo that, or choose another "
                "run.dir."
            )


@dataclass(frozen=True)
class TrialResult:
    trial: Trial
    state: str
    """The state that `pretrain status` shows, or `NOT_STARTED`."""
    reason: str | None
    cause: str | None
    job: str | None
    metrics: Row
    """The last row."""

    @classmethod
    def of(cls, trial: Trial) -> Self:
        status, cause = status_of(trial.folder), trial.folder.status().cause
        state, reason = status.state or NOT_STARTED, status.reason
        stored = trial.stored_config() if state == "finished" else None
        if stored and stored.train.duration != trial.config.train.duration:
            state, reason = "stopped", "its budget has grown"  # As a ladder's trunk does.
        return cls(trial, state, reason, cause, status.job, trial.folder.metrics.last(lambda _: True)[1])

    @property
    def diverged(self) -> bool:
        return self.state == "failed" and self.cause == StopCause.DIVERGENCE

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def is_over(self) -> bool:
        """Whether another start would change nothing."""
        return self.state == "finished" or self.diverged

    @property
    def shown_state(self) -> str:
        return "diverged" if self.diverged else self.state

    def loss(self, metric: str) -> float | None:
        return self.metrics.get(metric) if self.state == "finished" else None

    def to_json(self) -> dict[str, Any]:
        return {"dir": str(self.trial.folder.path), "state": self.state, "reason": self.reason, "metrics": self.metrics}


def choose_metric(results: Sequence[TrialResult]) -> tuple[str, list[str]]:
    """The loss by which the trials are compared, and any warning about it."""
    finished = [result for result in results if result.state == "finished"]
    if not all("eval/loss" in result.metrics for result in finished):
        return "train/loss", ["Without data.validation the runs are compared by train/loss, which is noisy."]
    notes = []
    if len({_validation_text(result.trial) for result in finished}) > 1:
        notes.append("The runs are validated on different text. Give them the same data.validation.sources.")
    tokenizers = {json.dumps(each.tokenizer) for result in finished if (each := _identity_of(result.trial.folder))}
    has_bytes = all("eval/bits_per_byte" in result.metrics for result in finished)
    return "eval/bits_per_byte" if has_bytes and len(tokenizers) > 1 else "eval/loss", notes


def _validation_text(trial: Trial) -> str:
    config, data, identity = trial.config, trial.config.data, _identity_of(trial.folder)
    is_sampled = not data.validation_sources and any(source.max_tokens for source in data.sources)
    # The files of a sample tell what it has held out, whatever the tokenizer.
    samples = [each.lots[0].parts for each in identity.stocks.values()] if identity and is_sampled else []
    sources = [
        source.model_dump(exclude={"name", "weight"})
        for source in (data.validation_sources or data.training_sources).values()
    ]
    return repr((sources, samples, data.validation and data.validation.fraction, config.eval.max_tokens))


def _identity_of(folder: RunFolder) -> Identity | None:
    """None if all of the trial's checkpoints are deleted or damaged."""
    for path in reversed(checkpoints_in(folder.checkpoints)):
        with suppress(CorruptCheckpointError):
            return Checkpoint.open(path).manifest.identity
    return None


def troubles(results: Iterable[TrialResult]) -> Iterator[str]:
    for result in results:
        if result.state in ("failed", "stopped"):
            yield f"{result.trial.name} {result.shown_state}: {result.reason}"
        elif result.state == "finished" and result.metrics.get("train/grad_norm", 0) is None:
            yield f"{result.trial.name} may have diverged, since its last gradient was not finite."
