"""Fresh weights, drawn one block at a time. Each module is seeded by its name, so no layout changes them."""

from collections.abc import Iterator

import torch
from torch import nn
from transformers import PreTrainedModel, initialization

from framework.model.building.placement import WeightSource
from framework.model.structure import blocks_of, fill, meta_copy
from framework.system.errors import UserError
from framework.system.seeds import seed_torch


def drawn(meta_model: PreTrainedModel, seed: int) -> WeightSource:
    draft, blocks = meta_copy(meta_model), {name for name, _ in blocks_of(meta_model)}
    return lambda part, names: _draw(draft, part, names, blocks - {part}, seed)


@torch.no_grad()
def _draw(draft: PreTrainedModel, part: str, names: list[str], others: set[str], seed: int) -> list[torch.Tensor]:
    """Run the model's own initialisation with only `names` in memory: on the rest, on meta, it does nothing."""
    parameters = [draft.get_parameter(name) for name in names]
    for parameter in parameters:
        fill(parameter, torch.full_like(parameter, torch.nan, device="cpu"))
    seen: set[nn.Parameter] = set()
    for name, module, owner in _children_first(draft, "", draft, others):
        own = set(module.parameters(recurse=False))
        if own and own <= seen:  # A tied head keeps the embedding's values.
            continue
        seen |= own
        seed_torch(seed, "weights", part, name)
        with initialization.guard_torch_init_functions():
            owner._init_weights(module)
        if any(not p.is_meta and p.isnan().all() for p in own) and hasattr(module, "reset_parameters"):
            module.reset_parameters()  # type: ignore[operator]
    values = [parameter.data for parameter in parameters]
    for name, parameter in zip(names, parameters, strict=True):
        if parameter.isnan().any():
            raise UserError(
                f"model.config: {type(draft).__name__}._init_weights leaves {name} unset, so fresh weights cannot be "
                "drawn block by block. Build the model with model.factory, or save one and use model.pretrained."
            )
        fill(parameter, torch.empty_like(parameter, device="meta"))
    return values


def _children_first(
    module: nn.Module, name: str, owner: PreTrainedModel, skipped: set[str]
) -> Iterator[tuple[str, nn.Module, PreTrainedModel]]:
    """Modules in the order in which transformers initialises them, each with the model whose rules apply."""
    owner = module if isinstance(module, PreTrainedModel) else owner
    for child_name, child in module.named_children():
        path = f"{name}.{child_name}".lstrip(".")
        if path not in skipped:
            yield from _children_first(child, path, owner, skipped)
    yield name, module, owner
