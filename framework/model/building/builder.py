"""A run's model before it has weights: enough to check, size and describe it, and then to build it."""

import inspect
import json
import logging
import re
import sys
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torchinfo
import xxhash
from accelerate import init_empty_weights
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.utils import is_flash_attn_2_available

from framework import user_code
from framework.config import Config
from framework.config.schema import ModelConfig
from framework.data.encoder import HFTokenizer
from framework.distributed.world import load_in_turns
from framework.model.building import architecture
from framework.model.building.initialisation import spread_hashed_tokens
from framework.model.building.lora import adapter_settings, add_adapters, base_fingerprint
from framework.model.building.mtp import add_if_trained, give_weights
from framework.model.building.mup import WidthScaling
from framework.model.building.placement import Placement, WeightSource, drawn, taken_from
from framework.model.building.pretrained import (
    SourceTensors,
    generation_config_of,
    grow_vocabulary,
    load_pretrained,
    quantization_of,
    resize,
    trained_rows,
    unquantized,
)
from framework.model.building.stages import ModelStages
from framework.model.mtp import PREFIX, add_mtp, mtp_of
from framework.model.routers import keep_biases_as_buffers, routers_of
from framework.model.structure import (
    attention_of,
    block_of,
    context_of,
    meta_copy,
    parameter_names,
    parameter_roles,
    persistent_buffers,
    shape_of,
    unused_parameters,
)
from framework.model.tokenizer import vocabulary_size
from framework.optim.build import matching, parameter_groups
from framework.system import limits
from framework.system.errors import UserError, first_line
from framework.system.logs import counted
from framework.system.redaction import without_secrets
from framework.system.retry import io_failure
from framework.system.seeds import seed_everything

log = logging.getLogger(__name__)


# Keys of a transformers config that say nothing of what the model computes.
INCIDENTAL_KEYS = {"_name_or_path", "architectures", "auto_map", "dtype", "transformers_version", "use_cache"}
_FLASH = "flash_attention_2"


