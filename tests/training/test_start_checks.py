"""No setting and no weight is dropped in silence. Each is honoured, or refused before the first step."""

import pytest
import torch
from bases import pretrained, save_base
from commands import Bigram
from runs import train
from safetensors.torch import load_file, save_file

from framework import RunError, Trainer, UserError


def assert_refused(config, message, **given):
    with pytest.raises(UserError, match=message):
        train(config, **given)
    assert not (config.run.dir / "metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.stages=[{start: 8, global_batch_size: 12}]", "train.stages has one that would follow step 8"),
        ("data.stages=[{start: 1M tokens, weights: {text: 1}}]", "data.stages has one that would follow"),
        ("train.skip_steps=[[9, 12]]", "skip_steps has"),
        ("checkpoint.keep_steps=[4, 99]", "keep_steps has 99"),
        ("log.profile=[200]", "profile has 200"),
        ("schedule={name: wsd, warmup: 2, decay: 7}", "only 6 follow the warmup"),
        ("model.config.rope_theta='5e5'", "Remove its quotes"),
        ("model.overrides.rope_scaling={rope_type: linear, factor: '2'}", "Remove its quotes"),
        ("train.stages=[{start: 4, overrides: {rope_theta: '5e5'}}]", "Remove its quotes"),
    ],
)
def test_a_setting_that_could_not_take_effect_is_refused(tiny, setting, message):
    assert_refused(tiny("run", setting), message)


@pytest.mark.parametrize("setting", ["train.skip_steps=[[3, 6]]", "checkpoint.keep_steps=[3]"])
def test_a_setting_for_steps_that_are_taken_is_refused(tiny, setting):
    train(tiny("run", "run.stop_after_step=4"))
    with pytest.raises(UserError, match="the steps up to 4 are taken"):
        train(tiny("run", setting))


def test_a_cooldown_takes_its_parents_config_but_no_other_rate(tiny):
    later = "checkpoint.keep_steps=[4, 8]", "checkpoint.milestones=[8]"
    train(parent := tiny("parent", *later))
    cooling = (
        *later,
        f"run.init_from={parent.run.dir}/checkpoints/step-00000004",
        "schedule.name=cooldown",
        "train.duration=6",
    )
    assert_refused(tiny("run", *cooling, "optimizer.lr=1e-3"), "a cooldown starts from the rate")
    assert Trainer(tiny("run", *cooling)).train().finished


def test_a_weight_for_only_some_sources_is_refused(tiny, corpus):
    second = f"data.sources.1={{path: {corpus}, weight: 0.5}}"
    assert_refused(tiny("run", second), "text has no weight")
    train(tiny("run", second, "data.sources.1.weight=0", "run.stop_after_step=2"))
    with pytest.raises(UserError, match="text has no weight"):
        train(tiny("run", second))


@pytest.mark.parametrize(
    ("kept", "settings"),
    [("embed_tokens|model.norm", []), ("^(?!.*1.mlp.up)", ["model.overrides.num_hidden_layers=3"])],
)
def test_a_pretrained_model_that_lacks_weights_is_refused(tiny, tmp_path, kept, settings):
    import re

    file = save_base(tmp_path / "base") / "model.safetensors"
    save_file({name: each for name, each in load_file(file).items() if re.search(kept, name)}, file)
    assert_refused(tiny("run", *pretrained(file.parent), *settings), "model.pretrained lacks")


@pytest.mark.parametrize(
    "change",
    [
        ["model.config.num_hidden_layers=1"],
        ["model.config.num_attention_heads=6", "model.config.num_key_value_heads=2", "model.config.head_dim=4"],
        ["model.config.tie_word_embeddings=true"],
    ],
)
def test_weights_are_not_taken_into_another_architecture(tiny, change):
    sizes = "model.config.head_dim=8", "model.config.tie_word_embeddings=false"
    train(parent := tiny("parent", *sizes, "train.duration=1"))
    alone = *sizes, f"run.init_from={parent.run.dir}", "run.init_weights_only=true"
    assert_refused(tiny("run", *alone, *change), "is of another model")
    assert Trainer(tiny("run", *alone, "model.config.rope_theta=500", "train.duration=1")).train().finished


def test_an_adapter_is_not_taken_onto_other_targets_or_another_base(tiny, tmp_path):
    start = *pretrained(save_base(tmp_path / "base")), "model.lora={r: 2}", "train.duration=1"
    train(parent := tiny("parent", *start))
    other = f"model.pretrained={save_base(tmp_path / 'other', seed=1)}"
    for change in ("model.lora.targets=[q_proj]", "model.lora.alpha=2", other):
        assert_refused(
            tiny("run", *start, f"run.init_from={parent.run.dir}", "run.init_weights_only=true", change),
            "is of another model",
        )


def test_weights_are_not_taken_without_the_rope_that_a_stage_gave_them(tiny):
    train(parent := tiny("parent", "train.duration=2", "train.stages=[{start: 1, overrides: {rope_theta: 500}}]"))
    alone = f"run.init_from={parent.run.dir}", "run.init_weights_only=true", "train.duration=1"
    assert_refused(tiny("run", *alone), "the parent's stages had set rope_parameters")
    assert Trainer(tiny("run", *alone, "model.overrides.rope_theta=500")).train().finished


class Peeking(Bigram):
    def forward(self, ids):
        return self.head(self.embedding(ids) + self.embedding(ids.roll(-1, 1)).cumsum(1).flip(1))


def test_a_module_that_sees_later_tokens_is_refused_unless_it_says_so(tiny):
    assert_refused(tiny(), "is not causal", model=(module := Peeking(99, 8)))
    module.is_causal = False
    assert Trainer(tiny(), model=module).train().finished


@pytest.mark.parametrize("cause", ["nan", "nan in a branch", "skips"])
def test_a_run_in_which_no_step_counts_has_failed(tiny, cause):
    class Broken(Bigram):
        def forward(self, ids):
            return super().forward(ids) * (torch.nan if self.training and self.is_broken else 1)

    module, settings = Broken(99, 8), ["train.skip_steps=[[1, 8]]"] if cause == "skips" else []
    module.is_broken = False
    if "branch" in cause:
        train(parent := tiny("parent", "run.stop_after_step=4"), model=module)
        settings = [f"run.init_from={parent.run.dir}"]
    module.is_broken = "nan" in cause
    with pytest.raises(RunError, match="No step has changed the weights"):
        train(config := tiny("run", *settings), model=module)
    assert not (config.run.dir / "final").exists()
