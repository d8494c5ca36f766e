"""A tiny model's run from several starts, and its export as plain transformers or peft loads it."""

import copy
import json

import torch
from bases import END
from runs import write_corpus
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from framework import Callback, Trainer, UserError, load_config

TEXT = "the cat sees the moon. my friend follows a bird, 2024 of them"
NEW = {"add_tokens": ["moon", "bird", "river"]}
STARTS = {
    "fresh": lambda base: {"model": {"config": base}, "tokenizer": {"train": {"vocab_size": 290}}},
    "bf16": lambda base: {"model": {"pretrained": base}},
    "tokens": lambda base: {"model": {"pretrained": base, "pad_vocab_to": 8}, "tokenizer": NEW},
    "adapter": lambda base: {"model": {"pretrained": base, "lora": {"r": 2}}},
    "grown-adapter": lambda base: {
        "model": {"pretrained": base, "lora": {"r": 2}, "pad_vocab_to": 8},
        "tokenizer": NEW,
    },
    "merged": lambda base: {"model": {"pretrained": base, "lora": {"r": 2, "merge": True}}, "tokenizer": NEW},
}


class Scorer(Callback):
    """What the run's own model and tokenizer make of the text."""

    steps = 0

    def on_step(self, run):
        self.steps += 1

    def on_end(self, run):
        self.ids = run.tokenizer.encode(TEXT)
        self.logits = self.merged = logits_of(run.model, self.ids)
        if run.config.model.lora and run.config.model.lora.merge:
            for layer in filter(lambda module: hasattr(module, "lora_A"), run.model.modules()):
                layer.merge()
            self.merged = logits_of(run.model, self.ids)


@torch.no_grad()
def logits_of(model, ids):
    return model.eval()(input_ids=torch.tensor([ids[:12] + ids[-12:]]), use_cache=False).logits


def save_base(model, folder, dtype):
    """With a tokenizer that has as many tokens as the model has rows."""
    copy.deepcopy(model).to(dtype).save_pretrained(folder)
    tokens = ["¡", END, "Ġ", *map(chr, range(33, 126))]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END).save_pretrained(folder)
    return str(folder)


def compare(start, model, folder):
    """It returns the cause if the run is refused before its first step."""
    base = save_base(model, folder / "base", torch.bfloat16 if start == "bf16" else torch.float32)
    settings = STARTS[start](base) | {
        "run": {"dir": folder / "run"},
        "data": {"seq_len": 16, "sources": [{"path": write_corpus(folder / "text.jsonl", 20)}], "validation": None},
        "train": {"duration": 1, "global_batch_size": 2},
        "optimizer": {"lr": 2e-2},
        "schedule": {"name": "constant", "warmup": 0},
    }
    try:
        final = Trainer(load_config(settings, ["model.compile=false"]), callbacks=[run := Scorer()]).train().final
    except UserError as error:
        assert not run.steps, f"{start}: it is refused after it has trained: {error}"
        return f"{start}: {error}"
    assert AutoTokenizer.from_pretrained(final).encode(TEXT) == run.ids, f"{start}: the export has other ids"
    if (final / "adapter_config.json").exists():
        from peft import AutoPeftModelForCausalLM

        exported = AutoPeftModelForCausalLM.from_pretrained(final)
    else:
        exported, report = AutoModelForCausalLM.from_pretrained(final, output_loading_info=True)
        if getattr(exported.config, "num_mtp_layers", 0):  # transformers reads those layers only to generate.
            following = f"model.layers.{exported.config.num_hidden_layers}."
            report["unexpected_keys"] = {key for key in report["unexpected_keys"] if not key.startswith(following)}
        assert not any(report.values()), f"{start}: {report}"
        assert json.loads((final / "config.json").read_text())["dtype"] == "float32"
    if start == "bf16":
        sizes = (
            sum(t.numel() for file in place.rglob("*.safetensors") for t in load_file(file).values())
            for place in (final, folder / "base")
        )
        assert next(sizes) == next(sizes), "the export does not have all that its source has"
    # Merging rounds each weight anew, which moves a tiny Gemma 4's logits by 1e-4, so peft's own merge is compared too.
    found = logits_of(exported, run.ids)
    for expected, tolerance in ((run.merged, 1e-5), (run.logits, 1e-3)):
        distance = torch.dist(found, expected) / expected.norm()
        assert distance <= tolerance, f"{start}: the logits differ by {distance:.1e}"
    return None
