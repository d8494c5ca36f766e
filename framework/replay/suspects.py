"""Ranking the layers and the documents of one step."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from framework.callbacks.base import Run
from framework.data.batch import IGNORE
from framework.data.loader import CorpusLoader
from framework.data.provenance import Passage, Provenance, passages_of
from framework.engine import Engine
from framework.model.loss.model_call import MicroBatch
from framework.training.layer_metrics import Activations, ByLayer, UpdateNorms, load_figures, merged

_BASELINE_STEPS = 4
_EXCERPT_TOKENS = 40


@dataclass(frozen=True)
class Document:
    """The part of a document that one row of the batch has."""

    source: str
    file: str
    line: int | None
    document: int | None
    token: int | None
    """This field and the three before it are the document's `Origin`."""
    loss: float
    tokens: int
    excess_loss: float
    """The summed loss, less that of as many typical tokens. By this a long, bad document outranks one odd token."""
    text: str
    """The stretch of it that has the highest loss."""


class Suspects:
    """Ranks the layers and the documents of `step`, from observing the steps up to it."""

    def __init__(self, run: Run, engine: Engine, loader: CorpusLoader, step: int) -> None:
        self._run, self._engine, self._loader, self._step = run, engine, loader, step
        self._layers: dict[int, ByLayer] = {}
        self._token_losses: list[torch.Tensor | None] = []

    @contextmanager
    def observe(self, step: int, micro_batches: Callable[[], Iterator[MicroBatch]]) -> Iterator[None]:
        if not 0 <= self._step - step <= _BASELINE_STEPS:
            yield
            return
        activations, norms = Activations(self._engine), UpdateNorms(self._engine)
        sizes = activations.measure(micro_batches()) if step == self._step else {}
        with norms.watching():
            yield
        loads = load_figures(self._run.expert_loads, self._engine.model)
        self._layers[step] = merged(norms.measure(self._run.metrics["train/grad_norm"]), sizes, loads)
        self._token_losses = activations.token_losses  # The last step that is observed is the one that has them.

    def layers(self) -> list[dict[str, Any]]:
        """First come those whose gradient has grown most since the steps before, or else those with the largest."""
        ranked = []
        for name, values in self._layers.get(self._step, {}).items():
            earlier = (each.get(name, {}).get("grad_norm", 0) for at, each in self._layers.items() if at < self._step)
            usual = [norm for norm in earlier if 0 < norm < math.inf]
            growth = values.get("grad_norm", 0) / statistics.median(usual) if usual else None
            ranked.append({"name": name, "grad_norm_growth": growth, **values})

        def suspicion(layer: dict[str, Any]) -> tuple[float, ...]:
            """Without a finite gradient, the first block with a value that is not finite leads."""
            grown = (layer["grad_norm_growth"] or 0, layer.get("grad_norm", 0))
            return not math.isfinite(layer.get("activation_max", 0)), *np.nan_to_num(grown)

        return sorted(ranked, key=suspicion, reverse=True)

    def documents(self) -> list[Document]:
        """The worst come first. This is a collective call, and only rank 0 gets them."""
        world, dims = self._run.world, self._engine.config.dims
        losses = self._row_losses()
        found = world.run_on_all(lambda: list(self._passages(losses)) if losses and dims.counts_rows else [])
        passages = [each for of_rank in world.gather_to_rank0(found) for each in of_rank]
        means, counts = np.array([(mean, count) for _, mean, count, _ in passages]).reshape(-1, 2).T
        finite = np.isfinite(means)
        typical = np.quantile(means[finite], 0.5, weights=counts[finite], method="inverted_cdf") if finite.any() else 0
        excess = (means - typical) * counts
        provenance, documents = Provenance(self._loader.stream_at(self._step).corpus), []
        for at in np.argsort(-np.where(finite, excess, np.inf), kind="stable"):
            passage, mean, count, text = passages[at]
            documents.append(
                Document(passage.source, *provenance.origin_of(passage), mean, count, float(excess[at]), text)
            )
        return documents

    def _row_losses(self) -> list[NDArray[np.float32]]:
        """The token losses of this rank's rows, with the columns that other ranks of a split row have computed."""
        dims, world = self._engine.config.dims, self._run.world
        own = [each.cpu().numpy() for each in self._token_losses if each is not None]
        if dims.sequence == 1:
            return [row for micro in own for row in micro]
        first = dims.dp_rank * dims.sequence * dims.tensor
        parts = world.all_gather(own)[first : first + dims.sequence * dims.tensor : dims.tensor]
        return [row for micro in zip(*parts, strict=True) for row in np.hstack(micro)]

    def _passages(self, losses: Sequence[NDArray[np.float32]]) -> Iterator[tuple[Passage, float, int, str]]:
        """Each passage with its mean loss, its number of targets and its worst stretch."""
        stream, batch = self._loader.stream_at(self._step), self._loader.read(self._step)
        for sample, labels, row in zip(self._loader.samples(self._step), batch.labels, losses, strict=True):
            for passage in passages_of(stream, sample):
                if len(columns := passage.columns[labels[passage.columns] != IGNORE]):
                    width = min(_EXCERPT_TOKENS, len(columns))
                    worst = columns[np.convolve(row[columns], np.ones(width), "valid").argmax() :][:width]
                    text = stream.corpus.encoder.decode(labels[worst].tolist(), special=True)
                    yield passage, float(row[columns].mean(dtype=np.float64)), len(columns), text
