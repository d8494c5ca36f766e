"""Evaluation during training: the loss on held-out text, samples of what the model writes, and `eval.tasks`."""

import io
import logging
import math
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, partialmethod
from typing import Any

import torch
from accelerate.utils import patch_environment
from tqdm import tqdm

from framework.callbacks.base import Callback, Run
from framework.callbacks.trackers import Trackers
from framework.checkpoint.state import LossMeter
from framework.data.loader import ValidationSet
from framework.data.schedule import BatchSchedule
from framework.distributed.world import World
from framework.engine import Engine
from framework.model.generation import Harness, generate, scorer_of
from framework.model.loss.model_call import MicroBatch, ModelCall
from framework.model.loss.model_with_loss import ModelWithLoss
from framework.model.structure import attention_of
from framework.system.patching import replaced
from framework.system.seeds import seed_everything

log = logging.getLogger(__name__)


class Evaluation(Callback):
    def __init__(self, engine: Engine, sets_at: Callable[[int], tuple[Mapping[str, ValidationSet], int]]) -> None:
        """`sets_at` gives the validation sets of a step's stage, and the length of their rows."""
        self._engine, self._sets_at = engine, sets_at

    def on_start(self, run: Run) -> None:
        if run.config.eval.at_start and run.checkpoint is None:
            run.request_evaluate()

    def on_step(self, run: Run) -> None:
        if run.at_end or run.crossed(run.config.eval.every):
            run.request_evaluate()

    def on_evaluate(self, run: Run) -> None:
        engine, (sets, width) = self._engine, self._sets_at(run.step)
        meters = {
            name: measure(engine.evaluate, engine.module, sets[name], count, run.world, engine.config.micro_batch)
            for name, count in row_counts(sets, run.config.eval.max_rows(width)).items()
        }
        run.metrics |= report(meters, sets)


def row_counts(sets: Mapping[str, ValidationSet], max_rows: int | None) -> dict[str, int]:
    """How many rows of each set are read. The sets have equal shares of `max_rows`."""
    share = max(1, max_rows // len(sets)) if max_rows and sets else None
    return {name: min(len(rows), share or len(rows)) for name, rows in sets.items()}


def report(meters: Mapping[str, LossMeter], sets: Mapping[str, ValidationSet]) -> dict[str, float]:
    """Loss, perplexity and bits per byte over all sets, and for each where there are several."""
    metrics: dict[str, float] = {}
    overall, sizes = LossMeter(), []
    for name, meter in meters.items():
        if not meter.targets:
            log.warning("The validation rows of %s have no targets", name)
            continue
        overall = LossMeter(overall.loss + meter.loss, overall.targets + meter.targets)
        sizes.append(meter.targets * (sets[name].bytes_per_token or math.nan))
        if len(sets) > 1:
            metrics |= _report(meter, sizes[-1], f"eval/{name}/")
    return _report(overall, sum(sizes), "eval/") | metrics


def _report(meter: LossMeter, size: float, prefix: str) -> dict[str, float]:
    return meter.report(prefix) | ({f"{prefix}bits_per_byte": meter.loss / math.log(2) / size} if size > 0 else {})


def measure(
    evaluate: Callable[[Iterable[MicroBatch]], list[torch.Tensor]],
    module: ModelWithLoss,
    rows: ValidationSet,
    count: int,
    world: World,
    micro_batch: int,
    track: Callable[[range], Iterable[int]] = iter,
) -> LossMeter:
    """The summed cross-entropy of the first `count` rows. `track` may show the progress."""
    dims, trim = module.dims, "flex" not in attention_of(module.model)
    targets: list[int] = []

    def micro_batches() -> Iterator[MicroBatch]:
        for first in track(range(0, count, micro_batch * dims.dp_size)):
            start = first + dims.dp_rank * micro_batch
            # A rank that has no rows left runs one all the same, since ZeRO-3 needs it in every forward pass.
            batch = rows.batch(start, min(start + micro_batch, count)) if start < count else rows.batch(0, 1)
            yield (micro := MicroBatch.of(batch, slice(None), world.device, trim=trim, dims=dims))
            if start < count and dims.counts_loss and not dims.stage:  # Outside training, every stage has the loss.
                targets.append(micro.targets)

    losses = evaluate(micro_batches())[: len(targets)]
    return LossMeter(*world.all_reduce_sum(sum(loss.double() for loss in losses), sum(targets)))


class Samples(Callback):
    def __init__(
        self, engine: Engine, prompts: Mapping[str, list[int]], trackers: Trackers, schedule: BatchSchedule
    ) -> None:
        self._engine, self._prompts, self._trackers, self._schedule = engine, prompts, trackers, schedule

    def on_evaluate(self, run: Run) -> None:
        synced = self._engine.forward_is_collective and run.world_size > 1
        if not self._prompts or not (run.world.is_rank0 or synced):
            return
        config, samples = run.config, []
        call, device, window = ModelCall.of(run.model), run.world.device, self._schedule.at(run.step).data.seq_len
        for prompt, ids in self._prompts.items():
            seed_everything(config.run.seed, "sample", run.step, prompt)
            with self._engine.inference():
                text = generate(call, run.tokenizer, ids, config.eval.generation, device, synced=synced, window=window)
            run.record("sample", prompt=prompt, text=text)
            shown = textwrap.indent(prompt + text, "  | ", lambda _: True)
            log.info("Sample at step %d:\n%s", run.step, shown)
            samples.append((prompt, text))
        self._trackers.log_samples(run.step, samples)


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
        shares = self._answer(self._world.run_on_rank0(lambda: (method, arguments)))[: dims.stage_ranks : dims.tensor]
        return [shares[index % len(shares)][index // len(shares)] for index in range(len(arguments))]

    def _answer(self, requests: HarnessRequests) -> list[list[Any]]:
        """Each rank's answers to its share, on rank 0. The ranks that split a model have the same share."""
        from lm_eval.api.instance import Instance

        (method, arguments), dims = requests, self._engine.config.dims
        share = arguments[dims.rank % dims.stage_ranks // dims.tensor :: dims.gradient_ranks]
        own = [Instance(method, {}, each, 0) for each in share]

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
