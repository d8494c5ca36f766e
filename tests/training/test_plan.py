"""The plan that a job makes from a miniature, and what happens where the built model is different."""

import json
import shutil

import pytest
import torch
from commands import figures
from runs import ROOT, At, train
from tiny_families import family
from transformers import LlamaConfig, LlamaForCausalLM

from framework import UserError
from framework.checkpoint.manifest import Checkpoint
from framework.config.changes import meaning_of
from framework.config.values import Change
from framework.engine.hardware import Hardware
from framework.model.building.builder import ModelBuilder
from framework.model.probes import probe_miniature
from framework.planning.forecast import forecast

SHAPE = LlamaConfig(vocab_size=64, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)


def plan_of(config, **given):
    train(config, **given)
    return Checkpoint.find(config.run.dir).manifest.plan


@pytest.mark.parametrize(("name", "isolated"), [("llama", True), ("mamba", False)])
def test_plan_and_inspect_agree_with_the_job_before_it_has_run(tiny, tmp_path, name, isolated):
    config = tiny("run", family(name), "train.duration=2")
    (file := tmp_path / "run.json").write_text(json.dumps(config.model_dump(mode="json")))
    positions = figures("inspect", file, "--step=1")["position_ids"]
    assert any(row != [*range(len(row))] for row in positions) == isolated
    foreseen, plan = forecast(config, Hardware.of_this_machine(1), 0.4).plan, plan_of(config)
    assert (plan.isolated, foreseen.isolated, foreseen.kernels, foreseen.stages) == (
        isolated,
        isolated,
        plan.kernels,
        plan.stages,
    )


def test_the_miniature_leaves_the_generators_alone(tiny):
    model = ModelBuilder(config := tiny("run", "model.config.vocab_size=64"), None).meta_model
    before = torch.get_rng_state()
    assert probe_miniature(model, config).leak is None
    assert torch.get_rng_state().equal(before)


def test_a_subclass_with_more_arguments_is_isolated(tiny):
    class Named(LlamaForCausalLM):
        def __init__(self, config, name):
            super().__init__(config)

    assert plan_of(tiny("run", "train.duration=1"), model=Named(SHAPE, "mine")).isolated


def test_a_leak_that_only_the_built_model_has_is_refused_and_a_setting_avoids_the_trial(tiny):
    def shifting():
        model = LlamaForCausalLM(SHAPE)
        model.model.embed_tokens.register_forward_hook(lambda _, __, values: values.cumsum(1))
        return model

    with pytest.raises(UserError, match=r"Set data\.isolate_documents=false"):
        train(tiny("auto"), model=shifting())

    def without_positions(_model, _arguments, named):
        assert "position_ids" not in named

    (model := shifting()).register_forward_pre_hook(without_positions, with_kwargs=True)
    assert not plan_of(tiny("off", "train.duration=1", "data.isolate_documents=false"), model=model).isolated


def test_the_memory_is_planned_anew_if_a_kernel_gives_way(tiny):
    class Head(torch.nn.Linear):
        pass

    plain, other = LlamaForCausalLM(SHAPE), LlamaForCausalLM(SHAPE)
    other.lm_head.__class__ = Head
    chunked, full = (plan_of(tiny(name, "train.duration=1"), model=m) for name, m in (("a", plain), ("b", other)))
    assert (chunked.kernels, full.kernels) == (("chunked loss",), ())
    assert full.stages[0].memory > chunked.stages[0].memory


def test_deepspeeds_file_is_not_read_again_at_a_stage(tiny, tmp_path):
    file = shutil.copy(ROOT / "ds_configs/zero2.json", tmp_path / "ds.json")
    config = tiny(
        "run", f"train.deepspeed={file}", "train.duration=3", "train.stages=[{start: 2, global_batch_size: 2}]"
    )
    assert len(train(config, callbacks=[At(1, lambda _: file.unlink())])) == 3


@pytest.mark.parametrize(
    ("key", "meaning"),
    [
        ("log.wandb.name", Change.FREE),
        ("optimizer.groups.0.lr_ratio", Change.LEARNT),
        ("optimizer.implementation", Change.FREE),
        ("data.sources.1.weight", Change.LOSS),
        ("data.sources.1.path", Change.NOTED),
        ("data.validation.sources.0.path", Change.COMPARED),
        ("data.fim.rate", Change.BRANCH),
        ("model.config.hidden_size", Change.COMPARED),
    ],
)
def test_a_key_has_the_meaning_of_its_innermost_annotation(key, meaning):
    assert meaning_of(key) is meaning
