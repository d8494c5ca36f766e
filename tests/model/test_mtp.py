"""Multi-token prediction trains as a plain loop does, and plain transformers generates with the export."""

import json

import families
import pytest
import torch
import torch.nn.functional as F
from bases import load_strictly, small_tokenizer
from commands import pretrain
from layouts import ON_TWO_RANKS, SIZES, assert_follows, config_of, save_family, train_each
from mixtures import ITEMS
from runs import assert_same_run, log_of, metrics, saved_tensors, train, weights
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, Glm4MoeForCausalLM
from transformers.modeling_layers import MtpModel

from framework import UserError, load_config
from framework.checkpoint.manifest import Checkpoint

PATTERN = r"layers\.(?:2|3)\."
LAYER_TYPES = {
    "mellum": {"layer_types": ["sliding_attention", "full_attention"]},
    "qwen4_moe_text": {"layer_types": ["linear_attention", "full_attention"]},
}
PROMPT = torch.arange(10, 16)[None]


def fresh(folder, family, depth, *overrides):
    keys = families.small(CONFIG_MAPPING[family], SIZES) | {"model_type": family, "num_mtp_layers": depth}
    for name in {"num_nextn_predict_layers"} & keys.keys():
        keys[name] = keys.pop("num_mtp_layers")
    keys |= (
        LAYER_TYPES.get(family, {})
        | {"initializer_range": 0.1}
        | ({"num_key_value_heads": 4} if "kv_lora_rank" in keys else {})
    )
    settings = {
        "run": {"dir": folder},
        "model": {"config": keys, "compile": False},
        "train": {"duration": 1, "global_batch_size": 4, "router_loss_weight": 0, "router_bias_rate": 0},
        "optimizer": {"lr": 0, "max_grad_norm": None},
        "schedule": {"name": "constant", "warmup": 0},
        "log": {"every": 1},
    }
    return load_config(settings, overrides)


def train_on_items(config):
    return train(config, train_data=ITEMS, tokenizer=small_tokenizer())


def loaded(folder):
    """DeepSeek's and GLM's classes look for the layers only after as many blocks as their published models have."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    if not any("mtp" in pattern for pattern in model._keys_to_ignore_on_load_unexpected):
        model._keys_to_ignore_on_load_unexpected = [PATTERN]
    return model, MtpModel.from_pretrained(model)


def plain_losses(model, layers):
    """DeepSeek-V3's formula: each depth's summed cross-entropy over the number of the next tokens' targets."""
    main, later = 0, 0
    for item in ITEMS:
        ids, labels = item["input_ids"][None], item["labels"]
        unmixed = {"tie_last_hidden_states": False} if hasattr(model.model, "hyper_connection_mixer") else {}
        output = model(input_ids=ids[:, :-1], output_hidden_states=True, use_cache=False, **unmixed)
        main, state = main + F.cross_entropy(output.logits[0], labels[1:], reduction="sum"), output.hidden_states[-1]
        for depth in range(1, len(layers.layers) + 1):
            positions = torch.arange(depth, len(labels) - 1)[None]
            state = layers.forward_layer(depth - 1, state[:, :-1], positions, None, input_ids=ids[:, depth:-1])
            later += F.cross_entropy(layers._project_to_logits(state)[0], labels[depth + 1 :], reduction="sum")
    targets = sum((item["labels"][1:] != -100).sum() for item in ITEMS)
    return main / targets, later / targets / len(layers.layers)


