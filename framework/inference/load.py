"""A trained model in this one process, ready to be called."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from framework.checkpoint.reader import restore_weights
from framework.config import Config
from framework.distributed.environment import Launch
from framework.distributed.world import World
from framework.engine.config import choose_precision
from framework.engine.hardware import DTYPES, Hardware, fast_matmuls
from framework.export.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from framework.inference.model_source import ModelSource
from framework.model.building.architecture import has_tokenizer
from framework.model.building.builder import ModelBuilder
from framework.model.building.lora import adapter_key
from framework.model.building.placement import Placement
from framework.model.facts import ModelFacts, ProbeInputs
from framework.model.loss.model_call import ModelCall
from framework.model.loss.model_with_loss import ModelWithLoss
from framework.model.probes import find_cross_entropy, install_kernels, probe
from framework.model.structure import context_of
from framework.model.tokenizer import build_tokenizer
from framework.plan import Plan
from framework.system.errors import UserError
from framework.system.run_folder import read_optional_json


@dataclass(frozen=True)
class LoadedModel:
    module: ModelWithLoss
    tokenizer: Any
    facts: ModelFacts
    world: World
    window: int
    """The length of the rows that it is given."""

    @property
    def call(self) -> ModelCall:
        return self.module.loss_config.call


def tokenizer_of(source: ModelSource, *, required: bool = True) -> Any:
    """None if the run had none, and none is `required`."""
    config = source.config
    if source.checkpoint and not config.tokenizer.pretrained and not has_tokenizer(Path(source.files)):
        if required:
            raise UserError("The run had no tokenizer. Name the one that made its ids: tokenizer.pretrained=NAME")
        return None
    try:
        return build_tokenizer(config if config.tokenizer.pretrained else _with_model(config, pretrained=source.files))
    except UserError as error:
        if config.tokenizer.pretrained or Path(source.files).exists():
            raise
        raise UserError(f"There is no folder {source.files}, so it was taken for a hub id. {error}") from None


def builder_of(source: ModelSource, tokenizer: Any) -> ModelBuilder:
    """The config's last stage is the one that the weights come from."""
    builder = _first_stage_builder(source, tokenizer)
    builder.stages.apply(builder.meta_model, -1)
    return builder


def _first_stage_builder(source: ModelSource, tokenizer: Any) -> ModelBuilder:
    config, folder = source.config, Path(source.files)
    if (folder / ADAPTER_CONFIG).exists() or (config.model.factory and source.checkpoint):
        trained_at = source.checkpoint.config.contexts if source.checkpoint else []
        return ModelBuilder(config, tokenizer, contexts=trained_at if len(trained_at) > 1 else ())
    if source.overridden & {"model.pretrained", "model.factory"}:
        raise UserError("Here model.pretrained names an adapter's base, and model.factory builds a checkpoint's module")
    if not source.checkpoint:
        return ModelBuilder(_with_model(config, pretrained=source.files), tokenizer)
    if not (folder / "config.json").exists():
        raise UserError(
            "The run trained a module that was passed in Python. Say how to build it: model.factory=file.py:function"
        )
    return ModelBuilder(_with_model(config, config=source.files, pad_vocab_to=1), None)


def _refuse_another_class(source: ModelSource, builder: ModelBuilder) -> None:
    """A subclass that was passed in Python may compute something else than the class of its family."""
    described = read_optional_json(Path(source.files, "config.json")) if source.checkpoint else {}
    built = type(builder.meta_model).__name__
    if (trained := described.get("architectures", [built])[0]) != built and not source.config.model.factory:
        raise UserError(
            f"The run trained a {trained}, which was passed in Python. Say how to build it with model.factory, or name "
            f"an export to load that as a {built}."
        )


@contextmanager
def load(source: ModelSource, tokenizer: Any, builder: ModelBuilder) -> Iterator[LoadedModel]:
    """Within this, the model runs without gradients. Its precision is chosen anew, and is not that of its run."""
    _refuse_another_class(source, builder)
    config, world = source.config, World.join(Launch())
    dtype = DTYPES[precision := choose_precision(config.train.precision, Hardware.of_job(world))]
    attention = builder.choose_attention(world.device.type, dtype)
    model = builder.build(Placement(dtype), attention, will_be_overwritten=source.checkpoint is not None)
    autocast = torch.autocast(world.device.type, dtype, enabled=dtype != torch.float32)
    with torch.no_grad(), autocast, fast_matmuls(world.device):
        if source.checkpoint:
            restore_weights(model, source.checkpoint)
        elif (Path(source.files) / ADAPTER_CONFIG).exists():
            model = _adapted(model, Path(source.files))
        builder.stages.apply(model.to(world.device).eval(), -1)
        window = window_of(source, model)
        inputs = ProbeInputs(builder.tokens, window, world.device, dtype)
        with closing(ModelWithLoss(model)) as module:
            facts = probe(module, loss := find_cross_entropy(module, inputs), inputs)
            settings = config.model.model_copy(update={"chunked_loss": "auto"})
            install_kernels(module, loss, facts, inputs, settings, Plan(world.device.type, precision=precision))
            yield LoadedModel(module, tokenizer, facts, world, window)


def window_of(source: ModelSource, model: nn.Module) -> int:
    """`data.seq_len`. Its default gives way to a shorter context."""
    seq_len = source.config.data.seq_len
    return seq_len if "data.seq_len" in source.overridden else min(seq_len, context_of(model) or seq_len)


def _with_model(config: Config, /, **keys: Any) -> Config:
    return config.model_copy(update={"model": config.model.model_copy(update=keys)})


def _adapted(base: Any, folder: Path) -> nn.Module:
    import peft

    file = folder / ADAPTER_WEIGHTS
    if not file.exists():
        raise UserError(f"{folder} has no {file.name}. Pickled weights are not loaded.")
    embedding = next(name for name, p in base.named_parameters() if p is base.get_input_embeddings().weight)
    with safe_open(file, "pt") as saved:
        if adapter_key(embedding) in saved.keys():  # noqa: SIM118 - It is not a dict.
            base.resize_token_embeddings(saved.get_slice(adapter_key(embedding)).get_shape()[0], mean_resizing=False)
    return peft.PeftModel.from_pretrained(base, folder).get_base_model()
