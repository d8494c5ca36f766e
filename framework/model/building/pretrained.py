"""A pretrained model: what its files hold, loading some or all of its weights, and growing its vocabulary."""

import copy
import inspect
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING
from transformers.utils import cached_file

from framework.config import Config
from framework.config.schema import ModelConfig
from framework.model import compat
from framework.model.building.architecture import causal_part
from framework.model.structure import token_tables
from framework.model.tokenizer import added_tokens, is_placeholder, load_tokenizer, vocabulary_size
from framework.system import hub
from framework.system.errors import UserError, first_line
from framework.system.retry import io_failure, retry_loading
from framework.system.seeds import derive_seed, seed_everything

log = logging.getLogger(__name__)


IN_A_WRAPPER = {
    r"^(?:model\.)?(?:language_model|text_model)\.lm_head\.": "lm_head.",
    r"^(?:model\.)?(?:language_model|text_model)\.(?:model\.)?": "model.",
}
"""Where multimodal checkpoints keep their language model, and where a causal class of its own has those weights."""
_OF_QUANTIZATION = re.compile(r"_(scale_inv|scales?|blocks|zero_point|packed|shape)$")
_SCALES = "_scale_inv"


def is_derived(name: str) -> bool:
    """Whether the tensor is a buffer that some files hold, but that the model computes."""
    return bool(re.fullmatch(r".*(inv_freq|position_ids|causal_mask|(attn|attention)\.(masked_)?bias)", name))


def quantization_of(architecture: PreTrainedConfig) -> dict[str, Any]:
    """The settings with which transformers loads quantized weights as plain ones. They are empty for a plain model."""
    stated = next(filter(None, (vars(each).get("quantization_config") for each in _parts(architecture))), None)
    if not stated:
        return {}
    kind = AUTO_QUANTIZATION_CONFIG_MAPPING.get(method := stated.get("quant_method"))
    if kind is None or "dequantize" not in inspect.signature(kind).parameters:
        raise UserError(
            f"model.pretrained is quantized with {method}, which cannot be undone for training. Name the model that it "
            "was made from."
        )
    return stated | {"dequantize": True}


def unquantized(architecture: PreTrainedConfig) -> PreTrainedConfig:
    for part in _parts(architecture := copy.deepcopy(architecture)):
        vars(part).pop("quantization_config", None)
    return architecture


def _parts(architecture: PreTrainedConfig) -> tuple[PreTrainedConfig, ...]:
    return architecture, architecture.get_text_config()


@dataclass(frozen=True)
class SourceTensors:
    """What a pretrained model's files hold beyond the weights that train, for the exports to carry on."""

    files: dict[str, str]
    """The file of each tensor."""
    carried: list[str]
    """The language model's tensors for which transformers has no place, such as those of multi-token prediction."""
    rest: list[str]
    """The tensors of a wrapper that is not built, such as its vision tower."""
    wide: list[str]
    """The model's names for the weights that are in fp32, although most are not."""
    block: list[int]
    """The size of the blocks that share a scale, if the weights are in fp8."""

    @classmethod
    def of(cls, name: str, model: PreTrainedModel, quantization: dict[str, Any], *, is_unwrapped: bool) -> Self:
        """Sort the tensors that the files' headers list. `model` is built from the published config."""
        files, types, sizes = dict[str, str](), dict[str, str](), Counter[str]()
        for file in retry_loading(lambda: _weight_files(name), name):
            with _opened(file) as opened:
                for key in opened.keys():  # noqa: SIM118 - It is not a dict.
                    files[key], types[key] = file, opened.get_slice(key).get_dtype()
                    sizes[types[key]] += torch.Size(opened.get_slice(key).get_shape()).numel()
        rules = get_model_conversion_mapping(model, IN_A_WRAPPER if is_unwrapped else None)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        places, left, wide = model.state_dict(), [], set()
        is_mostly_narrow = 2 * sizes["F32"] < sizes.total()
        for key in files:
            weight = (
                _OF_QUANTIZATION.sub("", re.sub(r"(input|activation)_scale$", "weight", key)) if quantization else key
            )
            own = rename_source_key(weight, renamings, converters, model.base_model_prefix, places)[0]
            if own not in places and key not in places and not is_derived(key):
                left.append(key)
            elif is_mostly_narrow and types[key] == "F32" and weight == key:
                wide.add(own)
        block = quantization.get("weight_block_size") or []
        if odd := next((key for key in left if quantization and _OF_QUANTIZATION.search(key)), None):
            if not (block and all(key.endswith(_SCALES) for key in left if _OF_QUANTIZATION.search(key))):
                raise UserError(
                    f"model.pretrained has quantized tensors that transformers does not load, such as {odd}, and the "
                    "exports could not hold them. Name the model that it was made from."
                )
            left = [key for key in left if not key.endswith(_SCALES)]
        rest = {key for key in left if is_unwrapped and not re.search(r"mtp|language_model|text_model", key)}
        return cls(files, [key for key in left if key not in rest], sorted(rest), sorted(wide), block)

    def read(self, key: str) -> Tensor:
        """The tensor as it is stored, or in bf16 if it is quantized."""
        with _opened(self.files[key]) as opened:
            values = opened.get_tensor(key)
        if key + _SCALES not in self.files:
            return values
        scales = (
            self.read(key + _SCALES).float().repeat_interleave(self.block[0], -2).repeat_interleave(self.block[1], -1)
        )
        return (values.float() * scales[..., : values.shape[-2], : values.shape[-1]]).bfloat16()


