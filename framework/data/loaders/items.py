"""The items of a user's own dataset, checked and laid out as a batch."""

import logging
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, default_collate

from framework.data.batch import IGNORE, Batch
from framework.errors import UserError
from framework.seeds import seed_everything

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
        """`place` seeds whatever the dataset or the collator draws."""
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
