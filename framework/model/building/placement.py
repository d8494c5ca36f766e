"""Where a model's weights go while it is being built.

Each block is drawn or read by one rank, which sends it to the others. So no rank has more than its share on the host.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from framework.distributed.environment import Launch
from framework.distributed.world import World
from framework.model.structure import fill, parts_of
from framework.system.seeds import derive_seed

WeightSource = Callable[[str, list[str]], list[Tensor]]
"""It gives the values of a part's parameters, from the part's name and theirs."""

_PERIOD = 65521
"""A prime, so that a matrix's rows differ."""


class Placement:
    """This one keeps every weight in full. An engine that partitions weights overrides `_keep`."""

    def __init__(self, dtype: torch.dtype = torch.float32, world: World | None = None) -> None:
        self.dtype, self.world = dtype, world or World(Launch(), torch.device("cpu"))

    def owners(self, model: nn.Module) -> dict[str, int]:
        """The rank that has each part first. They are spread over the nodes."""
        parts, ranks = parts_of(model), self.world.size
        return {part: index * max(1, ranks // len(parts)) % ranks for index, part in enumerate(parts)}

    def place(self, model: nn.Module, source: WeightSource | None) -> nn.Module:
        """Give the model its weights. Without a source they are stand-ins, for a checkpoint to overwrite."""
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
                yield name, fill_with_stand_in(torch.empty(shape, dtype=dtype, device=world.device), name, shape)
            return

        def own_values(turn: list[tuple[str, list[str]]]) -> dict[str, Tensor]:
            own = [(part, names) for part, names in turn if owners[part] == world.rank]
            return {n: v for part, names in own for n, v in zip(names, source(part, names), strict=True)}

        for turn in (parts[first : first + world.size] for first in range(0, len(parts), world.size)):
            own = world.run_on_all(partial(own_values, turn))
            for part, name in ((part, name) for part, names in turn for name in names):
                shape, dtype = forms[name]
                if name in own:
                    values = own.pop(name).to(world.device, dtype).contiguous()
                else:
                    values = torch.empty(shape, dtype=dtype, device=world.device)
                if world.size > 1:
                    dist.broadcast(values, owners[part])
                yield name, values

    def _dtype_of(self, parameter: Tensor) -> torch.dtype:
        return self.dtype if parameter.is_floating_point() else parameter.dtype


def stand_in_spread(name: str, shape: Sequence[int]) -> tuple[float, float]:
    """A mean and a deviation with which any weight has an effect. Zeros would pass every probe."""
    return (0.0, 0.7 / shape[-1] ** 0.5) if len(shape) > 1 else (0.0 if "bias" in name else 0.7, 0.1)


def fill_with_stand_in(values: Tensor, name: str, shape: Sequence[int]) -> Tensor:
    """`values` are all or a part of a weight. Repeating some random ones costs no more than clearing them would."""
    flat, generator = values.view(-1), torch.Generator().manual_seed(derive_seed("stand-in", name))
    if not (period := min(len(flat), _PERIOD)) or not values.is_floating_point():
        return values.zero_()
    pattern = torch.normal(*stand_in_spread(name, shape), (period,), generator=generator).to(values)
    rest = len(flat) % period
    flat[:rest], flat[rest:].view(-1, period)[:] = pattern[:rest], pattern
    return values


def taken_from(model: nn.Module) -> WeightSource:
    """The weights that a model has now. The source lets go of each as it hands it over."""
    held = {name: parameter.data for name, parameter in model.named_parameters()}
    return lambda _, names: [held.pop(name) for name in names]
