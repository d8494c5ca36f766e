"""What a run reports."""

import gzip
import itertools
import json
import time

import pytest
import torch
from runs import At, log_of, train, write_corpus

from framework import Callback, Trainer, UserError


def test_a_row_holds_the_mean_since_the_last_and_totals_since_the_start(tiny):
    each, some = train(tiny("each")), train(tiny("some", "log.every=3", "eval.every=null"))
    assert [row["step"] for row in some] == [3, 6, 8]
    assert some[1]["train/loss"] == pytest.approx(sum(row["train/loss"] for row in each[3:6]) / 3, rel=1e-3)
    assert [row["train/tokens"] for row in some] == [each[step - 1]["train/tokens"] for step in (3, 6, 8)]
    last = some[-1]
    assert last["perf/tokens_per_second"] * last["perf/step_seconds"] * 2 == pytest.approx(
        last["train/tokens"] - some[1]["train/tokens"]
    )
    parts = sum(last[f"perf/{part}_seconds"] for part in ("data", "forward_backward", "optimizer"))
    assert 0 < parts < last["perf/step_seconds"] < last["perf/elapsed_seconds"]
    assert last["perf/mfu"] > 0 and last["train/words"] > 0 and 0 < last["train/epoch"] < 1


def test_evaluation_is_no_part_of_a_steps_time(tiny):
    class Slow(Callback):
        def on_evaluate(self, run):
            time.sleep(0.5)

    rows = train(tiny("run", "eval.at_start=true", "eval.every=1", "train.duration=2"), callbacks=[Slow()])
    for before, row in itertools.pairwise(rows):
        assert 0 < row["perf/step_seconds"] < row["perf/elapsed_seconds"] - before["perf/elapsed_seconds"] - 0.49


def test_each_source_reports_its_epochs(tiny, tmp_path):
    small = write_corpus(tmp_path / "small.jsonl", documents=30, seed=1)
    row = train(tiny("run", "data.sources.0.weight=1", f"data.sources.1={{name: small, path: {small}, weight: 1}}"))[-1]
    assert row["train/small/epoch"] == pytest.approx(10 * row["train/text/epoch"], rel=0.2)


def test_logs_can_go_elsewhere_with_a_trace_of_chosen_steps(tiny, tmp_path):
    train(tiny("run", f"log.dir={tmp_path / 'logs'}", "log.profile=[1, 3]"))
    assert "Step 8/8" in (tmp_path / "logs/train.log").read_text()
    traces = sorted((tmp_path / "logs/profile").glob("*.json.gz"))
    assert [trace.name for trace in traces] == ["step-00000001.json.gz", "step-00000003.json.gz"]
    events = json.loads(gzip.decompress(traces[1].read_bytes()))["traceEvents"]
    assert sum(event["name"].startswith("Optimizer.step") for event in events) == 1


@pytest.mark.parametrize(
    ("overrides", "remedy"),
    [
        ([], "set train.micro_batch_size=3 .it is 6, as auto chose., "),
        (["train.stages=[{start: 4, global_batch_size: 4}]"], "set train.micro_batch_size=2 .*"),
        (["train.stages=[{start: 1, global_batch_size: 8}]"], "set train.stages.0.micro_batch_size=4 .*"),
        (["train.micro_batch_size=1"], ""),
    ],
)
def test_running_out_of_memory_says_what_to_change(tiny, overrides, remedy):
    from runs import At

    config = tiny("run", *overrides)
    with pytest.raises(UserError, match=f"Out of memory. In this order: {remedy}set model.gradient_checkpointing"):
        Trainer(config, callbacks=[At(2, lambda _: torch.empty(2**60, dtype=torch.uint8))]).train()
    assert "Out of memory" in log_of(config)


def test_a_misspelt_hook_is_refused(tiny):
    class Misspelt(Callback):
        def on_step_end(self, run):
            raise AssertionError

    with pytest.raises(UserError, match=r"Misspelt.on_step_end is not a hook.* Did you mean 'on_step'\?"):
        train(tiny("run", "train.duration=1"), callbacks=[Misspelt()])


def test_a_callback_that_logs_text_is_told_the_key(tiny):
    with pytest.raises(TypeError, match="'mood' is 'fine'"):
        train(tiny(), callbacks=[At(1, lambda run: run.log({"mood": "fine"}))])


def test_the_time_left_is_unknown_until_a_step_has_been_timed(tiny):
    seen = []
    looking = At(1, lambda run: seen.append(run.folder.status().seconds_left))
    train(tiny("run", "eval.at_start=true", "train.duration=2"), callbacks=[looking])
    assert seen == [None]
