"""Runs that release 1 began go on with today's behaviour, and with the model that they really trained.

Never make fixtures/v1-corrected again. Release 1 wrote it: run.yaml stopped at step 2 on 2 ranks, and the curve and the
weights of the unbroken run. Its config has a `rope_theta` that had no effect, experts that were not balanced, chats
whose earlier answers and tools were lost, and `round_robin_gradients`, so that its checkpoint is scrambled.
"""

import json
import shlex
import shutil

import pytest
from commands import call, refusal
from runs import FIXTURES, assert_close, log_of, saved_tensors, train
from safetensors.torch import load_file

from framework import load_config


@pytest.fixture
def v1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "v1-corrected", tmp_path / "v1"))
    return tmp_path / "v1"


def continuing(*overrides):
    """The overrides that the refusals name, until the run would start."""
    overrides = list(overrides)
    for _ in range(2):
        overrides += shlex.split(refusal("run", "run.yaml", *overrides).splitlines()[-1])
    return overrides


def test_it_goes_on_from_intact_weights_with_the_overrides_that_its_refusals_name(v1):
    overrides = continuing("train.deepspeed=null")[1:]
    assert [each.partition("=")[0] for each in overrides] == ["model.overrides", "data.sources.0.name"]
    train(load_config("run.yaml", [*overrides, "run.stop_after_step=3", "optimizer.lr=0"]), 2)
    # Step 3 has changed no weight, so these are step 2's. Scrambled ones would be far from the unbroken run's.
    config = load_config("run.yaml", [*overrides, "train.deepspeed=null"])
    found, later = saved_tensors(config.run.dir), load_file("weights.safetensors")
    assert max((found[f"weight/{key}"].view(-1) - values.view(-1)).abs().max() for key, values in later.items()) < 0.02
    rows = train(config)
    assert_close(rows[:2], json.loads((v1 / "curve.json").read_text())[:2])
    assert len(rows) == 4 and "train/router_loss" in rows[-1]
    assert json.loads((v1 / "run/final/config.json").read_text())["rope_parameters"]["rope_theta"] == 10000
    assert log_of(config).count("Release 1 scrambled") == 1


def test_a_new_run_of_that_config_gets_the_corrections(v1):
    rows = train(load_config("run.yaml", ["run.dir=new", "train.deepspeed=null"]))
    assert "train/router_loss" in rows[0] and "elease 1" not in (v1 / "new/train.log").read_text()
    assert json.loads((v1 / "new/final/config.json").read_text())["rope_parameters"]["rope_theta"] == 50


@pytest.mark.parametrize(
    "command", [["export", "run"], ["verify", "run"], ["eval", "run"], ["run", "run.yaml", "train.deepspeed=null"]]
)
def test_whatever_reads_its_scrambled_checkpoint_refuses(v1, command):
    status, out, err = call(["run", "run.yaml", *continuing(command[2])] if command[0] == "run" else command)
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
