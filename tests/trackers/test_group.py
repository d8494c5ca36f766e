"""The trackers keep one history across resumes."""

import json
import time

import pytest
from ranks import Exited, die, on_ranks
from runs import At, metrics
from wandb_files import offline_records

from framework import Trainer


@pytest.fixture(autouse=True)
def wandb_folders(tmp_path, monkeypatch):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb"))


def test_a_run_that_was_stopped_and_then_died_after_a_checkpoint_has_one_history(tiny):
    overrides = ["train.duration=10", "checkpoint={every: 5, background: false}", "eval.prompts=[the]", "eval.every=7"]
    config = tiny(
        "run", *overrides, "log.tensorboard=true", "log.wandb={project: p, group: g, job_type: j, mode: offline}"
    )
    Trainer(config, callbacks=[At(2, lambda run: run.request_stop())]).train()
    with pytest.raises(Exited):
        on_ranks(1, lambda: Trainer(config, callbacks=[At(9, die)]).train())
    with (config.run.dir / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "train/lo')
    time.sleep(1)  # TensorBoard reads its files in the order of their names, which have the second and then the pid.
    Trainer(config).train()

    rows = metrics(config)
    assert [row["step"] for row in rows] == list(range(1, 11))
    records = [
        record
        for file in sorted(config.run.dir.glob("wandb/offline-run-*/*.wandb"))
        for record in offline_records(file)
    ]
    assert len(list(config.run.dir.glob("wandb/superseded/offline-run-*"))) == 1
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


def test_rows_that_a_killed_job_has_uploaded_are_not_sent_again(tiny):
    Trainer(tiny("run", "log.wandb={mode: offline}", "run.stop_after_step=3")).train()
    config = tiny("run", "log.wandb={mode: offline}")
    (first,) = config.run.dir.glob("wandb/offline-run-*/*.wandb")
    first.with_name("last-step").unlink()
    first.with_suffix(".wandb.synced").touch()
    Trainer(config).train()
    files = sorted(config.run.dir.glob("wandb/offline-run-*/*.wandb"))
    records = [record for file in files for record in offline_records(file) if record.HasField("history")]
    assert [record.history.step.num for record in records] == list(range(1, 9))
