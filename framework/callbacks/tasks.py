"""Scoring the tasks of `eval.tasks` during training. Rank 0 runs the harness, and all ranks answer its requests."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, partialmethod
from typing import Any

import torch
from accelerate.utils import patch_environment
from tqdm import tqdm

from framework.callbacks.base import Callback, Run
from framework.data.schedule import BatchSchedule
from framework.engine import Engine
from framework.model.harness import Harness, scorer_of
from framework.model.loss.micro_batch import MicroBatch
from framework.model.loss.model_call import ModelCall
from framework.system.patching import replaced

log = logging.getLogger(__name__)

_BATCH_TOKENS = 8192
"""The harness holds a batch's full logits, which training does not."""
_BOOTSTRAP_SAMPLES = 1000
"""For the standard error of a perplexity. The harness's 100,000 would keep all ranks waiting for minutes."""

HarnessRequests = tuple[str, list[tuple[Any, ...]]]
"""The name of one of the scorer's methods, and the arguments of each request to it."""


class Tasks(Callback):
    def __init__(self, engine: Engine, harness: Harness | None, schedule: BatchSchedule) -> None:
        """Only rank 0 has the `harness`."""
        self._engine, self._harness, self._schedule = engine, harness, schedule

    def on_evaluate(self, run: Run) -> None:
        engine, window = self._engine, self._schedule.at(run.step).data.seq_len
        batch_size = max(1, min(engine.config.micro_batch, _BATCH_TOKENS // window))
        scorer = scorer_of(ModelCall.of(run.model), run.tokenizer, run.world.device, window, batch_size)
        ranks = _Ranks(engine, scorer)
        # The harness would fork beside the threads of torch.distributed, and every rank would draw bars into the log.
        without_bars = replaced(tqdm, "__init__", partialmethod(tqdm.__init__, file=io.StringIO()))
        with engine.inference(), patch_environment(DISABLE_MULTIPROC=1), without_bars:
            scores = ranks.lead(self._harness) if self._harness else ranks.serve()
        run.metrics |= scores
        shown = [
            f"{name.removeprefix('tasks/')} {value:.4f}" for name, value in scores.items() if "_stderr" not in name
        ]
        log.info("Tasks at step %d: %s", run.step, ", ".join(shown))


class _Ranks:
    def __init__(self, engine: Engine, scorer: Any) -> None:
        self._engine, self._world, self._scorer = engine, engine.world, scorer
        self._is_answering = False
        methods = "loglikelihood", "loglikelihood_rolling", "generate_until"
        self._methods = {name: getattr(scorer, name) for name in methods}

    def lead(self, harness: Harness) -> dict[str, float]:
        for name in self._methods:
            setattr(self._scorer, name, partial(self._ask_all, name))
        try:
            scores = harness.score(self._scorer, bootstrap_iters=_BOOTSTRAP_SAMPLES)
        except Exception as error:
            if not self._is_answering:  # A failure in an answer has reached the other ranks already.
                self._world.run_on_rank0(partial(_raise, error))
            raise
        self._world.run_on_rank0(lambda: None)  # This ends the other ranks' loop in `serve`.
        return self._world.run_on_rank0(lambda: scores)

    def serve(self) -> dict[str, float]:
        while requests := self._world.run_on_rank0(lambda: None):
            self._answer(requests)
        return self._world.run_on_rank0(dict)

    def _ask_all(self, method: str, instances: list[Any]) -> list[Any]:
        dims, arguments = self._engine.config.dims, [instance.args for instance in instances]
        shares = self._answer(self._world.run_on_rank0(lambda: (method, arguments)))[:: dims.tensor]
        return [shares[index % len(shares)][index // len(shares)] for index in range(len(arguments))]

    def _answer(self, requests: HarnessRequests) -> list[list[Any]]:
        """Each rank's answers to its share, on rank 0. The ranks that split a matrix have the same share."""
        from lm_eval.api.instance import Instance

        (method, arguments), dims = requests, self._engine.config.dims
        own = [Instance(method, {}, each, 0) for each in arguments[dims.rank // dims.tensor :: dims.gradient_ranks]]

        def work() -> list[Any]:
            with self._in_step():
                return self._methods[method](own) if own else []

        self._is_answering = True
        answers = self._world.run_on_all(work)
        self._is_answering = False
        return self._world.gather_to_rank0(answers)

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """If a forward pass needs all ranks, one that has finished makes idle passes until all have."""
        engine, world = self._engine, self._world
        if not engine.forward_is_collective or world.size == 1:
            yield
            return

        def announce(*_: object) -> None:
            world.all_reduce_max(1)

        try:
            with engine.model.register_forward_pre_hook(announce, prepend=True):
                yield
        finally:
            idle = MicroBatch.unlabelled(torch.zeros(1, 2, dtype=torch.long, device=world.device))
            while world.all_reduce_max(0):
                ModelCall.of(engine.model)(idle)


def _raise(error: Exception) -> None:
    raise error
