"""Made-up text, a tokenizer and pretrained weights for any config, so that a rehearsal reads and downloads nothing."""

import json
import struct
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from framework import UserError, load_config
from framework.config import Config
from framework.config.data import Source
from framework.model.building.architecture import read_architecture, states_vocabulary
from framework.model.tokenizer import load_tokenizer, vocabulary_size

PUBLISHED: dict[str, dict[str, Any]] = yaml.safe_load(Path(__file__).with_name("published.yaml").read_text())
_TOKENS = 2**20
"""The size of each source."""
_GPT2 = "openai-community/gpt2"
_LONG_RUN = 100_000
_MEAN_LENGTH = 1000
"""Documents' lengths are log-normal with this mean, much as the web's are."""
_CHAT = "{% for turn in messages %}{{ turn.content }} {{ eos_token }} {% endfor %}"


def made_up(config: Config, folder: Path) -> tuple[Config, PreTrainedTokenizerFast]:
    """The config with inputs and a run in `folder`, and the tokenizer to pass with it."""
    tree = config.model_dump(mode="json", exclude_unset=True)
    model, data = tree.setdefault("model", {}), tree.setdefault("data", {})
    if model.get("pretrained") in PUBLISHED:
        model["pretrained"] = str(_save_zeros(PUBLISHED[model["pretrained"]], folder / "pretrained"))
    if isinstance(model.get("config"), str):
        model["config"] = PUBLISHED.get(model["config"], model["config"])
    for name in (model.get("pretrained"), model.get("config")):
        if isinstance(name, str) and not Path(name).exists():
            raise UserError(f"A rehearsal does not download {name}. Give its shape as model.config, or name a folder.")
    tokens = _vocabulary(config, load_config({"model": model}))
    sources = config.data.training_sources or {"text": Source(path="made up")}
    data["sources"] = [_write_source(name, source, tokens, folder) for name, source in sources.items()]
    data |= {"validation": None, "cache_dir": str(folder / "tokens")}
    if config.train.duration.unit == "epochs":  # The real corpus is unknown, and is taken to be large.
        tree["train"]["duration"] = _LONG_RUN
    tree["tokenizer"] = {"add_tokens": config.tokenizer.add_tokens}
    tree["run"] = {**tree.get("run", {}), "dir": str(folder / "run"), "init_from": None, "init_weights_only": False}
    tree["log"] = {**tree.get("log", {}), "dir": None, "wandb": None}
    tree |= {"checkpoint": {"every": None}, "eval": {"every": None}, "stability": {}}  # Nothing comes between steps.
    backend = Tokenizer(models.WordLevel({"<end>": 0} | {str(id): id for id in range(1, tokens)}, "1"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return load_config(tree), PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=_CHAT)


def _vocabulary(config: Config, offline: Config) -> int:
    """That of the config's tokenizer where it is at hand, or else the model's. With neither, it is GPT-2's."""
    name = config.tokenizer.pretrained
    if config.tokenizer.train:
        return config.tokenizer.train.vocab_size if config.tokenizer.train.kind == "bpe" else 66
    if name and Path(name).exists():
        return vocabulary_size(load_tokenizer(name))
    if name not in PUBLISHED and not config.model.factory and states_vocabulary(offline.model):
        return read_architecture(offline.model).get_text_config().vocab_size
    if name not in PUBLISHED:
        print(f"The vocabulary is taken to be that of {_GPT2}. For another, give model.config.vocab_size=N.")
    return PUBLISHED[name if name in PUBLISHED else _GPT2]["vocab_size"]


def _write_source(name: str, source: Source, tokens: int, folder: Path) -> dict[str, Any]:
    """Of a prompt or a chat, the last tenth is the target."""
    rng, path = np.random.default_rng(0), folder / f"{name.encode().hex()}.jsonl"
    lengths = 2 + rng.lognormal(np.log(_MEAN_LENGTH) - 0.5, 1, _TOKENS // _MEAN_LENGTH)
    ends = lengths.clip(max=8000).astype(int).cumsum()  # A micro-batch of one document would compile once more.
    with path.open("w") as file:
        for words in np.split(rng.integers(1, tokens, ends[-1]).astype(str), ends[:-1]):
            parts = [" ".join(part) for part in np.split(words, [len(words) * 9 // 10])]
            turns = [{"role": role, "content": part} for role, part in zip(("user", "assistant"), parts, strict=True)]
            row = {"messages": turns} if source.messages else {"prompt": parts[0], "completion": parts[1]}
            file.write(json.dumps(row if source.has_examples else {"text": " ".join(parts)}) + "\n")
    columns = ["messages"] if source.messages else ["prompt", "completion"] if source.prompt else []
    return {"name": name, "path": str(path), "weight": source.weight, **{column: column for column in columns}}


def _save_zeros(shape: dict[str, Any], folder: Path) -> Path:
    """A pretrained model in bf16, whose weights are a hole in their file and so take no disk."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape))
    model.config.save_pretrained(folder)
    index, end = {}, 0
    for name, weight in model.named_parameters():
        index[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [end, end := end + 2 * weight.numel()]}
    header = json.dumps(index).encode()
    header += b" " * (-len(header) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(file.write(struct.pack("<Q", len(header)) + header) + end)
    return folder
