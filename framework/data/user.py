"""A user's own dataset, made to give the same rows at the same step."""

import base64
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, default_collate

from framework.data.batch import IGNORE, Batch
from framework.data.encoder import digest
from framework.data.order import shuffled
from framework.errors import UserError
from framework.progress import Pace
from framework.seeds import seed_everything

log = logging.getLogger(__name__)

Example = tuple[NDArray[np.int64], NDArray[np.int64]]
"""Token ids without padding, and the label of each, unshifted."""


class Examples:
    """The items of a dataset, or of a DataLoader's dataset as its collator leaves them."""

    def __init__(self, data: Any, name: str, vocabulary: int, context: int | None) -> None:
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

    def at(self, index: int, *place: int | str) -> Example:
        """`place` seeds whatever the dataset or the collator draws."""
        seed_everything(*place)
        return self.of(self.dataset[index])

    def of(self, item: Any) -> Example:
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
        if not len(ids) == len(labels) == len(kept):
            raise UserError(f"{self.name}: an item's input_ids, labels and attention_mask differ in length")
        ids, labels = ids[kept], labels[kept]
        used = np.concatenate([ids, labels[labels != IGNORE]])
        if len(outside := used[(used < 0) | (used >= self._vocabulary)]):
            raise UserError(f"{self.name}: the id {outside[0]} is outside the model's vocabulary of {self._vocabulary}")
        if self._context and len(ids) - 1 > self._context:
            raise UserError(f"{self.name}: an item has {len(ids)} tokens, but the model's context is {self._context}")
        return ids, labels


def collate(examples: Sequence[Example]) -> Batch:
    width = max(2, *(len(ids) - 1 for ids, _ in examples))
    input_ids, labels = np.zeros((len(examples), width), np.int64), np.full((len(examples), width), IGNORE, np.int64)
    for row, (ids, unshifted) in enumerate(examples):
        input_ids[row, : len(ids[:-1])], labels[row, : len(ids[:-1])] = ids[:-1], unshifted[1:]
    positions = np.tile(np.arange(width), (len(examples), 1))
    return Batch(input_ids, labels, positions, sum(len(ids) for ids, _ in examples))


