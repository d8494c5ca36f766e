"""A run deletes and overwrites only what it wrote, and what was protected stays protected."""

import errno
import json
import shutil
from pathlib import Path

import pytest
from commands import call, figures, pretrain, refusal
from ranks import Ranks, die
from runs import At, assert_same_run, log_of, saved_steps, spike_after, train

from framework import RunError, Trainer, UserError

ROLLBACK = "stability.rollback={window: 4, sigma: 1000, skip_before: 3}"


def plant(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["model/weights.bin", "config.yaml", "final/weights.bin", "events.jsonl", "hub.json"])
@pytest.mark.parametrize("beside", ["checkpoints/epoch-3.pt", "status.json"])
def test_a_folder_of_the_users_is_refused_and_left_as_it_is(tiny, name, beside):
    folder = (config := tiny()).run.dir
    plant(folder / beside, '{"state": "running"}'), plant(folder / name, '{"mine": 1}\n')
    before = files_in(folder)
    with pytest.raises(UserError, match="which no run has made"):
        train(config)
    assert files_in(folder) == before


def test_a_model_that_the_user_puts_there_after_a_failed_start_is_theirs(tiny):
    folder = tiny().run.dir
    with pytest.raises(UserError, match="does not exist"):
        train(tiny("run", f"model.pretrained={folder / 'model'}"))
    mine = plant(folder / "model/weights.bin")
    with pytest.raises(UserError, match="which no run has made"):
        train(tiny())
    assert mine.read_text() == "mine"


def test_submit_leaves_a_users_job_script(tiny, tmp_path):
    plant(file := tmp_path / "run.yaml", json.dumps(tiny().model_dump(mode="json")))
    plant(tiny().run.dir / "job.sh")
    assert "which no job has made" in refusal("submit", file, "--dry-run")


def test_the_users_files_in_a_runs_folder_outlast_rotation_and_rollback(tiny):
    settings = ROLLBACK, "train.duration=12", "checkpoint={every: 2, keep: 1, export_every: 2}"
    train(tiny("run", *settings, "run.stop_after_step=6"))
    folder = tiny().run.dir
    places = (
        ".notes.tmp",
        "checkpoints/step-00000006/a.txt",
        "exports/step-00000006/b.txt",
        "exports/step-00000010/c.txt",
    )
    for place in (*places, "checkpoints/step-00000001/d.txt"):
        plant(folder / place, place)
    train(config := tiny("run", *settings), callbacks=[spike_after(7)])
    assert "Going back to step" in log_of(config)
    assert {place.encode() for place in places} <= set(files_in(folder).values())
    assert (folder / "checkpoints/step-00000001/d.txt").exists()


KEEPING = [
    ([["checkpoint.keep_steps=[2, 3]"]], [2, 3, 8]),
    ([["checkpoint.keep=null"]], [2, 4, 8]),
    ([["checkpoint.keep=5"], ["checkpoint={every: 2, keep: 5, keep_steps: [2]}"]], [2, 8]),
]


@pytest.mark.parametrize(
    ("jobs", "left", "loses_disk"),
    [
        *((*case, loses_disk) for case, loses_disk in zip(KEEPING, (True, False, True), strict=True)),
        *(
            pytest.param(*case, loses_disk, marks=pytest.mark.matrix)
            for case, loses_disk in zip(KEEPING, (False, True, False), strict=True)
        ),
    ],
)
def test_a_checkpoint_that_was_to_be_kept_outlasts_a_config_that_forgets_it(tiny, s3, jobs, left, loses_disk):
    base = "checkpoint={every: 2, keep: 1}", f"checkpoint.mirror={s3.url}/run"
    for settings in jobs:
        train(tiny("run", base[0], *settings, base[1], "run.stop_after_step=4"))
    if loses_disk:
        shutil.rmtree(tiny().run.dir)
    train(config := tiny("run", *base))
    assert saved_steps(config) == ([8] if loses_disk else left)
    assert sorted(int(name[17:25]) for name in s3.names(f"{s3.url}/run") if name.endswith("manifest.json")) == left
    assert f"Deleting {config.run.dir / 'checkpoints/step-00000006'}" in log_of(config)


def test_protection_goes_with_the_checkpoint_itself(tiny):
    train(config := tiny("run", "checkpoint={every: 2, keep: 1, keep_steps: [2]}", "run.stop_after_step=4"))
    shutil.copytree(config.run.dir / "checkpoints", tiny("copy").run.dir / "checkpoints")
    train(config := tiny("copy", "checkpoint={every: 2, keep: 1}"))
    assert saved_steps(config) == [2, 8]


