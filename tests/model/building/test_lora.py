"""Adapters: against peft's own loop, on each engine, and as other tools load them."""

import peft
import pytest
import torch
from bases import IDS, load_strictly, logits_of, pretrained, save_base
from ranks import on_ranks
from runs import ZERO3, assert_close, assert_same_run, log_of, metrics, train, weights
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from framework import Callback
from framework.checkpoint.manifest import Checkpoint
from framework.export.folder import export
from framework.system.errors import UserError

LORA = ["model.lora={r: 3, alpha: 6}", "train.duration=4", "optimizer.lr=2e-2"]
NEW_TOKENS = "tokenizer.add_tokens=[moon, river]"


class KeepLogits(Callback):
    """Those of the model as the engine holds it."""

    def on_end(self, run):
        torch.save(logits_of(run.model), run.config.run.dir / f"logits-{run.rank}.pt")


def trained_logits(config):
    return torch.load(config.run.dir / "logits-0.pt", weights_only=True)


@pytest.fixture
def base(tmp_path):
    return save_base(tmp_path / "base")


def test_training_matches_a_plain_loop_on_a_peft_model(tiny, base):
    config = tiny("run", *pretrained(base), *LORA, "train.global_batch_size=2", "schedule={name: constant, warmup: 0}")
    first = {}

    class KeepStart(Callback):
        def on_start(self, run):
            first.update({name: p.detach().clone() for name, p in run.model.named_parameters() if "lora_" in name})

    rows = train(config, train_data=[{"input_ids": row} for row in IDS], callbacks=[KeepStart()])
    model = peft.get_peft_model(load_strictly(base), peft.LoraConfig(r=3, lora_alpha=6, target_modules="all-linear"))
    assert not model.base_model.model.load_state_dict(first, strict=False).unexpected_keys
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, expected = torch.optim.AdamW(trainable, 2e-2, (0.9, 0.95), weight_decay=0.1), []
    for step in range(1, 5):
        loss = model(input_ids=IDS, labels=IDS).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        expected.append({"step": step, "train/loss": loss.item(), "train/grad_norm": norm.item()})
    assert_close(rows, expected)
    assert weights(config).keys() == first.keys(), "a checkpoint holds only what trains"


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["train.deepspeed=null", "train.deepspeed=zero1", "train.deepspeed=zero2", ZERO3])
def test_every_engine_goes_on_from_one_process_as_it_would_have(tiny, base, engine):
    settings = [*pretrained(base), *LORA]
    expected = train(tiny("alone", *settings))
    train(tiny("run", *settings, "run.stop_after_step=1"))
    assert_close(train(tiny("run", *settings, engine), 2), expected)


@pytest.mark.slow
def test_a_resume_under_zero3_in_bf16_is_bit_equal(tiny, base):
    settings = [*pretrained(base), *LORA, NEW_TOKENS, ZERO3, "model.lora.dropout=0.2", "train.precision=bf16"]
    settings += ["model.gradient_checkpointing=true"]
    train(whole := tiny("whole", *settings), 2)
    train(tiny("broken", *settings, "run.stop_after_step=2"), 2)
    train(resumed := tiny("broken", *settings), 2)
    assert_same_run(whole, resumed)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_an_adapter_from_zero3_with_added_tokens_gives_the_same_logits_in_a_new_process(tiny, tmp_path, tied):
    base = save_base(tmp_path / "base", tie_word_embeddings=tied)
    settings = [*pretrained(base), *LORA, NEW_TOKENS, "model.pad_vocab_to=16"]
    config = tiny("run", *settings, ZERO3)
    assert_close(train(config, 2, callbacks=[KeepLogits()]), train(tiny("alone", *settings)))
    final, merged = config.run.dir / "final", tmp_path / "merged"
    tensors = load_file(final / "adapter_model.safetensors")
    assert all(tensor.numel() and tensor.any() for tensor in tensors.values())
    export([Checkpoint.find(config.run.dir)], merged, None, torch.float32, merge=True)

    def reload():
        return logits_of(peft.AutoPeftModelForCausalLM.from_pretrained(final)), logits_of(load_strictly(merged))

    ((adapted, folded),), expected = on_ranks(1, reload), trained_logits(config)
    torch.testing.assert_close(adapted, expected)
    torch.testing.assert_close(folded, expected)
    model = load_strictly(merged)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied


