import io

import pytest
import torch
from commands import pretrain, refusal
from runs import train
from transformers import AutoModelForCausalLM, AutoTokenizer

from framework.inference.generate import middle_prompt
from framework.system.run_folder import RunFolder


@torch.no_grad()
def likeliest(folder, text, count):
    """A plain loop, with no cache."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    ids, new = tokenizer.encode(text), []
    while len(new) < count and tokenizer.eos_token_id not in new:
        new.append(model(torch.tensor([ids + new])).logits[0, -1].argmax().item())
    return tokenizer.decode([id for id in new if id != tokenizer.eos_token_id])


def test_the_continuation_is_that_of_a_plain_loop(trained, monkeypatch):
    run = trained("plain").run.dir
    expected = f"a dog {likeliest(run / 'final', 'a dog ', 12)}\n"
    assert len(expected) > len("a dog \n")
    assert pretrain("generate", run, "--prompt", "a dog ", "--max-new-tokens=12") == expected
    monkeypatch.setattr("sys.stdin", io.StringIO("a dog "))
    assert pretrain("generate", run / "final", "--prompt", "-", "--max-new-tokens=12") == expected


@pytest.mark.parametrize("kind", ["lora", "module"])
def test_a_checkpoint_writes_the_sample_that_training_logged(trained, kind):
    run = trained(kind).run.dir
    sample = [event for event in RunFolder(run).events if event["event"] == "sample"][-1]
    assert pretrain("generate", run, "--prompt", "the cat") == f"the cat{sample['text']}\n"


def test_the_seed_decides_a_sample(trained):
    def sample(*flags):
        return pretrain("generate", trained("plain").run.dir, "--prompt=the", *flags)

    assert sample("--temperature=2", "--seed=1") == sample("--temperature=2", "--seed=1") != sample("--temperature=2")
    assert sample("--temperature=2", "--top-p=0.001") == sample()


def test_a_middle_is_filled_in_the_layout_of_training(tiny):
    config = tiny("run", "data.fim={rate: 1, spm_rate: 0}", "data.seq_len=48", "train.duration=16", "optimizer.lr=2e-2")
    train(config)
    final = config.run.dir / "final"
    middle = likeliest(final, "<fim_prefix>the cat <fim_suffix> a bird.<fim_middle>", 6)
    assert middle
    found = pretrain("generate", config.run.dir, "--prompt", "the cat ", "--suffix", " a bird.", "--max-new-tokens=6")
    assert found == f"the cat {middle} a bird.\n"
    tokenizer = AutoTokenizer.from_pretrained(final)
    ids = middle_prompt("the", "cat", tokenizer, config.data.fim.model_copy(update={"spm_rate": 1}), None)
    assert tokenizer.decode(ids) == "<fim_prefix><fim_suffix>cat<fim_middle>the"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--suffix=x"], "data.fim"),
        (["--top-p=0.9"], "needs a --temperature"),
        (["the cat"], "put --prompt before it"),
        (["--prompt", "a" * 3000], "the model's context is 2048"),
    ],
)
def test_mistakes_are_named(trained, arguments, message):
    assert message in refusal("generate", trained("plain").run.dir, *arguments)
