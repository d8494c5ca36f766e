"""A micro-batch on the device, with all that the forward pass would otherwise have to ask the device for."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from framework.data.batch import IGNORE, Batch


class MicroBatch(NamedTuple):
    """A tuple, so that DDP and DeepSpeed find the tensors in it."""

    input_ids: Tensor
    labels: Tensor
    position_ids: Tensor
    targets: int
    """How many labels are not `IGNORE`."""
    target_index: Tensor | None
    """Their places in the flattened rows, or None if that is every place."""
    document_bounds: Tensor | None
    """Where documents start and end in the flattened rows, or None if no row holds two."""
    counts_from_zero: bool = True
    """Whether the positions are those that a model assumes when it is given none."""
    last_targets: int = 0
    """How many of the targets are in the last column."""

    @classmethod
    def of(cls, batch: Batch, rows: slice, device: torch.device, *, trim: bool = False) -> Self:
        """`trim` drops the columns after the last target, which a causal model cannot use."""
        width = batch.labels.shape[1]
        if trim:
            width = max(2, int(np.flatnonzero((batch.labels[rows] != IGNORE).any(0)).max(initial=0)) + 1)
        parts = batch.input_ids, batch.labels, batch.position_ids
        input_ids, labels, positions = (part[rows, :width] for part in parts)
        targets = np.flatnonzero(labels != IGNORE)
        starts = np.flatnonzero(np.diff(positions, prepend=-2) != 1)
        bounds = np.append(starts, positions.size).astype(np.int32)

        def send(array: NDArray[Any]) -> Tensor:
            tensor = torch.from_numpy(np.ascontiguousarray(array))
            return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor

        return cls(
            send(input_ids),
            send(labels),
            send(positions),
            len(targets),
            send(targets) if len(targets) < labels.size else None,
            send(bounds) if len(starts) > len(positions) else None,
            len(starts) == len(positions) and not positions[:, 0].any(),
            int((labels[:, -1] != IGNORE).sum()),
        )

    @classmethod
    def unlabelled(cls, input_ids: Tensor) -> Self:
        """Rows of one document each, of which only the logits are wanted."""
        return cls(input_ids, input_ids, input_ids, 0, None, None)

    def unshifted(self, *, widen: bool, context: int | None) -> Self:
        """For a model that shifts the labels itself. Only rows that `widen` by a column keep their last targets."""
        width, labels = self.labels.shape[1], F.pad(self.labels, (1, 0), value=IGNORE)
        ids, following = F.pad(self.input_ids, (0, 1)), self.position_ids[:, -1:] + 1
        # Padding, and the new column, follow a token whose successor is known only as its label.
        continues = F.pad(self.position_ids.diff() == 1, (1, 1), value=True)
        ids = labels.where((labels != IGNORE) & continues, ids)
        if not widen:
            ids, labels = ids[:, :-1].contiguous(), labels[:, :-1].contiguous()
            return self._replace(input_ids=ids, labels=labels, targets=self.targets - self.last_targets)
        positions = torch.cat([self.position_ids, following.clamp(max=context - 1) if context else following], 1)
        bounds = self.document_bounds
        bounds = bounds if bounds is None else bounds + bounds // width
        return self._replace(input_ids=ids, labels=labels, position_ids=positions, document_bounds=bounds)

    def padding_mask(self) -> Tensor | None:
        """1 up to each row's last target. None if no row can hold padding, or if a mask would undo isolation."""
        if self.target_index is None or not self.counts_from_zero:
            return None
        before_a_target = (self.labels != IGNORE).flip(1).cummax(1).values.flip(1)
        return F.pad(before_a_target[:, 1:], (1, 0), value=True).long()

    def at_targets(self, values: Tensor) -> Tensor:
        """The rows of `values`, one for each position, that have a target."""
        flat = values.flatten(0, 1)
        return flat if self.target_index is None else flat.index_select(0, self.target_index)

    def arguments(self, flash: bool) -> dict[str, Any]:
        """For a transformers model. A cache or an attention mask would silently turn isolation off."""
        if self.counts_from_zero:
            return {"input_ids": self.input_ids, "use_cache": False}
        if not flash or self.document_bounds is None:
            return {"input_ids": self.input_ids, "position_ids": self.position_ids, "use_cache": False}
        # Compiled blocks must serve any number of documents, so the longest is given only as a bound.
        torch._dynamo.maybe_mark_dynamic(self.document_bounds, 0)
        return {  # Flash attention takes packed documents only as one long row.
            "input_ids": self.input_ids.view(1, -1),
            "position_ids": self.position_ids.view(1, -1),
            "use_cache": False,
            **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), self.document_bounds),
            **dict.fromkeys(("max_length_q", "max_length_k"), self.input_ids.shape[1]),
        }