def _opened(file: str) -> Any:
    """safetensors reports a failed read as a RuntimeError, which would otherwise end the job with a traceback."""
    return retry_loading(lambda: safe_open(file, "pt"), file)


def stored_keys(name: str) -> list[str]:
    """The names of a pretrained model's tensors. Weights that have an index are not downloaded for this."""
    if places := retry_loading(lambda: _weight_map(name), name):
        return list(places)
    return [key for file in retry_loading(lambda: _weight_files(name), name) for key in _opened(file).offset_keys()]


def _weight_map(name: str) -> dict[str, str]:
    """The path of each tensor's file, if the model has several."""
    if not (index := _file_of(name, "model.safetensors.index.json")):
        return {}
    places = json.loads(Path(index).read_bytes())["weight_map"]
    return {key: str(Path(index).with_name(shard)) for key, shard in places.items()}


def _weight_files(name: str) -> list[str]:
    return [single] if (single := _file_of(name, "model.safetensors")) else sorted({*_weight_map(name).values()})


def _file_of(name: str, file: str) -> str | None:
    return cached_file(name, file, revision=hub.model_commit(name), _raise_exceptions_for_missing_entries=False)


def load_pretrained(
    settings: ModelConfig,
    architecture: PreTrainedConfig,
    dtype: torch.dtype,
    attention: str | None,
    unread: Iterable[str],
    seed: int,
    may_lack: Callable[[str], bool] = lambda name: False,
) -> PreTrainedModel:
    """Load `model.pretrained`. The `unread` parameters stay on the meta device, and their bytes are not read."""
    name, devices = str(settings.pretrained), dict.fromkeys(unread, "meta")
    is_unwrapped = type(causal_part(architecture)) is not type(architecture)

    def load() -> tuple[PreTrainedModel, dict[str, Any]]:
        seed_everything(seed, "model")
        config = causal_part(architecture)
        if quantization := quantization_of(architecture):  # Or a GPU that has their type would train the codes.
            config.quantization_config = quantization
        return AutoModelForCausalLM.from_pretrained(
            name,
            revision=hub.model_commit(name),
            config=config,
            key_mapping=IN_A_WRAPPER if is_unwrapped else None,
            dtype=dtype,
            device_map={"": "cpu", **devices} if devices else None,
            attn_implementation=attention,
            trust_remote_code=settings.trust_remote_code,
            use_safetensors=True,
            use_kernels=False,  # Code from the hub would replace layers, and only where the hub can be reached.
            output_loading_info=True,
        )

    try:
        with compat.without_dispatch():
            model, report = retry_loading(load, name)
            # A missing weight is drawn, and one that is stored under two names is tied only if the two are equal.
            needed = {*report["missing_keys"], *_untied(model)} & devices.keys()
            if needed:
                devices = {key: "meta" for key in devices if key not in needed}
                model, report = retry_loading(load, name)
    except (OSError, SafetensorError) as error:
        mistake = UserError(f"model.pretrained: cannot load safetensors weights: {first_line(error)}")
        raise io_failure(error) or mistake from None
    # transformers forgets a tie if the files hold different values for its two weights.
    if apart := sorted(model.get_expanded_tied_weights_keys(all_submodels=True).keys() - model.all_tied_weights_keys):
        raise UserError(
            f"model.pretrained: the config ties {apart[0]} to another weight, but the files hold different values for "
            "the two. Set model.overrides.tie_word_embeddings=false."
        )
    missing = sorted(report["missing_keys"])
    if settings.overrides and not settings.lora:
        missing = [name for name in missing if not (may_lack(name) and _starts_as_embedding(model, name))]
    if missing:
        lacking = [key for key in missing if not may_lack(key)] or missing
        problem = f"model.pretrained lacks {len(lacking)} of the model's weights, such as {lacking[0]}"
        if not may_lack(lacking[0]):
            advice = "Save its language model on its own with save_pretrained" if is_unwrapped else "Complete its files"
            raise UserError(f"{problem}. {advice}, or use model.config for fresh weights.")
        if settings.lora:
            raise UserError(f"{problem}, and model.lora would leave them random. Set it to null.")
        log.info("%s. Those that model.overrides adds start at random.", problem)
    return model


