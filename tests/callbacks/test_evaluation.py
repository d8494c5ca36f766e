"""Validation and samples equal what transformers gives."""

import math

import pytest
import torch
from runs import DROPOUT, assert_same_run, log_of, samples, train
from transformers import AutoModelForCausalLM, AutoTokenizer


def test_samples_are_those_of_transformers_and_do_not_disturb_training(tiny):
    prompts = ["eval.prompts=[the cat]", "eval.generation={max_new_tokens: 12, repetition_penalty: 1.5}"]
    quiet, greedy = tiny("quiet", DROPOUT), tiny("greedy", DROPOUT, *prompts)
    sampling = tiny("sampling", DROPOUT, *prompts, "eval.generation.do_sample=true")
    for config in (quiet, greedy, sampling):
        train(config)
        assert_same_run(config, quiet)
    final = greedy.run.dir / "final"
    tokenizer, model = AutoTokenizer.from_pretrained(final), AutoModelForCausalLM.from_pretrained(final)
    ids = model.generate(**tokenizer("the cat", return_tensors="pt"), max_new_tokens=12, repetition_penalty=1.5)
    assert "the cat" + samples(greedy)[-1]["text"] == tokenizer.decode(ids[0], skip_special_tokens=True)
    assert samples(sampling)[-1]["text"] != samples(greedy)[-1]["text"]
    assert f"| the cat{samples(greedy)[-1]['text']}" in log_of(greedy)


def test_validation_is_what_transformers_gives_for_the_same_text(tiny, tmp_path):
    texts = ["the cat sees a bird.", "my friend likes the moon."]
    sources = []
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.txt").write_text(text)
        sources.append(f"{{name: v{number}, path: {tmp_path / f'{number}.txt'}}}")
    config = tiny(
        "run", "data.seq_len=32", "data.isolate_documents=false", f"data.validation={{sources: [{', '.join(sources)}]}}"
    )
    row = train(config)[-1]
    tokenizer, model = (
        kind.from_pretrained(config.run.dir / "final") for kind in (AutoTokenizer, AutoModelForCausalLM)
    )
    end = [tokenizer.eos_token_id]
    rows = [torch.tensor([end + tokenizer(text)["input_ids"] + end]) for text in texts]
    nats = [model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows]
    assert row["eval/v1/loss"] == pytest.approx(nats[1] / (len(texts[1]) + 1), abs=1e-5)
    assert row["eval/perplexity"] == pytest.approx(math.exp(sum(nats) / (len("".join(texts)) + 2)), rel=1e-5)
    assert row["eval/bits_per_byte"] == pytest.approx(sum(nats) / math.log(2) / len("".join(texts)), rel=1e-5)
