"""The items of a user's own dataset, checked and laid out as a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, default_collate

from framework.data.batch import IGNORE, Batch
from framework.errors import UserError
from framework.seeds import seed_everything

Item = tuple[NDArray[np.int64], NDArray[np.int64]]
"""Token ids without padding, and the label of each, unshifted."""


class Items:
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
        if not len(ids) == len(labels) == len(kept):
            raise UserError(f"{self.name}: an item's input_ids, labels and attention_mask differ in length")
        ids, labels = ids[kept], labels[kept]
        used = np.concatenate([ids, labels[labels != IGNORE]])
        if len(outside := used[(used < 0) | (used >= self._vocabulary)]):
            raise UserError(f"{self.name}: the id {outside[0]} is outside the model's vocabulary of {self._vocabulary}")
        if self._context and len(ids) - 1 > self._context:
            raise UserError(f"{self.name}: an item has {len(ids)} tokens, but the model's context is {self._context}")
        return ids, labels


def padded_batch(items: Sequence[Item]) -> Batch:
    width = max(2, *(len(ids) - 1 for ids, _ in items))
    input_ids, labels = np.zeros((len(items), width), np.int64), np.full((len(items), width), IGNORE, np.int64)
    for row, (ids, unshifted) in enumerate(items):
        input_ids[row, : len(ids[:-1])], labels[row, : len(ids[:-1])] = ids[:-1], unshifted[1:]
    positions = np.tile(np.arange(width), (len(items), 1))
    return Batch(input_ids, labels, positions, sum(len(ids) for ids, _ in items))
