"""The blocks' matmuls in fp8, through torchao. Weights, gradients and checkpoints keep their types."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from framework.model.parallel.plans import tensor_plan
from framework.model.structure import blocks_of, shape_of
from framework.system.errors import UserError
from framework.system.logs import counted

log = logging.getLogger(__name__)

_MULTIPLE = 16


class Fp8Linear(nn.Linear):
    """Only training is in fp8. Evaluation and samples compute as the export will."""

    matmuls: Any
    casts: Any
    """torchao's settings for the three matmuls, and for rounding their inputs."""

    def forward(self, values: Tensor) -> Tensor:
        return self.multiply(values, self.weight, self.bias)

    def multiply(self, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The weight may be a rank's part of the layer's, and may have been gathered in fp8."""
        from torchao.float8.float8_linear import matmul_with_hp_or_float8_args
        from torchao.float8.float8_training_tensor import Float8TrainingTensor

        if not (torch.is_grad_enabled() or isinstance(weight, Float8TrainingTensor)):
            return F.linear(values, weight, bias)
        if torch.is_autocast_enabled(values.device.type):
            values = values.to(torch.get_autocast_dtype(values.device.type))
        result = matmul_with_hp_or_float8_args.apply(values, weight.t(), self.matmuls, self.casts)
        return result if bias is None else result + bias.to(result.dtype)


def check_fp8(meta_model: nn.Module, tensor: int, device: str) -> None:
    if not find_spec("torchao"):
        raise UserError("model.fp8 needs torchao. Run `pip install torchao`, or install this project's fp8 extra.")
    if not _layers_for_fp8(meta_model):
        raise UserError(
            f"model.fp8 is true, but the model's blocks have no nn.Linear whose sizes are multiples of {_MULTIPLE}"
        )
    plan, layers = tensor_plan(meta_model) if tensor > 1 and device == "cuda" else {}, _layers_for_fp8(meta_model)
    for name, layer in meta_model.named_modules():
        if "wise" in (style := plan.get(name, "")) and layer in layers:
            size = layer.out_features if style.startswith("colwise") else layer.in_features
            if size % (_MULTIPLE * tensor):
                raise UserError(
                    f"model.fp8 needs multiples of {_MULTIPLE}, and parallel.tensor cuts the {size} features of {name} "
                    f"into {tensor} parts. Use a smaller parallel.tensor."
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
    from torchao.float8.float8_linear import Float8Linear, Float8LinearConfig

    emulated = device.type != "cuda"
    if not emulated and torch.cuda.get_device_capability(device) < (8, 9):
        raise UserError(f"model.fp8 is true, but {torch.cuda.get_device_name(device)} has no fp8 matmuls")
    # A scale that is a power of two changes no mantissa, so it hardly matters which part of a tensor it was taken from.
    casts = Float8LinearConfig(emulate=emulated, pad_inner_dim=True, round_scales_to_power_of_2=True)
    layers, matmuls = _layers_for_fp8(model), Float8Linear(1, 1, device="meta", config=casts).linear_mm_config
    log.info("%s compute in fp8%s", counted(len(layers), "linear layer"), ", emulated on CPU" if emulated else "")
    for layer in layers:
        layer.matmuls, layer.casts, layer.__class__ = matmuls, casts, Fp8Linear
    try:
        yield
    finally:
        for layer in layers:
            layer.__class__ = nn.Linear
            del layer.matmuls, layer.casts
