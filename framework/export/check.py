"""Finding out before the first step whether the run's exports, loaded by plain transformers or peft, will be its model.

The tokenizer and a miniature of the model go through the code that writes exports, and are loaded back.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.utils.logging import disable_progress_bar, enable_progress_bar, is_progress_bar_enabled

from framework.config import Config
from framework.export.description import make_portable, write_description
from framework.export.folder import ExportWeights, write_weights
from framework.model.building.builder import ModelBuilder
from framework.model.building.lora import add_adapters
from framework.model.building.overrides import quietly
from framework.model.building.pretrained import grow_vocabulary
from framework.model.miniature import VOCABULARY, draw_placeholders, miniature
from framework.model.structure import is_stock, persistent_buffers
from framework.model.tokenizer import trial_text
from framework.system.errors import UserError, first_line
from framework.system.retry import io_failure
from framework.system.seeds import restoring_generators

log = logging.getLogger(__name__)

_IDS = torch.arange(3, 15)[None]


def check_exports(config: Config, builder: ModelBuilder, tokenizer: Any) -> None:
    model = builder.meta_model
    with TemporaryDirectory() as scratch, _silently(), restoring_generators(torch.device("cpu")), torch.no_grad():
        fault = tokenizer is not None and _tokenizer_fault(Path(scratch, "tokenizer"), model, tokenizer, config)
        if not fault and isinstance(model, PreTrainedModel) and is_stock(model):
            fault = _model_fault(Path(scratch), builder, config)
    if fault:
        raise UserError(f"The run's exports would not be the model that trains: {fault}")


@contextmanager
def _silently() -> Iterator[None]:
    had_bars = is_progress_bar_enabled()
    disable_progress_bar()
    try:
        with quietly():
            yield
    finally:
        if had_bars:
            enable_progress_bar()


def _tokenizer_fault(folder: Path, meta_model: nn.Module, tokenizer: Any, config: Config) -> str | None:
    if not type(tokenizer).__module__.startswith("transformers."):  # Its own code loads it.
        return None
    tokenizer.save_pretrained(folder)
    if isinstance(meta_model, PreTrainedModel) and not meta_model.is_remote_code():
        meta_model.config.save_pretrained(folder)
    make_portable(folder, "float32")
    text = f"{trial_text(tokenizer)} {'a'.join(tokenizer.get_added_vocab())} a"
    loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if loaded.encode(text, verbose=False) != tokenizer.encode(text, verbose=False) or len(loaded) != len(tokenizer):
        return (
            f"transformers would load the tokenizer as a {type(loaded).__name__}, which gives other ids. Name its "
            "tokenizer.json in tokenizer.pretrained."
        )
    return None


def _model_fault(scratch: Path, builder: ModelBuilder, config: Config) -> str | None:
    """What goes wrong in exporting and loading a miniature. A family that does not run at that size is not checked."""
    lora, family = config.model.lora, type(builder.meta_model).__name__
    for narrow in (True, False):
        try:
            model: Any = miniature(builder.meta_model, None, seq_len=16, tensor=1, narrow=narrow, seed=0, loadable=True)
            model(input_ids=_IDS, use_cache=False)
            break
        except Exception as error:  # noqa: BLE001 - A family's sizes may depend on each other in any way.
            reason = first_line(error)
    else:
        log.info("The exports are not tried out, since a small %s cannot be built (%s)", family, reason)
        return None
    try:
        if lora:
            model.save_pretrained(base := scratch / "base")
            model.name_or_path = str(base)
        if builder.new_rows:
            grow_vocabulary(model, VOCABULARY, VOCABULARY + 8, 0)
        if lora:
            add_adapters(model, lora, train_embeddings=bool(builder.new_rows), is_whole=False)
            draw_placeholders(model, trained_only=True)
        expected = model.eval()(input_ids=_IDS, use_cache=False).logits
        found = _reloaded(scratch, model, config).eval()(input_ids=_IDS, use_cache=False).logits
    except UserError:
        return None  # The targets name only layers that the miniature lacks.
    except Exception as error:
        if io_failure(error):
            raise
        return f"a small {family} fails to be exported and loaded ({type(error).__name__}: {first_line(error)})."
    if found.shape != expected.shape or not torch.dist(found, expected) <= 1e-3 * expected.norm():
        return f"a small {family} gives other logits once it is exported and loaded."
    return None


def _reloaded(scratch: Path, model: Any, config: Config) -> nn.Module:
    lora, folder, trust = config.model.lora, scratch / "export", config.model.trust_remote_code
    saved = {name: each for name, each in model.named_parameters() if each.requires_grad or not lora}
    folder.mkdir()
    write_description(folder, model, None)
    weights = ExportWeights(
        [_InMemory(saved | ({} if lora else persistent_buffers(model)))], torch.float32, model, folder
    )
    write_weights(folder, weights, merge=bool(lora and lora.merge), trust_remote_code=trust)
    if not lora or lora.merge:
        return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=trust)
    import peft

    base = AutoModelForCausalLM.from_pretrained(model.name_or_path, trust_remote_code=trust)
    if (rows := model.config.get_text_config().vocab_size) != VOCABULARY:
        base.resize_token_embeddings(rows, mean_resizing=False)
    return peft.PeftModel.from_pretrained(base, folder, torch_device="cpu")


class _InMemory:
    """Tensors in memory, with the methods of a checkpoint's reader that an export calls."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.weights = {name: {"shape": list(tensor.shape)} for name, tensor in tensors.items()}
        self.weight = tensors.__getitem__

    def dtype_of(self, name: str) -> torch.dtype:
        return self.weight(name).dtype

    def load_weights(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return {name: tensor.copy_(self.weight(name)) for name, tensor in tensors.items()}