class ModelBuilder:
    """Describes a run's model, and builds it. `meta_model` is that model, with its parameters on the meta device."""

    def __init__(
        self,
        config: Config,
        tokenizer: "HFTokenizer | None",
        given: nn.Module | None = None,
        contexts: Sequence[int] = (),
        saved: Collection[str] | None = None,
    ) -> None:
        """`contexts` are those that the model is trained at, if they are not the config's.

        `saved` are the keys of the checkpoint that the model will load, if there is one.
        """
        self._config, self._tokenizer = config, tokenizer
        self._tokens = vocabulary_size(tokenizer)
        if given is None and config.model.factory:
            rows = {"vocab_size": architecture.padded(self._tokens, config.model)} if self._tokens else {}
            given = call_factory(config.model, config.run.seed, contexts or config.contexts, **rows)
        self._given = getattr(given, "_orig_mod", given)  # A compiled model prefixes every name.
        if self._given is not given:
            log.info("The model's own torch.compile is undone. model.compile decides whether it is compiled.")
        self.new_rows: range | None = None
        self.moved_tokens = 0
        """How many of a trained model's own tokens the run's tokenizer lacks, or gives other ids."""
        self._frozen: list[str] = []
        self.meta_model: Any = self._empty() if self._given is None else meta_copy(self._given)
        if isinstance(self.meta_model, PreTrainedModel):
            self._fit_meta_model()
        else:
            self._check_own_module()
        if not mtp_of(self.meta_model):  # A user's model has the layers if an earlier Trainer has added them.
            add_if_trained(self.meta_model, config, saved, is_given=self._given is not None)
        self._frozen += _named_by(config.model.freeze, "model.freeze", self.meta_model)
        _freeze(self.meta_model, self._frozen)
        self.zeroed = _named_by(config.model.zero_init, "model.zero_init", self.meta_model)
        """The weights of `model.zero_init`. `build` leaves them as drawn, since zeros would pass every probe."""
        if stuck := next((name for name in self.zeroed if not self.meta_model.get_parameter(name).requires_grad), ""):
            raise UserError(f"model.zero_init matches {stuck}, which is frozen and would stay zero")
        self._scaling = self._width_scaling()
        self.stages = ModelStages(self.meta_model, config.train.stages)

    @property
    def vocabulary(self) -> int:
        """How many ids the model takes."""
        embeddings = (len(module.weight) for module in self.meta_model.modules() if isinstance(module, nn.Embedding))
        stated = isinstance(self.meta_model, PreTrainedModel) and self.meta_model.config.get_text_config().vocab_size
        return stated or self._tokens or next(embeddings)

    @property
    def tokens(self) -> int:
        """How many of the model's ids stand for a token."""
        return self._tokens or self.vocabulary

    def _width_scaling(self) -> WidthScaling | None:
        if not (base_width := self._config.model.base_width):
            return None
        if self._given is not None:
            raise UserError("model.base_width needs a model that model.config or model.pretrained names, not your own")

        def twin(described: PreTrainedConfig) -> PreTrainedModel:
            model = self._on_meta(described)
            if mtp_of(self.meta_model):
                add_mtp(model)
            return model

        return WidthScaling(self._architecture, base_width, twin, self._frozen)

    def parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        """The optimizer's groups, of the meta model or of the one that `build` returned."""
        names, scaling = parameter_names(model), self._scaling

        def width_ratio(parameter: nn.Parameter, orthogonalized: bool) -> float:
            return scaling.lr_ratio(names[parameter][0], shape_of(parameter), orthogonalized) if scaling else 1.0

        return parameter_groups(parameter_roles(model), names, self._config.optimizer, width_ratio)

    def check_context(self, seq_len: int) -> None:
        context = context_of(self.meta_model)
        if context and seq_len > context:
            raise UserError(
                f"data.seq_len is {seq_len}, but the model's context is {context}. Lower data.seq_len, "
                "or give a fresh model more max_position_embeddings."
            )

    def _check_own_module(self) -> None:
        settings = self._config.model
        if settings.lora or settings.attention != "auto":
            raise UserError("model.lora and model.attention need a transformers model, not your own module")
        sizes = {size for parameter in self.meta_model.parameters() for size in parameter.shape}
        if sizes and max(sizes) < self._tokens:
            raise UserError(
                f"The tokenizer has {self._tokens:,} tokens, but your module has rows for at most {max(sizes):,}, and "
                "only a transformers model can be resized. Build it larger: a factory gets vocab_size if it takes one."
            )
        if sizes and not any(size >= self._tokens and size % settings.pad_vocab_to == 0 for size in sizes):
            raise UserError(
                f"model.pad_vocab_to is {settings.pad_vocab_to}, but your module's rows are no multiple of that. "
                "Set it to 1, or build the module with the vocab_size that a factory gets."
            )

    def _empty(self) -> PreTrainedModel:
        settings = self._config.model
        self._architecture = architecture.read_architecture(settings)
        architecture.check_heads(self._architecture, settings)
        if not settings.pretrained:
            rows = architecture.rows_needed(self._architecture, settings, self._tokens)
            architecture.set_rows(self._architecture, rows, self._tokens)
        else:
            quantization_of(self._architecture)
        has_own_ids = settings.pretrained and not (self._config.tokenizer.pretrained or self._config.tokenizer.train)
        if self._tokenizer is not None and not has_own_ids:
            architecture.adopt_special_ids(self._architecture, self._tokenizer, settings)
        model = self._on_meta(self._architecture)
        if (size := sum(parameter.numel() for parameter in model.parameters())) > limits.PARAMETERS:
            raise UserError(f"model: it has {size:.1e} parameters, which is past the limit of {limits.PARAMETERS:.0e}")
        if type(model.config) is not type(self._architecture):
            full = self._architecture
            if settings.lora and type(architecture.causal_part(full)) is not type(full):
                raise UserError(
                    f"model.lora: an adapter of {full.model_type}'s language model would not load on the whole. Save "
                    "that part on its own, as a run without model.lora does, and name it in model.pretrained."
                )
            parts = [name for name in full.sub_configs if getattr(full, name) not in (full.get_text_config(), None)]
            log.info(f"Only the language model trains, as {type(model).__name__}, without {', '.join(parts)}")
        if settings.pretrained and settings.overrides:
            self._check_shapes_are_kept(model)
        return model

    @cached_property
    def _published(self) -> PreTrainedModel:
        """The pretrained model as its own config describes it, without weights."""
        return self._on_meta(architecture.read_architecture(self._config.model.model_copy(update={"overrides": {}})))

    def source_tensors(self) -> SourceTensors | None:
        """What a pretrained model's files hold beside its weights. `build` must have downloaded them."""
        if not (name := self._config.model.pretrained) or self._given is not None:
            return None
        is_unwrapped = type(architecture.causal_part(self._architecture)) is not type(self._architecture)
        is_altered = self._config.model.overrides or self._config.model.lora or mtp_of(self.meta_model)
        model = self._published if is_altered else self.meta_model
        return SourceTensors.of(name, model, quantization_of(self._architecture), is_unwrapped=is_unwrapped)

    def _check_shapes_are_kept(self, model: PreTrainedModel) -> None:
        shapes = {name: parameter.shape for name, parameter in self._published.named_parameters()}
        if cut := sorted(shapes.keys() - dict(model.named_parameters())):
            log.info(f"model.overrides leaves out {counted(len(cut), 'pretrained weight')}, such as {cut[0]}")
        for name, parameter in model.named_parameters():
            if shapes.get(name, parameter.shape) != parameter.shape:
                raise UserError(
                    f"model.overrides makes {name} {list(parameter.shape)}, but the pretrained one is "
                    f"{list(shapes[name])}. Leave the sizes alone, or use model.config for fresh weights."
                )

    def _on_meta(self, described: PreTrainedConfig, attention: str | None = None) -> PreTrainedModel:
        seed_everything(self._config.run.seed, "buffers")
        try:
            with init_empty_weights(include_buffers=False):
                model = AutoModelForCausalLM.from_config(
                    architecture.causal_part(unquantized(described)),
                    dtype=torch.float32,
                    attn_implementation=attention,
                    trust_remote_code=self._config.model.trust_remote_code,
                )
        except ValueError as error:
            raise UserError(f"model: cannot build a causal language model: {first_line(error)}") from None
        except (RuntimeError, MemoryError, OverflowError) as error:  # A buffer or a weight is beyond any machine.
            raise io_failure(error) or UserError(f"model: cannot lay out this config: {first_line(error)}") from None
        model.tie_weights()
        return model

    def _fit_meta_model(self) -> None:
        """Give the meta model the rows and adapters that `build` gives the model."""
        model, settings = self.meta_model, self._config.model
        if hasattr(model, "peft_config"):
            raise UserError("Your model has adapters already. Pass it as it was loaded, and set model.lora.")
        if self._tokenizer is not None and (settings.pretrained or self._given is not None):
            present = model.config.get_text_config().vocab_size
            rows = architecture.padded(max(present, self._tokens), settings)
            trained, self.moved_tokens = trained_rows(
                model, self._tokenizer, self._config, given=self._given is not None
            )
            if rows > present or self._tokens > trained:
                self.new_rows = range(trained, rows)
                resize(model, rows)
                if settings.lora:  # peft resizes a base model to this, and so an exported adapter must have as many.
                    model.config.adapter_vocab_size = max(present, self._tokens)
        if settings.lora:
            add_adapters(model, settings.lora, train_embeddings=bool(self.new_rows))
        elif unused := [name for name in unused_parameters(model) if not (mtp_of(model) and name.startswith(PREFIX))]:
            what = f"{counted(len(unused), 'weight')} that text does not reach, such as {unused[0]}"
            log.info("The model has %s. They are frozen, and stay as they are.", what)
            self._frozen = unused

    def choose_attention(self, device: str, dtype: torch.dtype) -> str | None:
        """The implementation for a forward pass in `dtype` on this type of device. None leaves it to transformers."""
        if (wanted := self._config.model.attention) != "auto":
            return wanted
        # SDPA has the GPU's fastest kernel, and variable-length attention. Flash attention serves models without it.
        model = self.meta_model
        if device != "cuda" or dtype == torch.float32 or self._given is not None or attention_of(model) != "eager":
            return None
        fits = model._supports_flash_attn and _FLASH in (
            getattr(model, "_compatible_flash_implementations", None) or [_FLASH]
        )
        return _FLASH if fits and is_flash_attn_2_available() and torch.cuda.get_device_capability() >= (8, 0) else None

    def build(self, placement: Placement, attention: str | None = None, will_be_overwritten: bool = False) -> nn.Module:
        """The model with its first weights, or with placeholders if a checkpoint will overwrite them all.

        This is a collective call.
        """
        settings, seed = self._config.model, self._config.run.seed
        is_blank = will_be_overwritten and not settings.lora
        seed_everything(seed, "model")
        try:
            if self._given is not None:
                model: Any = self._given
                model.zero_grad()  # Those of the user's own trial would count towards the first step.
                if attention:
                    model.set_attn_implementation(attention)
            elif settings.pretrained:
                model = self._pretrained(placement, attention, is_blank)
            else:
                model = self._on_meta(self._architecture, attention)
        except ImportError as error:
            raise UserError(f"model: {first_line(error)}") from None
        if rows := self.new_rows:
            grow_vocabulary(model, rows.start, rows.stop, seed)
            log.info("The embedding keeps its first %d rows, and is drawn anew up to %d", rows.start, rows.stop)
        if settings.lora:
            seed_everything(seed, "adapters")
            add_adapters(model, settings.lora, train_embeddings=bool(self.new_rows))
        if mtp_of(self.meta_model) and not mtp_of(model):
            add_mtp(model)
            if self._given is not None or (settings.pretrained and not is_blank):
                unread = self._unread(placement, is_blank) if self._given is None else ()
                placement.world.run_on_all(
                    lambda: give_weights(model, self.source_tensors(), unread, placement.dtype, seed)
                )
        _freeze(model, self._frozen)
        keep_biases_as_buffers(model)
        if self._given is not None:
            model = placement.adopt(model)
        elif is_blank:
            model = placement.place(model, None)
        else:
            model = placement.place(model, taken_from(model) if settings.pretrained else self._fresh(model))
        if self._scaling:
            log.info("The model is %.4g times model.base_width, and its learning rates follow", self._scaling.ratio)
        return model

    def _fresh(self, model: PreTrainedModel) -> WeightSource:
        spread_hashed_tokens(model)
        source = drawn(model, self._config.run.seed)
        return self._scaling.rescaled(source) if self._scaling else source

    def _unread(self, placement: Placement, is_blank: bool) -> list[str]:
        """The pretrained parameters that this rank need not read. A router's bias becomes a buffer, which all do."""
        owners, biases = placement.owners(self.meta_model), {router.bias for router in routers_of(self.meta_model)}
        return [
            name.replace(".base_layer.", ".")
            for name, _ in self.meta_model.named_parameters(remove_duplicate=False)
            if name not in biases and (is_blank or owners.get(block_of(name, owners) or "") != placement.world.rank)
        ]

    def _pretrained(self, placement: Placement, attention: str | None, is_blank: bool) -> PreTrainedModel:
        """The pretrained model, with the weights of only those parts that this rank owns."""
        settings, world, seed = self._config.model, placement.world, self._config.run.seed
        unread = [name for name in self._unread(placement, is_blank) if not name.startswith(PREFIX)]

        def may_lack(name: str) -> bool:
            """Whether a checkpoint will give this weight, or the config has added it."""
            if is_blank or not settings.overrides:
                return is_blank
            return name not in dict(self._published.named_parameters()) | persistent_buffers(self._published)

        def load() -> PreTrainedModel:
            model = load_pretrained(settings, self._architecture, placement.dtype, attention, unread, seed, may_lack)
            if model.can_generate() and not (self._config.tokenizer.pretrained or self._config.tokenizer.train):
                self.meta_model.generation_config = generation_config_of(model, str(settings.pretrained))
            return model

        return load_in_turns(world, load)

    def identity(self) -> dict[str, Any]:
        """What must not change at a resume, in a form whose differences can be named."""
        shapes = [(name, list(p.shape), p.requires_grad) for name, p in self.meta_model.named_parameters()]
        shapes += [(name, list(buffer.shape), False) for name, buffer in persistent_buffers(self.meta_model).items()]
        described = self.meta_model.config.to_dict() if isinstance(self.meta_model, PreTrainedModel) else {}
        settings, lora = self._config.model, self._config.model.lora
        identity = {
            **{key: value for key, value in described.items() if key not in INCIDENTAL_KEYS},
            "lora": lora and lora.model_dump(exclude={"merge"}),
            "parameter shapes": xxhash.xxh3_64_hexdigest(json.dumps(shapes).encode()),
        }
        if lora:
            identity["base weights"] = base_fingerprint(adapter_settings(self.meta_model).base_model_name_or_path)
        elif self._given is None and (name := settings.pretrained):  # A download of a hub model is no other model.
            identity["first weights" if Path(name).is_dir() else "hub id"] = base_fingerprint(name)
        if settings.factory:
            identity["factory"] = {"name": settings.factory.rpartition(":")[2]} | without_secrets(settings.factory_args)
        return json.loads(json.dumps(identity, default=str))

    def summary(self) -> str:
        """A table of the layers. It is read from the meta model, whose shapes no partitioning has emptied."""
        table = torchinfo.summary(self.meta_model, depth=2, verbose=0, device="meta", row_settings=["var_names"])
        parameters = list(self.meta_model.parameters())
        trainable = sum(p.numel() for p in parameters if p.requires_grad)
        # torchinfo's totals count tied weights twice.
        rows = str(table).rpartition("\nTotal params")[0]
        return f"{rows}\n{sum(p.numel() for p in parameters):,} parameters, of which {trainable:,} train"