@pytest.mark.parametrize(
    ("family", "depth", "more"),
    [
        ("deepseek_v3", 2, []),
        ("ernie4_5_moe", 1, ["model.chunked_loss=false"]),
        *(pytest.param(name, 1, [], marks=pytest.mark.matrix) for name in ("glm4_moe", "mellum", "qwen4_moe_text")),
        *(pytest.param(name, 2, [], marks=pytest.mark.matrix) for name in ("inkling_text", "sarvam_moe", "param2moe")),
    ],
)
def test_the_loss_is_a_plain_loops_and_transformers_generates_with_the_export(tmp_path, family, depth, more):
    (row,) = train_on_items(config := fresh(tmp_path, family, depth, *more))
    model, layers = loaded(tmp_path / "final")
    main, later = plain_losses(model, layers)
    assert (row["train/mtp_loss"], row["train/loss"]) == pytest.approx((later.item(), (main + 0.3 * later).item()))
    (main + 0.3 * later).backward()
    moments = saved_tensors(tmp_path)
    for name, parameter in layers.layers.named_parameters("mtp.layers"):
        if (key := f"exp_avg/{name}") in moments and parameter.grad is not None:
            torch.testing.assert_close(10 * moments[key], parameter.grad, atol=1e-5, rtol=1e-4)
    head = model.get_output_embeddings().weight
    name = next(name for name, parameter in model.named_parameters() if parameter is head)
    torch.testing.assert_close(10 * moments[f"exp_avg/{name}"], head.grad, atol=1e-5, rtol=1e-4)
    settings = {"max_new_tokens": 6, "do_sample": False}
    assert model.generate(PROMPT, use_mtp=True, **settings).equal(model.generate(PROMPT, **settings))
    needs_hint = model._keys_to_ignore_on_load_unexpected == [PATTERN]
    assert ("_keys_to_ignore_on_load_unexpected" in log_of(config)) == needs_hint


@pytest.mark.parametrize(
    "family", ["deepseek_v3", *(pytest.param(name, marks=pytest.mark.matrix) for name in ("mellum", "sarvam_moe"))]
)
def test_published_layers_go_on_training_and_keep_their_names(tmp_path, family):
    (first,) = train_on_items(fresh(tmp_path / "first", family, 1))
    (base := tmp_path / "first/final").joinpath("training.json").unlink()
    stored = load_file(base / "model.safetensors")
    if family == "mellum":
        stored["mtp.fc.weight"] = stored.pop("mtp.layers.0.eh_proj.weight")
    else:
        stored["model.layers.2.shared_head.head.weight"] = stored["lm_head.weight"].clone()
    save_file(stored, base / "model.safetensors", {"format": "pt"})
    config = fresh(tmp_path / "second", family, 1, "model.config=null", f"model.pretrained={base}", "optimizer.lr=0.01")
    assert train_on_items(config)[0]["train/mtp_loss"] == pytest.approx(first["train/mtp_loss"])
    exported = load_file(tmp_path / "second/final/model.safetensors")
    assert exported.keys() == stored.keys()
    assert [key for key in stored if exported[key].equal(stored[key]) and "bias" not in key] == []
    assert exported.get("model.layers.2.shared_head.head.weight", exported["lm_head.weight"]).equal(
        exported["lm_head.weight"]
    )


def test_weights_without_the_layers_get_them_only_on_request_and_the_export_claims_no_more(tmp_path):
    save_family("deepseek_v3", tmp_path / "base", num_nextn_predict_layers=1)
    for weight, depth in [("auto", 0), (0.1, 1)]:
        rows = train(config := config_of(tmp_path, f"run{depth}", f"train.mtp_weight={weight}", "train.duration=1"))
        assert ("train/mtp_loss" in rows[0]) == bool(depth)
        assert json.loads((config.run.dir / "final/config.json").read_text())["num_nextn_predict_layers"] == depth


def test_an_export_with_fewer_blocks_does_not_claim_the_layers_that_it_carries(tmp_path):
    train_on_items(fresh(tmp_path / "first", "glm4_moe", 1))
    cut = "model.config=null", f"model.pretrained={tmp_path / 'first/final'}", "model.overrides.num_hidden_layers=1"
    train_on_items(fresh(tmp_path / "cut", "glm4_moe", 1, *cut))
    assert json.loads((tmp_path / "cut/final/config.json").read_text())["num_nextn_predict_layers"] == 0


