"""Exports at milestones: each exactly once, with the weights of the step that reached it."""

import os
import signal
from unittest.mock import patch

import pytest
import torch
from bases import exports_of, load_strictly
from ranks import Ranks
from runs import log_of, saved_steps, train, weights

from framework import Trainer, UserError
from framework.training.milestones import BABYLM, export_name

# A step is 144 tokens, so the second crosses two of these.
MILESTONES = ["checkpoint={every: 1, keep: 1, milestones: [150 tokens, 200 tokens, 5]}"]
STEPS = {"chck_150_tokens": 2, "chck_200_tokens": 2, "step-00000005": 5}


def steps_of(config):
    return {name: progress["step"] for name, progress in exports_of(config).items()}


def test_one_step_crosses_two_and_rotation_takes_neither(tiny):
    train(config := tiny("run", *MILESTONES))
    train(stopped := tiny("stopped", "run.stop_after_step=2"))
    assert steps_of(config) == STEPS
    assert saved_steps(config) == [8]
    assert log_of(config).count("Exported step") == 3
    for name in ("chck_150_tokens", "chck_200_tokens"):
        exported = load_strictly(config.run.dir / "exports" / name)
        torch.testing.assert_close(dict(exported.named_parameters()), weights(stopped), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("function", "calls"),
    [
        ("framework.checkpoint.writer.CheckpointWriter.commit", 1),  # Before the crossing is saved.
        ("framework.export.folder.write_tensors", 0),  # Within its first export.
        ("framework.run.retention.export", 1),  # Between the two.
    ],
)
def test_each_exists_exactly_once_after_a_kill_at_the_crossing(tiny, function, calls):
    config = tiny("run", *MILESTONES)

    def work():
        import pkgutil

        original, left = pkgutil.resolve_name(function), iter(range(calls))

        def deadly(*arguments, **named):
            return (
                original(*arguments, **named) if next(left, None) is not None else os.kill(os.getpid(), signal.SIGKILL)
            )

        with patch(function, deadly):
            Trainer(config).train()

    with Ranks(1, work) as ranks:
        assert ranks.outcome(0).status == -signal.SIGKILL
    assert not (config.run.dir / "exports/chck_200_tokens").exists()
    train(config)
    train(unbroken := tiny("unbroken", *MILESTONES))
    assert steps_of(config) == STEPS
    assert log_of(config).count("Exported step") == 3
    for name in STEPS:
        assert (
            len({(run.run.dir / "exports" / name / "model.safetensors").read_bytes() for run in (config, unbroken)})
            == 1
        )


def test_word_milestones_follow_the_words_of_the_source(tiny, tmp_path):
    """An epoch is 995 words: near enough to 1,000 that the last step earns 2K, but not 2,100."""
    (text := tmp_path / "a.train").write_text("look at the red ball\n" * 199)
    settings = [
        f"data.sources.0.path={text}",
        "data.validation=null",
        "train={duration: 2 epochs, global_batch_size: 35}",
    ]
    with pytest.raises(UserError, match="has 2100 words, but the run ends at step 10"):
        train(tiny("run", *settings, "checkpoint.milestones=[2K words, 2100 words]"))
    rows = train(config := tiny("run", *settings, "checkpoint.milestones=[500 words, 1K words, 2K words]"))
    assert rows[-1]["train/words"] == pytest.approx(1990, abs=2)
    first_past = {words: next(row["step"] for row in rows if row["train/words"] >= words) for words in (500, 1000)}
    assert steps_of(config) == {"chck_500": first_past[500], "chck_1K": first_past[1000], "chck_2K": rows[-1]["step"]}


def test_the_babylm_names_are_those_of_both_tracks():
    small = [f"chck_{n}M" for n in (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 20, 30, 40, 50, 60, 70, 80, 90, 100)]
    strict = small + [f"chck_{n}M" for n in (200, 300, 400, 500, 600, 700, 800, 900, 1000)]
    assert [export_name(span) for span in BABYLM] == strict
    assert (len(small), len(strict)) == (19, 28)


def test_babylm_warns_of_too_few_words_and_too_many_epochs(tiny):
    train(config := tiny("run", "checkpoint.milestones=babylm", "train.duration=11 epochs", "run.stop_after_step=1"))
    assert "ends before the first" in log_of(config)
    assert "BabyLM allows 10 epochs" in log_of(config)


def test_words_cannot_be_counted_in_token_ids(tiny):
    with pytest.raises(UserError, match=r"checkpoint\.milestones.*no count of words"):
        train(tiny("run", "checkpoint.milestones=babylm"), train_data=[{"input_ids": [1, 2, 3]}] * 6)
