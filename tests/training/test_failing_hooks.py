"""An evaluation or a callback that fails costs no save, and the resumed run is the unbroken one."""

import os

import pytest
import torch
from ranks import on_ranks
from runs import DROPOUT, ZERO3, At, assert_same_run, saved_steps, train, weights

from framework import Callback, Trainer, UserError


class Shrink(Callback):
    """It edits the weights and keeps a count, so that a call too many or too few shows."""

    def __init__(self, fails=None):
        self.fails, self.calls = fails, 0

    def call(self, run, hook):
        if (hook, run.step, run.rank) == self.fails:
            raise ZeroDivisionError
        self.calls += 1
        run.log({hook: self.calls})
        run.model.model.norm.weight.data.mul_(0.9)

    def on_step(self, run):
        self.call(run, "on_step")

    def on_evaluate(self, run):
        self.call(run, "on_evaluate")

    def state_dict(self):
        return self.calls

    def load_state_dict(self, calls):
        self.calls = calls


@pytest.mark.parametrize("hook", ["on_step", "on_evaluate"])
@pytest.mark.parametrize("step", [4, 8])
def test_the_step_is_saved_and_the_next_job_goes_on_at_the_callback_that_failed(tiny, hook, step):
    settings = DROPOUT, "checkpoint.export_every=4", "checkpoint.keep=1"
    train(whole := tiny("whole", *settings), callbacks=[Shrink(), Shrink(), Shrink()])
    with pytest.raises(ZeroDivisionError):
        train(config := tiny("run", *settings), callbacks=[Shrink(), Shrink((hook, step, 0)), Shrink()])
    assert saved_steps(config)[-1] == step
    train(config, callbacks=[Shrink(), Shrink(), Shrink()])
    assert_same_run(config, whole)
    for name in ("final", "exports/step-00000004", "exports/step-00000008"):
        assert len({(each.run.dir / name / "model.safetensors").read_bytes() for each in (config, whole)}) == 1


def test_a_callback_that_fails_on_one_rank_costs_no_save(tiny):
    with pytest.raises(Exception, match="ZeroDivisionError"):
        train(config := tiny(), 2, callbacks=[At(4, lambda run: 1 / 0, rank=1)])
    assert saved_steps(config) == [4]
    train(config, 2), train(whole := tiny("whole"), 2)
    assert_same_run(config, whole)


def flip_rows(run):
    weight = run.model.model.layers[0].mlp.down_proj.weight
    if hasattr(weight, "ds_id"):
        import deepspeed

        with deepspeed.zero.GatheredParameters([weight], modifier_rank=0):
            weight.data.copy_(weight.data.flip(0))
    else:
        weight.data.copy_(weight.data.flip(0))


def swap_words(run):
    """Its values move by whole 64-bit words, which leaves their sum as it is."""
    values = run.model.model.layers[0].mlp.down_proj.weight.data.view(-1)
    values[:8] = values[:8].roll(4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "edit"),
    [([], swap_words), ([], flip_rows), (["train.deepspeed=zero2"], flip_rows), ([ZERO3], flip_rows)],
)
def test_an_edit_that_only_moves_values_reaches_the_checkpoint(tiny, engine, edit):
    settings, name = (
        ("train.precision=bf16", "optimizer.lr=0", "train.duration=2", *engine),
        "model.layers.0.mlp.down_proj.weight",
    )
    train(plain := tiny("plain", *settings), 1 + len(engine))
    train(edited := tiny("edited", *settings), 1 + len(engine), callbacks=[At(1, edit)])
    expected = weights(plain)[name].bfloat16()
    if edit is flip_rows:
        expected = expected.flip(0)
    else:
        expected.view(-1)[:8] = expected.view(-1)[:8].roll(4)
    torch.testing.assert_close(weights(edited)[name].bfloat16(), expected, rtol=0, atol=0)