def test_a_passed_subclass_gets_the_layers_on_request_and_they_follow_a_new_head(tmp_path):
    class Own(Glm4MoeForCausalLM):
        def forward(self, input_ids, **named):
            return super().forward(input_ids, **named)

    keys = fresh(tmp_path, "glm4_moe", 1).model.config
    model = Own(CONFIG_MAPPING[keys.pop("model_type")](**keys))
    for rows in (1, 64):
        asked = (
            "model.config=null",
            "train.mtp_weight=0.3",
            "train.router_loss_weight=0.01",
            f"model.pad_vocab_to={rows}",
        )
        config = fresh(
            tmp_path / str(rows), "glm4_moe", 1, *asked, f"model.chunked_loss={'auto' if rows == 1 else 'true'}"
        )
        (row,) = train(config, model=model, train_data=ITEMS, tokenizer=small_tokenizer())
        assert 4 < row["train/mtp_loss"] < 5.5


def test_the_default_of_a_config_class_alone_adds_no_layers(tmp_path):
    config = fresh(tmp_path, "deepseek_v3", 1)
    del config.model.config["num_mtp_layers"]
    assert "train/mtp_loss" not in train_on_items(config)[0]
    assert load_strictly(tmp_path / "final").config.num_mtp_layers == 0


def test_a_run_that_began_without_the_layers_goes_on_without_them(tmp_path):
    steps = "train.duration=2", "optimizer.lr=0.01"
    train_on_items(fresh(tmp_path, "glm4_moe", 1, *steps, "train.mtp_weight=0", "run.stop_after_step=1"))
    with pytest.raises(UserError, match="the checkpoint has no layers for multi-token prediction"):
        train_on_items(fresh(tmp_path, "glm4_moe", 1, *steps, "train.mtp_weight=0.1"))
    assert "train/mtp_loss" not in train_on_items(fresh(tmp_path, "glm4_moe", 1, *steps))[-1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.mtp_weight=0.1"], "config has no layers for multi-token prediction"),
        (["model.config={model_type: nemotron_h, num_nextn_predict_layers: 1}"], "builds no such layers"),
    ],
)
def test_layers_that_cannot_be_trained_are_refused(tiny, overrides, message):
    with pytest.raises(UserError, match=message):
        train(tiny("run", *overrides))


def packed(folder, name, *overrides):
    keys = fresh(folder, "deepseek_v3", 2).model.config
    small_tokenizer().save_pretrained(folder / "base")
    model = f"model={json.dumps({'pretrained': None, 'config': keys})}", f"tokenizer.pretrained={folder / 'base'}"
    return config_of(folder, name, *model, "train.router_loss_weight=0.05", *overrides)


def test_a_model_that_is_deeper_than_its_miniature_keeps_the_fast_path(tmp_path):
    keys = "model.config.num_hidden_layers=5", "model.config.num_nextn_predict_layers=1", "train.duration=1"
    train(config := packed(tmp_path, "run", *keys))
    assert Checkpoint.find(config.run.dir).manifest.plan.isolated and "is not a key" not in log_of(config)


def test_a_resume_is_bit_equal_and_the_commands_read_the_checkpoint(tmp_path):
    train(packed(tmp_path, "stopped", "run.stop_after_step=2"))
    for config in (configs := [packed(tmp_path, "stopped"), packed(tmp_path, "whole")]):
        train(config)
    assert_same_run(*configs)
    assert weights(config)["mtp.layers.1.mtp_block.mlp.gate.e_score_correction_bias"].any()
    pretrain("export", config.run.dir, "--out", tmp_path / "again")
    again, final = (
        load_file(folder / "model.safetensors") for folder in (tmp_path / "again", config.run.dir / "final")
    )
    torch.testing.assert_close(again, final, rtol=0, atol=0)
    assert f"{metrics(config)[-1]['eval/loss']:.4f}" in pretrain("eval", config.run.dir)


@pytest.mark.parametrize(
    ("optimizer", "engines"),
    [
        pytest.param("adamw", ["zero3", "sequence", "expert"], marks=pytest.mark.slow),
        *(pytest.param(name, list(ON_TWO_RANKS), marks=pytest.mark.matrix) for name in ("adamw", "muon")),
    ],
)
def test_every_engine_follows_one_process(tmp_path, optimizer, engines):
    train(alone := packed(tmp_path, "alone", f"optimizer.name={optimizer}"))
    train_each(
        2, configs := [packed(tmp_path, each, f"optimizer.name={optimizer}", *ON_TWO_RANKS[each]) for each in engines]
    )
    for config in configs:
        assert_follows(config, alone)
