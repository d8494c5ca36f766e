"""A trained model in this one process, ready to be called."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from framework.checkpoint.export import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from framework.checkpoint.legacy import warn_if_scrambled
from framework.checkpoint.manifest import Checkpoint
from framework.checkpoint.reading import Reader
from framework.cluster.environment import Launch
from framework.config import Config
from framework.engine import World
from framework.engine.devices import DTYPES
from framework.engine.layout import choose_precision
from framework.errors import UserError
from framework.model import probe
from framework.model.architecture import context_of, has_tokenizer
from framework.model.blueprint import Blueprint
from framework.model.lora import adapter_key
from framework.model.objective import Objective
from framework.model.placement import Placement
from framework.model.structure import persistent_buffers
from framework.model.tokenizer import build_tokenizer
from framework.tools.locating import Located

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    objective: Objective
    tokenizer: Any
    tokens: int
    """How many ids stand for something."""
    world: World
    window: int
    """The length of the rows that it is given."""


def tokenizer_of(located: Located) -> Any:
    """None if the run had none."""
    config = located.config
    if located.checkpoint and not config.tokenizer.pretrained and not has_tokenizer(Path(located.files)):
        return None
    try:
        return build_tokenizer(config if config.tokenizer.pretrained else _with_model(config, pretrained=located.files))
    except UserError as error:
        if config.tokenizer.pretrained or Path(located.files).exists():
            raise
        raise UserError(f"There is no folder {located.files}, so it was taken for a hub id. {error}") from None


def needed_tokenizer(located: Located) -> Any:
    if (tokenizer := tokenizer_of(located)) is None:
        raise UserError("The run had no tokenizer. Name the one that made its ids: tokenizer.pretrained=NAME")
    return tokenizer


def blueprint_of(located: Located, tokenizer: Any) -> Blueprint:
    config, folder = located.config, Path(located.files)
    if (folder / ADAPTER_CONFIG).exists() or (config.model.factory and located.checkpoint):
        return Blueprint(config, tokenizer)
    if located.overridden & {"model.pretrained", "model.factory"}:
        raise UserError("Here model.pretrained names an adapter's base, and model.factory builds a checkpoint's module")
    if not located.checkpoint:
        return Blueprint(_with_model(config, pretrained=located.files), tokenizer)
    if not (folder / "config.json").exists():
        raise UserError(
            "The run trained a module that was passed in Python. Say how to build it: model.factory=file.py:function"
        )
    blueprint = Blueprint(_with_model(config, config=located.files, pad_vocab_to=1), None)
    trained, built = json.loads((folder / "config.json").read_text())["architectures"][0], type(blueprint.skeleton)
    if trained != built.__name__:
        log.warning("The run's %s is built as %s. If they differ, give model.factory.", trained, built.__name__)
    return blueprint


@contextmanager
def load(located: Located, tokenizer: Any, blueprint: Blueprint) -> Iterator[Loaded]:
    """Within this, the model runs at its precision and without gradients."""
    config, world = located.config, World.join(Launch())
    dtype = DTYPES[choose_precision(config.train.precision, world.device)]
    half = dtype != torch.float32
    model = blueprint.build(Placement(dtype), flash=half and world.device.type == "cuda", will_be_overwritten=True)
    with torch.no_grad(), torch.autocast(world.device.type, dtype, enabled=half):
        if located.checkpoint:
            _restore(model, located.checkpoint)
        elif (Path(located.files) / ADAPTER_CONFIG).exists():
            model = _adapted(model, Path(located.files))
        model.to(world.device).eval()
        window = window_of(located, model)
        trial = probe.trial_batch(blueprint.tokens, probe.width_for(window), world.device)
        chunked = "auto" if hasattr(model, "get_output_embeddings") else False
        objective = probe.find_objective(model, trial, blueprint.tokens, chunked)  # type: ignore[arg-type]
        yield Loaded(objective.for_evaluation(), tokenizer, blueprint.tokens, world, window)


def window_of(located: Located, model: nn.Module) -> int:
    """`data.seq_len`. Its default gives way to a shorter context."""
    seq_len = located.config.data.seq_len
    return seq_len if "data.seq_len" in located.overridden else min(seq_len, context_of(model) or seq_len)


def _with_model(config: Config, /, **keys: Any) -> Config:
    return config.model_copy(update={"model": config.model.model_copy(update=keys)})


def _restore(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Under LoRA a checkpoint holds only what trains."""
    warn_if_scrambled(checkpoint)
    reader, tensors = Reader(checkpoint), dict(model.named_parameters()) | persistent_buffers(model)
    adapted = checkpoint.config.model.lora is not None
    wanted = {name: list(tensor.shape) for name, tensor in tensors.items() if tensor.requires_grad or not adapted}
    saved = {name: entry["shape"] for name, entry in reader.weights.items()}
    if name := next((name for name in wanted | saved if wanted.get(name) != saved.get(name)), None):
        raise UserError(
            f"{checkpoint.path} is of another model: {name} is {saved.get(name, 'missing')} there, "
            f"and {wanted.get(name, 'missing')} in the model that was built"
        )
    for name in saved:
        tensors[name].copy_(reader.weight(name))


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