def test_a_rollback_sets_a_protected_checkpoint_aside(tiny, s3):
    settings = ROLLBACK, "checkpoint={every: 2, keep_steps: [6]}", f"checkpoint.mirror={s3.url}/run"
    train(tiny("run", *settings, "run.stop_after_step=6"))
    name = "checkpoints/step-00000006/rank-00000.safetensors"
    before = (tiny().run.dir / name).read_bytes()
    train(config := tiny("run", *settings), callbacks=[At(7, lambda run: None), spike_after(7)])
    assert (config.run.dir / name).read_bytes() != before
    assert before in files_in(config.run.dir).values() and before in s3.objects(f"{s3.url}/run").values()


def test_a_rollback_that_this_job_could_not_follow_deletes_nothing(tiny):
    stages = "train={duration: 12, global_batch_size: 3, stages: [{start: 4, global_batch_size: 6}]}"
    settings = stages, "stability.rollback={window: 4, sigma: 1000, skip_before: 4}", "checkpoint={every: 2, keep: 9}"
    train(tiny("run", *settings, "run.stop_after_step=6"))
    with pytest.raises(UserError, match="2 ranks cannot share evenly"):
        train(config := tiny("run", *settings), 2, callbacks=[spike_after(7)])
    assert saved_steps(config) == [0, 2, 4, 6]


@pytest.mark.slow
@pytest.mark.parametrize("settings", [[], ["optimizer.lr=0.1"]])
def test_a_copy_of_a_mirrored_run_does_not_take_its_mirror(tiny, s3, settings):
    mirror = f"checkpoint.mirror={s3.url}/run"
    train(first := tiny("run", mirror, "run.stop_after_step=4"))
    before = s3.objects(f"{s3.url}/run")
    shutil.copytree(first.run.dir, tiny("copy").run.dir)
    with pytest.raises(UserError, match="this one is a copy"):
        train(tiny("copy", mirror, *settings))
    assert s3.objects(f"{s3.url}/run") == before
    train(tiny("copy", f"{mirror}-2", *settings))
    first.run.dir.rename(tiny("moved").run.dir)
    assert Trainer(tiny("moved", mirror)).train().finished


@pytest.mark.parametrize(
    "change", ["optimizer.lr=0.1", pytest.param("train.z_loss=0.1", marks=pytest.mark.matrix), "train.duration=6"]
)
def test_an_empty_disk_with_other_settings_does_not_take_the_mirror(tiny, s3, change):
    train(first := tiny("run", mirror := f"checkpoint.mirror={s3.url}/run", "run.stop_after_step=4"))
    shutil.rmtree(first.run.dir)
    before = s3.objects(f"{s3.url}/run")
    with pytest.raises(UserError, match="belongs to another run"):
        train(tiny("run", mirror, change))
    assert s3.objects(f"{s3.url}/run") == before
    train(tiny("run", mirror, "run.stop_after_step=4"))
    assert Trainer(tiny("run", mirror, change)).train().finished


@pytest.mark.parametrize(
    ("status", "stop", "state"),
    [(503, None, "failed"), (403, None, "failed"), (503, "step", "failed"), (503, "callback", "stopped")],
)
def test_a_job_whose_mirror_fails_at_the_end_fails(tiny, s3, status, stop, state):
    config = tiny("run", f"checkpoint.mirror={s3.url}/run", *(["run.stop_after_step=6"] if stop == "step" else []))
    callbacks = [At(5, lambda run: setattr(s3, "fault", lambda request: status))]
    callbacks += [At(6, lambda run: run.request_stop())] if stop == "callback" else []
    with pytest.raises(RunError, match="is not up to date"):
        train(config, callbacks=callbacks)
    assert figures("status", config.run.dir)["state"] == state


@pytest.mark.slow
def test_a_save_costs_no_more_requests_with_many_kept_checkpoints_than_with_few(tiny, s3):
    def requests(kept):
        settings = (
            "checkpoint={every: 1, keep: null, export_every: 1}",
            f"checkpoint.mirror={s3.url}/{kept}",
            "eval.every=null",
        )
        train(tiny(f"run{kept}", "train.duration=99", *settings, f"run.stop_after_step={kept}"))
        counts = []
        for stop in (kept, kept + 1):
            s3.requests.clear()
            train(tiny(f"run{kept}", "train.duration=99", *settings, f"run.stop_after_step={stop}"))
            counts.append(len(s3.requests))
        return counts

    # The thread that uploads may join two requests into one round, or not.
    assert all(many <= few + 20 for few, many in zip(requests(3), requests(30), strict=True))


