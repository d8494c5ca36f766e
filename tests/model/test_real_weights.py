"""Weights from the hub."""

import pytest
import torch
from huggingface_hub import hf_hub_download
from runs import train
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from framework import load_config

pytestmark = pytest.mark.slow

CHAT = "### Human: What is {0} plus {0}?### Assistant: {0} plus {0} is {1}."


def test_gpt2_starts_at_the_loss_that_transformers_gives_it_and_improves(tmp_path):
    (tmp_path / "train.txt").write_text("\n".join(CHAT.format(n, 2 * n) for n in range(10)))
    (tmp_path / "held.txt").write_text(held := CHAT.format(12, 24))
    config = load_config(
        "gpt2-chat",
        [
            f"run.dir={tmp_path / 'run'}",
            f"data.sources=[{{path: {tmp_path / 'train.txt'}, document: line}}]",
            f"data.validation.sources=[{{path: {tmp_path / 'held.txt'}}}]",
            *("data.seq_len=32", "train={duration: 2, global_batch_size: 2}", "model.compile=false", "eval.prompts=[]"),
            "data.isolate_documents=false",  # So that the text sees the end token before it, as it does below.
            "model.lora={}",  # Its checkpoint is small.
            "optimizer.lr=1e-3",
        ],
    )
    first, last = train(config)
    tokenizer, model = (kind.from_pretrained(config.model.pretrained) for kind in (AutoTokenizer, AutoModelForCausalLM))
    ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer.encode(held), tokenizer.eos_token_id]])
    assert first["eval/loss"] == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-4)
    assert last["eval/loss"] < first["eval/loss"] - 0.1


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_a_published_tokenizer_gives_the_ids_of_its_file_also_in_an_export(tiny, name):
    text = "List:\n\n1. a\n    22 b"
    train(config := tiny("run", f"tokenizer={{pretrained: {name}}}", "train.duration=1"))
    exported = AutoTokenizer.from_pretrained(config.run.dir / "final")
    assert exported.encode(text) == Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")).encode(text).ids
    assert exported.eos_token == "<|endoftext|>"