def _starts_as_embedding(model: Any, name: str) -> bool:
    """Whether the weight is a head that an override has untied. It is then given the embedding's values."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if head is None or head.weight is not model.get_parameter_or_buffer(name):
        return False
    if not (head.weight.is_meta or embedding.weight.is_meta):
        head.weight.data.copy_(embedding.weight.data)
    return True


def _untied(model: PreTrainedModel) -> list[str]:
    pairs, tensor = model.all_tied_weights_keys.items(), model.get_parameter_or_buffer
    return [name for pair in pairs if tensor(pair[0]) is not tensor(pair[1]) for name in pair]


def generation_config_of(model: PreTrainedModel, name: str) -> GenerationConfig:
    """A pretrained model's generation config. transformers makes up a default if it fails to read the file."""
    found = model.generation_config
    if getattr(found, "_from_model_config", False):
        with suppress(OSError):  # There is no such file.
            found = retry_loading(lambda: GenerationConfig.from_pretrained(name, revision=hub.model_commit(name)), name)
    return GenerationConfig.from_dict(found.to_dict())


COVARIANCE_SHARE = 1e-5
"""The share of the trained rows' covariance that new rows get. With transformers' 1e-9 they coincide in bf16."""
_ROWS_AT_ONCE = 256


def trained_rows(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, config: Config, *, given: bool
) -> tuple[int, int]:
    """How many rows stand for tokens that the model knows, and how many of those tokens `tokenizer` has moved."""
    rows, vocabulary = model.config.get_text_config().vocab_size, tokenizer.get_vocab()
    # Only at the end: a tokenizer that has sentinels of its own may keep them anywhere.
    added, known = {vocabulary.get(token) for token in added_tokens(config)}, vocabulary_size(tokenizer)
    while known - 1 in added:
        known -= 1
    own = _own_tokenizer(model.name_or_path, config.model.trust_remote_code)
    if own is None:
        return min(rows, known), 0
    # A model that is passed in may have been resized and trained since it was loaded.
    return min(rows, max(vocabulary_size(own), known if given else 0)), moved_tokens(own, tokenizer)


def moved_tokens(old: PreTrainedTokenizerBase, new: PreTrainedTokenizerBase) -> int:
    """How many tokens of the `old` tokenizer the `new` one lacks, or gives other ids."""
    vocabulary = new.get_vocab()
    return sum(vocabulary.get(token) != index for token, index in old.get_vocab().items())


def _own_tokenizer(name: str, trust_remote_code: bool) -> PreTrainedTokenizerBase | None:
    try:
        own = load_tokenizer(name, trust_remote_code) if name else None
    except (OSError, ValueError, TypeError, ImportError) as error:
        log.info("%s has no tokenizer to say which of its rows are trained: %s", name, first_line(error))
        return None
    return None if own is None or is_placeholder(own, name) else own


def resize(model: PreTrainedModel, rows: int) -> None:
    """Give the embedding and the head `rows` rows, of which the caller fills the new ones."""
    with compat.without_initialisation(model):
        model.resize_token_embeddings(rows, mean_resizing=False)


@torch.no_grad()
def grow_vocabulary(model: PreTrainedModel, trained: int, rows: int, seed: int) -> None:
    """Resize to `rows`, and draw the rows from `trained` on around the mean of those before."""
    if rows != model.config.get_text_config().vocab_size:
        resize(model, rows)
    parameters = dict.fromkeys(each for table in token_tables(model) for each in table.parameters(recurse=False))
    for index, parameter in enumerate(parameters):
        _forget_old_shape(parameter)
        if parameter.is_meta:  # Another rank has it.
            continue
        old = parameter[:trained].float().cpu()
        mean, generator = old.mean(0), torch.Generator().manual_seed(derive_seed(seed, "new rows", index))
        spread = (old - mean).mul_((COVARIANCE_SHARE / trained) ** 0.5)
        for new in parameter[trained:].split(_ROWS_AT_ONCE):
            # A random combination of the centred rows has their covariance, with no matrix to factorise.
            new.copy_(mean + torch.randn(len(new), trained, generator=generator) @ spread)


def _forget_old_shape(parameter: torch.Tensor) -> None:
    """Reset the shape that autograd expects while a user holds an earlier output. A change of type does that."""
    values = parameter.data
    parameter.data = values.new_empty(0, dtype=torch.complex64)
    parameter.data = values
