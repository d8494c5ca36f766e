"""Layers for multi-token prediction. transformers builds them only to generate, so they join the model as `mtp`."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import initialization
from transformers.core_model_loading import (
    WeightRenaming,
    convert_and_load_state_dict_in_model,
    rename_source_key,
)
from transformers.modeling_layers import MtpLayerHC, MtpModel
from transformers.modeling_utils import LoadStateDictConfig

PREFIX = "mtp."
DEPTH_KEYS = ("num_mtp_layers", "num_nextn_predict_layers", "mtp_num_hidden_layers")
"""The keys under which a config says that the model has such layers."""
_COPIES = {"embed_tokens.weight": "get_input_embeddings", "shared_head.head.weight": "get_output_embeddings"}
"""DeepSeek's files repeat the embedding and the head in each layer."""


class MtpLayers(nn.Module):
    """Layer k reads the state before it and the token k places ahead, and predicts the token after that one."""

    stock: Any
    """transformers' `MtpModel`, which has these same layers. It is no child, as it holds the model's head too."""

    def __init__(self, model: Any) -> None:
        """The weights are on the meta device. A family for which transformers builds no such layers raises."""
        super().__init__()
        with init_empty_weights(include_buffers=False), initialization.no_init_weights():
            stock = vars(self)["stock"] = MtpModel(model, model.config.get_text_config().num_mtp_layers)
        if stock.has_per_layer_rope and (lacking := {*stock.config.layer_types} - {*stock.rotary_emb.rope_type}):
            raise ValueError(f"they take the RoPE of the model's {min(lacking)} blocks, and it has none")
        stock.embed_tokens = None
        self.layers, self.shared_post_norm = stock.layers, getattr(stock, "shared_post_norm", None)

    @property
    def switches(self) -> dict[str, Any]:
        """The arguments with which the model returns the state that the first layer reads."""
        unmixed = {"tie_last_hidden_states": False} if isinstance(self.layers[0], MtpLayerHC) else {}
        return {"output_hidden_states": True} | unmixed

    def advance(
        self, model: Any, index: int, state: Tensor, input_ids: Tensor, position_ids: Tensor, **named: Any
    ) -> tuple[Tensor, Tensor]:
        """A layer's state, and the head's result for it."""
        self.stock.shared_head = model.get_output_embeddings()  # Resizing the vocabulary replaces it.
        table = model.get_input_embeddings()
        norm = getattr(table, "embed_norm", None)  # The layer has a norm of its own.
        with norm.register_forward_hook(lambda _, inputs, __: inputs[0]) if norm else nullcontext():
            embedded = table(input_ids)
        state = self.stock.forward_layer(index, state, position_ids, None, inputs_embeds=embedded, **named)
        return state, self.stock._project_to_logits(state)


def mtp_of(model: nn.Module | None) -> MtpLayers | None:
    return found if isinstance(found := getattr(model, "mtp", None), MtpLayers) else None


def add_mtp(model: Any) -> None:
    """Give the model its layers, on the meta device. Some families' layers end in the model's own last norm."""
    model.mtp = MtpLayers(model)
    shared = getattr(model, "_keys_shared_with_mtp", ())
    for name, parameter in list(model.named_parameters()):
        if any(re.search(pattern, name) for pattern in shared):
            owner, _, leaf = StoredMtp(model).own_name(name).rpartition(".")
            setattr(model.get_submodule(owner), leaf, parameter)


def is_among(keys: Iterable[str]) -> bool:
    """Whether a checkpoint's tensors include the layers."""
    return any(key.startswith(f"weight/{PREFIX}layers.") for key in keys)


def are_carried(keys: Iterable[str], config: Mapping[str, Any]) -> bool:
    """Whether these tensors of a source are layers for the model of this config.json. Some follow its last block."""
    depth = (config.get("text_config") or config).get("num_hidden_layers")
    return any("mtp" in key or f"layers.{depth}." in key for key in keys)


class StoredMtp:
    """The layers as a model's files have them, under the names by which transformers finds them."""

    def __init__(self, model: Any) -> None:
        self._model, self._depth = model, model.config.get_text_config().num_hidden_layers
        self._rules = model.mtp.stock.get_weight_conversions(model)

    def own_name(self, key: str, *, joined: bool = True) -> str:
        """The model's name for a stored tensor. Unless it is `joined`, each expert keeps a name of its own."""
        renamings = [rule for rule in self._rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in self._rules if joined and rule not in renamings]
        return PREFIX + rename_source_key(key, renamings, converters)[0]

    def among(self, keys: Iterable[str]) -> dict[str, str]:
        """Those of the stored keys that give tensors of the layers, each with the name of the first that it gives."""
        tensors = self._model.mtp.state_dict(prefix=PREFIX)
        return {key: name for key in keys if (name := self.own_name(key)) in tensors}

    def load(self, keys: Iterable[str], read: Callable[[str], Tensor], dtype: torch.dtype) -> None:
        settings = LoadStateDictConfig(weight_mapping=self._rules, dtype=dtype)
        convert_and_load_state_dict_in_model(self._model.mtp.stock, {key: read(key) for key in keys}, settings)

    def copies(self, keys: Iterable[str]) -> Iterator[tuple[str, str]]:
        """The stored keys that only repeat a weight of the model, each with that weight's name."""
        names = {parameter: name for name, parameter in self._model.named_parameters()}
        for key in keys:
            if getter := _COPIES.get(self.own_name(key).partition(".mtp_block.")[2]):
                yield key, names[getattr(self._model, getter)().weight]

    def as_more_blocks(self, name: str) -> str:
        """The name that a tensor would have in a deeper model, to which the family's rules for its files apply."""
        name = re.sub(r"^mtp\.layers\.(\d+)", lambda found: f"{self._blocks}.{self._depth + int(found[1])}", name)
        return name.replace(".mtp_block.", ".")

    def published(self, tensors: Mapping[str, Tensor], source: Collection[str]) -> dict[str, Tensor]:
        """Name the tensors of `as_more_blocks` as the source does, or else where the family's loader looks for them."""
        as_in_source = {self.own_name(key, joined=False): key for key in source}
        keys = {name: self._key(name) for name in tensors}
        return {as_in_source.get(self.own_name(key, joined=False), key): tensors[name] for name, key in keys.items()}

    def _key(self, name: str) -> str:
        if not (found := re.search(r"layers\.(\d+)\.(.*)", name)):
            return f"{self._folder}chain_norm.weight"
        index, rest = int(found[1]), re.sub(r"^post_norm\.", "shared_head.norm.", found[2])
        return f"{self._folder}layers.{index - self._depth}.{rest}" if self._folder else f"model.layers.{index}.{rest}"

    @cached_property
    def _blocks(self) -> str:
        return next(name for name, each in self._model.named_modules() if each is self._model.get_decoder().layers)

    @cached_property
    def _folder(self) -> str:
        """Where the family keeps the layers. It is empty if they follow the blocks."""
        return next((each for each in ("mtp.", "model.mtp.") if self._is_sought(f"{each}layers.0.enorm.weight")), "")

    def _is_sought(self, key: str) -> bool:
        return any(re.search(pattern, key) for pattern in self._model._keys_to_ignore_on_load_unexpected or ())

    @property
    def hint(self) -> str | None:
        """What a user must do before `generate`, where the family looks for the layers only at its published depth."""
        if self._is_sought(self._key(f"layers.{self._depth}.enorm.weight")):
            return None
        numbers = "|".join(str(self._depth + index) for index in range(len(self._model.mtp.layers)))
        return rf'model._keys_to_ignore_on_load_unexpected = [r"layers\.(?:{numbers})\."]'