def _named_by(globs: Sequence[str], key: str, model: nn.Module) -> list[str]:
    names = parameter_names(model)
    return [names[each][0] for index, glob in enumerate(globs) for each in matching(glob, names, f"{key}.{index}")]


def _freeze(model: nn.Module, names: list[str]) -> None:
    for name in names:
        model.get_parameter(name).requires_grad_(False)


_CONFIG = re.compile(r"(?i)(config|cfg|conf|args|params|settings)$")


def call_factory(config: ModelConfig, seed: int, contexts: Sequence[int], **offered: int) -> nn.Module:
    """Call the factory with its own arguments, and with `seq_len` and those of `offered` if it has such parameters.

    A transformers model is built for the first context, since stages can grow it. Any other is built for the longest.
    """
    factory = user_code.find(str(config.factory), "model.factory")
    if isinstance(factory, nn.Module):
        raise UserError(
            f"model.factory: '{config.factory}' is not a function or a class. Name one that builds the module."
        )
    for seq_len in dict.fromkeys([contexts[0], max(contexts)]):
        try:
            make = user_code.bind(
                factory, "model.factory_args", config.factory_args, offered=offered | {"seq_len": seq_len}
            )
            seed_everything(seed, "factory")
            module = make()
        except (UserError, AttributeError, TypeError) as error:
            if advice := _builder_advice(factory, config):
                raise UserError(f"model.factory: {first_line(error).rstrip('.')}. {advice}") from None
            raise
        if isinstance(module, PreTrainedModel) or make.keywords.get("seq_len") != seq_len:
            break
    if not isinstance(module, nn.Module):
        raise UserError(f"model.factory: {config.factory} returned {type(module).__name__}, not a torch module")
    return module


