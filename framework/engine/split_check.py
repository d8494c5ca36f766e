"""Checking a layout before a run trusts it. The libraries can split a model wrongly without a word.

A miniature of the model takes two micro-batches, once split as the run is and once whole, in fp32.
"""

import logging
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from framework.config.schema import Lora
from framework.data.batch import IGNORE, Batch
from framework.distributed.parallel_dims import ParallelDims
from framework.distributed.regions import Region
from framework.distributed.world import World
from framework.engine.matmuls import exact_matmuls
from framework.engine.sharded import ShardedModel
from framework.model.loss.balancing import Balancer, Balancing
from framework.model.loss.model_call import MicroBatch
from framework.model.loss.model_with_loss import LossConfig, ModelWithLoss
from framework.model.miniature import VOCABULARY, try_in_miniature
from framework.model.mtp import mtp_of
from framework.model.parallel.cutting import balanced_cuts
from framework.model.parallel.layout import Layout
from framework.model.probes import training_call
from framework.model.structure import context_of, expert_count
from framework.system.errors import UserError, first_line

log = logging.getLogger(__name__)

_TOLERANCE = 1e-3
"""The relative error allowed in the loss and in each gradient. Rounding gives about a hundredth of this."""


class _Reference(NamedTuple):
    terms: LossConfig
    batch: Batch
    losses: tuple[float, float]
    gradients: dict[str, Tensor]


def check_split(meta_model: Any, lora: Lora | None, layout: Layout, world: World) -> None:
    """Refuse a layout under which a miniature gives another loss or gradient. This is a collective call."""
    dims = layout.dims
    if not (isinstance(meta_model, PreTrainedModel) and (dims.fsdp or dims.splits)):
        return
    keys = " and ".join(f"parallel.{key}={size}" for key, size in dims.splits.items()) or "parallel.fsdp=true"
    family = type(meta_model).__name__
    for seed in range(2):  # Rounding may send a token to another expert, but hardly in two trials.
        with exact_matmuls():
            reference = _reference(meta_model, lora, dims, world.device, seed)
            if reason := world.first_of(reference if isinstance(reference, str) else None):
                problem = f"a small {family} cannot be built to check {keys} with ({reason})"
                if dims.splits.keys() - {"replicate"}:
                    raise UserError(f"parallel: {problem}. Use parallel.fsdp or ZeRO alone, which split no layer.")
                log.warning("The layout is not checked, because %s", problem)
                return
            assert isinstance(reference, _Reference)
            if not (fault := world.first_of(_fault(reference, layout, world))):
                log.info("A small %s gives the same loss and gradients with %s as without", family, keys)
                return
    raise UserError(
        f"{family} cannot train with {keys}. A small copy of it was split that way and compared with a whole one, "
        f"and {fault}. Use another layout."
    )


