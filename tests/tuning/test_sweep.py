"""`pretrain sweep`."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from commands import call, figures, pretrain, refusal
from pages import MARKUP, Page
from ranks import wait_for
from runs import FIXTURES, TINY, assert_same_run, log_of, metrics, saved_steps, train
from wandb_files import offline_records

from framework import load_config

RATES = "--vary=optimizer.lr=[1e-3, 1e-2]"


@pytest.fixture
def sweep(tmp_path, corpus):
    return ["sweep", TINY, f"run.dir={tmp_path / 'sweep'}", f"data.sources.0.path={corpus}"]


def config_in(folder):
    return load_config(f"{folder}/config.yaml")


def test_each_trial_equals_the_run_made_alone_and_the_best_is_first(sweep, tiny, tmp_path, started_trials):
    cache = f"data.cache_dir={tmp_path / 'tokens'}"
    found = figures(*sweep, cache, RATES, "--vary=optimizer.betas=[[0.9, 0.95], [0.5, 0.9]]")
    assert figures(*sweep, cache, RATES)["trials"] == found["trials"] and len(started_trials) == 4
    losses = [trial["metrics"]["eval/loss"] for trial in found["trials"]]
    assert losses == sorted(set(losses)) and len(losses) == 4
    for index, trial in enumerate(found["trials"][::3]):
        train(alone := tiny(f"alone-{index}", *(f"{key}={value}" for key, value in trial["overrides"].items())))
        assert_same_run(config_in(trial["dir"]), alone)
        assert (trial["state"], trial["metrics"]["eval/loss"]) == ("finished", metrics(alone)[-1]["eval/loss"])
    assert sum("Preparing" in log_of(config_in(trial["dir"])) for trial in found["trials"]) == 1
    assert len(list((tmp_path / "tokens/sources").glob("*.json"))) == 1


@pytest.mark.slow
def test_a_sweep_warns_at_an_edge_takes_more_values_and_outlives_a_divergence(sweep, started_trials):
    sweep.append("stability.max_nonfinite_steps=2")
    (warning,) = figures(*sweep, RATES)["warnings"]
    assert "The best optimizer.lr, 0.01, is the highest that was tried" in warning

    for _ in range(2):
        found = figures(*sweep, "--vary=optimizer.lr=[1e30, 0.01, 3e-3]")
        assert started_trials == ["lr-0.001", "lr-0.01", "lr-1e30", "lr-0.003"]
    ranked = [(trial["overrides"]["optimizer.lr"], trial["state"]) for trial in found["trials"]]
    assert ranked == [(0.01, "finished"), (0.003, "finished"), (0.001, "finished"), (1e30, "failed")]
    (warning,) = found["warnings"]
    assert warning.startswith("lr-1e30 diverged: The gradient was not finite")

    rows = [line.split() for line in pretrain(*sweep, "--vary=run.seed=[0]", "optimizer.lr=0.01").splitlines()]
    assert rows[2] == ["1", "0", "0.01", f"{found['trials'][0]['metrics']['eval/loss']:.4f}", "finished", "lr-0.01"]
    assert len(started_trials) == 4, "a trial is known by its config, whichever keys were varied"


def test_a_trial_that_crashes_leaves_the_others_and_is_tried_again(sweep, tmp_path, corpus, started_trials):
    (broken := tmp_path / "broken.jsonl").write_text(corpus.read_text() * 20 + "{\n")
    command = [*sweep, "train.duration=2", f"--vary=data.sources.0.path=[{broken}, {corpus}]"]
    status, out, err = call(command)
    assert status == 1 and "the same command tries them again" in err and out.count("finished") == 1
    broken.write_text(corpus.read_text())
    assert pretrain(*command).count("finished") == 2
    assert len(started_trials) == 3


@pytest.mark.slow
def test_keys_are_tuned_one_after_another_in_one_folder(sweep, started_trials):
    sweep.append("train.duration=2")
    pretrain(*sweep, "--vary=optimizer.lr=[1e-3]")
    pretrain(*sweep, "optimizer.lr=1e-2", "--vary=optimizer.weight_decay=[0.5]")
    trials = figures(*sweep, "optimizer.weight_decay=0.5", RATES)["trials"]
    assert {tuple(trial["overrides"].values()) for trial in trials} == {(1e-3, 0.1), (1e-2, 0.5), (1e-3, 0.5)}
    assert len(started_trials) == 3


def test_a_stopped_trial_and_one_that_ends_on_nan_are_named_and_hide_no_edge(sweep, started_trials):
    sweep.append("train.duration=3")
    (warning,) = figures(*sweep, "run.stop_after_step=1", "--vary=optimizer.lr=[1e-4]")["warnings"]
    assert warning == "lr-0.0001 stopped: run.stop_after_step is 1"
    blown, _, edge = figures(*sweep, "--vary=optimizer.lr=[1e-2, 1e30]")["warnings"]
    assert "lr-1e30 may have diverged" in blown and "0.01, is the lowest" in edge


def test_other_tokens_are_compared_by_bytes_and_other_text_gets_a_warning(sweep, corpus, tmp_path, started_trials):
    (other := tmp_path / "other.jsonl").write_text(corpus.read_text().replace("cat", "yak"))
    found = figures(*sweep, "train.duration=2", f"--vary=data.sources.0.path=[{corpus}, {other}]")
    assert found["metric"] == "eval/bits_per_byte" and "validated on different text" in found["warnings"][0]


def test_damaged_manifests_of_a_finished_trial_leave_the_ranking_as_it_was(sweep, corpus, tmp_path, started_trials):
    (other := tmp_path / "other.jsonl").write_text(corpus.read_text().replace("cat", "yak"))
    command = [*sweep, "train.duration=2", "checkpoint.every=1", f"--vary=data.sources.0.path=[{corpus}, {other}]"]
    found = figures(*command)
    older, newest = sorted(Path(found["trials"][0]["dir"]).glob("checkpoints/*/manifest.json"))
    newest.write_text("{")
    assert figures(*command) == found and found["metric"] == "eval/bits_per_byte"
    older.write_text("{")
    assert [trial["state"] for trial in figures(*command)["trials"]] == ["finished"] * 2


def test_a_trial_that_cannot_resume_from_its_damaged_checkpoint_fails_alone(sweep, tmp_path, started_trials):
    sweep.append("train.duration=2")
    pretrain(*sweep, "run.stop_after_step=1", "--vary=optimizer.lr=[1e-3]")
    (manifest,) = tmp_path.glob("sweep/lr-0.001/checkpoints/*/manifest.json")
    manifest.write_text("{")
    status, out, err = call([*sweep, RATES])
    assert status == 1 and "tries them again: lr-0.001" in err and out.count("finished") == 1
    assert started_trials == ["lr-0.001", "lr-0.001", "lr-0.01"]


def test_trials_with_other_settings_are_not_ranked_together(sweep, started_trials):
    pretrain(*sweep, "train.duration=2", "--vary=optimizer.lr=[1e-3]")
    assert "train.duration was 2, and is 3" in refusal(*sweep, "train.duration=3", RATES)
    pretrain(*sweep, "train.duration=2", "train.micro_batch_size=3", "log.every=2", RATES)
    assert started_trials == ["lr-0.001", "lr-0.01"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--vary=optimizer.lr=1e-3,3e-3"], "write a key and a list"),
        (["--vary=optimizer.lr=[]"], "write a key and a list"),
        (["--vary=optimizer.rate=[1, 2]"], "optimizer.rate"),
        (["--vary=optimizer.lr=[1e-3, -1]"], "With optimizer.lr=-1"),
        (["--vary=model.width=[18, 20]"], "multiple of 6"),
        (["--vary=run.dir=[a, b]"], "cannot set run.dir"),
        ([RATES, RATES], "twice"),
        ([f"--vary={key}={list(range(1, 200))}" for key in ("run.seed", "log.every")], "past the limit of 10,000"),
        ([RATES, "--nproc=2", "--submit=--nodes 2"], "--gpus-per-node"),
        ([RATES, "--submit=optimizer.lr=1"], "only options"),
    ],
)
def test_a_mistake_in_any_trial_is_refused_before_one_starts(sweep, tmp_path, started_trials, options, message):
    assert message in refusal(*sweep, *options)
    assert not started_trials and not (tmp_path / "sweep").exists()


def test_the_report_plots_each_key_and_keeps_a_users_text_as_text(sweep, tmp_path, started_trials):
    names = f"--vary=data.sources.0.name={json.dumps(['plain', MARKUP.replace('/', '')])}"
    found = figures(*sweep, "train.duration=2", "schedule.warmup=0", names, "--vary=optimizer.lr=[1e-2]")
    page = Page((tmp_path / "sweep/sweep.html").read_text())
    assert {os.path.dirname(trial["dir"]) for trial in found["trials"]} == {str(tmp_path / "sweep")}
    assert "eval/loss against optimizer.lr" in page.text and "against data.sources.0.name" in page.text
    assert MARKUP.replace("/", "") in page.text and not page.count("script") and not page.count("img")


def test_the_trials_form_one_wandb_group(sweep, tmp_path, started_trials, monkeypatch):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb"))
    pretrain(*sweep, "train.duration=2", "log.wandb={mode: offline}", RATES)
    files = sorted(tmp_path.glob("sweep/*/wandb/offline-run-*/*.wandb"))
    runs = [next(record.run for record in offline_records(file) if record.HasField("run")) for file in files]
    assert [(run.run_group, run.display_name) for run in runs] == [("sweep", "lr-0.001"), ("sweep", "lr-0.01")]
    assert len({run.run_id for run in runs}) == 2


def test_a_stored_trial_keeps_its_folder(sweep, tmp_path, started_trials):
    """Never make fixtures/trial-v1.json again."""
    (folder := tmp_path / "sweep/renamed").mkdir(parents=True)
    shutil.copy(FIXTURES / "trial-v1.json", folder / "trial.json")
    (trial,) = figures(*sweep, "train.duration=2", "--vary=optimizer.lr=[1e-2]")["trials"]
    assert (trial["dir"], trial["state"]) == (str(folder), "finished")


@pytest.mark.slow
def test_a_sweep_that_is_stopped_and_then_killed_ends_the_same(sweep, tiny, tmp_path):
    keys = ["train.duration=60", "eval.every=null"]
    command = [sys.executable, "-m", "framework", *map(str, sweep), *keys, RATES, "--json"]
    trials = {rate: tiny(f"sweep/lr-{rate}", *keys, f"optimizer.lr={rate}") for rate in (0.001, 0.01)}
    first, second = trials.values()

    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        wait_for(lambda: saved_steps(first))
        process.send_signal(signal.SIGTERM)
        stopped = json.loads(process.communicate(timeout=90)[0])
    assert [trial["state"] for trial in stopped["trials"]] == ["stopped", "not started"]

    with subprocess.Popen(command) as process:
        wait_for(lambda: saved_steps(second), timeout=180)
        for each in [process, *psutil.Process(process.pid).children()]:
            each.kill()
    assert saved_steps(second)[-1] < 60

    ended = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=180).stdout)
    assert [trial["state"] for trial in ended["trials"]] == ["finished"] * 2
    for rate, trial in trials.items():
        train(alone := tiny(f"alone-{rate}", *keys, f"optimizer.lr={rate}"))
        assert_same_run(trial, alone)
        assert "Resuming from step" in log_of(trial)
