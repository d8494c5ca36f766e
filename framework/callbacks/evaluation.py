"""Loss on held-out text, and samples of what the model writes."""

import logging
import math
import textwrap
from collections.abc import Mapping

import torch

from framework.callbacks.base import Callback, Run
from framework.callbacks.trackers import Trackers
from framework.data.feed import ValidationSet
from framework.engine import Engine, World
from framework.model.generation import generate
from framework.model.inputs import MicroBatch
from framework.model.objective import Objective, attention_of
from framework.seeds import seed_everything
from framework.state import Tally

log = logging.getLogger(__name__)


class Evaluation(Callback):
    def __init__(self, engine: Engine, objective: Objective, sets: Mapping[str, ValidationSet], width: int) -> None:
        self._engine, self._objective, self._sets, self._width = engine, objective, sets, width

    def on_start(self, run: Run) -> None:
        if run.config.eval.at_start and run.checkpoint is None:
            run.request_evaluate()

    def on_step(self, run: Run) -> None:
        if run.at_end or run.crossed(run.config.eval.every):
            run.request_evaluate()

    def on_evaluate(self, run: Run) -> None:
        with self._engine.inference(long_rows=True):
            run.metrics |= evaluate(
                self._objective,
                self._sets,
                run.world,
                self._engine.layout.micro_batch,
                run.config.eval.max_rows(self._width),
            )


def evaluate(
    objective: Objective, sets: Mapping[str, ValidationSet], world: World, micro_batch: int, max_rows: int | None
) -> dict[str, float]:
    """Loss, perplexity and bits per byte over all sets, and for each where there are several."""
    metrics: dict[str, float] = {}
    overall, sizes = Tally(), []
    for name, rows in sets.items():
        count = min(len(rows), max(1, max_rows // len(sets))) if max_rows else len(rows)
        tally = _measure(objective.for_evaluation(), rows, count, world, micro_batch)
        if not tally.targets:
            log.warning("The validation rows of %s have no targets", name)
            continue
        overall = Tally(overall.loss + tally.loss, overall.targets + tally.targets)
        sizes.append(tally.targets * (rows.bytes_per_token or math.nan))
        if len(sets) > 1:
            metrics |= _report(tally, sizes[-1], f"eval/{name}/")
    return _report(overall, sum(sizes), "eval/") | metrics


def _report(tally: Tally, size: float, prefix: str) -> dict[str, float]:
    return tally.report(prefix) | ({f"{prefix}bits_per_byte": tally.loss / math.log(2) / size} if size > 0 else {})


def _measure(objective: Objective, rows: ValidationSet, count: int, world: World, micro_batch: int) -> Tally:
    loss, targets = torch.zeros((), dtype=torch.float64, device=world.device), 0
    for first in range(0, count, micro_batch * world.size):
        start = first + world.rank * micro_batch
        # A rank that has no rows left runs one all the same, since ZeRO-3 needs it in every forward pass.
        batch = rows.batch(start, min(start + micro_batch, count)) if start < count else rows.batch(0, 1)
        micro = MicroBatch.of(batch, slice(None), world.device, trim="flex" not in attention_of(objective.model))
        value = objective(objective.model, micro)
        if start < count:
            loss, targets = loss + value, targets + micro.targets
    return Tally(*world.sum(loss, targets))


class Samples(Callback):
    def __init__(
        self, engine: Engine, objective: Objective, prompts: Mapping[str, list[int]], trackers: Trackers
    ) -> None:
        self._engine, self._objective, self._prompts, self._trackers = engine, objective, prompts, trackers

    def on_evaluate(self, run: Run) -> None:
        in_step = self._engine.in_lockstep and run.world_size > 1
        if not self._prompts or not (run.world.is_first or in_step):
            return
        config, samples = run.config, []
        for prompt, ids in self._prompts.items():
            seed_everything(config.run.seed, "sample", run.step, prompt)
            with self._engine.inference():
                text = generate(
                    self._objective,
                    run.tokenizer,
                    ids,
                    config.eval.generation,
                    run.world.device,
                    in_step=in_step,
                    window=config.data.seq_len,
                )
            run.record("sample", prompt=prompt, text=text)
            shown = textwrap.indent(prompt + text, "  | ", lambda _: True)
            log.info("Sample at step %d:\n%s", run.step, shown)
            samples.append((prompt, text))
        self._trackers.log_samples(run.step, samples)
