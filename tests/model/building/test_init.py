"""Fresh weights are drawn as transformers draws them, whatever the layout."""

import json

import pytest
import torch
from mixtures import keys_of
from ranks import on_ranks
from runs import ZERO3, log_of, train, weights
from tiny_families import FAMILIES, built
from transformers import AutoModelForCausalLM

from framework import Trainer
from framework.model.building.builder import ModelBuilder
from framework.model.building.placement import Placement


@pytest.mark.parametrize("name", FAMILIES)
def test_fresh_weights_have_the_spread_that_transformers_gives_them(tiny, name):
    ours = built(tiny, name)
    torch.manual_seed(0)
    theirs = AutoModelForCausalLM.from_config(ours.config)
    assert [name for name, _ in ours.named_parameters()] == [name for name, _ in theirs.named_parameters()]
    for (key, mine), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        slack = 4 / mine.numel() ** 0.5
        assert mine.std().item() == pytest.approx(other.std().item(), rel=slack), key
        assert mine.mean().item() == pytest.approx(other.mean().item(), abs=2 * slack * other.std().item()), key
    torch.testing.assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()))


@pytest.mark.parametrize("engine", [ZERO3, "parallel.fsdp=true"])
def test_fresh_weights_depend_on_the_seed_and_not_on_the_layout(tiny, engine):
    whole, partitioned, reseeded = (
        tiny(name, "optimizer.lr=0", "train.duration=1", *extra)
        for name, extra in {"whole": [], "partitioned": [engine], "reseeded": ["run.seed=1"]}.items()
    )
    train(whole), train(partitioned, 3), train(reseeded)
    torch.testing.assert_close(weights(partitioned), weights(whole), rtol=0, atol=0)
    first, second = (weights(whole)[f"model.layers.{n}.mlp.up_proj.weight"] for n in (0, 1))
    assert not torch.equal(first, second)
    assert not torch.equal(first, weights(reseeded)["model.layers.0.mlp.up_proj.weight"])
    assert f"{sum(w.numel() for w in weights(whole).values()):,} parameters" in log_of(partitioned)


def test_under_zero3_the_ranks_share_the_drawing_and_no_more_than_a_block_is_ever_whole(tiny):
    config = tiny("run", ZERO3, "model.config.num_hidden_layers=12", "train.duration=1")

    def work():
        from framework.model.building import placement

        draw, seen, whole = placement._draw, [], []

        def watched(*arguments):
            whole.append(sum(p.numel() for p in seen if not p.is_meta))
            return draw(*arguments)

        materialize = placement.meta_copy
        placement._draw, placement.meta_copy = (
            watched,
            lambda model: (seen.extend(model.parameters()), materialize(model))[1],
        )
        Trainer(config).train()
        return whole

    assert on_ranks(2, work) == [[0] * 7, [0] * 6]


def fresh(tiny, family):
    config = tiny("run", f"model.config={json.dumps(keys_of(family, model_type=family))}")
    return ModelBuilder(config, None).build(Placement())


@pytest.mark.parametrize("family", ["granitemoehybrid", "bamba", "falcon_h1", "qwen3_next", "qwen3_5_text"])
def test_a_fresh_hybrids_time_steps_are_spread_as_in_the_mamba_papers(tiny, family):
    named = fresh(tiny, family).named_parameters()
    steps = torch.nn.functional.softplus(torch.cat([p for name, p in named if name.endswith("dt_bias")]))
    assert 0.999e-3 < steps.min() < steps.max() < 0.1001


def test_a_fresh_router_tells_tokens_apart(tiny):
    router = fresh(tiny, "afmoe").model.layers[1].mlp.router
    assert router.gate.weight.std().item() == pytest.approx(0.02, rel=0.3)


def test_a_fresh_table_of_experts_shares_the_tokens_out_evenly(tiny):
    table = fresh(tiny, "deepseek_v4").model.layers[0].mlp.gate.tid2eid
    assert table.flatten().bincount().tolist() == [48] * 4 and (table[:, 0] != table[:, 1]).all()


def test_weights_that_only_a_constructor_sets_get_its_values(tiny):
    ours = fresh(tiny, "apertus").model.layers[1].mlp.act_fn
    assert ours.alpha_p.item() == type(ours)().alpha_p.item()
