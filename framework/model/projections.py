"""Finding the projections that a family has fused into one matrix, by watching how it cuts the matrix's results.

The model runs on two tokens, with weights that take no memory. Beside each matmul's result goes a tensor of its
features' numbers, which follows it through views and elementwise work, and so shows what each cut separates.
"""

import logging
import re
import traceback
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel

from framework.data.batch import Batch
from framework.model.loss.model_call import MicroBatch
from framework.model.loss.model_with_loss import LossConfig, ModelWithLoss
from framework.model.mtp import mtp_of
from framework.model.probes import training_call
from framework.model.structure import fill, meta_copy, parameter_roles
from framework.optim.muon import Projections
from framework.system.errors import first_line
from framework.system.seeds import restoring_generators

log = logging.getLogger(__name__)

_PLACE_OF_WEIGHT = {"linear": 1, "addmm": 2, "matmul": 1, "__matmul__": 1, "mm": 1, "bmm": 1}
_CUTS = {"__getitem__", "chunk", "split", "split_with_sizes", "tensor_split", "unbind", "narrow", "select"}
_VIEWS = {"view", "reshape", "transpose", "permute", "flatten", "unflatten", "squeeze", "unsqueeze", "movedim"}
_ROTATED = re.compile(r"(^|\.)w?([qk](_b)?(_proj)?|query|key)\.")


def fused_projections(meta_model: nn.Module) -> dict[str, Projections]:
    """The matrices that train and hold several projections."""
    model, cpu = meta_copy(meta_model).eval(), torch.device("cpu")
    tracer = _Tracer()
    for name, parameter in model.named_parameters():
        # Only the second last dimension has a stride, by which any view of the weight shows which way round it is.
        strides = [int(dim == parameter.ndim - 2) for dim in range(parameter.ndim)]
        column = torch.zeros(max([1, *parameter.shape[-2:-1]]))
        fill(parameter, column.as_strided(parameter.shape, strides))
        tracer.weights[column.data_ptr()] = name, parameter.shape
    for module in model.to(cpu).modules():
        if isinstance(model, PreTrainedModel) and hasattr(config := getattr(module, "config", None), "to_dict"):
            config._attn_implementation = config._experts_implementation = "eager"  # type: ignore[union-attr]
    ids = np.arange(2)[None]
    try:
        with torch.no_grad(), restoring_generators(cpu), closing(ModelWithLoss(model)) as module:
            module.configure(LossConfig(training_call(model), mtp_weight=float(bool(mtp_of(model)))))
            micro = MicroBatch.of(Batch(ids, ids, ids, ids.size), slice(None), cpu)
            with tracer:
                module(micro)
    except Exception as error:  # noqa: BLE001 - A user's module may need its weights, or a longer row.
        log.info("Muon takes each matrix whole, since the model cannot be traced (%s)", first_line(error))
        return {}
    roles = parameter_roles(meta_model)
    cut = {name: each for name, each in tracer.groups.items() if roles.get(meta_model.get_parameter(name)) == "matrix"}
    return {name: Projections.of(axis, groups) for name, (axis, groups) in cut.items() if groups.any()}


class _Tracer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.weights: dict[int, tuple[str, torch.Size]] = {}
        """Each weight's name and shape, by the address of its storage."""
        self.groups: dict[str, tuple[int, Tensor]] = {}
        """The dimension of each weight's outputs, and for each output a number that its projection shares."""
        self._features = WeakIdKeyDictionary()
        """The weight that a tensor comes from, and the number of the output at each of its places."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = function.__name__, kwargs or {}
        operand = args[at] if (at := _PLACE_OF_WEIGHT.get(kind, len(args))) < len(args) else None
        if operand is not None and operand.ndim > 1 and operand.untyped_storage().data_ptr() in self.weights:
            on_meta = tree_map_only(Tensor, lambda each: torch.empty(each.shape, device="meta"), (args, kwargs))
            return self._product(function(*on_meta[0], **on_meta[1]).shape, operand, -2 if kind == "linear" else -1)
        result = function(*args, **kwargs)
        inputs = args[0] if kind == "cat" else args
        traced = [each for each in inputs if isinstance(each, Tensor) and each in self._features]
        if not traced:
            return result
        name, features = self._features[traced[0]]
        if kind in _CUTS | _VIEWS and traced[0] is args[0]:
            parts = tree_leaves((Tensor.reshape if kind == "view" else function)(features, *args[1:], **kwargs))
            is_whole = len(features.unique()) == len(self.groups[name][1])
            if kind in _CUTS and not _is_for_rope(kind, is_whole and not _ROTATED.search(name)):
                self._separate(name, parts)
            self._features.update({each: (name, part) for each, part in zip(tree_leaves(result), parts, strict=True)})
        elif kind == "cat" and [each.shape[1:] for each in traced] == [result.shape[1:]] * len(inputs):
            self._features[result] = name, torch.cat([self._features[each][1] for each in traced])  # Experts' rows.
        elif kind == "conv1d" and (args[1] if args[1:] else kwargs["weight"]).shape[1] == 1:  # Each channel by itself.
            self._features[result] = name, features[..., :1].expand(result.shape).contiguous()
        elif isinstance(result, Tensor) and result.shape == features.shape and kind not in _PLACE_OF_WEIGHT:
            self._features[result] = name, features
        return result

    def _product(self, shape: torch.Size, weight: Tensor, outputs: int) -> Tensor:
        name, whole = self.weights[weight.untyped_storage().data_ptr()]
        axis, result = -2 if weight.stride(outputs) else -1, torch.zeros(shape)
        if weight.ndim == 2 and (rows := weight.shape[-2 if weight.stride(-2) else -1]) < whole[-2]:
            self.groups[name] = -2, torch.arange(whole[-2]) // rows  # Its experts lie one below the other.
        elif shape[-1] == whole[axis]:
            self.groups.setdefault(name, (axis, torch.zeros(shape[-1], dtype=torch.long)))
            self._features[result] = name, torch.arange(shape[-1]).expand(shape).contiguous()
        return result

    def _separate(self, name: str, parts: list[Tensor]) -> None:
        axis, groups = self.groups[name]
        for part in parts:
            groups = (2 * groups).index_put_((part,), 2 * groups[part] + 1).unique(return_inverse=True)[1]
        self.groups[name] = axis, groups


def _is_for_rope(cut: str, may_be_fused: bool) -> bool:
    """RoPE cuts the heads of queries and keys in its own functions, and by slices where it rotates only a part."""
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    return (cut == "__getitem__" and not may_be_fused) or any(re.search("rota|rope", each) for each in callers)
