"""A model and its training loss as one module, which is what an engine wraps and steps."""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import masking_utils

from framework import user_code
from framework.config.train import TrainConfig
from framework.data.batch import IGNORE
from framework.distributed.parallel_dims import ParallelDims
from framework.model.kernels.base import ForwardContext, Kernel
from framework.model.kernels.cross_entropy import ChunkedLoss, chunk_rows
from framework.model.kernels.scans import plain_scans
from framework.model.loss.balancing import Balancer
from framework.model.loss.model_call import MicroBatch, ModelCall, ModelOutput, loss_of_logits
from framework.model.loss.own_loss import OwnLoss
from framework.model.loss.sequence import sequence_parallel
from framework.model.mtp import mtp_of
from framework.model.routers import not_recording, recording_routers, watched
from framework.model.structure import attention_of
from framework.system.errors import UserError
from framework.system.patching import replaced


class UserLoss:
    """The function that `train.loss` names."""

    def __init__(self, config: TrainConfig) -> None:
        function = user_code.find(str(config.loss), "train.loss")
        self._function = user_code.bind(function, "train.loss_args", config.loss_args, positional=2)
        self._names: list[str] = []

    def __call__(self, output: ModelOutput, micro: MicroBatch) -> dict[str, Tensor]:
        """The terms, in the order of their names, since the ranks sum them as one tensor."""
        returned = output.returned
        if isinstance(returned, MutableMapping):  # Flash attention has taken the rows as one.
            returned["logits"] = output.logits.reshape(*micro.labels.shape, -1)
        batch = {name: getattr(micro, name) for name in ("input_ids", "labels", "position_ids")}
        with not_recording():  # It may call the model again, and those tokens are no load.
            terms = self._function(returned, batch | (micro.columns or {}))
        if not (isinstance(terms, Mapping) and terms and all(isinstance(name, str) for name in terms)):
            raise UserError(f'train.loss returned {terms!r:.40}. Return named terms, such as {{"ce": total}}.')
        for name, term in terms.items():
            if not (isinstance(term, Tensor) and term.numel() == 1):
                found = f"has the shape {list(term.shape)}" if isinstance(term, Tensor) else "is not a tensor"
                raise UserError(f"train.loss: the term '{name}' {found}. Each must be a sum over the micro-batch.")
        self._names = self._names or sorted(terms)
        if sorted(terms) != self._names:
            raise UserError(
                f"train.loss returned the terms {', '.join(self._names)}, and now {', '.join(sorted(terms))}. "
                "Return the same terms every time, with a tensor of 0 for one that does not apply."
            )
        if torch.is_grad_enabled() and not any(term.requires_grad for term in terms.values()):
            raise UserError("train.loss: none of its terms has a gradient. Compute them from the model's outputs.")
        return {name: terms[name].float().reshape(()) for name in self._names}


@dataclass(frozen=True)
class LossConfig:
    """How the loss is computed. `model/probes.py` finds out what suits a model."""

    call: ModelCall
    kernels: tuple[Kernel, ...] = ()
    balancer: Balancer | None = None
    mtp_weight: float = 0.0
    own_loss: OwnLoss | None = None
    """The model's own loss takes the place of the cross-entropy."""
    user_loss: UserLoss | None = None
    """The terms of `train.loss` take the place of the cross-entropy."""
    z_loss: float = 0.0
    sources: int = 0
    """The number of sources whose losses are told apart."""
    seq_len: int = 0
    """Rows of this width are known to fit the model."""

    @property
    def chunked(self) -> bool:
        """Whether the head computes the loss itself."""
        return any(type(kernel) is ChunkedLoss for kernel in self.kernels)

    def cross_entropy_only(self) -> "LossConfig":
        return LossConfig(self.call, self.kernels)


class Loss(NamedTuple):
    """Sums over a micro-batch's targets."""

    total: Tensor
    terms: dict[str, Tensor]
    """Detached parts of the total, each of which is logged as `train/NAME`."""
    by_source: Tensor | None = None
    """The cross-entropy of each source, and in a second row its number of targets."""
    by_token: Tensor | None = None
    """The cross-entropy at each position, if that was asked for."""
    loads: Tensor | None = None
    """(router, expert): how many tokens went to each expert."""

    def plus(self, name: str, weight: float, term: Tensor) -> "Loss":
        """With one more term, which is logged without its weight."""
        return Loss(self.total + weight * term, self.terms | {name: term.detach()}) if weight else self


