"""The blocks' matmuls in fp8, through torchao. Weights, gradients and checkpoints keep their types."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from framework.model.structure import blocks_of, shape_of
from framework.system.errors import UserError
from framework.system.logs import counted

log = logging.getLogger(__name__)

_MULTIPLE = 16


class Fp8Linear(nn.Linear):
    """Only training is in fp8. Evaluation and samples compute as the export will."""

    in_fp8: tuple[nn.Module]
    """torchao's layer on the same weights. The tuple keeps it out of the model's names."""

    def forward(self, values: Tensor) -> Tensor:
        return self.in_fp8[0](values) if torch.is_grad_enabled() else super().forward(values)


def check_fp8(meta_model: nn.Module) -> None:
    if not find_spec("torchao"):
        raise UserError("model.fp8 needs torchao. Run `pip install torchao`, or install this project's fp8 extra.")
    if not _layers_for_fp8(meta_model):
        raise UserError(
            f"model.fp8 is true, but the model's blocks have no nn.Linear whose sizes are multiples of {_MULTIPLE}"
        )


def _layers_for_fp8(model: nn.Module) -> list[Any]:
    """The head, adapters and routers are left out: they are the most sensitive, and the last two are small."""
    return [
        layer
        for _, block in blocks_of(model)
        for name, layer in block.named_modules()
        if type(layer) is nn.Linear
        and not any(size % _MULTIPLE for size in shape_of(layer.weight))
        and not ("lora_" in name or "router" in name or name.endswith(".gate"))
    ]


@contextmanager
def fp8_matmuls(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Changing the class in place keeps the engine's hooks, and lets the model end as it began."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    emulated = device.type != "cuda"
    if not emulated and torch.cuda.get_device_capability(device) < (8, 9):
        raise UserError(f"model.fp8 is true, but {torch.cuda.get_device_name(device)} has no fp8 matmuls")
    layers, config = _layers_for_fp8(model), Float8LinearConfig(emulate=emulated, pad_inner_dim=True)
    log.info("%s compute in fp8%s", counted(len(layers), "linear layer"), ", emulated on CPU" if emulated else "")
    for layer in layers:
        layer.in_fp8, layer.__class__ = (convert_to_float8_training(layer, config=config),), Fp8Linear
        layer.in_fp8[0]._parameters = layer._parameters  # FSDP2 puts gathered weights there.
    try:
        yield
    finally:
        for layer in layers:
            layer.__class__ = nn.Linear
            del layer.in_fp8