class IndexedFeed:
    """A map-style dataset, shuffled by a computed permutation, so that any step is one jump away."""

    def __init__(self, examples: Examples, seed: int, batch_size: int, rows: range) -> None:
        self._examples, self._seed, self._batch_size, self._rows = examples, seed, batch_size, rows
        size = len(examples.dataset)
        spread = [examples.at(index * size // min(size, 8), "probe") for index in range(min(size, 8))]
        self.width = max(len(ids) for ids, _ in spread)
        self.pace = Pace(batch_size * float(np.mean([len(ids) for ids, _ in spread])), None, batch_size / size)
        self.identity = {examples.name: digest(size, [ids.tolist() for ids, _ in spread])}

    def seek(self, step: int, state: Any) -> None:
        pass

    def batch(self, step: int) -> Batch:
        samples = ((step - 1) * self._batch_size + row for row in self._rows)
        size = len(self._examples.dataset)
        return collate([self._examples.at(shuffled(n, size, self._seed), self._seed, "sample", n) for n in samples])

    def state(self) -> Any:
        return None

    def epochs(self, step: int) -> dict[str, float]:
        return {}


class IterableFeed:
    """An iterable dataset, in its own order. Every rank reads all of it and keeps its own rows."""

    def __init__(self, examples: Examples, seed: int, batch_size: int, rows: range, seq_len: int) -> None:
        self._examples, self._seed, self._batch_size, self._rows = examples, seed, batch_size, rows
        self._dataset = dataset = examples.dataset
        has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        self._stateful = has_state and not _has_shuffle_buffer(dataset)
        self._beginning = _encode(dataset.state_dict()) if self._stateful else None
        size = len(dataset) if hasattr(dataset, "__len__") else None
        self.width, self.pace = seq_len, Pace(batch_size * seq_len, None, size and batch_size / size)
        self.identity = {examples.name: "iterable"}

    def seek(self, step: int, state: Any) -> None:
        state = state if isinstance(state, dict) else None  # A branch's parent may have had other data.
        self._epoch: int
        self._read: int
        self._epoch, self._read = (state["epoch"], state["read"]) if state else (0, 0)
        own_state = state["dataset"] if state else self._beginning
        if self._stateful and own_state is not None:
            self._start_epoch(own_state)
        else:
            if self._read:
                log.warning(
                    "%s has no state_dict that holds all, so %d items are read again and dropped to resume it",
                    self._examples.name,
                    self._read,
                )
            count, self._read = self._read, 0
            self._start_epoch(None)
            for _ in range(count):
                self._next()

    def _start_epoch(self, own_state: Any) -> None:
        seed_everything(self._seed, "epoch", self._epoch)
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(self._epoch)
        if own_state is not None:
            self._dataset.load_state_dict(_decode(own_state))
        self._items: Iterator[Any] = iter(self._dataset)

    def _next(self) -> Any:
        seed_everything(self._seed, "item", self._epoch, self._read)
        for item in self._items:
            self._read += 1
            return item
        if not self._read:
            raise UserError(
                f"{self._examples.name} gives no items in its pass {self._epoch + 1}. Shorten train.duration."
            )
        self._epoch, self._read = self._epoch + 1, 0
        self._start_epoch(self._beginning)
        return self._next()

    def batch(self, step: int) -> Batch:
        items = ((row, self._next()) for row in range(self._batch_size))
        return collate([self._examples.of(item) for row, item in items if row in self._rows])

    def state(self) -> Any:
        own_state = _encode(self._dataset.state_dict()) if self._stateful else None
        return {"epoch": self._epoch, "read": self._read, "dataset": own_state}

    def epochs(self, step: int) -> dict[str, float]:
        return {}


class ValidationRows:
    """A user's `eval_data`, in its own order. Of an iterable one, the first `limit` items are kept in memory."""

    bytes_per_token = None

    def __init__(self, examples: Examples, limit: int | None) -> None:
        self._examples, self._limit = examples, limit

    @cached_property
    def _kept(self) -> list[Example]:
        seed_everything("validation")
        return [self._examples.of(item) for item in itertools.islice(self._examples.dataset, self._limit)]

    def __len__(self) -> int:
        return len(self._examples.dataset if self._examples.indexable else self._kept)

    def batch(self, start: int, stop: int) -> Batch:
        if not self._examples.indexable:
            return collate(self._kept[start:stop])
        return collate([self._examples.at(index, "validation", index) for index in range(start, min(stop, len(self)))])


def _has_shuffle_buffer(node: Any) -> bool:
    """A streamed dataset of the `datasets` library leaves that buffer out of its state, and would lose its items."""
    inner = [getattr(node, name, None) for name in ("_ex_iterable", "ex_iterable")]
    inner += getattr(node, "ex_iterables", ())
    return type(node).__name__ == "BufferShuffledExamplesIterable" or any(
        _has_shuffle_buffer(child) for child in inner if child is not None
    )


def _encode(value: Any) -> Any:
    """A dataset's state as JSON, since a checkpoint holds no pickle."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [_encode(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _encode(list(value))}
    if isinstance(value, Mapping):
        return {"dict": [[_encode(key), _encode(item)] for key, item in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, torch.Tensor):
        return {"tensor": _encode(value.cpu().numpy())}
    if isinstance(value, np.ndarray) and value.dtype != object:
        return {"array": [value.tolist(), value.dtype.str]}
    raise UserError(
        f"train_data: its state_dict holds a {type(value).__name__}. Use numbers, text, lists, dicts and arrays."
    )


def _decode(value: Any) -> Any:
    match value:
        case list():
            return [_decode(item) for item in value]
        case {"tuple": items}:
            return tuple(_decode(items))
        case {"dict": pairs}:
            return dict(_decode(pairs))
        case {"bytes": text}:
            return base64.b64decode(text)
        case {"tensor": array}:
            return torch.from_numpy(_decode(array))
        case {"array": [items, dtype]}:
            return np.array(items, dtype)
    return value
