"""A user's own dataset: its items checked, laid out as batches, and given in the same order at the same step."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, default_collate

from framework.config import Config
from framework.data.batch import IGNORE, Batch
from framework.data.encoder import digest
from framework.data.loader import BatchLoader
from framework.data.order import shuffled
from framework.data.schedule import BatchSchedule, RatesOf
from framework.progress import StepRates
from framework.system.errors import UserError
from framework.system.seeds import seed_everything
from framework.system.state_json import from_json, to_json

log = logging.getLogger(__name__)


_COLUMNS = {"input_ids", "labels", "attention_mask"}


class Item(NamedTuple):
    """One sequence, without padding."""

    ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    """The label of each token, unshifted."""
    positions: NDArray[np.int64]
    columns: dict[str, np.ndarray]


class Items:
    """The items of a dataset, or of a DataLoader's dataset as its collator leaves them."""

    def __init__(
        self,
        data: Any,
        name: str,
        vocabulary: int,
        context: int | None,
        no_positions: str | None = None,
        *,
        keeps_columns: bool = False,
    ) -> None:
        """`no_positions` says why `position_ids` cannot be used, if they cannot.

        With `keeps_columns`, the items' other numbers are passed on.
        """
        self._keeps_columns = keeps_columns
        self._no_positions, self._unused = no_positions, set[Any]()
        self.name, self._vocabulary, self._context = name, vocabulary, context
        self.dataset, self._collate = data, None
        if isinstance(data, DataLoader):
            self.dataset = data.dataset
            collates = data.batch_sampler is not None and data.collate_fn is not default_collate
            self._collate = data.collate_fn if collates else None
            if isinstance(data.sampler, SubsetRandomSampler):
                raise UserError(f"{name}: a DataLoader's sampler is not used. Choose the items with torch's Subset.")
        indexable = hasattr(self.dataset, "__getitem__") and hasattr(self.dataset, "__len__")
        self.indexable = indexable and not isinstance(self.dataset, IterableDataset)
        if self.indexable and not len(self.dataset):
            raise UserError(f"{name} is empty")

    @cached_property
    def spread(self) -> list[NDArray[np.int64]]:
        """The ids of a few items from all over an indexable dataset. They stand for its lengths and its content."""
        size = len(self.dataset)
        return [self.at(index * size // min(size, 8), "probe").ids for index in range(min(size, 8))]

    def at(self, index: int, *place: int | str) -> Item:
        """The item at `index`. `place` seeds whatever the dataset or the collator draws."""
        seed_everything(*place)
        return self.of(self.dataset[index])

    def of(self, item: Any) -> Item:
        if self._collate:  # One item at a time, so that no row depends on the rows that share its rank.
            item = self._collate([item])
        columns = item if isinstance(item, Mapping) else {"input_ids": item}
        if "input_ids" not in columns or isinstance(item, str | tuple):
            found = f"the keys {', '.join(map(str, item))}" if isinstance(item, Mapping) else f"a {type(item).__name__}"
            raise UserError(
                f"{self.name}: each item needs input_ids, and may have labels and attention_mask. Found {found}."
            )
        ids = np.asarray(columns["input_ids"], np.int64)
        if ids.ndim and ids.size > ids.shape[-1]:
            raise UserError(f"{self.name}: each item must be one sequence, but one has the shape {list(ids.shape)}")
        ids = ids.ravel()
        labels = np.asarray(columns.get("labels", ids), np.int64).ravel()
        kept = np.asarray(columns.get("attention_mask", np.ones_like(ids)), bool).ravel()
        given = None if self._no_positions else columns.get("position_ids")
        positions = np.cumsum(kept) - 1 if given is None else np.asarray(given, np.int64).ravel()
        own = _numbers_in(columns) if self._keeps_columns else {}
        self._name_unused(columns.keys() - own.keys())
        if not len(ids) == len(labels) == len(kept) == len(positions):
            raise UserError(f"{self.name}: input_ids, labels, attention_mask and position_ids differ in length")
        own = {name: each[0] if self._collate else each for name, each in own.items()}
        own = {name: each[kept] if each.shape[:1] == kept.shape else each for name, each in own.items()}
        ids, labels, positions = ids[kept], labels[kept], positions[kept]
        used = np.concatenate([ids, labels[labels != IGNORE]])
        if len(outside := used[(used < 0) | (used >= self._vocabulary)]):
            raise UserError(f"{self.name}: the id {outside[0]} is outside the model's vocabulary of {self._vocabulary}")
        if given is None and self._context and len(ids) - 1 > self._context:
            raise UserError(f"{self.name}: an item has {len(ids)} tokens, but the model's context is {self._context}")
        if len(outside := positions[:-1][(positions[:-1] < 0) | (positions[:-1] >= (self._context or np.inf))]):
            raise UserError(f"{self.name}: the position {outside[0]} is outside the model's context")
        return Item(ids, labels, positions, own)

    def _name_unused(self, columns: Set[str]) -> None:
        used = _COLUMNS if self._no_positions else {*_COLUMNS, "position_ids"}
        for column in sorted(columns - used - self._unused, key=str):
            self._unused.add(column)
            reason = f", because {self._no_positions}" if column == "position_ids" else ""
            log.warning("%s: the column '%s' is not used%s", self.name, column, reason)


def _numbers_in(columns: Mapping[str, Any]) -> dict[str, np.ndarray]:
    found = {}
    for name in columns.keys() - {*_COLUMNS, "position_ids"}:
        with suppress(TypeError, ValueError, RuntimeError):  # It is then named as unused.
            tensor = torch.as_tensor(columns[name])
            found[name] = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
    return found


def _stacked(name: str, items: Sequence[Item]) -> np.ndarray:
    """A column whose first dimension varies is padded with zeros."""
    values = [item.columns.get(name) for item in items]
    arrays = [each for each in values if each is not None]
    if len(arrays) < len(values) or len({(each.ndim, each.shape[1:]) for each in arrays}) > 1:
        raise UserError(f"train_data: every item needs the column '{name}', and only its first dimension may vary")
    return (
        pad_sequence([torch.from_numpy(each) for each in arrays], True).numpy() if arrays[0].ndim else np.stack(arrays)
    )


def padded_batch(items: Sequence[Item]) -> Batch:
    width = max(2, *(len(item.ids) - 1 for item in items))
    input_ids, labels = np.zeros((len(items), width), np.int64), np.full((len(items), width), IGNORE, np.int64)
    positions = np.tile(np.arange(width), (len(items), 1))
    for row, item in enumerate(items):
        length = len(item.ids[:-1])
        input_ids[row, :length], labels[row, :length] = item.ids[:-1], item.labels[1:]
        if (item.positions[:-1] != positions[row, :length]).any():  # Its padding is then a segment of its own.
            positions[row] = np.concatenate([item.positions[:-1], np.zeros(width - length, np.int64)])
    columns = {name: _stacked(name, items) for name in {name for item in items for name in item.columns}}
    return Batch(input_ids, labels, positions, sum(len(item.ids) for item in items), columns=columns)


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
