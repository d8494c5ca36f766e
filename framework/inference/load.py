"""A trained model in this one process, ready to be called."""

import json
import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from framework.checkpoint.export import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from framework.checkpoint.legacy import warn_if_scrambled
from framework.checkpoint.manifest import Checkpoint
from framework.checkpoint.reader import CheckpointReader
from framework.config import Config
from framework.distributed.environment import Launch
from framework.distributed.world import World
from framework.engine.config import choose_precision
from framework.engine.devices import DTYPES
from framework.engine.hardware import Hardware
from framework.engine.matmuls import fast_matmuls
from framework.errors import UserError
from framework.inference.model_source import ModelSource
from framework.model.building.architecture import has_tokenizer
from framework.model.building.builder import ModelBuilder
from framework.model.building.lora import adapter_key
from framework.model.building.placement import Placement
from framework.model.loss.model_call import ModelCall
from framework.model.loss.model_with_loss import ModelWithLoss
from framework.model.probes.inputs import ProbeInputs
from framework.model.probes.loss import find_cross_entropy
from framework.model.structure import context_of, persistent_buffers
from framework.model.tokenizer import build_tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    module: ModelWithLoss
    tokenizer: Any
    trial: ProbeInputs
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
    builder = ModelBuilder(_with_model(config, config=source.files, pad_vocab_to=1), None)
    trained, built = json.loads((folder / "config.json").read_text())["architectures"][0], type(builder.meta_model)
    if trained != built.__name__:
        log.warning("The run's %s is built as %s. If they differ, give model.factory.", trained, built.__name__)
    return builder


@contextmanager
def load(source: ModelSource, tokenizer: Any, builder: ModelBuilder) -> Iterator[LoadedModel]:
    """Within this, the model runs without gradients. Its precision is chosen anew, and is not that of its run."""
    config, world = source.config, World.join(Launch())
    dtype = DTYPES[choose_precision(config.train.precision, Hardware.of_job(world))]
    attention = builder.choose_attention(world.device.type, dtype)
    model = builder.build(Placement(dtype), attention, will_be_overwritten=source.checkpoint is not None)
    autocast = torch.autocast(world.device.type, dtype, enabled=dtype != torch.float32)
    with torch.no_grad(), autocast, fast_matmuls(world.device):
        if source.checkpoint:
            _restore(model, source.checkpoint)
        elif (Path(source.files) / ADAPTER_CONFIG).exists():
            model = _adapted(model, Path(source.files))
        builder.stages.apply(model.to(world.device).eval(), -1)
        window = window_of(source, model)
        trial = ProbeInputs(builder.tokens, window, world.device, dtype)
        with closing(ModelWithLoss(model)) as module:
            module.configure(find_cross_entropy(module, trial, config.model))
            yield LoadedModel(module, tokenizer, trial, world, window)


def window_of(source: ModelSource, model: nn.Module) -> int:
    """`data.seq_len`. Its default gives way to a shorter context."""
    seq_len = source.config.data.seq_len
    return seq_len if "data.seq_len" in source.overridden else min(seq_len, context_of(model) or seq_len)


def _with_model(config: Config, /, **keys: Any) -> Config:
    return config.model_copy(update={"model": config.model.model_copy(update=keys)})


def _restore(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Under LoRA a checkpoint holds only what trains."""
    warn_if_scrambled(checkpoint)
    reader, tensors = CheckpointReader(checkpoint), dict(model.named_parameters()) | persistent_buffers(model)
    adapted = checkpoint.config.model.lora is not None
    wanted = {name: list(tensor.shape) for name, tensor in tensors.items() if tensor.requires_grad or not adapted}
    saved = {name: entry["shape"] for name, entry in reader.weights.items()}
    if name := next((name for name in wanted | saved if wanted.get(name) != saved.get(name)), None):
        raise UserError(
            f"{checkpoint.path} is of another model: {name} is {saved.get(name, 'missing')} there, "
            f"and {wanted.get(name, 'missing')} in the model that was built"
        )
    for name in saved:
        tensors[name].data = tensors[name].data.contiguous()
    reader.load_weights({name: tensors[name] for name in saved})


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
