"""Kills in the middle of a save, damaged files and full disks."""

import os
import pathlib
import resource
import shutil
import subprocess
import sys
import time

import pytest
from ranks import Exited, Ranks, die, on_ranks
from runs import DROPOUT, ROOT, At, assert_same_run, log_of, metrics, saved_steps, train

from framework import Trainer
from framework.checkpoint import writer
from framework.checkpoint.manifest import Checkpoint, CorruptCheckpointError, checkpoints_in
from framework.checkpoint.reader import CheckpointReader
from framework.cli import main
from framework.system.errors import RunError


def die_in(owner, name, when, *, after=False):
    original = getattr(owner, name)

    def replacement(*arguments, **settings):
        if not after and when(*arguments):
            die()
        result = original(*arguments, **settings)
        return die() if when(*arguments) else result

    setattr(owner, name, replacement)


def is_step_6(*arguments):
    return any("step-00000006" in str(argument) for argument in arguments if isinstance(argument, pathlib.Path))


PHASES = {
    "before the shard": (4, lambda: die_in(writer, "write_slices", is_step_6)),
    "after the shard": (4, lambda: die_in(writer, "write_slices", is_step_6, after=True)),
    "after the manifest": (4, lambda: die_in(writer, "write_manifest", is_step_6, after=True)),
    "after the rename": (6, lambda: die_in(pathlib.Path, "rename", is_step_6, after=True)),
    "in the rotation": (6, lambda: die_in(shutil, "rmtree", lambda path: "step-00000004" in str(path))),
    "in the final export": (8, lambda: die_in(shutil, "copytree", lambda _, to, *__: ".final." in str(to))),
}


@pytest.mark.parametrize("phase", PHASES)
def test_a_kill_in_any_phase_of_a_save_loses_nothing(tiny, phase):
    config, unbroken = (tiny(name, DROPOUT, "checkpoint={every: 2, keep: 1}") for name in ("killed", "unbroken"))
    resumes_from, arm = PHASES[phase]
    with pytest.raises(Exited):
        on_ranks(1, lambda: (arm(), Trainer(config).train()))
    train(config)
    train(unbroken)
    assert f"Resuming from step {resumes_from}," in log_of(config)
    assert_same_run(config, unbroken)
    assert not list(config.run.dir.rglob(".*")) and (config.run.dir / "final/model.safetensors").exists()


def flip_a_bit(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "a shard cut short": lambda folder: os.truncate(folder / "rank-00001.safetensors", 9000),
    "an empty shard": lambda folder: os.truncate(folder / "rank-00001.safetensors", 0),
    "a missing shard": lambda folder: (folder / "rank-00000.safetensors").unlink(),
    "a flipped bit": lambda folder: flip_a_bit(folder / "rank-00001.safetensors", -50),
    "a flipped bit in the checksums": lambda folder: flip_a_bit(folder / "rank-00001.safetensors", -5),
    "a flipped bit in the header": lambda folder: flip_a_bit(folder / "rank-00001.safetensors", 200),
    "a missing manifest": lambda folder: (folder / "manifest.json").unlink(),
    "a torn manifest": lambda folder: os.truncate(folder / "manifest.json", 100),
    "an edited manifest": lambda folder: (folder / "manifest.json").write_text(
        (folder / "manifest.json").read_text().replace('"updates": 6', '"updates": 7')
    ),
}


@pytest.fixture(scope="module")
def saved_on_two_ranks(tmp_path_factory, corpus):
    from runs import tiny_config

    config = tiny_config(
        tmp_path_factory.mktemp("saved") / "run", corpus, "train.deepspeed=zero2", "run.stop_after_step=6"
    )
    train(config, 2)
    return config.run.dir


@pytest.fixture
def checkpoints(saved_on_two_ranks, tmp_path):
    """Steps 4 and 6 of the run that `tiny()` names."""
    return checkpoints_in(shutil.copytree(saved_on_two_ranks, tmp_path / "run") / "checkpoints")


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_set_aside_and_the_one_before_serves(tiny, checkpoints, damage, capsys):
    config = tiny()
    DAMAGE[damage](checkpoints[1])
    with pytest.raises(SystemExit, match="1"):
        main(["verify", str(config.run.dir)])
    assert f"{checkpoints[0]} is intact\n{checkpoints[1]} is damaged" in capsys.readouterr().out
    assert [row["step"] for row in train(config)] == list(range(1, 9))
    assert "step-00000006 is damaged" in log_of(config) and "Resuming from step 4," in log_of(config)
    assert (config.run.dir / "checkpoints/damaged-step-00000006").is_dir()