@pytest.mark.parametrize("name", ["final/model.safetensors", "exports/step-00000004/tokenizer.json"])
def test_a_damaged_export_fails_verify_and_is_not_mirrored(tiny, s3, name):
    train(config := tiny("run", "checkpoint.milestones=[4]"))
    assert pretrain("verify", config.run.dir / "final").endswith("is intact\n")
    flip_a_bit(config.run.dir / name)
    status, out, _ = call(["verify", config.run.dir])
    assert status == 1 and f"{Path(name).name} does not match its checksum" in out
    with pytest.raises(RunError, match="does not match its checksum"):
        train(tiny("run", "checkpoint.milestones=[4]", f"checkpoint.mirror={s3.url}/run"))
    assert f"{Path(name).parent}/training.json" not in s3.names(f"{s3.url}/run")


def test_a_file_that_is_missing_from_a_mirrors_export_shows(tiny, s3):
    train(tiny("run", f"checkpoint.mirror={s3.url}/run"))
    s3.client.delete_object(Bucket=s3.url.removeprefix("s3://"), Key="run/final/config.json")
    status, out, _ = call(["verify", f"{s3.url}/run"])
    assert status == 1 and "config.json is missing" in out


@pytest.mark.parametrize("fault", [die, OSError(errno.ENOSPC, "No space left on device")])
def test_what_is_replaced_outlasts_a_failure_between_the_two_renames(tiny, fault):
    train(tiny("whole", "run.stop_after_step=4"))
    with pytest.raises(ZeroDivisionError):
        train(config := tiny("run", "run.stop_after_step=4"), callbacks=[At(4, lambda run: 1 / 0)])

    def work():
        rename = Path.rename

        def failing(path, target):
            if Path(target).name == "step-00000004" and path.suffix == ".tmp":
                raise fault if isinstance(fault, OSError) else fault()
            return rename(path, target)

        Path.rename = failing
        Trainer(config).train()

    with Ranks(1, work) as ranks:
        assert isinstance(ranks.outcome(0), Exception)
    train(config)
    assert "Resuming from step 4" in log_of(config).rpartition("1 rank")[2]
    assert_same_run(config, tiny("whole"))


def test_the_users_files_outlast_a_save_in_their_folder_and_the_mirrors_rotation(tiny, tmp_path):
    settings = "checkpoint={every: 2, keep: 1}", f"checkpoint.mirror={tmp_path / 'mirror'}"
    train(tiny("run", *settings, "train.duration=4"))
    plant(tiny().run.dir / "checkpoints/step-00000006/mine.pt", "on the disk")
    places = "checkpoints/step-00000004", "checkpoints/step-00000001", "final"
    mine = [plant(tmp_path / "mirror" / place / "mine.txt") for place in places]
    train(config := tiny("run", *settings))
    assert b"on the disk" in files_in(config.run.dir).values() and all(path.exists() for path in mine)
    assert [path.name for path in mine[0].parent.iterdir()] == ["mine.txt"]


def test_a_mirrors_disk_that_is_not_mounted_is_never_taken_for_an_empty_one(tiny, tmp_path):
    mirror = f"checkpoint.mirror={tmp_path / 'disk/run'}"
    with pytest.raises(UserError, match="Mount its disk"):
        train(tiny("run", mirror))
    (tmp_path / "disk").mkdir()
    train(tiny("run", mirror, "run.stop_after_step=4"))
    (tmp_path / "disk").rename(tmp_path / "away")
    with pytest.raises(RunError, match="Mount its disk"):
        train(config := tiny("run", mirror))
    assert saved_steps(config) == [4, 8] and not (tmp_path / "disk").exists()


def test_a_copy_does_not_change_a_mirror_that_knows_only_a_relative_folder(tiny, tmp_path, monkeypatch):
    (tmp_path / "a").mkdir()
    monkeypatch.chdir(tmp_path / "a")
    train(tiny("", *(settings := ("run.dir=run", f"checkpoint.mirror={tmp_path / 'mirror'}")), "run.stop_after_step=4"))
    record = json.loads((file := tmp_path / "mirror/mirror.json").read_text())
    file.write_text(json.dumps({key: record[key] for key in ("format_version", "run", "job", "has_saved", "config")}))
    monkeypatch.chdir(shutil.copytree(tmp_path / "a", tmp_path / "b"))
    with pytest.raises(UserError, match="belongs to another run"):
        train(tiny("", *settings, "optimizer.lr=0.1"))
