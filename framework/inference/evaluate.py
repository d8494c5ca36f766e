"""Loss, perplexity and bits per byte of a trained model, computed as training's own evaluation does."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rich.progress import Progress

from framework.callbacks.evaluation import evaluate
from framework.config.data import DataConfig
from framework.data import Batch, open_corpus, prepare
from framework.data.feed import ValidationSet
from framework.errors import UserError
from framework.logs import console
from framework.model import probe
from framework.tools.harness import Harness
from framework.tools.loading import Loaded, blueprint_of, load, needed_tokenizer, window_of
from framework.tools.locating import RUNNING_KEYS, Located

log = logging.getLogger(__name__)

_SHARED_KEYS = ("data.seq_len", "train.micro_batch_size")
_TEXT_KEYS = (
    *(f"data.{key}" for key in ("sources", "validation", "packing", "isolate_documents", "fim.evaluate", "cache_dir")),
    "eval.max_tokens",
)
_MICRO_BATCH_TOKENS = 4096


def score_model(name: str, overrides: Sequence[str], paths: Sequence[str], tasks: Sequence[str]) -> dict[str, float]:
    """With `tasks`, text is scored only if the user names some."""
    on_text = not tasks or paths or any(override.startswith("data.validation") for override in overrides)
    allowed = RUNNING_KEYS + _SHARED_KEYS + _TEXT_KEYS * bool(on_text)
    located = Located.find(name, [*_naming(paths), *overrides], allowed)
    harness = Harness(tasks) if tasks else None
    tokenizer = needed_tokenizer(located)
    blueprint = blueprint_of(located, tokenizer)
    window = window_of(located, blueprint.skeleton)
    blueprint.check_context(window)
    data = _prepared(located, tokenizer, window) if on_text else None
    with load(located, tokenizer, blueprint) as loaded:
        figures = _score_text(loaded, located, data) if data else {}
        return figures | (harness.score(loaded, located) if harness else {})


def _naming(paths: Sequence[str]) -> list[str]:
    """The overrides that `--data` stands for."""
    sources = json.dumps([{"name": path, "path": path} for path in dict.fromkeys(paths)], ensure_ascii=False)
    return [f"data.validation.sources={sources}"] if paths else []


def _prepared(located: Located, tokenizer: Any, window: int) -> DataConfig:
    data = located.config.data.model_copy(update={"seq_len": window})
    if data.validation_sources:  # The training sources may be out of reach.
        data = data.model_copy(update={"sources": (), "stages": ()})
    elif not (data.validation and data.sources):
        raise UserError("There is no validation text to go by. Name some with --data PATH, or give --tasks.")
    prepare(data, tokenizer, training=False)
    return data


def _score_text(loaded: Loaded, located: Located, data: DataConfig) -> dict[str, float]:
    """Under the names that `metrics.jsonl` has, and `eval/tokens` for the number of targets."""
    config, objective, world = located.config, loaded.objective, loaded.world
    width = probe.width_for(data.seq_len)
    isolated = data.packing and probe.isolates(objective, loaded.tokens, width, world.device, data.isolate_documents)
    sets = open_corpus(data, loaded.tokenizer, seed=config.run.seed, isolated=isolated).validation
    max_rows = config.eval.max_rows(data.seq_len)
    micro_batch = config.train.micro_batch_size
    if micro_batch == "auto":
        micro_batch = max(1, _MICRO_BATCH_TOKENS // data.seq_len)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        total = sum(map(len, sets.values()))
        advance = partial(bar.advance, bar.add_task("Evaluating", total=min(total, max_rows or total)))
        watched = {name: _Watched(rows, advance) for name, rows in sets.items()}
        metrics = evaluate(objective, watched, world, micro_batch, max_rows)
    if not metrics:
        raise UserError("The validation text has no targets. Name other text with --data PATH.")
    for name, rows in watched.items():
        if rows.read < len(rows):
            log.info(f"{name}: {rows.read:,} of {len(rows):,} rows were read. eval.max_tokens=null reads all.")
        if len(watched) > 1:
            metrics[f"eval/{name}/tokens"] = rows.targets
    return metrics | {"eval/tokens": sum(rows.targets for rows in watched.values())}


@dataclass
class _Watched:
    """A validation set that counts what is read of it."""

    rows: ValidationSet
    advance: Any
    read: int = 0
    targets: int = 0

    @property
    def bytes_per_token(self) -> float | None:
        return self.rows.bytes_per_token

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, start: int, stop: int) -> Batch:
        batch = self.rows.batch(start, stop)
        self.read += stop - start
        self.targets += batch.targets
        self.advance(stop - start)
        return batch
