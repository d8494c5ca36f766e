"""Branches that keep their parent's plan, and refusals whose advice works."""

import shlex

import pytest
from runs import log_of, saved_steps, train, write_corpus

from framework import UserError, load_config


@pytest.fixture
def mixture(tiny, tmp_path):
    other = write_corpus(tmp_path / "other.jsonl", seed=1)
    keys = [f"data.sources.1={{name: other, path: {other}}}", "train.duration=10", "checkpoint={every: 1, keep: null}"]
    keys += ["data.stages=[{start: 40%, weights: {other: 1}}]", "train.stages=[{start: 80%, global_batch_size: 2}]"]
    return lambda name, *overrides: tiny(name, *keys, *overrides)


def data_of(rows):
    return {row["step"]: (row["train/tokens"], row["train/text/epoch"], row["train/other/epoch"]) for row in rows}


@pytest.mark.parametrize(("step", "duration"), [(2, 20), (5, 20), (2, 5)])
def test_stages_in_percent_stay_where_the_parent_had_them(mixture, step, duration):
    parent = data_of(train(config := mixture("parent")))
    keys = [f"run.init_from={config.run.dir}/checkpoints/step-{step:08d}", f"train.duration={duration}"]
    train(mixture("branch", *keys, f"run.stop_after_step={step + 1}"))
    branch = data_of(train(mixture("branch", *keys)))
    assert {at: branch[at] for at in branch if at <= 10} == {at: parent[at] for at in parent if step < at <= duration}


def test_in_a_longer_run_a_stage_that_has_begun_stays_and_a_later_one_moves(mixture):
    train(mixture("run", "run.stop_after_step=5"))
    rows = data_of(train(mixture("run", "train.duration=20")))
    assert rows[4][1] == rows[20][1], "the first source is never read again"
    assert (rows[16][0] - rows[15][0], rows[17][0] - rows[16][0]) == (6 * 24, 2 * 24)


def test_a_cooldown_takes_its_wsd_parents_config_as_it_is(tiny, tmp_path):
    parent = tiny("parent", "schedule={name: wsd, warmup: 2, decay: 25%, min_lr_ratio: 0}", "run.stop_after_step=4")
    train(parent)
    keys = [
        f"run.dir={tmp_path / 'cooled'}",
        f"run.init_from={parent.run.dir}",
        "schedule.name=cooldown",
        "train.duration=7",
    ]
    config = load_config(parent.run.dir / "config.yaml", keys)
    assert [row["train/lr"] for row in train(config)] == pytest.approx([2e-3, 1e-3, 0])
    assert "A cooldown takes no decay" in log_of(config)


@pytest.mark.parametrize("first", ["run.stop_after_step=4", "train.duration=8"], ids=["stopped", "finished"])
@pytest.mark.parametrize(
    ("changes", "causes", "purpose", "first_step"),
    [
        (["train.global_batch_size=4", "data.seq_len=30"], ["global_batch_size was 6", "seq_len was 24"], "a stage", 1),
        (["train.stages=[{start: 1, global_batch_size: 4}]"], ["train.stages.0 was not set"], "a stage", 1),
        (["train.stages=[{start: 200 tokens, global_batch_size: 4}]"], ["would follow step 2"], "a stage", 1),
        (["run.seed=1", "data.seq_len=30", "OTHER"], ["seed was 0", "seq_len"], "branch", None),
        (
            ["optimizer.name=muon", "model.freeze=['*norm*']", "run.seed=1"],
            ["name was", "freeze was", "seed"],
            "only the weights",
            1,
        ),
        (["OTHER"], ["has other content"], "branch", None),
        (["model.config.intermediate_size=8", "OTHER"], ["intermediate_size"], "new run", 1),
    ],
)
def test_a_refusal_lists_its_causes_and_its_advice_works(tiny, tmp_path, first, changes, causes, purpose, first_step):
    stopped_at = train(tiny("run", first))[-1]["step"]
    other = f"data.sources.0.path={write_corpus(tmp_path / 'other.jsonl', seed=1)}"
    changes = [other if change == "OTHER" else change for change in changes]
    with pytest.raises(UserError) as refusal:
        train(tiny("run", *changes))
    _, *listed, advice, overrides = str(refusal.value).splitlines()
    assert len(listed) == len(causes) and all(any(cause in line for line in listed) for cause in causes)
    assert purpose in advice
    rows = train(config := tiny("run", *changes, *shlex.split(overrides)))
    assert rows[0]["step"] == (first_step or stopped_at + 1) and (config.run.dir / "final").exists()
    wanted = tiny("run", *changes).by_stage()[-1]
    assert rows[-1]["train/tokens"] - rows[-2]["train/tokens"] == wanted.train.global_batch_size * wanted.data.seq_len


def test_the_steps_to_keep_are_saved_and_outlive_the_rotation(tiny):
    train(config := tiny("run", "checkpoint={every: 2, keep: 1, keep_steps: [3, 4]}"))
    assert saved_steps(config) == [3, 4, 8]