def test_a_hook_that_writes_to_no_tensor_costs_no_pass_over_the_weights(tiny, monkeypatch):
    from framework.engine.flat import FlatWeights

    monkeypatch.setattr(FlatWeights, "adopt_edits", None)
    read = At(2, lambda run: run.log({"norm": run.model.model.norm.weight.norm()}))
    assert train(tiny("run", "train.precision=bf16", "train.duration=2"), callbacks=[read])[-1]["norm"] > 0


def test_a_callback_with_half_of_a_state_is_refused(tiny):
    class Half(Callback):
        def state_dict(self):
            return 1

    with pytest.raises(UserError, match="needs both state_dict and load_state_dict"):
        train(tiny(), callbacks=[Half()])


def test_a_resume_that_forgets_a_callback_with_a_state_is_refused_and_a_branch_is_not(tiny):
    class Counting(Callback):
        def state_dict(self):
            return {"count": 1}

        def load_state_dict(self, state):
            pass

    train(parent := tiny("run", "run.stop_after_step=4"), callbacks=[Counting()])
    with pytest.raises(UserError, match="a state of the callback Counting, which this job lacks"):
        train(tiny())
    assert train(tiny("branch", f"run.init_from={parent.run.dir}"))[-1]["step"] == 8


class Unlucky(Callback):
    """It fails once at step 4, when it has done its work."""

    def __init__(self, work, fails_on=None):
        self.work, self.fails_on, self.count, self.sum = work, fails_on, 0, torch.zeros(1)

    def on_step(self, run):
        self.count += 1
        if self.work == "weights":
            run.model.model.norm.weight.data.mul_(0.9)
        elif self.work == "tensor":
            self.sum += 1
        else:
            self.sum = self.sum + torch.ones(1).mul_(2)
        run.log({"count": self.count, "sum": self.sum})
        if (run.step, run.rank) == (4, self.fails_on):
            raise ZeroDivisionError

    def state_dict(self):
        return {"count": self.count, "sum": self.sum}

    def load_state_dict(self, state):
        self.count, self.sum = state["count"], state["sum"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("work", "ranks", "settings", "saved"),
    [
        ("numbers", 1, [], [2, 4]),
        ("numbers", 2, [], [2, 4]),
        ("tensor", 1, [], [2]),
        ("weights", 1, [], [2]),
        ("weights", 2, ["train.precision=bf16"], [2]),
    ],
)
def test_the_work_of_a_hook_that_failed_is_not_done_twice(tiny, work, ranks, settings, saved):
    train(whole := tiny("whole", "checkpoint.every=2", *settings), ranks, callbacks=[Unlucky(work)])
    with pytest.raises(Exception, match=r"ZeroDivisionError|^$"):
        train(config := tiny("run", "checkpoint.every=2", *settings), ranks, callbacks=[Unlucky(work, ranks - 1)])
    assert saved_steps(config) == saved
    train(config, ranks, callbacks=[Unlucky(work)])
    assert_same_run(config, whole)


def test_a_step_that_a_failure_left_unfinished_keeps_its_stop_its_protection_and_its_settings(tiny):
    stop = At(4, lambda run: run.request_stop())
    with pytest.raises(ZeroDivisionError):
        train(tiny("run", "checkpoint.keep_steps=[4]"), callbacks=[stop, At(4, lambda run: 1 / 0)])
    with pytest.raises(UserError, match="has yet to get through its callbacks"):
        train(tiny("run", "optimizer.lr=0.5"))
    (mine := tiny().run.dir / "checkpoints/step-00000004/mine.txt").write_text("mine")
    assert train(tiny("run", "checkpoint.keep=1"), callbacks=[stop, At(4, lambda run: None)])[-1]["step"] == 4
    train(config := tiny("run", "checkpoint.keep=1"))
    assert saved_steps(config) == [4, 8] and len([*config.run.dir.rglob(mine.name)]) == 1


def test_a_callback_may_be_passed_on_one_rank_only(tiny):
    config = tiny()

    def work():
        return Trainer(config, callbacks=[At(4, print)] if os.environ["RANK"] == "0" else []).train().finished

    assert on_ranks(2, work) == [True, True]
