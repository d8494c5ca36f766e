"""FSDP2 gathering the weights of fp8 layers in fp8, which halves what it sends for them.

Only a step's passes do so. Evaluation, samples and callbacks see the weights unrounded.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchao.float8.float8_training_tensor import Float8TrainingTensor, GemmInputRole
from torchao.float8.float8_utils import amax_to_scale

from framework.engine import compat
from framework.model.fp8 import Fp8Linear

_FP8 = torch.float8_e4m3fn


@contextmanager
def gathering_in_fp8(units: Iterable[Any], group: dist.ProcessGroup, dtype: torch.dtype) -> Iterator[None]:
    """Each shard is rounded once, with the scale of the whole weight, so the layers get what they would have made."""
    weights = [each for each in compat.sharded_weights(units) if isinstance(each.layer, Fp8Linear) and each.is_even]
    with ExitStack() as changes:
        if weights:
            peaks = torch.stack(torch._foreach_norm([each.shard for each in weights], torch.inf))
            dist.all_reduce(peaks, dist.ReduceOp.MAX, group)
            scales = amax_to_scale(peaks.to(dtype), _FP8, round_scales_to_power_of_2=True)
            for weight, scale in zip(weights, scales, strict=True):
                rounded = _Rounded(weight.layer, (weight.shard.to(dtype).float() * scale).to(_FP8), scale.clone())
                changes.enter_context(weight.gathered_through(rounded.send, rounded.receive))
        yield


class _Rounded:
    """The two functions of an extension of FSDP2's all-gather."""

    def __init__(self, layer: Fp8Linear, shard: Tensor, scale: Tensor) -> None:
        self._layer, self._shard, self._scale = layer, shard, scale

    def send(self, _mesh: Any) -> tuple[tuple[Tensor], None]:
        return (self._shard.view(torch.uint8),), None  # gloo has no fp8.

    def receive(self, outputs: tuple[Tensor], _metadata: None, dtype: torch.dtype, *, out: Any = None) -> Any:
        """A weight that was gathered before is `out`, and has been filled in place."""
        if out is not None:
            return None
        values = outputs[0].view(_FP8)
        return Float8TrainingTensor(values, self._scale, dtype, self._layer.matmuls, GemmInputRole.WEIGHT), (values,)