@pytest.mark.parametrize("kind", ["gpt2", "mamba"])
def test_adapters_load_in_transformers_and_final_can_be_merged(tiny, tmp_path, kind, monkeypatch):
    save_base(tmp_path / "base", kind)
    monkeypatch.chdir(tmp_path)
    config = tiny("run", *pretrained("base"), *LORA, "model.lora.merge=true", "checkpoint.milestones=[4]")
    train(config, callbacks=[KeepLogits()])
    assert all(weight.any() for weight in weights(config).values()), "every adapter is reached by a gradient"
    monkeypatch.chdir(config.run.dir)  # The base was named by a relative path.
    for model in (AutoModelForCausalLM.from_pretrained("exports/step-00000004"), load_strictly("final")):
        torch.testing.assert_close(logits_of(model), trained_logits(config))
    assert not list((config.run.dir / "final").glob("adapter*"))


@pytest.mark.parametrize("setting", ["model.overrides.rms_norm_eps=0.01", "model.lora.targets=[embed_tokens, lm_head]"])
def test_merged_weights_follow_overrides_and_adapters_on_tied_weights(tiny, tmp_path, setting):
    base = save_base(tmp_path / "base", tie_word_embeddings=True)
    config = tiny("run", *pretrained(base), *LORA, "model.lora.merge=true", setting)
    train(config, callbacks=[KeepLogits()])
    torch.testing.assert_close(logits_of(load_strictly(config.run.dir / "final")), trained_logits(config))


def test_a_model_that_is_passed_in_gets_adapters_or_keeps_its_own(tiny, base):
    config = tiny("ours", *pretrained(base), *LORA)
    assert_close(train(config, model=load_strictly(base)), train(tiny("named", *pretrained(base), *LORA)), 0)
    own = peft.get_peft_model(load_strictly(base), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    config = tiny("own", *pretrained(base), "train.duration=3")
    train(config, model=own)
    reloaded = peft.AutoPeftModelForCausalLM.from_pretrained(config.run.dir / "final")
    torch.testing.assert_close(logits_of(reloaded), logits_of(own))


def test_other_base_weights_are_refused_at_a_resume_and_a_merge(tiny, base, tmp_path):
    train(config := tiny("run", *pretrained(base), *LORA, "run.stop_after_step=2"))
    save_base(base, seed=1)
    with pytest.raises(UserError, match="base weights was"):
        train(tiny("run", *pretrained(base), *LORA))
    with pytest.raises(UserError, match="no longer holds the weights"):
        export([Checkpoint.find(config.run.dir)], tmp_path / "merged", None, torch.float32, merge=True)
    assert len(metrics(config)) == 2


@pytest.mark.parametrize(
    ("kind", "overrides", "message"),
    [
        ("llama", ["model.lora.targets=[query]"], "model.lora.targets.*query"),
        ("llama", ["model.lora.targets=[q_proj, v_prj]"], "no layer named 'v_prj'"),
        ("llama", ["model.lora.targets=[embed_tokens]", NEW_TOKENS], "train in full"),
        ("mamba", ["model.lora.targets=[in_proj, dt_proj]"], "dt_proj would be passed by"),
    ],
)
def test_targets_that_would_not_train_are_refused(tiny, tmp_path, kind, overrides, message):
    with pytest.raises(UserError, match=message):
        train(tiny("run", *pretrained(save_base(tmp_path / "base", kind)), *LORA, *overrides))


def test_weights_that_a_base_lacks_are_reported_and_under_lora_refused(tiny, base):
    deeper = [*pretrained(base), "model.overrides.num_hidden_layers=3", "train.duration=1"]
    train(config := tiny("whole", *deeper))
    assert "lacks 9 of the model's weights, such as model.layers.2" in log_of(config)
    with pytest.raises(UserError, match="would leave them random"):
        train(tiny("adapted", *deeper, *LORA, "model.lora.merge=true"))


def test_overrides_cannot_resize_pretrained_weights(tiny, base):
    with pytest.raises(UserError, match=r"model.overrides makes .*\[40, 18\], but the pretrained one is \[37, 18\]"):
        train(tiny("run", *pretrained(base), "model.overrides.intermediate_size=40"))


def test_an_adapter_needs_a_base_that_can_be_loaded_again(tiny, base):
    fresh = AutoModelForCausalLM.from_config(load_strictly(base).config)
    fresh.name_or_path = ""
    with pytest.raises(UserError, match="must come from from_pretrained"):
        train(tiny("run", *pretrained(base), *LORA), model=fresh)
