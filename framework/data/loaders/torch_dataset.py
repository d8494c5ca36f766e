"""A user's own dataset, made to give the same rows at the same step."""

import itertools
import logging
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from framework.data.batch import Batch
from framework.data.encoder import digest
from framework.data.loaders.base import BatchLoader
from framework.data.loaders.batch_schedule import BatchSchedule
from framework.data.loaders.items import Item, Items, padded_batch
from framework.data.loaders.state_json import from_json, to_json
from framework.data.order import shuffled
from framework.errors import UserError
from framework.progress import StepRates
from framework.seeds import seed_everything

log = logging.getLogger(__name__)


class MapDatasetLoader(BatchLoader):
    """A map-style dataset, shuffled by a computed permutation, so that any step is one jump away."""

    def __init__(self, items: Items, seed: int, batches: BatchSchedule) -> None:
        self._items, self._seed, self._batches = items, seed, batches
        size, spread, batch_size = len(items.dataset), items.spread, batches.global_batch_size
        self.width = max(map(len, spread))
        self.rates = StepRates(batch_size * float(np.mean([len(ids) for ids in spread])), None, batch_size / size)
        self.identity = {items.name: digest(size, [ids.tolist() for ids in spread])}

    def batch(self, step: int) -> Batch:
        samples, size = self._batches.samples(step), len(self._items.dataset)
        return padded_batch([self._items.at(shuffled(n, size, self._seed), self._seed, "sample", n) for n in samples])


class IterableDatasetLoader(BatchLoader):
    """An iterable dataset, in its own order. Every rank reads all of it and keeps its own rows."""

    def __init__(self, items: Items, seed: int, batches: BatchSchedule, seq_len: int) -> None:
        self._items, self._seed, self._batches = items, seed, batches
        self._dataset = dataset = items.dataset
        self._epoch = self._read = 0
        has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        self._stateful = has_state and not _has_shuffle_buffer(dataset)
        self._beginning = to_json(dataset.state_dict()) if self._stateful else None
        size, batch_size = len(dataset) if hasattr(dataset, "__len__") else None, batches.global_batch_size
        self.width, self.rates = seq_len, StepRates(batch_size * seq_len, None, size and batch_size / size)
        self.identity = {items.name: "iterable"}

    def seek(self, step: int, state: Any) -> None:
        state = state if isinstance(state, dict) else None  # A branch's parent may have had other data.
        self._epoch, self._read = (state["epoch"], state["read"]) if state else (0, 0)
        own_state = state["dataset"] if state else self._beginning
        if self._stateful and own_state is not None:
            self._start_epoch(own_state)
        else:
            if self._read:
                name = self._items.name
                log.warning(f"{name} has no complete state_dict, so {self._read} items are read again and dropped")
            count, self._read = self._read, 0
            self._start_epoch(None)
            for _ in range(count):
                self._next()

    def _start_epoch(self, own_state: Any) -> None:
        seed_everything(self._seed, "epoch", self._epoch)
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(self._epoch)
        if own_state is not None:
            self._dataset.load_state_dict(from_json(own_state))
        self._iterator: Iterator[Any] = iter(self._dataset)

    def _next(self) -> Any:
        seed_everything(self._seed, "item", self._epoch, self._read)
        for item in self._iterator:
            self._read += 1
            return item
        if not self._read:
            raise UserError(f"{self._items.name} gives no items in its pass {self._epoch + 1}. Shorten train.duration.")
        self._epoch, self._read = self._epoch + 1, 0
        self._start_epoch(self._beginning)
        return self._next()

    def batch(self, step: int) -> Batch:
        mine, everyones = self._batches.samples(step), range(*map(self._batches.consumed, (step - 1, step)))
        read = ((sample, self._next()) for sample in everyones)
        return padded_batch([self._items.of(item) for sample, item in read if sample in mine])

    def state(self) -> Any:
        own_state = to_json(self._dataset.state_dict()) if self._stateful else None
        return {"epoch": self._epoch, "read": self._read, "dataset": own_state}


class ValidationRows:
    """A user's `eval_data`, in its own order. Of an iterable one, the first `limit` items are kept in memory."""

    bytes_per_token = None

    def __init__(self, items: Items, limit: int | None) -> None:
        self._items, self._limit = items, limit

    @cached_property
    def _kept(self) -> list[Item]:
        seed_everything("validation")
        return [self._items.of(item) for item in itertools.islice(self._items.dataset, self._limit)]

    def __len__(self) -> int:
        return len(self._items.dataset if self._items.indexable else self._kept)

    def batch(self, start: int, stop: int) -> Batch:
        if not self._items.indexable:
            return padded_batch(self._kept[start:stop])
        indices = range(start, min(stop, len(self)))
        return padded_batch([self._items.at(index, "validation", index) for index in indices])


def _has_shuffle_buffer(node: Any) -> bool:
    """A streamed dataset of the `datasets` library leaves that buffer out of its state, and would lose its items."""
    inner = [getattr(node, name, None) for name in ("_ex_iterable", "ex_iterable")]
    inner += getattr(node, "ex_iterables", ())
    is_buffer = type(node).__name__ == "BufferShuffledExamplesIterable"
    return is_buffer or any(_has_shuffle_buffer(child) for child in inner if child is not None)
