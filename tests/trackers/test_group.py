"""The trackers keep one history across resumes."""

import json
import time

import pytest
from ranks import Exited, die, on_ranks
from runs import At, metrics

from framework import Trainer
from framework.callbacks.trackers import offline_records


def test_a_run_that_died_after_its_checkpoint_has_one_history(tiny):
    overrides = ["train.duration=10", "checkpoint={every: 5, background: false}", "eval.prompts=[the]", "eval.every=7"]
    config = tiny(
        "run", *overrides, "log.tensorboard=true", "log.wandb={project: p, group: g, job_type: j, mode: offline}"
    )
    with pytest.raises(Exited):
        on_ranks(1, lambda: Trainer(config, callbacks=[At(9, die)]).train())
    with (config.run.dir / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "train/lo')
    time.sleep(3)  # wandb's own process writes down what it has, and leaves.
    on_ranks(1, lambda: Trainer(config).train())

    rows = metrics(config)
    assert [row["step"] for row in rows] == list(range(1, 11))
    records = [
        record
        for file in sorted(config.run.dir.glob("wandb/offline-run-*/*.wandb"))
        for record in offline_records(file)
    ]
    runs = {(r.run.run_id, r.run.project, r.run.run_group, r.run.job_type) for r in records if r.HasField("run")}
    assert runs == {((config.run.dir / "wandb-id").read_text(), "p", "g", "j")}
    assert {r.run.resume for r in records if r.HasField("run")} == {True}, "a sync would replace the first job's"
    history = [
        {"/".join(i.nested_key) or i.key: json.loads(i.value_json) for i in r.history.item}
        for r in records
        if r.HasField("history")
    ]
    assert [(row["_step"], row["train/loss"]) for row in history] == [(row["step"], row["train/loss"]) for row in rows]
    assert any(key.startswith("samples") for key in history[-1])

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    scalars = EventAccumulator(str(config.run.dir / "tensorboard")).Reload().Scalars("train/loss")
    assert [(s.step, s.value) for s in scalars] == [(row["step"], pytest.approx(row["train/loss"])) for row in rows]