def _builder_advice(factory: Any, config: ModelConfig) -> str | None:
    """The function to write for a class that takes one config object, as nanoGPT's does. YAML cannot make one."""
    parameters = inspect.signature(factory).parameters.values()
    required = [each for each in parameters if each.default is each.empty and each.kind == each.POSITIONAL_OR_KEYWORD]
    if not (inspect.isclass(factory) and len(required) == 1):
        return None
    name, stated = factory.__name__, getattr(required[0].annotation, "__name__", str(required[0].annotation))
    if not (_CONFIG.search(required[0].name) or _CONFIG.search(stated)):
        return None
    classes = [key for key, each in vars(sys.modules[factory.__module__]).items() if inspect.isclass(each)]
    kinds = (kind for kind in (stated, f"{name}Config", *classes) if kind in classes and _CONFIG.search(kind))
    where = str(config.factory).rpartition(":")[0]
    return (
        f"{name} takes a config object, so add a function that makes one to {where}:\n\n"
        "  def build(vocab_size, seq_len, **settings):\n"
        f"      config = {next(kinds, 'YourConfig')}(vocab_size=vocab_size, block_size=seq_len, **settings)\n"
        f"      return {name}(config)\n\n"
        f"Use your config's own name for block_size. Then set model.factory={where}:build, with the other settings in "
        "model.factory_args."
    )
