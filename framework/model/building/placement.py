"""Drawing a model's weights, and placing them while it is being built.

Each block is drawn or read by one rank, which sends it to the others. So no rank has more than its share on the host.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel, initialization

from framework.distributed.environment import Launch
from framework.distributed.world import World
from framework.model.building.initialisation import correct
from framework.model.structure import blocks_of, fill, meta_copy, parts_of
from framework.system.errors import UserError
from framework.system.seeds import derive_seed, seed_torch

WeightSource = Callable[[str, list[str]], list[Tensor]]
"""A function from the name of a part of the model and the names of its parameters to their values."""

_PERIOD = 65521
"""The period of a placeholder's values. It is a prime, so that a matrix's rows differ."""


class Placement:
    """Gives a model its weights, in full. An engine that partitions them has a subclass."""

    def __init__(self, dtype: torch.dtype = torch.float32, world: World | None = None) -> None:
        self.dtype, self.world = dtype, world or World(Launch(), torch.device("cpu"))

    def owners(self, model: nn.Module) -> dict[str, int]:
        """The rank that draws or reads each part. The owners are spread over the nodes."""
        parts, ranks = parts_of(model), self.world.size
        return {part: index * max(1, ranks // len(parts)) % ranks for index, part in enumerate(parts)}

    def place(self, model: nn.Module, source: WeightSource | None) -> nn.Module:
        """Give the model its weights. Without a source they are placeholders, for a checkpoint to overwrite."""
        for name, values in self._weights(model, source):
            self._keep(model, name, values)
        return model

    def adopt(self, model: nn.Module) -> nn.Module:
        """Take over a user's model, which every rank has in full."""
        for name, parameter in model.named_parameters():
            self._keep(model, name, parameter.data.to(self._dtype_of(parameter)))
        return model

    def _keep(self, model: nn.Module, name: str, values: Tensor) -> None:
        parameter, values = model.get_parameter(name), values.contiguous()
        if parameter.is_meta:
            fill(parameter, values)
        else:
            parameter.data = values

    def _weights(self, model: nn.Module, source: WeightSource | None) -> Iterator[tuple[str, Tensor]]:
        """Every weight in full, on the device, one after the other. This is a collective call."""
        world, parts, owners = self.world, list(parts_of(model).items()), self.owners(model)
        forms = {name: (p.shape, self._dtype_of(p)) for name, p in model.named_parameters()}
        if source is None:
            for name, (shape, dtype) in forms.items():
                yield name, fill_with_placeholder(torch.empty(shape, dtype=dtype, device=world.device), name, shape)
            return

        def local_values(of_round: list[tuple[str, list[str]]]) -> dict[str, Tensor]:
            local = [(part, names) for part, names in of_round if owners[part] == world.rank]
            return {n: v for part, names in local for n, v in zip(names, source(part, names), strict=True)}

        for of_round in (parts[first : first + world.size] for first in range(0, len(parts), world.size)):
            local = world.run_on_all(partial(local_values, of_round))
            for part, name in ((part, name) for part, names in of_round for name in names):
                shape, dtype = forms[name]
                if name in local:
                    values = local.pop(name).to(world.device, dtype).contiguous()
                else:
                    values = torch.empty(shape, dtype=dtype, device=world.device)
                if world.size > 1:
                    dist.broadcast(values, owners[part])
                yield name, values

    def _dtype_of(self, parameter: Tensor) -> torch.dtype:
        return self.dtype if parameter.is_floating_point() else parameter.dtype


def placeholder_spread(name: str, shape: Sequence[int]) -> tuple[float, float]:
    """A mean and a deviation with which any weight has an effect. Zeros would pass every probe."""
    return (0.0, 0.7 / shape[-1] ** 0.5) if len(shape) > 1 else (0.0 if "bias" in name else 0.7, 0.1)


def fill_with_placeholder(values: Tensor, name: str, shape: Sequence[int]) -> Tensor:
    """Fill all or a part of a weight with a repeated random pattern, which costs no more than clearing it."""
    flat, generator = values.view(-1), torch.Generator().manual_seed(derive_seed("stand-in", name))
    if not (period := min(len(flat), _PERIOD)) or not values.is_floating_point():
        return values.zero_()
    pattern = torch.normal(*placeholder_spread(name, shape), (period,), generator=generator).to(values)
    rest = len(flat) % period
    flat[:rest], flat[rest:].view(-1, period)[:] = pattern[:rest], pattern
    return values


def taken_from(model: nn.Module) -> WeightSource:
    """The weights that a model has now. The source lets go of each as it hands it over."""
    held = {name: parameter.data for name, parameter in model.named_parameters()}
    return lambda _, names: [held.pop(name) for name in names]


def drawn(meta_model: PreTrainedModel, seed: int) -> WeightSource:
    """Fresh weights, drawn one block at a time. Each module is seeded by its name, so no layout changes them."""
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
        correct(module, getattr(owner.config, "initializer_range", None) or 0.02)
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
