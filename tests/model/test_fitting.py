"""`auto` recomputes as few blocks as memory needs, and any share of them trains the same."""

import gc

import pytest
import torch
from as_on_gpu import skip_code_generation
from layouts import assert_follows
from ranks import on_ranks
from runs import At, assert_same_run, log_of, train
from spies import KeptForBackward
from tiny_families import family

from framework import Callback, Trainer, UserError, load_config
from framework.callbacks.monitoring import GarbageCollection
from framework.engine import hardware
from framework.engine.hardware import Hardware
from framework.model.recompute import is_among_recomputed
from framework.plan import Saving
from framework.run.resume_point import ResumePoint
from framework.training import planner
from framework.training.planner import Planner

DEEP = ["model.config.num_hidden_layers=8", "train.duration=3"]


class Recomputed(Callback):
    """Notes the blocks whose attention runs twice in each step."""

    def on_start(self, run):
        self.calls, self.by_step = [], []
        for number, block in enumerate(run.model.model.layers):
            block.self_attn.register_forward_pre_hook(lambda *_, number=number: self.calls.append(number))

    def on_step(self, run):
        once = min(map(self.calls.count, set(self.calls)))
        self.by_step.append(sorted({number for number in self.calls if self.calls.count(number) > once}))
        self.calls.clear()


@pytest.mark.parametrize("blocks", [7, 48, 80])
def test_a_share_is_that_many_blocks(blocks):
    for count in range(blocks + 1):
        assert sum(is_among_recomputed(f"layers.{at}", count / blocks) for at in range(blocks)) == count


def test_a_share_recomputes_those_blocks_and_changes_no_bit(tiny):
    train(share := tiny("share", *DEEP, "model.gradient_checkpointing=0.25"), callbacks=[seen := Recomputed()])
    train(plain := tiny("plain", *DEEP))
    assert seen.by_step == [[0, 4]] * 3 and "recomputed" not in log_of(plain)
    assert_same_run(share, plain)


@pytest.mark.parametrize("value", ["1.5", "25%", "-1", "some"])
def test_another_value_is_refused_with_those_that_would_do(tiny, value):
    with pytest.raises(UserError, match="give auto, selective, true, false, or a share from 0 to 1"):
        tiny("run", f"model.gradient_checkpointing={value}")


def test_only_the_stage_that_does_not_fit_recomputes(tiny, monkeypatch):
    keys = [*DEEP, "train.stages=[{start: 2, seq_len: 96}]", "train.micro_batch_size=1"]
    plans = []
    train(plain := tiny("plain", *keys), callbacks=[At(1, lambda run: plans.append(run.plan))])
    monkeypatch.setattr(hardware, "usable_memory", lambda *_: sum(stage.memory for stage in plans[0].stages) / 2)
    train(tight := tiny("tight", *keys), callbacks=[seen := Recomputed()])
    assert seen.by_step[:2] == [[], []] and 2 < len(seen.by_step[2]) < 7
    assert_same_run(tight, plain)


@pytest.mark.matrix
def test_lean_blocks_keep_less_and_train_the_same(tiny):
    configs = {lean: tiny(f"lean-{lean}", family("qwen3"), "model.compile=true", "train.duration=2") for lean in (0, 1)}

    def kept_by(lean):
        planner.fit_in = lambda *_: (6, Saving(lean=bool(lean)))
        skip_code_generation()
        torch.compiler.reset()
        Trainer(configs[lean], callbacks=[kept := KeptForBackward("model.layers.0")]).train()
        return kept.bytes

    ((plain, lean),) = on_ranks(1, lambda: [kept_by(lean) for lean in configs])
    assert lean < 0.8 * plain
    assert_follows(configs[1], configs[0])


def planned(recipe, gpus, *overrides):
    config = load_config(recipe, ["model.compile=true", *overrides])
    made = Planner.ahead_of_job(config, None, Hardware.of_gpu_type("H100", gpus), ResumePoint())
    return made.fit(0, made.plan(None, lambda: None)), made.hardware.capacity


@pytest.mark.matrix
def test_the_70b_recipe_would_not_fit_with_one_block_fewer_recomputed():
    (engine, memory), capacity = planned("llama-70b", 512)
    share = engine.saving.recomputed
    assert 0 < share <= 0.3 and engine.saving.lean
    needs = [memory.of_step(1, Saving(each, lean=True)).total for each in (share, share - 1 / 80)]
    assert needs[0] <= capacity < needs[1]


@pytest.mark.slow
def test_weights_that_stay_gathered_are_gathered_once_and_ranks_collect_garbage_together(tiny):
    configs = [tiny(name, "parallel.fsdp=true", "train.micro_batch_size=1", "train.duration=4") for name in "ab"]

    def work():
        from torch.distributed.fsdp._fully_shard import _fsdp_param_group as units

        gathers, collections, counts, gather = [], [], [], units.foreach_all_gather
        units.foreach_all_gather = lambda *given: gathers.append(1) or gather(*given)
        GarbageCollection.every = 2

        class Count(Callback):
            def on_start(self, run):
                gc.callbacks[:] = [
                    lambda when, of: (when, of["generation"]) == ("stop", 2) and collections.append(run.step)
                ]

            def on_step(self, run):
                self.kept = [[[]] * 2 for _ in range(300_000)]  # Python would now make a full collection of its own.
                counts.append(len(gathers))
                gathers.clear()

            def on_end(self, run):
                gc.callbacks.clear()

        for config, capacity in zip(configs, (2**30, 1), strict=True):
            hardware.usable_memory = lambda *_, capacity=capacity: capacity
            Trainer(config.changed(model={"gradient_checkpointing": False}), callbacks=[Count()]).train()
        return counts[1], counts[5], collections

    assert on_ranks(2, work) == [(3, 3 * 5, [2, 4, 2, 4])] * 2
    assert_same_run(*configs)