def _reference(
    meta_model: Any, lora: Lora | None, dims: ParallelDims, device: torch.device, seed: int
) -> _Reference | str:
    """The whole miniature with its results, or else why there is none."""
    parts = dims.sequence * dims.tensor
    width = min(max(-(-24 // parts), 4) * parts, context_of(meta_model) or 2**20) // dims.sequence * dims.sequence
    batch = _uneven_rows(width, seed)

    def whole(model: nn.Module) -> _Reference:
        terms = _all_terms(model.to(device), MicroBatch.of(batch, slice(2), device))
        return _Reference(terms, batch, _backward(terms, batch, ParallelDims(), device), _take_gradients(model))

    return try_in_miniature(whole, meta_model, lora, seq_len=width, tensor=dims.tensor, seed=seed, depth=dims.pipeline)


def _all_terms(model: nn.Module, micro: MicroBatch) -> LossConfig:
    """A loss with each term that the model can have. Balancing has a gradient only after uneven loads."""
    terms, balancer = LossConfig(training_call(model), mtp_weight=float(bool(mtp_of(model)))), None
    with torch.no_grad(), closing(ModelWithLoss(model)) as module, suppress(UserError):
        module.configure(terms)
        balancer = Balancer.probe(model, module, micro, Balancing(loss_weight=1.0))
    if balancer:
        balancer.before_step({router.name: [*range(expert_count(model))] for router in balancer.routers}, 1.0)
    return replace(terms, balancer=balancer)


def _uneven_rows(width: int, seed: int) -> Batch:
    """Two packed rows, and two that end in padding."""
    ids = np.random.default_rng(seed).integers(1, VOCABULARY - 1, size=(4, width + 1))
    labels, positions = ids[:, 1:].copy(), np.tile(np.arange(width), (4, 1))
    positions[0, width // 3 :] -= width // 3
    positions[1, width - 3 :] -= width - 3
    labels[0, : width // 4] = labels[2, width // 3 :] = labels[3, -1] = IGNORE
    return Batch(ids[:, :-1], labels, positions, labels.size)


def _backward(
    terms: LossConfig, batch: Batch, dims: ParallelDims, device: torch.device, sharded: ShardedModel | None = None
) -> tuple[float, float]:
    """Run the passes, and return their loss and that of an evaluation, which a pipeline computes in another way."""
    micro_batches = [MicroBatch.of(batch, rows, device, dims=dims) for rows in (slice(0, 2), slice(2, 4))]
    with closing(ModelWithLoss(terms.call.model, dims, device.type)) as module, module.splitting_rows():
        module.configure(terms)
        with torch.no_grad():
            evaluated = module(micro_batches[0], cross_entropy_only=True).total.item() / dims.pipeline
        if sharded:
            losses = sharded.run_passes(module, micro_batches, 2, 1.0, stay=False)
            return sum(loss.total.item() for loss in losses), evaluated
        (total := torch.stack([module(micro).total for micro in micro_batches]).sum()).backward()
        return total.item(), evaluated


def _take_gradients(model: nn.Module) -> dict[str, Tensor]:
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad.contiguous() for name, p in trained.items()}
    model.zero_grad()
    return gradients


def _fault(reference: _Reference, layout: Layout, world: World) -> str | None:
    """How the split miniature differs from the whole one, if it does.

    Every data-parallel group gets the same rows, so the sums over the ranks are that many times the reference's.
    """
    dims = layout.dims
    try:
        losses, found = _split_results(reference, layout, world.device)
    except Exception as error:  # noqa: BLE001 - It becomes the refusal's cause.
        return f"it fails ({type(error).__name__}: {first_line(error)})"
    squares = [
        (values / dims.dp_size - region.of(reference.gradients[name]).flatten()).square().sum() / copies
        for name, (values, region, copies) in found.items()
    ]
    sums = world.all_reduce_sum(*(loss * dims.counts_loss / dims.dp_size for loss in losses), *squares)
    norms = np.array([float(reference.gradients[name].norm()) for name in found])
    errors = np.sqrt(sums[2:]) / (norms + _TOLERANCE * np.linalg.norm(norms))
    if not (error_of_loss := np.abs(np.divide(sums[:2], reference.losses) - 1).max()) <= _TOLERANCE:
        return f"its loss is off by {error_of_loss:.1%}"
    if not errors.max() <= _TOLERANCE:
        return f"the gradient of {list(found)[errors.argmax()]} is off by {errors.max():.1%}"
    return None


def _split_results(
    reference: _Reference, layout: Layout, device: torch.device
) -> tuple[tuple[float, float], dict[str, tuple[Tensor, Region, int]]]:
    """This rank's losses, and its part of each gradient, with that part's region and the number of its copies."""
    terms, model, dims = reference.terms, reference.terms.call.model, layout.dims
    if not dims.fsdp:
        loss, gradients = _backward(terms, reference.batch, dims, device), _take_gradients(model)
        for gradient in gradients.values():
            dist.all_reduce(gradient)
        return loss, {name: (g.flatten(), Region.flat(0, g.numel()), dims.ranks) for name, g in gradients.items()}
    weights = {name: parameter.data for name, parameter in model.named_parameters()}
    if layout.cuts:
        layout = replace(
            layout,
            cuts=balanced_cuts([1] * len([*model.get_submodule(layout.facts.stack).children()]), 0, dims.pipeline),
        )
    shards = (sharded := ShardedModel(model, layout, torch.float32, device)).shards
    for name, values in weights.items():
        shards[name].take_from(values)
    loss = _backward(terms, reference.batch, dims, device, sharded)
    return loss, {name: (g, shards[name].region, shards[name].copies) for name, g in sharded.take_gradients().items()}