class ModelWithLoss(nn.Module):
    """The loss is the plain cross-entropy until `configure` is called. `close` leaves the model as it was."""

    def __init__(self, model: nn.Module, dims: ParallelDims | None = None, device: str = "cpu") -> None:
        super().__init__()
        self.model, self.context, self.dims = model, ForwardContext(), dims or ParallelDims()
        self._device = device
        self.loss_config = LossConfig(ModelCall.of(model))
        self._installed = ExitStack()

    def configure(self, config: LossConfig) -> None:
        self.close()
        self.loss_config = config
        self._installed.enter_context(plain_scans(self.model))
        self._installed.enter_context(_packing_from_host(self.context))
        self._installed.enter_context(watched(config.balancer.routers if config.balancer else ()))
        for kernel in config.kernels:
            self._installed.enter_context(kernel.install(self.model, self.context))
        if self.dims.sequence > 1:
            group = self.dims.row_mesh(self._device).get_group("sequence")
            self._installed.enter_context(sequence_parallel(self.model, self.context, group))

    def close(self) -> None:
        self._installed.close()

    def splitting_rows(self) -> AbstractContextManager[object]:
        """Wrap the forward and backward passes of micro-batches that were made for `dims` in this."""
        return replaced(self.context, "is_split", True) if self.dims.sequence > 1 else nullcontext()

    def forward(
        self, micro: MicroBatch, *, cross_entropy_only: bool = False, by_token: bool = False, ends: bool = True
    ) -> Loss:
        """Unless the pass `ends` in the head, as only a pipeline's last chunk does, the routers alone have a loss."""
        config = self.loss_config.cross_entropy_only() if cross_entropy_only else self.loss_config
        self.context.z_loss = config.z_loss
        micro.mark_dynamic()
        with self.context.holding(micro):
            with recording_routers() as routed:
                output, loss = _loss(config, micro, self.context) if ends else _no_loss(config, micro)
                chunked = self.context.losses
                if config.mtp_weight:
                    later = self._loss_of_later_tokens(config, output, micro) if ends else loss.total
                    loss = loss.plus("mtp_loss", config.mtp_weight, later)
            if config.balancer:
                router_loss, loads = config.balancer.measure(routed, micro.unpadded(self.dims))
                loss = loss.plus("router_loss", config.balancer.settings.loss_weight, router_loss)._replace(loads=loads)
            if not (ends and (by_token or config.sources)) or output.logits is None:
                return loss
            losses = _losses_of_logits(output.logits, micro) if chunked is None else micro.from_targets(chunked)
        if by_token:
            return loss._replace(by_token=losses)
        return loss if micro.sources is None else loss._replace(by_source=_by_source(losses, micro, config.sources))

    def _loss_of_later_tokens(self, config: LossConfig, output: ModelOutput, micro: MicroBatch) -> Tensor:
        """The mean over the layers of multi-token prediction of each one's summed cross-entropy."""
        layers, context, (rows, width), losses = mtp_of(self.model), self.context, micro.labels.shape, []
        assert layers is not None
        if not (states := getattr(output.returned, "hidden_states", None)):
            raise UserError("train.mtp_weight needs the hidden_states of a transformers output. Return those too.")
        state = states[-1].reshape(rows, -1, states[-1].shape[-1])[:, :width]
        context.z_loss = 0.0
        for index in range(len(layers.layers)):
            with context.holding(later := micro.further(index + 1, self.dims)):
                context.room = context.loss_weight = None  # They are for the head's first call.
                arguments = later.arguments(flash="flash" in attention_of(self.model))
                state = state.reshape(*arguments["input_ids"].shape, -1)
                state, logits = layers.advance(self.model, index, state, **arguments)
                losses.append(_cross_entropy(logits, later, context))
        return torch.stack(losses).mean()


def _by_source(losses: Tensor, micro: MicroBatch, sources: int) -> Tensor:
    """`index_add` would sum in an order that varies on a GPU."""
    assert micro.sources is not None
    rows = torch.stack([losses.sum(1, dtype=torch.float64), (micro.labels != IGNORE).sum(1).double()])
    return rows[:, :, None].where(micro.sources[:, None] == torch.arange(sources, device=rows.device), 0).sum(1)


def _loss(config: LossConfig, micro: MicroBatch, context: ForwardContext) -> tuple[ModelOutput, Loss]:
    terms: dict[str, Tensor] = {}
    if config.own_loss:
        output, total = config.own_loss(config.call, micro, config.z_loss, config.seq_len)
    elif config.user_loss:
        output = config.call(micro)
        own = config.user_loss(output, micro)
        terms, total = {f"loss/{name}": term.detach() for name, term in own.items()}, torch.stack([*own.values()]).sum()
        if config.z_loss:
            total = total + loss_of_logits(output.logits, micro, config.z_loss, cross_entropy=False)
    else:
        output = config.call(micro)
        total = _cross_entropy(output.logits, micro, context)
    return output, Loss(total, terms)


def _no_loss(config: LossConfig, micro: MicroBatch) -> tuple[ModelOutput, Loss]:
    return config.call(micro), Loss(torch.zeros((), device=micro.labels.device), {})


def _cross_entropy(logits: Tensor, micro: MicroBatch, context: ForwardContext) -> Tensor:
    """With the z-loss. A chunked head has left it in the context, and its gradient in place of the logits."""
    return loss_of_logits(logits, micro, context.z_loss) if context.total is None else logits.sum() + context.total


@torch.no_grad()
def _losses_of_logits(logits: Tensor, micro: MicroBatch) -> Tensor:
    """The cross-entropy at each position, or 0. It takes a chunk at a time, so as not to copy all the logits."""
    rows, width = micro.labels.shape
    logits = logits.reshape(rows, -1, logits.shape[-1])[:, :width]
    columns = max(1, chunk_rows(logits.shape[-1], logits.device) // rows)
    chunks = zip(logits.split(columns, 1), micro.labels.split(columns, 1), strict=True)
    losses = [F.cross_entropy(own.flatten(0, 1).float(), labels.flatten(), reduction="none") for own, labels in chunks]
    return torch.cat([each.view(rows, -1) for each in losses], 1)


@contextmanager
def _packing_from_host(context: ForwardContext) -> Iterator[None]:
    """transformers waits for the device in every forward pass to learn whether a row is packed. The host knows."""
    original = masking_utils.find_packed_sequence_indices

    def document_indices(position_ids: Tensor) -> Tensor | None:
        if context.micro is None:
            return original(position_ids)
        if context.micro.document_bounds is None:
            return None
        return (position_ids.diff(prepend=position_ids[:, :1] - 1) != 1).cumsum(-1)

    # torch 2.11 takes all tracing for an export, for which transformers builds a mask even for plain rows.
    with (
        replaced(masking_utils, "find_packed_sequence_indices", document_indices),
        replaced(masking_utils, "is_torchdynamo_exporting", lambda: False),
    ):
        yield
