"""Muon gives each projection its own update, however a family stores it."""

import families
import pytest
import torch
from mixtures import ITEMS, keys_of
from runs import saved_tensors, train, weights
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from framework import load_config
from framework.model.projections import fused_projections
from framework.optim.muon import orthogonalize


def spans(*sizes):
    return torch.arange(sum(sizes)).split(sizes)


def by_head(heads, *sizes):
    return [part.flatten() for part in torch.arange(heads * sum(sizes)).view(heads, -1).split(sizes, 1)]


# Each family's fused matrices, read from its source: the dimension of the outputs, and each projection's places.
FUSED = {
    "llama": {},
    "phi": {},
    "qwen3_moe": {"gate_up_proj": (-2, spans(48, 48))},
    "gpt_oss": {"gate_up_proj": (-1, by_head(48, 1, 1))},
    "gpt2": {"c_attn": (-1, spans(32, 32, 32))},
    "gpt_neox": {"query_key_value": (-2, by_head(2, 16, 16, 16))},
    "phi3": {"qkv_proj": (-2, spans(32, 32, 32)), "gate_up_proj": (-2, spans(48, 48))},
    "mamba2": {"in_proj": (-2, spans(64, 64, 8, 8, 4))},
    "dbrx": {"Wqkv": (-2, spans(32, 16, 16)), **dict.fromkeys(("w1", "v1", "w2"), (-2, spans(48, 48, 48, 48)))},
    "qwen3_next": {
        "in_proj_qkvz": (-2, by_head(2, 16, 16, 16, 16)),
        "in_proj_ba": (-2, by_head(2, 1, 1)),
        "q_proj": (-2, by_head(2, 16, 16)),
        "gate_up_proj": (-2, spans(48, 48)),
    },
}


def leaf(name):
    return name.removesuffix(".weight").rpartition(".")[2]


def model_of(family, **more):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(CONFIG_MAPPING[family](**keys_of(family, **more)))


@pytest.mark.parametrize("family", FUSED)
def test_the_projections_are_those_that_the_family_cuts_apart(family):
    found = {
        leaf(name): (axis, sorted(features)) for name, (axis, features) in fused_projections(model_of(family)).items()
    }
    assert found == {
        name: (axis, sorted(tuple(p.tolist()) for p in parts)) for name, (axis, parts) in FUSED[family].items()
    }


def muon(folder, *overrides):
    settings = {
        "run": {"dir": folder / "run"},
        "model": {"pretrained": folder / "base", "compile": False},
        "train": {"duration": 1, "global_batch_size": 4},
        "optimizer": {"name": "muon", "lr": 0.01, "weight_decay": 0, "max_grad_norm": None},
        "schedule": {"name": "constant", "warmup": 0},
        "log": {"every": 1},
    }
    train(config := load_config(settings, overrides), train_data=ITEMS, tokenizer=families.tokenizer())
    return config


@pytest.mark.parametrize(("family", "normuon"), [("qwen3_moe", False), ("gpt_oss", True), ("gpt_neox", False)])
def test_each_gets_the_update_of_its_own_gradient(tmp_path, family, normuon):
    (model := model_of(family)).save_pretrained(tmp_path / "base")
    config = muon(tmp_path, f"optimizer.normuon={str(normuon).lower()}")
    after, state, checked = weights(config), saved_tensors(config.run.dir), 0
    for name, before in model.named_parameters():
        axis, parts = FUSED[family].get(leaf(name), (0, ()))
        for part in parts:
            gradient = state[f"momentum/{name}"].index_select(axis, part)
            update = orthogonalize(gradient.view(-1, *gradient.shape[-2:])).view_as(gradient)
            if normuon:  # The neurons lie along the longer side, which is the outputs' here.
                scaled = update / (update.square().mean(-2, keepdim=True).sqrt() + 1e-9)
                update = scaled * update.norm(dim=(-2, -1), keepdim=True) / scaled.norm(dim=(-2, -1), keepdim=True)
            expected = -0.01 * 0.2 * max(gradient.shape[-2:]) ** 0.5 * update
            assert torch.dist((after[name] - before).index_select(axis, part), expected) < 1e-3 * expected.norm()
            checked += 1
    assert checked >= 4


def test_a_normuon_run_that_took_fused_matrices_whole_resumes(tmp_path, monkeypatch):
    keys, key = ("optimizer.normuon=true", "train.duration=2"), "second_moment/model.layers.0.mlp.experts.gate_up_proj"
    model_of("qwen3_moe", moe_intermediate_size=8).save_pretrained(tmp_path / "base")
    with monkeypatch.context() as earlier:
        earlier.setattr("framework.training.building.fused_projections", lambda _: {})
        assert saved_tensors(muon(tmp_path, *keys, "run.stop_after_step=1").run.dir)[key].shape == (4, 32)
    assert saved_tensors(muon(tmp_path, *keys).run.dir)[key].shape == (4, 64)
