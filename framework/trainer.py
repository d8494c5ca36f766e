"""The entry point of the Python API."""

import logging
from collections.abc import Iterable
from typing import Any

from torch import nn

from framework.callbacks.base import Callback
from framework.config import Config
from framework.training.assembly import Assembly, Given
from framework.training.job import open_job
from framework.training.wiring import wire

log = logging.getLogger(__name__)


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
        self.config = config
        self._given = Given(model, tokenizer, train_data, eval_data, accelerator)
        self._callbacks = list(callbacks)

    def train(self) -> None:
        """Go on from the newest checkpoint, if there is one, until the run has finished or is asked to stop."""
        with open_job(self.config, self._given.accelerator) as job:
            parts = Assembly(job, self._given)
            if step := parts.finished_at():
                log.info(
                    "%s has finished already, at step %d. The model is in %s", job.folder.path, step, job.folder.final
                )
                if self._given.model is not None:
                    log.warning("The model that you passed is left as it is. Load the trained one from that folder.")
                return
            job.begin()
            parts.check()
            wire(parts, self._callbacks).train()
