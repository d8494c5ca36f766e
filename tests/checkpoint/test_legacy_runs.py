"""Runs that release 1 began go on as they were, where a later release has corrected what their config computes.

Never make fixtures/v1-corrected again. Release 1 wrote it: run.yaml stopped at step 2 on 2 ranks, and the curve and the
weights of the unbroken run. Its config has a `rope_theta` that had no effect, experts that were not balanced, chats
whose earlier answers and tools were lost, and `round_robin_gradients`, so that its checkpoint is scrambled.
"""

import json
import shutil

import pytest
import torch
from commands import call, refusal
from runs import FIXTURES, assert_close, log_of, train, weights
from safetensors.torch import load_file

from framework import load_config


@pytest.fixture
def v1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "v1-corrected", tmp_path / "v1"))
    return tmp_path / "v1"


def test_it_resumes_on_its_own_curve_with_intact_weights_and_says_what_it_keeps(v1):
    train(load_config("run.yaml", ["run.stop_after_step=3"]), 2)
    config = load_config("run.yaml", ["train.deepspeed=null"])
    assert_close(train(config), json.loads((v1 / "curve.json").read_text()))
    torch.testing.assert_close(weights(config), load_file("weights.safetensors"), rtol=0, atol=1e-4)
    log = log_of(config)
    for words in ("model.overrides keeps the effect", "The experts stay unbalanced", "Chats keep the targets"):
        assert log.count(words) == 2
    assert log.count("Release 1 scrambled") == 1


def test_a_new_run_of_that_config_gets_the_corrections(v1):
    rows = train(load_config("run.yaml", ["run.dir=new", "train.deepspeed=null"]))
    assert "train/router_loss" in rows[0] and "elease 1" not in (v1 / "new/train.log").read_text()
    assert json.loads((v1 / "new/final/config.json").read_text())["rope_parameters"]["rope_theta"] == 50


@pytest.mark.parametrize(
    "command", [["export", "run"], ["verify", "run"], ["eval", "run"], ["run", "run.yaml", "train.deepspeed=null"]]
)
def test_whatever_reads_its_scrambled_checkpoint_refuses(v1, command):
    status, out, err = call(command)
    assert status == (1 if command[0] == "verify" else 2)
    assert "with round_robin_gradients, so its tensors are scrambled" in out + err
    assert not (v1 / "run/exports").exists()


def test_without_its_deepspeed_file_it_is_refused_until_that_is_named(v1):
    (v1 / "ds.json").rename("moved.json")
    assert "Name the file in train.deepspeed" in refusal("export", "run")
    assert "its tensors are scrambled" in refusal("generate", "run", "train.deepspeed=moved.json")


def test_a_checkpoint_of_release_1_without_that_option_gets_no_warning(tmp_path):
    status, _, err = call(["export", shutil.copytree(FIXTURES / "v1/run", tmp_path / "run")])
    assert status == 0 and "scrambled" not in err
