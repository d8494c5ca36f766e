"""A user's own dataset, made to give the same rows at the same step."""

import itertools
import logging
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from framework.config import Config
from framework.data.batch import Batch
from framework.data.encoder import digest
from framework.data.loaders.base import BatchLoader
from framework.data.loaders.batch_schedule import BatchSchedule, RatesOf
from framework.data.loaders.items import Item, Items, padded_batch
from framework.data.order import shuffled
from framework.errors import UserError
from framework.progress import StepRates
from framework.seeds import seed_everything
from framework.storage.state_json import from_json, to_json

log = logging.getLogger(__name__)

ScheduleFactory = Callable[[RatesOf], BatchSchedule]
"""`BatchSchedule.of`, with all its arguments but the data's rates."""


class MapDatasetLoader(BatchLoader):
    """A map-style dataset, shuffled by a computed permutation, so that any step is one jump away."""

    def __init__(self, items: Items, config: Config, schedule_of: ScheduleFactory) -> None:
        self._items, self._seed = items, config.run.seed
        size, spread = len(items.dataset), items.spread
        self.width, mean = max(map(len, spread)), float(np.mean([len(ids) for ids in spread]))
        self.schedule = schedule_of(lambda rows, *_: StepRates(rows * mean, None, rows / size))
        self.identity = {items.name: digest(size, [ids.tolist() for ids in spread])}

    def batch(self, step: int) -> Batch:
        samples, size = self.schedule.samples(step), len(self._items.dataset)
        return padded_batch([self._items.at(shuffled(n, size, self._seed), self._seed, "sample", n) for n in samples])


class IterableDatasetLoader(BatchLoader):
    """An iterable dataset, in its own order. Every rank reads all of it and keeps its own rows."""

    def __init__(self, items: Items, config: Config, schedule_of: ScheduleFactory) -> None:
        self._items, self._seed = items, config.run.seed
        self._dataset = dataset = items.dataset
        self._epoch = self._read = 0
        has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        self._stateful = has_state and not _has_shuffle_buffer(dataset)
        self._beginning = to_json(dataset.state_dict()) if self._stateful else None
        size, self.width = len(dataset) if hasattr(dataset, "__len__") else None, config.data.seq_len
        self.schedule = schedule_of(lambda rows, seq_len, _: StepRates(rows * seq_len, None, size and rows / size))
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
        mine, everyones = self.schedule.samples(step), self.schedule.all_samples(step)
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
