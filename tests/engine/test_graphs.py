"""All of the graph runner but the capture, which tests/gpu/ covers."""

import random

import pytest
import torch
from runs import DROPOUT, At, assert_close, assert_same_run, log_of, train, weights
from step_reference import WHOLE_BATCH, llama, plain_loop, uneven_rows
from tiny_families import family
from torch import nn

from framework.engine.graphs import GraphRunner
from framework.system.errors import UserError

GRAPHS = "model.cuda_graphs=true"
EVENTFUL = [DROPOUT, "train.micro_batch_size=1", "train.skip_steps=[[3, 3]]", "eval.every=2", "eval.prompts=[the]"]


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [(1, []), (1, ["train.precision=bf16", "optimizer.name=muon"]), (2, ["data.isolate_documents=false"])],
)
def test_replays_equal_eager_steps_with_dropout_accumulation_skips_and_evaluations(tiny, ranks, overrides):
    train(eager := tiny("eager", *EVENTFUL, *overrides), ranks)
    for stop in (5, "null"):
        train(replayed := tiny("replayed", *EVENTFUL, *overrides, GRAPHS, f"run.stop_after_step={stop}"), ranks)
    assert "CUDA graphs" in log_of(replayed) and "CUDA graphs" not in log_of(eager)
    assert_same_run(replayed, eager)


@pytest.mark.parametrize("chunked", ["true", "false"])
def test_masked_targets_follow_a_plain_loop(tiny, chunked):
    overrides = ["train.micro_batch_size=1", "train.z_loss=0.01", f"model.chunked_loss={chunked}"]
    config = tiny("run", "tokenizer.train=null", *WHOLE_BATCH, GRAPHS, *overrides)
    rows = train(config, model=llama(), train_data=uneven_rows())
    assert_close(rows, plain_loop(llama(), uneven_rows(), z_loss=0.01))


def test_the_balancing_loss_is_that_of_an_eager_step(tiny):
    replayed, eager = (train(tiny(name, family("mixtral"), f"model.cuda_graphs={name}")) for name in ("true", "false"))
    assert_close(replayed, eager)
    assert [row["train/router_loss"] for row in replayed] == [row["train/router_loss"] for row in eager]


def test_fifty_packed_batches_share_a_few_graphs(tiny, monkeypatch):
    captures, capture = [], GraphRunner._capture
    monkeypatch.setattr(GraphRunner, "_capture", lambda self, run: captures.append(run) or capture(self, run))
    train(tiny("run", GRAPHS, "train.duration=50", "data.seq_len=96", "eval.every=null", "checkpoint.every=null"))
    assert 1 <= len(captures) <= 3


class Normalized(nn.Module):
    """Its forward pass changes its buffers, and with `quirk` it does on the host what no replay would repeat."""

    def __init__(self, quirk=None):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head, self.quirk, self.calls = nn.Embedding(41, 8), nn.Linear(8, 41), quirk, 0
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, ids):
        hidden = self.embedding(ids)
        if self.training:
            self.mean.lerp_(hidden.detach().mean((0, 1)), 0.5)
            self.calls += self.quirk == "counts"
            hidden = hidden * (random.random() if self.quirk == "draws" else 1)
        return self.head(hidden - self.mean)


def train_module(tiny, name, model, *overrides, **given):
    rows = [{"input_ids": row["input_ids"]} for row in uneven_rows()]
    train(config := tiny(name, "tokenizer.train=null", *WHOLE_BATCH, *overrides), model=model, train_data=rows, **given)
    return config


def test_rehearsals_leave_the_buffers_as_they_were(tiny):
    replayed = train_module(tiny, "replayed", Normalized(), GRAPHS)
    assert_same_run(replayed, train_module(tiny, "eager", Normalized()))
    assert weights(replayed)["mean"].abs().sum() > 0


@pytest.mark.parametrize("quirk", ["counts", "draws"])
def test_a_model_that_works_on_the_host_is_refused(tiny, quirk):
    with pytest.raises(UserError, match="cuda_graphs is true, but the model keeps count or draws random numbers"):
        train_module(tiny, "run", Normalized(quirk), GRAPHS)


def test_a_setting_that_a_callback_changes_is_recorded_anew(tiny, monkeypatch):
    steps, rehearse = [], GraphRunner._rehearse
    monkeypatch.setattr(GraphRunner, "_rehearse", lambda self, run: steps.append(run) or rehearse(self, run))
    train_module(tiny, "run", Normalized(), GRAPHS, callbacks=[At(2, lambda run: setattr(run.model, "calls", 7))])
    assert len(steps) == 2


def test_auto_gives_way_to_a_hook_and_trains_the_same(tiny, monkeypatch):
    monkeypatch.setattr("framework.training.planner.Planner._records_graphs", lambda *_: True)
    calls = []
    hooking = At(2, lambda run: run.model.model.norm.register_forward_hook(lambda m, *_: calls.append(m.training)))
    train(hooked := tiny("hooked", DROPOUT), callbacks=[hooking])
    assert sum(calls) == 6 and "CUDA graphs are off from here on, because the model has hooks" in log_of(hooked)
    monkeypatch.undo()
    train(eager := tiny("eager", DROPOUT))
    assert_same_run(hooked, eager)


def test_a_replay_that_does_nothing_is_found_out(tiny, monkeypatch):
    monkeypatch.setattr(GraphRunner, "_capture", lambda self, run: (lambda loss: lambda: loss)(run()))
    with pytest.raises(UserError, match="a replay gives another loss or gradient"):
        train(tiny("run", GRAPHS))


def test_graphs_are_refused_under_zero(tiny):
    with pytest.raises(UserError, match="cuda_graphs is true, but ZeRO"):
        train(tiny("run", GRAPHS, "train.deepspeed=zero2"))
