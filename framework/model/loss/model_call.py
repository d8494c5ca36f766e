"""A micro-batch on the device, and one way to call any causal model on it: a transformers model or a user's own."""

import inspect
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from framework.data.batch import IGNORE, Batch
from framework.distributed.parallel_dims import ParallelDims
from framework.model.structure import BALANCING_KEYS, attention_of, takes_positions, without_adapters
from framework.system.errors import UserError
from framework.system.patching import replaced


class MicroBatch(NamedTuple):
    """A tuple, so that DDP and DeepSpeed find the tensors in it."""

    input_ids: Tensor
    labels: Tensor
    position_ids: Tensor
    targets: int
    """How many labels are not `IGNORE`."""
    target_index: Tensor | None
    """Their places in the flattened rows, or None to compute the loss at every place."""
    document_bounds: Tensor | None
    """Where documents start and end in the flattened rows, or None if no row holds two."""
    counts_from_zero: bool = True
    """Whether the positions are those that a model assumes when it is given none."""
    last_targets: int = 0
    """How many of the targets are in the last column."""
    whole: Any = None
    """Under sequence parallelism, the `MicroBatch` of the whole rows. `document_bounds` are of those."""
    sources: Tensor | None = None
    columns: dict[str, Tensor] | None = None

    @classmethod
    def of(
        cls, batch: Batch, rows: slice, device: torch.device, *, trim: bool = False, dims: ParallelDims | None = None
    ) -> Self:
        """`trim` drops the columns after the last target, which a causal model cannot use.

        With `dims`, it has this rank's columns of the rows.
        """
        width = batch.labels.shape[1]
        if trim and not batch.columns:  # A user's column may have a value for each token.
            width = max(2, int(np.flatnonzero((batch.labels[rows] != IGNORE).any(0)).max(initial=0)) + 1)
        ids, labels, positions = (part[rows, :width] for part in (batch.input_ids, batch.labels, batch.position_ids))
        sources = None if batch.sources is None else to_device(batch.sources[rows], device)
        if dims is None or dims.sequence == 1:
            columns = {name: to_device(values[rows], device) for name, values in batch.columns.items()}
            return cls._of_arrays(ids, labels, positions, device)._replace(sources=sources, columns=columns or None)
        padding = (0, 0), (0, -width % dims.sequence)
        positions = np.hstack([positions, positions[:, -1:] + 1 + np.arange(padding[1][1])])
        arrays = np.pad(ids, padding), np.pad(labels, padding, constant_values=IGNORE), positions
        whole = cls._of_arrays(*arrays, device)
        ids, labels, positions = (np.hsplit(array, dims.sequence)[dims.sequence_rank] for array in arrays)
        own = cls._of_arrays(ids, labels, positions, device)
        return own._replace(document_bounds=whole.document_bounds, counts_from_zero=False, whole=whole, sources=sources)

    @classmethod
    def _of_arrays(
        cls, input_ids: NDArray[Any], labels: NDArray[Any], positions: NDArray[Any], device: torch.device
    ) -> Self:
        targets = np.flatnonzero(labels != IGNORE)
        starts = np.flatnonzero(np.diff(positions, prepend=-2) != 1)
        # Empty documents round the number up to a power of two, so that a few CUDA graphs serve all batches.
        bounds = np.full(2 ** (len(starts) - 1).bit_length() + 1, positions.size, np.int32)
        bounds[: len(starts)] = starts
        send = partial(to_device, device=device)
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

    def with_fixed_shapes(self) -> Self:
        """For CUDA graphs. The loss then masks what has no target.

        The counts of targets are left out, so this does not serve a model's own loss.
        """
        return self._replace(targets=0, last_targets=0, target_index=None)

    def mark_dynamic(self) -> None:
        """Compiled blocks must serve any number of documents."""
        if self.document_bounds is not None and not torch.compiler.is_compiling():
            torch._dynamo.maybe_mark_dynamic(self.document_bounds, 0)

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

    def unpadded(self, dims: ParallelDims) -> Tensor:
        """True up to each row's last target, which may be among another rank's columns."""
        return self._own_columns(_up_to_last((self.whole or self).labels != IGNORE), dims)

    def further(self, depth: int, dims: ParallelDims) -> Self:
        """For multi-token prediction: each position gets the token and the target `depth` places on, in its document.

        Past a row's last target the token is 0, so that neither the padding nor a row's width shows.
        """
        whole = self.whole or self

        def ahead(values: Tensor, places: int, last: int) -> Tensor:
            return F.pad(values, (0, places), value=last)[:, places:]

        has_target = whole.labels != IGNORE
        following = whole.labels.where(has_target, ahead(whole.input_ids, 1, 0)).where(_up_to_last(has_target), 0)
        is_within = ahead(whole.position_ids, depth, -1) - whole.position_ids == depth
        ids, labels = ahead(following, depth - 1, 0), ahead(whole.labels, depth, IGNORE).where(is_within, IGNORE)
        ids, labels = (self._own_columns(each, dims).contiguous() for each in (ids, labels))
        return self._replace(input_ids=ids, labels=labels, target_index=None, counts_from_zero=False)

    def _own_columns(self, of_whole: Tensor, dims: ParallelDims) -> Tensor:
        return of_whole if self.whole is None else of_whole.chunk(dims.sequence, 1)[dims.sequence_rank]

    def at_targets(self, values: Tensor) -> Tensor:
        """The rows of `values`, one for each position, that have a target."""
        flat = values.flatten(0, 1)
        return flat if self.target_index is None else flat.index_select(0, self.target_index)

    def from_targets(self, values: Tensor) -> Tensor:
        """The inverse of `at_targets` for one number each, with 0 where there is no target."""
        if self.target_index is not None:
            values = values.new_zeros(self.labels.numel()).index_copy_(0, self.target_index, values)
        return values.view(self.labels.shape).where(self.labels != IGNORE, 0)

    def arguments(self, flash: bool) -> dict[str, Any]:
        """For a transformers model. A cache or an attention mask would silently turn isolation off."""
        arguments = {"input_ids": self.input_ids, "use_cache": False}
        arguments |= {} if self.counts_from_zero else {"position_ids": self.position_ids}
        (rows, width), bounds = (self.whole or self).input_ids.shape, self.document_bounds
        if flash and bounds is None and rows == 1:  # Each layer would ask the device whether the row is packed.
            bounds = torch.arange(0, width + 1, width, dtype=torch.int32, device=self.input_ids.device)
        if not flash or bounds is None:
            return arguments
        if self.whole is None:  # Flash attention takes packed documents only as one long row.
            arguments |= {"input_ids": self.input_ids.view(1, -1), "position_ids": self.position_ids.view(1, -1)}
        return arguments | {
            **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), bounds),
            **dict.fromkeys(("max_length_q", "max_length_k"), width),  # Only a bound, so that it never changes.
        }


