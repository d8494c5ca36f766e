"""Tiny pretrained models in folders, and reading exports back as a user would."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

END = "<|endoftext|>"
# Odd sizes, so that no number of ranks divides the tensors.
SIZES = {
    "llama": {
        "hidden_size": 18,
        "head_dim": 6,
        "intermediate_size": 37,
        "num_attention_heads": 3,
        "num_hidden_layers": 2,
    },
    "gpt2": {"n_embd": 18, "n_head": 3, "n_layer": 2, "n_positions": 128},
    "mamba": {"hidden_size": 18, "state_size": 5, "num_hidden_layers": 2},
}
IDS = torch.randint(100, (2, 20), generator=torch.Generator().manual_seed(0))


def small_tokenizer(first=()):
    """100 tokens: `first`, the end of text, and then printable ASCII as byte-level BPE spells it."""
    characters = ["Ġ", "Ċ", *map(chr, range(33, 127)), "ĉ", "č", "¡"]
    tokens = [*first, END, *characters][:100]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(list(first))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END)


def save_base(folder, kind="llama", *, rows=100, tokenizer=True, seed=0, **settings):
    torch.manual_seed(seed)
    ids = {"eos_token_id": 0, "bos_token_id": 0, "pad_token_id": None}
    config = AutoConfig.for_model(kind, vocab_size=rows, initializer_range=0.1, **ids | SIZES[kind] | settings)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    if tokenizer:
        small_tokenizer().save_pretrained(folder)
    return folder


def pretrained(folder):
    """Overrides that put a folder in place of the tiny run's fresh model and trained tokenizer."""
    return f"model.pretrained={folder}", "tokenizer.train=null"


def load_strictly(folder, **settings):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **settings)
    assert not any(report.values()), report
    return model


@torch.no_grad()
def logits_of(model, ids=IDS):
    modes = {module: module.training for module in model.modules()}
    logits = model.eval()(input_ids=ids).logits
    for module, training in modes.items():
        module.training = training
    return logits


def exports_of(config):
    """Each export's name, and the progress that it was made at."""
    folders = (config.run.dir / "exports").iterdir()
    return {folder.name: json.loads((folder / "training.json").read_text()) for folder in folders}
