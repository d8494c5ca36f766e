"""Loss on held-out text, and samples of what the model writes."""

import logging
import math
import textwrap
from collections.abc import Callable, Iterable, Mapping

import torch

from framework.callbacks.base import Callback, Run
from framework.callbacks.trackers import Trackers
from framework.checkpoint.state import LossMeter
from framework.data.loader import ValidationSet
from framework.data.schedule import BatchSchedule
from framework.distributed.world import World
from framework.engine import Engine
from framework.model.generation import generate
from framework.model.loss.micro_batch import MicroBatch
from framework.model.loss.model_call import ModelCall
from framework.model.loss.model_with_loss import ModelWithLoss
from framework.model.structure import attention_of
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
        with engine.inference(long_rows=True):
            meters = {
                name: measure(engine.module, sets[name], count, run.world, engine.config.micro_batch)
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
    module: ModelWithLoss,
    rows: ValidationSet,
    count: int,
    world: World,
    micro_batch: int,
    track: Callable[[range], Iterable[int]] = iter,
) -> LossMeter:
    """The summed cross-entropy of the first `count` rows. `track` may show the progress."""
    loss, targets = torch.zeros((), dtype=torch.float64, device=world.device), 0
    dims, trim = module.dims, "flex" not in attention_of(module.model)
    for first in track(range(0, count, micro_batch * dims.dp_size)):
        start = first + dims.dp_rank * micro_batch
        # A rank that has no rows left runs one all the same, since ZeRO-3 needs it in every forward pass.
        batch = rows.batch(start, min(start + micro_batch, count)) if start < count else rows.batch(0, 1)
        micro = MicroBatch.of(batch, slice(None), world.device, trim=trim, dims=dims)
        with module.splitting_rows():
            value = module(micro, cross_entropy_only=True).total
        if start < count and dims.counts_loss:
            loss, targets = loss + value, targets + micro.targets
    return LossMeter(*world.all_reduce_sum(loss, targets))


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