def _up_to_last(mask: Tensor) -> Tensor:
    return mask.flip(1).cummax(1).values.flip(1)


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """The host does not wait for the copy."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


_TARGET_NAMES = ("targets", "target", "labels", "y")


class ModelOutput(NamedTuple):
    logits: Tensor
    """A fused loss gives none. Only a transformers model that has been given labels may do that."""
    loss: Tensor | None
    aux_loss: Tensor | None
    returned: Any = None
    """What the model returned."""


@dataclass(frozen=True)
class ModelCall:
    model: nn.Module
    style: Literal["transformers", "inputs", "inputs and targets"]
    targets_keyword: str | None = None
    """The name of a module's parameter for the targets, if that is not its second."""
    switches: tuple[tuple[str, Any], ...] = ()
    """More keyword arguments for a transformers model."""

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        """Read the style from the model's class, or else from the signature of its `forward`."""
        if isinstance(without_adapters(model), PreTrainedModel):
            return cls(model, "transformers")
        others = list(inspect.signature(model.forward).parameters.values())[1:]
        positional = [p for p in others[:1] if p.kind <= p.POSITIONAL_OR_KEYWORD]
        if any(p.name in _TARGET_NAMES or p.default is p.empty for p in positional):
            return cls(model, "inputs and targets")
        return cls(model, "inputs", next((p.name for p in others if p.name in _TARGET_NAMES), None))

    @property
    def is_transformers(self) -> bool:
        return self.style == "transformers"

    @property
    def takes_targets(self) -> bool:
        return self.style != "inputs" or self.targets_keyword is not None

    def __call__(self, micro: MicroBatch, labels: Tensor | None = None) -> ModelOutput:
        """`labels` are for the model's own loss, in the form that it takes."""
        if not self.is_transformers:
            has_positions = not micro.counts_from_zero and takes_positions(self.model)
            named = {"position_ids": micro.position_ids} if has_positions else {}
            if self.targets_keyword and labels is not None:
                named[self.targets_keyword] = labels
            # A module may give all of its logits only if it gets targets, and any will do for that.
            targets = [] if self.style == "inputs" else [micro.labels.clamp(min=0) if labels is None else labels]
            return _unpack(self.model(micro.input_ids, *targets, **named))
        arguments = micro.arguments(flash="flash" in attention_of(self.model)) | dict(self.switches)
        if labels is not None:
            arguments["labels"] = labels.reshape(arguments["input_ids"].shape)
        with ExitStack() as stack:  # transformers' own balancing loss gives way to ours.
            for name in (
                vars(model := without_adapters(self.model)).keys() & BALANCING_KEYS if labels is not None else ()
            ):
                stack.enter_context(replaced(model, name, 0.0))
            return _unpack(self.model(**arguments), may_lack_logits=labels is not None)


def _unpack(result: Any, *, may_lack_logits: bool = False) -> ModelOutput:
    if isinstance(result, Mapping):
        logits, loss, aux_loss = result.get("logits"), result.get("loss"), result.get("aux_loss")
    else:
        values = result if isinstance(result, tuple | list) else [result]
        items = [item for item in values if isinstance(item, Tensor)]
        logits = next((item for item in items if item.ndim > 1), getattr(result, "logits", None))
        loss, aux_loss = next((item for item in items if item.ndim == 0), getattr(result, "loss", None)), None
    if logits is None and not may_lack_logits:
        raise UserError("The model's forward must return logits, (logits, loss) or a transformers output")
    loss, aux_loss = (value if isinstance(value, Tensor) else None for value in (loss, aux_loss))
    return ModelOutput(logits, loss, aux_loss, result)  # type: ignore[arg-type]


def loss_of_logits(logits: Tensor, micro: MicroBatch, z_loss: float, *, cross_entropy: bool = True) -> Tensor:
    """The sum over the targets of the cross-entropy, plus `z_loss * logsumexp**2`."""
    logits, labels = micro.at_targets(logits).float(), micro.at_targets(micro.labels)
    terms = [F.cross_entropy(logits, labels, reduction="sum")] if cross_entropy else []
    if z_loss:
        terms.append(z_loss * logits.logsumexp(-1).square().where(labels != IGNORE, 0).sum())
    return sum(terms[1:], terms[0])
