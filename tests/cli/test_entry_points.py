"""The real launchers, an installed package, and mistakes at the command line."""

import os
import pty
import re
import signal
import socket
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
import yaml
from ranks import on_ranks, wait_for
from runs import ROOT, TINY, assert_close, log_of, metrics, saved_steps, train

from framework import Callback, Trainer
from framework.checkpoint.manifest import Checkpoint
from framework.cli import main
from framework.system.errors import UserError

BIN = Path(sys.executable).parent
SCRIPT = ROOT / "launch/pretrain.py"
PRESETS = {path.stem: yaml.safe_load(path.read_text()) for path in sorted((ROOT / "accelerate_configs").glob("*.yaml"))}


def arguments(config):
    return [str(TINY), f"run.dir={config.run.dir}", f"data.sources.0.path={config.data.sources[0].path}"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def call(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def assert_ran_as(config, tiny, ranks, stage):
    manifest = Checkpoint.find(config.run.dir).manifest
    assert (manifest.plan.ranks, manifest.plan.zero_stage) == (ranks, stage)
    assert_close(metrics(config), train(tiny("reference")))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, preset in PRESETS.items() if preset["num_machines"] == 1])
def test_each_accelerate_preset_starts_the_ranks_that_it_names(tiny, tmp_path, name):
    config, preset = tiny(), ROOT / f"accelerate_configs/{name}.yaml"
    call(
        BIN / "accelerate",
        "launch",
        "--config_file",
        preset,
        "--main_process_port",
        free_port(),
        SCRIPT,
        *arguments(config),
        cwd=tmp_path,
    )
    assert_ran_as(config, tiny, PRESETS[name]["num_processes"], int(name[4]) if "zero" in name else 0)
    assert ("with offload" in log_of(config)) == ("offload" in name)


@pytest.mark.slow
def test_an_accelerate_config_with_inline_deepspeed_settings_works(tiny, tmp_path):
    inline = {"zero_stage": 3, "gradient_accumulation_steps": 3, "gradient_clipping": 1.0, "zero3_init_flag": True}
    preset = PRESETS["zero3"] | {
        "deepspeed_config": inline,
        "mixed_precision": "bf16",
        "main_process_port": free_port(),
    }
    (tmp_path / "own.yaml").write_text(yaml.dump(preset))
    call(BIN / "accelerate", "launch", "--config_file", "own.yaml", SCRIPT, *arguments(tiny()), cwd=tmp_path)
    assert "ZeRO-3, bf16, micro-batch 1, accumulation 3" in log_of(tiny())


