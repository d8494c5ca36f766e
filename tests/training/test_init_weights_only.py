"""`run.init_weights_only`, and milestones that a run's skipped or undone steps move."""

import json
import shutil

import pytest
from bases import exports_of, small_tokenizer
from instability import ROLLBACK, Spike
from runs import log_of, train, write_corpus

from framework import UserError

BPE = "tokenizer.train={vocab_size: 280}"


@pytest.fixture
def parent(tiny):
    train(config := tiny("parent", BPE, "train.duration=2"))
    return config.run.dir


@pytest.mark.parametrize("place", ["copied", "other/checkpoints"])
def test_weights_that_left_their_run_are_refused_rather_than_given_other_ids(tiny, tmp_path, parent, place):
    (tmp_path / "other.txt").write_text("Quite other words, with quite other pairs of bytes in them. " * 99)
    other = BPE, f"data.sources.0.path={tmp_path / 'other.txt'}", "train.duration=1"
    train(tiny("other", *other))
    copied = shutil.copytree(parent / "checkpoints/step-00000002", tmp_path / place / "step-00000002")
    child = *other, f"run.init_from={copied}", "run.init_weights_only=true"
    with pytest.raises(UserError, match=r"tokenizer\.train gives other ids"):
        train(tiny("child", *child))
    train(tiny("child", *child, f"tokenizer.pretrained={parent / 'model'}"))
    assert "tokenizer is not that of" not in log_of(tiny("child"))


@pytest.mark.parametrize("branch", [False, True])
def test_a_tokenizer_of_the_same_size_with_other_ids_is_refused(tiny, tmp_path, branch):
    small_tokenizer().save_pretrained(folder := tmp_path / "tokenizer")
    train(first := tiny("run", f"tokenizer.pretrained={folder}", "run.stop_after_step=1"))
    saved = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = saved["model"]["vocab"]
    one, other = sorted(vocabulary, key=vocabulary.get)[50:52]
    vocabulary[one], vocabulary[other] = vocabulary[other], vocabulary[one]
    (shutil.copytree(folder, changed := tmp_path / "changed") / "tokenizer.json").write_text(json.dumps(saved))
    start = ("child", f"run.init_from={first.run.dir}") if branch else ("run",)
    with pytest.raises(UserError, match="the tokenizer's fingerprint was"):
        train(tiny(*start, f"tokenizer.pretrained={changed}"))


def test_a_tokenizer_that_is_named_in_place_of_the_parents_must_be_asked_for(tiny, tmp_path, parent):
    small_tokenizer().save_pretrained(tmp_path / "tokenizer")
    named = f"tokenizer.pretrained={tmp_path / 'tokenizer'}", "model.config.vocab_size=280", "train.duration=1"
    child = *named, f"run.init_from={parent}", "run.init_weights_only=true"
    with pytest.raises(UserError, match="would stand for other tokens"):
        train(tiny("child", *child))
    assert train(tiny("child", *child, "tokenizer.replace=true"))[-1]["step"] == 1


@pytest.mark.parametrize(("change", "repeats"), [("run.seed=0", True), ("run.seed=1", False), ("other text", False)])
def test_the_log_says_when_a_run_repeats_its_parents_data(tiny, tmp_path, parent, change, repeats):
    change = change if "=" in change else f"data.sources.0.path={write_corpus(tmp_path / 'other.jsonl', seed=5)}"
    train(
        config := tiny(
            "child", BPE, change, "train.duration=1", f"run.init_from={parent}", "run.init_weights_only=true"
        )
    )
    assert ("repeats its parent's data: it reads text from sample 0" in log_of(config)) == repeats


def test_the_last_step_stands_in_for_a_milestone_that_skipped_steps_put_out_of_reach(tiny):
    settings = "checkpoint.milestones=[576 tokens, 1152 tokens]", "train.skip_steps=[[2, 2]]"
    train(config := tiny("run", *settings, "train.duration=1152 tokens"))
    assert {name: origin["step"] for name, origin in exports_of(config).items()} == {
        "chck_576_tokens": 5,
        "chck_1152_tokens": 8,
    }
    for _ in range(2):  # A run that is extended reaches it after all, and a later start leaves it so.
        train(tiny("run", *settings, f"train.duration={12 + _}", "checkpoint.keep=null"))
        assert exports_of(config)["chck_1152_tokens"]["tokens"] >= 1152


@pytest.mark.parametrize(
    "milestones",
    ["checkpoint.milestones=[1152 tokens]", "checkpoint.export_every=1152 tokens", "checkpoint.milestones=[8]"],
)
def test_a_rollback_leaves_the_milestones_of_the_line_that_the_run_kept(tiny, milestones):
    train(config := tiny("spiking", *ROLLBACK, milestones), callbacks=[Spike(9)])
    train(skipping := tiny("skipping", *ROLLBACK, milestones, "train.skip_steps=[[7, 9]]"))
    found, expected = (
        {path.parent.name: path.read_bytes() for path in run.run.dir.glob("exports/*/model.safetensors")}
        for run in (config, skipping)
    )
    assert found == expected != {}
