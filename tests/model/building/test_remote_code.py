"""What a recipe does only when asked: running a model's own code, and wandb's watching."""

import json
import os

import pytest
import torch
from bases import load_strictly, logits_of, pretrained, save_base
from ranks import on_ranks
from runs import assert_close, train
from wandb_files import offline_records

from framework import Trainer
from framework.system.errors import UserError

CODE = """
import pathlib

from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({marker!r}).touch()


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def remote(tmp_path):
    """A model folder that brings its own code, which leaves the file `ran` when it runs."""
    folder = save_base(tmp_path / "remote")
    (folder / "modeling_own.py").write_text(CODE.format(marker=str(tmp_path / "ran")))
    classes = {"AutoConfig": "modeling_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("key", ["pretrained", "config"])
def test_a_models_own_code_does_not_run_without_consent(tiny, remote, key):
    with pytest.raises(UserError, match=r"set model\.trust_remote_code=true"):
        train(tiny("run", f"model.{key}={remote}", "tokenizer.train=null"))
    assert not (remote.parent / "ran").exists()


@pytest.mark.parametrize(
    "settings",
    [
        ["model.pretrained={}"],
        ["model.config={}", "model.overrides.num_hidden_layers=1"],
        ["model.pretrained={}", "model.lora.merge=true"],
    ],
)
def test_with_consent_it_trains_and_the_export_carries_the_code(tiny, remote, tmp_path, settings):
    settings = [setting.format(remote) for setting in settings]
    config = tiny("run", *settings, "tokenizer.train=null", "model.trust_remote_code=true", "train.duration=2")

    def in_a_new_process(work, cache):
        def isolated():
            from transformers import dynamic_module_utils

            dynamic_module_utils.HF_MODULES_CACHE = str(tmp_path / cache)
            return work()

        return on_ranks(1, isolated)[0]

    def reload():
        model = load_strictly(config.run.dir / "final", trust_remote_code=True)
        return type(model).__name__, torch.isfinite(logits_of(model)).all()

    in_a_new_process(lambda: Trainer(config).train(), "modules")
    remote.rename(tmp_path / "gone")
    assert in_a_new_process(reload, "other modules") == ("OwnForCausalLM", True)


def test_wandb_watches_gradients_and_takes_its_settings_from_an_env_file(tiny, tmp_path, monkeypatch):
    secret = "0123456789" * 4
    env = f"WANDB_PROJECT=from-file\nWANDB_RUN_GROUP=from-file\nWANDB_API_KEY={secret}\n"
    (tmp_path / ".env").write_text(env)
    monkeypatch.setenv("WANDB_RUN_GROUP", "from-shell")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb"))
    settings = [*pretrained(save_base(tmp_path / "base", "mamba")), "train.duration=4"]
    config = tiny("run", *settings, f"log.wandb={{watch: 2, env_file: {tmp_path / '.env'}, mode: offline}}")
    assert_close(train(config), train(tiny("unwatched", *settings)), 0)
    assert "WANDB_API_KEY" not in os.environ or os.environ["WANDB_API_KEY"] != secret

    records = list(offline_records(next(config.run.dir.glob("wandb/offline-run-*/*.wandb"))))
    run = next(record.run for record in records if record.HasField("run"))
    assert (run.project, run.run_group) == ("from-file", "from-shell")
    history = [record.history for record in records if record.HasField("history")]
    assert [row.step.num for row in history] == [1, 2, 3, 4]
    keys = {row.step.num: {item.key or item.nested_key[0] for item in row.item} for row in history}
    assert [step for step in keys if "gradients/backbone.layers.0.mixer.A_log" in keys[step]] == [2, 4]
    assert not [file for file in config.run.dir.rglob("*") if file.is_file() and secret.encode() in file.read_bytes()]