@pytest.mark.slow
def test_an_accelerate_config_for_fsdp_runs_on_our_own_engine(tiny, tmp_path):
    options = {"auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "sharding_strategy": "FULL_SHARD", "offload_params": False}
    options |= {"state_dict_type": "SHARDED_STATE_DICT", "sync_module_states": True, "activation_checkpointing": True}
    preset = {"distributed_type": "FSDP", "fsdp_config": {f"fsdp_{key}": value for key, value in options.items()}}
    (tmp_path / "own.yaml").write_text(yaml.dump(PRESETS["ddp"] | preset | {"main_process_port": free_port()}))
    call(BIN / "accelerate", "launch", "--config_file", "own.yaml", SCRIPT, *arguments(config := tiny()), cwd=tmp_path)
    assert "FSDP2, fp32" in log_of(config) and "Accelerate's FSDP config (FULL_SHARD)" in log_of(config)
    assert Checkpoint.find(config.run.dir).config.model.gradient_checkpointing
    assert_ran_as(config, tiny, 2, 0)


@pytest.mark.slow
def test_the_deepspeed_launcher_works(tiny, tmp_path):
    call(
        BIN / "deepspeed",
        "--num_gpus=2",
        f"--master_port={free_port()}",
        SCRIPT,
        *arguments(tiny()),
        "train.deepspeed=zero2",
        cwd=tmp_path,
    )
    assert_ran_as(tiny(), tiny, 2, 2)


@pytest.mark.slow
def test_our_own_launcher_lets_the_ranks_save_on_a_signal(tiny):
    config = tiny()
    with subprocess.Popen(
        [BIN / "pretrain", "run", *arguments(config), "train.duration=1M", "checkpoint.every=null", "--nproc", "2"]
    ) as job:
        try:
            wait_for((config.run.dir / "metrics.jsonl").exists, timeout=240)
        finally:
            job.send_signal(signal.SIGTERM)
        assert job.wait(60) == 0
    assert saved_steps(config) == [metrics(config)[-1]["step"]]
    assert Checkpoint.find(config.run.dir).manifest.plan.ranks == 2


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_trains_from_an_empty_folder(tmp_path, source):
    """The new environment borrows this one's dependencies, but not its editable install."""
    target = f"git+file://{ROOT}"
    if source == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT, cwd=tmp_path)
        (target,) = tmp_path.glob("*.whl")
    call(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    call(sys.executable, "-m", "pip", "--python", "venv/bin/python", "install", "--no-deps", target, cwd=tmp_path)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    (empty := tmp_path / "empty").mkdir()
    small = ["train.duration=2", "train.deepspeed=zero2", "data.sources.0.limit=20", "eval.max_tokens=500"]
    output = call(tmp_path / "venv/bin/pretrain", "run", *small, cwd=empty)
    assert "Sample at step 2" in output and (empty / "runs/demo/final/tokenizer.json").exists()
    assert str(packages) in call(
        tmp_path / "venv/bin/python", "-c", "import framework; print(framework.__file__)", cwd=empty
    )


@pytest.mark.slow
def test_a_batch_log_holds_no_progress_bar_and_no_needless_warning_of_a_library(tiny, tmp_path):
    """Loading a GPT-2 and merging an adapter into it would give all three."""
    train(base := tiny("base", "model.config={model_type: gpt2, n_embd: 8, n_head: 2, n_layer: 1}", "train.duration=1"))
    tuned = [f"model.pretrained={base.run.dir / 'final'}", "tokenizer={}", "model.lora.merge=true", "train.duration=1"]
    output = call(BIN / "pretrain", "run", *arguments(tiny()), *tuned, cwd=tmp_path)
    assert "Finished at step 1" in output and not re.search(r"it/s|loss_type|accelerator to CPU", output)


def test_help_imports_nothing_heavy(tmp_path):
    output = call(sys.executable, "-X", "importtime", "-m", "framework", "--help", cwd=tmp_path)
    assert "verify" in output and not re.search(r"\| +(torch|transformers|numpy|datasets)\b", output)


def test_a_terminal_gets_a_progress_bar_and_a_batch_log_gets_plain_lines(tiny, capfd):
    def on_a_terminal():
        ours, theirs = pty.openpty()
        os.dup2(theirs, 2)
        os.environ["TERM"] = "xterm"
        Trainer(tiny("bar")).train()
        return os.read(ours, 2**16).decode(errors="replace")

    (shown,) = on_ranks(1, on_a_terminal)
    assert "\x1b[" in shown and "Step 1/8" not in shown
    train(tiny("lines"))
    written = capfd.readouterr().err
    assert "Step 1/8: loss" in written and "\x1b[" not in written


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.sources.0.path=nowhere.txt", "nowhere.txt"),
        ("model.config.model_type=lama", "no causal language model 'lama'. Did you mean 'llama'"),
        ("model.pretrained=./nowhere", "model.pretrained: './nowhere' does not exist"),
        ("model.config.hiden_size=8", "Did you mean 'hidden_size'"),
        ("model.config.num_layers=1", "Did you mean 'num_hidden_layers'"),
        ("model.config.num_key_value_heads=2", "is 2, which must divide num_attention_heads, 3"),
        ("train.micro_batch_size=4", "train.micro_batch_size is 4, which does not divide each rank's 6"),
        ("model.config.max_position_embeddings=16", "data.seq_len is 24, but the model's context is 16"),
        ("data.sources.0={path: short.txt}", "fewer than one window of 24"),
        ("train.deepspeed=zero4", "'zero4' is neither a file nor one of the ds_configs"),
        ("run.init_from=nowhere", "run.init_from: nowhere does not exist"),
    ],
)
def test_a_mistake_exits_with_status_2_and_a_short_message(tiny, tmp_path, monkeypatch, capfd, override, message):
    monkeypatch.chdir(tmp_path)
    Path("short.txt").write_text("the cat")
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments(tiny()), override])
    output = capfd.readouterr().err
    assert "Traceback" not in output and "parameters" not in output
    assert message in (error := output[output.index("error: ") :]) and len(error) < 400


def test_a_batch_that_the_ranks_cannot_share_is_refused(tiny):
    with pytest.raises(UserError, match=r"is 5, which 2 ranks cannot share evenly\. Make it a multiple, such as 6"):
        train(tiny("run", "train.global_batch_size=5"), 2)


def test_ranks_with_different_configs_are_refused(tiny):
    configs = [tiny("run", f"optimizer.lr={lr}") for lr in (0.1, 0.2)]
    with pytest.raises(UserError, match=r"has 'lr: 0\.2' where rank 0 has 'lr: 0\.1'"):
        on_ranks(2, lambda: Trainer(configs[int(os.environ["RANK"])]).train())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"config": "run.yaml"}, "pass what load_config returns"),
        ({"model": "gpt2"}, "name one in model.pretrained"),
        ({"tokenizer": "gpt2"}, "name one in tokenizer.pretrained"),
        ({"train_data": "corpus.txt"}, "name files in data.sources"),
        ({"callbacks": [Callback]}, "not an instance of framework.Callback"),
    ],
)
def test_the_trainer_refuses_a_name_where_it_needs_an_object(tiny, given, message):
    with pytest.raises(TypeError, match=message):
        Trainer(**{"config": tiny()} | given)


def test_the_version_flag_prints_the_packages_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert capsys.readouterr().out == f"{project['name']} {project['version']}\n"