def test_damage_that_one_rank_alone_reads_sends_all_ranks_back(tiny, checkpoints):
    config = tiny("run", "train.deepspeed=zero2")
    DAMAGE["a flipped bit"](checkpoints[1])
    train(config, 2)
    assert "Resuming from step 4," in log_of(config)


@pytest.mark.parametrize("damage", ["a flipped bit", "a torn manifest"])
def test_with_every_checkpoint_damaged_the_run_never_starts_again_from_nothing(tiny, checkpoints, damage):
    for checkpoint in checkpoints:
        DAMAGE[damage](checkpoint)
    for _ in range(2):
        with pytest.raises(RunError, match=r"(?s)Every checkpoint is damaged.*step-00000006.*step-00000004"):
            train(tiny())
    assert len(metrics(tiny())) == 6


def test_a_whole_checkpoint_exists_at_every_moment_with_keep_1_and_a_slow_rank(tiny):
    config = tiny("run", "checkpoint={every: 1, keep: 1}", "train.duration=12")

    def work():
        write = writer.write_slices
        if os.environ["RANK"] == "1":
            writer.write_slices = lambda *arguments: (time.sleep(0.15), write(*arguments))[1]
        Trainer(config).train()

    seen = set()
    with Ranks(2, work) as ranks:
        while ranks.processes[0].is_alive():
            paths = checkpoints_in(config.run.dir / "checkpoints")
            assert paths or not seen
            for path in paths[-1:]:
                try:
                    CheckpointReader(Checkpoint.open(path)).verify()
                    seen.add(path)
                except CorruptCheckpointError:
                    assert not path.exists() and checkpoints_in(path.parent)[-1].name > path.name
            time.sleep(0.01)
        assert ranks.outcomes() == [None, None]
    assert len(seen) > 3 and saved_steps(config) == [12]


@pytest.mark.parametrize("background", [True, False])
def test_a_write_that_fails_on_one_rank_fails_on_all_and_spares_the_older_checkpoints(tiny, background):
    config = tiny("run", "checkpoint={every: 2, keep: 1}", f"checkpoint.background={background}")
    no_room = At(6, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)), rank=1)
    settled = At(5, lambda _: time.sleep(1))
    with Ranks(2, lambda: Trainer(config, callbacks=[settled, no_room]).train()) as ranks:
        for failure in ranks.outcomes():
            assert isinstance(failure, RunError) and "Rank 1 cannot write the checkpoint of step 6" in str(failure)
    assert os.listdir(config.run.dir / "checkpoints") == ["step-00000004"]
    CheckpointReader(Checkpoint.find(config.run.dir)).verify()


def test_a_full_disk_is_named_as_the_cause(tiny):
    config = tiny()

    def fill(run):
        (config.run.dir / "metrics.jsonl").unlink()
        (config.run.dir / "metrics.jsonl").symlink_to("/dev/full")

    with pytest.raises(RunError, match="No space left on device"):
        Trainer(config, callbacks=[At(6, fill)]).train()
    assert saved_steps(config) == [4]


def test_training_goes_on_while_a_save_is_written_and_does_not_change_it(tiny, monkeypatch):
    import threading

    reached_step_7, write = threading.Event(), writer.write_slices
    monkeypatch.setattr(writer, "write_slices", lambda *arguments: reached_step_7.wait(60) and write(*arguments))
    config, foreground = tiny(), tiny("foreground", "checkpoint.background=false")
    rows = train(config, callbacks=[At(7, lambda _: reached_step_7.set())])
    train(foreground)
    first, second = (Checkpoint.open(c.run.dir / "checkpoints/step-00000004").manifest for c in (config, foreground))
    assert first.files == second.files
    assert [row["step"] for row in rows if "checkpoint/stall_seconds" in row] == [4, 8]


def test_saving_by_the_clock(tiny):
    config = tiny("run", "checkpoint={every: 0.5 s, keep: null}")
    train(config, callbacks=[At(2, lambda _: time.sleep(0.6))])
    assert 3 in saved_steps(config)


@pytest.mark.slow
def test_a_run_killed_at_random_moments_ends_bit_equal():
    done = subprocess.run(
        [sys.executable, ROOT / "benchmarks/kills.py", "--kills=8"], capture_output=True, text=True, timeout=280
    )
    assert done.returncode == 0 and "Bit-equal" in done.stdout, done.stdout + done.stderr
