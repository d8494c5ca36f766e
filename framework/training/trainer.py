"""The entry point of the Python API."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from framework.callbacks.base import Callback
from framework.checkpoint.guards import deliberate_changes
from framework.config import Config
from framework.config.loading import parse_config
from framework.errors import suggest
from framework.folder import RunFolder
from framework.training.assembly import Assembly, Given
from framework.training.job import open_job
from framework.training.wiring import wire

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """How a call of `train` ended."""

    step: int
    final: Path | None
    """The folder of the trained model, if the run has finished."""
    reason: str | None
    """Why it stopped, if it has not."""

    @property
    def finished(self) -> bool:
        return self.final is not None


class Trainer:
    """Trains the run that `config` describes. Whatever is not passed is built from the config."""

    def __init__(
        self,
        config: Config,
        *,
        model: nn.Module | None = None,
        tokenizer: Any = None,
        train_data: Any = None,
        eval_data: Any = None,
        callbacks: Iterable[Callback] = (),
        accelerator: Any = None,
    ) -> None:
        if not isinstance(config, Config):
            raise TypeError(f"config is a {type(config).__name__}: pass what load_config returns")
        if not (model is None or isinstance(model, nn.Module)):
            raise TypeError(f"model is a {type(model).__name__}: pass a torch module, or name one in model.pretrained")
        if isinstance(tokenizer, str):
            raise TypeError("tokenizer is a str: pass a transformers tokenizer, or name one in tokenizer.pretrained")
        if isinstance(train_data, str | Path) or isinstance(eval_data, str | Path):
            raise TypeError("train_data and eval_data take datasets: name files in data.sources")
        parse_config(config.model_dump(mode="json"))  # A copy skips the checks that a resume would make.
        self.config = config
        self._given = Given(model, tokenizer, train_data, eval_data, accelerator)
        self._callbacks = list(callbacks)
        for callback in self._callbacks:
            if not isinstance(callback, Callback):
                raise TypeError(f"callbacks holds {callback!r}, which is not an instance of framework.Callback")

    def train(self) -> Outcome:
        """Go on from the newest checkpoint, if there is one, until the run has finished or is asked to stop."""
        with open_job(self.config, self._given.accelerator) as job:
            parts = Assembly(job, self._given)
            if step := parts.finished_at():
                _say_finished(parts, step)
                job.world.on_first(lambda: _note_finished(job.folder, step))
                return Outcome(step, job.folder.final, None)
            job.begin()
            _warn_of_unknown_hooks(self._callbacks)
            parts.check()
            loop = wire(parts, self._callbacks)
            loop.train()
            return Outcome(loop.run.step, None if loop.run.stopped else job.folder.final, loop.run.stopped)


def _say_finished(parts: Assembly, step: int) -> None:
    folder, origin = parts.job.folder, parts.origin
    log.info("%s has finished already, at step %d. The model is in %s", folder.path, step, folder.final)
    if origin.is_own and origin.continued and (changes := deliberate_changes(origin.continued, parts.config)):
        log.warning("These changes are not applied. To train with them, choose another run.dir: %s", "; ".join(changes))
    if parts.given.model is not None:
        log.warning("The model that you passed is left as it is. Load the trained one from that folder.")


def _note_finished(folder: RunFolder, step: int) -> None:
    """The job that exported the model may have been killed before it could say so."""
    if folder.read_status().get("state") != "finished":
        folder.update_status(state="finished", reason=None, step=step, total_steps=step)


def _warn_of_unknown_hooks(callbacks: Iterable[Callback]) -> None:
    hooks = {name for name in dir(Callback) if name.startswith("on_")}
    for kind in map(type, callbacks):
        for name in dir(kind):
            if name.startswith("on_") and name not in hooks and callable(getattr(kind, name)):
                log.warning("%s.%s is no hook, and is never called. %s", kind.__name__, name, suggest(name, hooks))
