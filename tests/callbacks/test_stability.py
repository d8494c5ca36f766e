"""Gradients that are not finite, and loss spikes."""

import pytest
import torch
from instability import ROLLBACK, Poison, Spike
from runs import ZERO3, assert_same_run, log_of, metrics, saved_steps, train, weights

from framework import Callback
from framework.system.errors import RunError


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, []),
        (2, []),
        (2, ["optimizer.name=muon", "optimizer.max_grad_norm=null"]),
        *((2, [f"train.deepspeed={name}"]) for name in ("zero1", "zero2", "zero3", "zero2_offload")),
        *(
            pytest.param(2, [f"train.deepspeed={name}", "train.precision=bf16"], marks=pytest.mark.slow)
            for name in ("zero1", "zero2", "zero3_offload")
        ),
    ],
)
@pytest.mark.slow
def test_a_gradient_that_is_not_finite_never_reaches_the_weights(tiny, ranks, overrides):
    poisoned, skipping = tiny("poisoned", *overrides), tiny("skipping", "train.skip_steps=[[3, 4]]", *overrides)
    rows = train(poisoned, ranks, callbacks=[Poison([3]), Poison([4], torch.inf)])
    train(skipping, ranks)
    assert [row["step"] for row in rows if row["train/grad_norm"] is None] == [3, 4]
    assert rows[-1]["train/skipped_steps"] == 2
    torch.testing.assert_close(weights(poisoned), weights(skipping), rtol=0, atol=0)


def test_a_streak_of_them_stops_the_run_with_its_cause(tiny):
    config = tiny("run", "stability.max_nonfinite_steps=3")
    with pytest.raises(RunError, match=r"3 steps in a row, up to step 7: the loss is \d.*backward pass"):
        train(config, callbacks=[Poison([2, 3, 5, 6, 7])])


@pytest.mark.parametrize(("ranks", "engine"), [(1, []), (2, [ZERO3, "train.precision=bf16"])])
def test_a_spike_rolls_back_and_ends_like_a_run_that_skipped_those_steps(tiny, ranks, engine):
    config, skipping = (
        tiny("spiking", *ROLLBACK, *engine),
        tiny("skipping", *ROLLBACK, *engine, "train.skip_steps=[[7, 9], [13, 15]]"),
    )
    train(config, ranks, callbacks=[Spike(9, 15)])
    train(skipping, ranks)
    assert_same_run(config, skipping)
    assert "at step 9. Going back to step 4, and skipping steps 7 to 9" in log_of(config)
    assert saved_steps(config) == [16, 20]


def test_the_skips_of_a_rollback_survive_a_resume(tiny):
    class StopAfterRollback(Callback):
        def on_step(self, run):
            if run.state.rollbacks:
                run.request_stop()

    config = tiny("run", *ROLLBACK, "checkpoint.every=100")
    train(config, callbacks=[Spike(9), StopAfterRollback()])
    assert metrics(config)[-1]["step"] == 1
    assert [row["step"] for row in train(config) if "train/loss" not in row] == [7, 8, 9]


def test_rollbacks_are_bounded(tiny):
    with pytest.raises(RunError, match="at step 18, after 2 rollbacks"):
        train(tiny("run", *ROLLBACK), callbacks=[Spike(8, 13, 18)])
