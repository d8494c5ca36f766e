"""`model.width` and `model.base_width`."""

import math

import pytest
import torch
from bases import load_strictly
from layouts import assert_follows, train_each
from runs import ZERO3, assert_same_run, train
from tiny_families import family
from transformers import AutoModelForCausalLM
from widths import descend, logits_of, movement

from framework import UserError
from framework.model.building.builder import ModelBuilder
from framework.model.building.placement import Placement


@pytest.fixture
def sized(tiny):
    return lambda *overrides: tiny("run", *overrides, "model.config.vocab_size=64")


@pytest.mark.parametrize(
    ("name", "optimizer", "overrides"),
    [
        *(
            ("llama", optimizer, [f"model.config.tie_word_embeddings={tied}"])
            for optimizer in ("adamw", "muon")
            for tied in (True, False)
        ),
        ("gpt2", "muon", []),  # Its matrices are stored transposed.
        ("gemma2", "adamw", []),  # It scales its embeddings, and its norms add 1.
        ("mixtral", "adamw", ["model.config.num_local_experts=2"]),
        ("mamba", "adamw", []),
    ],
)
def test_steps_move_the_logits_alike_at_four_times_the_width(sized, name, optimizer, overrides):
    def moved(width, base):
        keys = [f"model.width={width}", f"model.base_width={base}", f"optimizer={{name: {optimizer}, lr: 3e-4}}"]
        return movement(sized(family(name), *overrides, *keys))

    narrow = moved(64, 64)
    assert 0.6 < moved(256, 64) / narrow < 1.4
    assert moved(256, "null") / narrow > 2


@pytest.mark.parametrize("tied", [False, True])
def test_adamw_follows_the_published_rules_with_their_multiplier_on_the_logits(sized, tied):
    """The reference has muP as it is usually built: the logits are divided by the ratio of the widths."""
    keys = [family("llama"), f"model.config.tie_word_embeddings={tied}", "model.width=128", "optimizer.eps=1e-20"]
    ratio, settings, model = 4, sized(*keys).optimizer, ModelBuilder(sized(*keys), None).build(Placement())
    hidden = [parameter for name, parameter in model.named_parameters() if "_proj" in name]
    for matrix in hidden:
        matrix.data /= math.sqrt(ratio)
    groups = [
        {"params": hidden, "lr": settings.lr / ratio, "weight_decay": 0.1 * ratio},
        {"params": [each for name, each in model.named_parameters() if "norm" in name], "weight_decay": 0},
        {"params": list({model.lm_head.weight, model.model.embed_tokens.weight}), "weight_decay": 0.1},
    ]
    reference = torch.optim.AdamW(groups, lr=settings.lr, betas=settings.betas, eps=1e-20)
    expected = descend(model, reference, logit_multiplier=1 / ratio)
    found = logits_of(sized(*keys, "model.base_width=32"))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_at_the_base_width_nothing_changes(tiny):
    configs = [tiny(f"base-{base}", f"model.base_width={base}", "optimizer.name=muon") for base in (18, "null")]
    for config in configs:
        train(config)
    assert_same_run(*configs)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("llama", {"intermediate_size": 96, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 8}),
        ("gpt2", {"n_embd": 64, "n_head": 8}),
        ("qwen3_moe", {"moe_intermediate_size": 48, "num_experts": 8}),
        ("mamba", {"intermediate_size": 128, "state_size": 4, "time_step_rank": 4}),
    ],
)
def test_a_wider_model_has_more_heads_of_the_same_size_and_an_mlp_in_proportion(sized, name, sizes):
    config = ModelBuilder(sized(family(name), "model.width=64"), None).meta_model.config
    assert {key: getattr(config, key) for key in sizes} == sizes
    assert (config.hidden_size, config.num_hidden_layers) == (64, 2)


@pytest.mark.parametrize("optimizer", [pytest.param("adamw", marks=pytest.mark.slow), "muon"])
def test_a_scaled_run_moves_between_layouts_and_exports_a_stock_model(tiny, optimizer):
    keys = ["model.width=36", "model.base_width=12", f"optimizer.name={optimizer}", "optimizer.norm_lr_ratio=2"]
    keys += ["model.zero_init=['*.o_proj.weight']", "train.duration=4"]
    train(alone := tiny("alone", *keys))
    moved = [tiny("moved", *keys, ZERO3, "run.stop_after_step=2"), tiny("moved", *keys, "parallel.fsdp=true")]
    for config in moved:
        train_each(2, [config])
    assert_follows(moved[1], alone)
    exported = load_strictly(alone.run.dir / "final")
    assert exported.state_dict().keys() == AutoModelForCausalLM.from_config(exported.config).state_dict().keys()
    assert (type(exported).__name__, exported.config.hidden_size) == ("LlamaForCausalLM", 36)


def test_a_resume_cannot_change_the_base_width(tiny):
    train(tiny("run", "model.base_width=6", "run.stop_after_step=1"))
    with pytest.raises(UserError, match=r"model\.base_width was 6, and is 12"):
        train(tiny("run", "model.base_width=12"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.width=20"], "must be a multiple of 6, and 20 is not"),
        (["model.base_width=6", "optimizer.factory=torch.optim:SGD"], "none for optimizer.factory"),
        (
            ["model.config={model_type: xlnet, d_model: 16, n_head: 2, n_layer: 1}", "model.base_width=8"],
            "cannot be told",
        ),
    ],
)
def test_what_cannot_be_scaled_is_refused(sized, overrides, message):
    with pytest.raises(UserError, match=message):
        ModelBuilder(sized(*overrides), None)
