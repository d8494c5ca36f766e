"""`checkpoint.mirror`, against a real S3 server. Each run is compared with one that had no mirror and no fault."""

import json
import os
import re
import shutil
import threading
from dataclasses import replace

import pytest
import torch
from commands import call, figures, pretrain, refusal
from ranks import Ranks, on_ranks, wait_for
from runs import (
    DROPOUT,
    At,
    assert_same_run,
    curve,
    log_of,
    metrics,
    released_keys,
    saved_steps,
    saved_tensors,
    spike_after,
    tiny_config,
    train,
)
from safetensors.torch import load_file

from framework import Callback, RunError, Trainer, UserError
from framework.config import dump_config
from framework.distributed.world import World
from framework.run import mirror, mirroring
from framework.run.mirror import Mirror
from framework.system.run_folder import StopCause

STEPS = ("train.duration=12", "checkpoint={every: 2, keep: 2, milestones: [3, 9]}", DROPOUT)
ROLLBACK = "stability.rollback={window: 4, sigma: 1000, skip_before: 3}"


@pytest.fixture(scope="module")
def reference(tmp_path_factory, corpus):
    train(config := tiny_config(tmp_path_factory.mktemp("reference"), corpus, *STEPS))
    return config


@pytest.fixture
def mirrored(tiny, s3):
    return lambda *overrides, name="run": tiny(name, *STEPS, f"checkpoint.mirror={s3.url}/run", *overrides)


def complete_steps(s3):
    found = (re.fullmatch(r"checkpoints/step-(\d+)/manifest.json", name) for name in s3.names(f"{s3.url}/run"))
    return sorted(int(each[1]) for each in found if each)


def go_back_to_the_old_disk(tmp_path):
    shutil.rmtree(tmp_path / "run")
    (tmp_path / "old").rename(tmp_path / "run")


def stop_and_lose_the_disk(mirrored, step, *overrides, ranks=1):
    train(config := mirrored(f"run.stop_after_step={step}", *overrides), ranks)
    shutil.rmtree(config.run.dir)


def flip_a_bit(s3, name):
    content = bytearray(s3.objects(f"{s3.url}/run")[name])
    content[len(content) * 3 // 4] ^= 1
    s3.put(f"{s3.url}/run/{name}", bytes(content))


def test_the_mirror_is_a_copy_of_the_folder_and_every_command_reads_it(mirrored, s3, reference, tmp_path, monkeypatch):
    train(config := mirrored())
    url, objects = config.checkpoint.mirror, s3.objects(f"{s3.url}/run")
    files = {str(path.relative_to(config.run.dir)): path for path in config.run.dir.rglob("*") if path.is_file()}
    del files["train.log"], files["mirror-id"]
    (train_log,) = (name for name in objects if name.startswith("logs/"))
    assert b"Finished at step 12" in objects.pop(train_log)
    assert os.environ["AWS_SECRET_ACCESS_KEY"].encode() not in b"".join(objects.values())
    assert json.loads(objects.pop("mirror.json"))["run"] == (config.run.dir / "mirror-id").read_text().strip()
    assert objects == {name: path.read_bytes() for name, path in files.items()}
    assert (saved_steps(config), complete_steps(s3)) == ([10, 12], [10, 12])

    shutil.rmtree(config.run.dir)
    monkeypatch.chdir(tmp_path)
    assert pretrain("verify", url).count(" is intact") == 5
    assert pretrain("export", f"{url}/").strip() == "step-00000012"
    assert (tmp_path / "step-00000012/model.safetensors").read_bytes() == objects["final/model.safetensors"]
    pretrain("export", url, "--average=2", "--out=mean")
    pretrain("export", reference.run.dir, "--average=2", "--out=expected")
    torch.testing.assert_close(load_file("mean/model.safetensors"), load_file("expected/model.safetensors"))
    assert figures("eval", url)["eval/loss"] == pytest.approx(metrics(reference)[-1]["eval/loss"])
    page = (tmp_path / pretrain("report", url, reference.run.dir).strip()).read_text()
    assert page.count("12 of 12") == 2
    assert "is not a run's folder" in refusal("report", f"{s3.url}/other")
    assert "does not exist" in refusal("export", f"{url}/checkpoints/step-00000002")

    parents = {
        "from-url": f"{url}/checkpoints/step-00000010",
        "from-disk": reference.run.dir / "checkpoints/step-00000010",
    }
    branches = [mirrored(f"run.init_from={at}", "checkpoint.mirror=null", name=name) for name, at in parents.items()]
    for branch in branches:
        train(branch)
    assert_same_run(*branches)


def test_a_run_that_loses_its_disk_again_and_again_ends_bit_equal(mirrored, s3, reference, tmp_path, monkeypatch):
    stop_and_lose_the_disk(mirrored, 3)
    stop_and_lose_the_disk(mirrored, 8)
    monkeypatch.setenv("PRETRAIN_CACHE", str(tmp_path / "new-cache"))
    train(config := mirrored(name="elsewhere"))
    assert f"Resuming from step 8, in {s3.url}/run/checkpoints/step-00000008" in log_of(config)
    assert_same_run(config, reference)
    objects = s3.objects(f"{s3.url}/run")
    for name in ("exports/step-00000003", "exports/step-00000009", "final"):
        assert objects[f"{name}/model.safetensors"] == (reference.run.dir / name / "model.safetensors").read_bytes()

    shutil.rmtree(config.run.dir)
    train(longer := mirrored("train.duration=14", name="elsewhere"))
    now = s3.objects(f"{s3.url}/run")
    assert now["exports/final-step-00000012/model.safetensors"] == objects["final/model.safetensors"]
    assert now["final/model.safetensors"] == (longer.run.dir / "final/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "last_request",
    [
        pytest.param("step-00000006/.manifest.json.tmp", marks=pytest.mark.slow),
        pytest.param("step-00000006/rank-00000.safetensors", marks=pytest.mark.slow),
        *(
            pytest.param(name, marks=pytest.mark.matrix)
            for name in ("step-00000009/model.safetensors", "final/.training.json.tmp", "step-00000012/manifest.json")
        ),
    ],
)
def test_a_kill_during_an_upload_loses_nothing(mirrored, s3, reference, last_request):
    config, reached = mirrored(), threading.Event()

    def hold_up(request):
        if reached.is_set() or (request.method == "PUT" and request.path.endswith(last_request)):
            reached.set()
            return 503
        return None

    def wait_for_the_mirror(run):
        wait_for(lambda: "step 4 to s3" in log_of(config))

    def work():
        Trainer(config.model_copy(update={"checkpoint": blocking}), callbacks=[At(5, wait_for_the_mirror)]).train()

    s3.fault, blocking = hold_up, config.checkpoint.model_copy(update={"background": False, "keep": None})
    with Ranks(1, work):
        assert reached.wait(90)
    s3.fault = lambda request: None
    shutil.rmtree(config.run.dir)
    assert 4 in complete_steps(s3)
    assert "damaged" not in pretrain("verify", config.checkpoint.mirror)
    train(config)
    assert "Resuming from step" in log_of(config)
    assert curve(metrics(config)) == curve(metrics(reference))
    objects = s3.objects(f"{s3.url}/run")
    for name in ("exports/step-00000003", "exports/step-00000009", "final"):
        assert objects[f"{name}/model.safetensors"] == (reference.run.dir / name / "model.safetensors").read_bytes()
    newest = "checkpoints/step-00000012/rank-00000.safetensors"
    assert objects[newest] == (reference.run.dir / newest).read_bytes()
    folders = {name.split("/")[1] for name in objects if name.startswith("checkpoints/")}
    assert len(folders) == len(complete_steps(s3)) and complete_steps(s3)[-1] == 12
    assert 4 in complete_steps(s3), "the first job kept all of its own"


@pytest.mark.slow
def test_it_trains_on_through_an_outage_and_catches_up(mirrored, s3, reference):
    config, during = mirrored("checkpoint.keep=1", "checkpoint.background=false"), []

    def go_down(run):
        wait_for(lambda: "Mirrored step 2" in log_of(config))
        s3.stop()

    def come_back(run):
        wait_for(lambda: "The mirror is behind step-00000010, and training continues" in log_of(config))
        s3.fault = lambda request: 503 if request.method == "PUT" else None
        s3.start()
        during.extend(complete_steps(s3))
        s3.fault = lambda request: None
        wait_for(lambda: complete_steps(s3) == [10])  # It does not wait for the next checkpoint.

    train(config, callbacks=[At(3, go_down), At(11, come_back)])
    assert {key for row in metrics(config) for key in row} - {
        key for row in metrics(reference) for key in row
    } == released_keys("a mirror, metrics.jsonl")
    assert (during, complete_steps(s3), saved_steps(config)) == ([2], [12], [12])
    assert "exports/step-00000003/training.json" in s3.objects(f"{s3.url}/run")
    assert_same_run(config, reference)


@pytest.mark.slow
def test_an_outage_at_the_start_or_the_end_holds_up_only_a_job_without_a_checkpoint(mirrored, s3, reference, caplog):
    train(mirrored("run.stop_after_step=4"))
    s3.fault = lambda request: 503
    with pytest.raises(RunError, match="has no checkpoint, and its mirror may have one"):
        train(mirrored(name="empty"))
    with pytest.raises(RunError, match="is not up to date"):
        train(config := mirrored())
    assert "so the job starts from its own disk" in caplog.text
    assert figures("status", config.run.dir)["state"] == "failed"
    assert_same_run(config, reference)
    s3.fault = lambda request: None
    assert complete_steps(s3) == [3, 4]
    train(config)
    assert complete_steps(s3) == [10, 12]
    assert "final/training.json" in s3.objects(f"{s3.url}/run")
    assert figures("status", config.run.dir)["state"] == "finished"


@pytest.mark.slow
@pytest.mark.parametrize("file", ["rank-00000.safetensors", "manifest.json"])
def test_a_flipped_bit_in_the_mirror_falls_back_to_the_checkpoint_before(mirrored, s3, reference, file):
    stop_and_lose_the_disk(mirrored, 8)
    flip_a_bit(s3, f"checkpoints/step-00000008/{file}")
    status, out, _ = call(["verify", f"{s3.url}/run"])
    assert (status, "step-00000006 is intact" in out, "step-00000008 is damaged" in out) == (1, True, True)
    train(config := mirrored())
    assert "step-00000008 is damaged" in log_of(config)
    assert "Resuming from step 6" in log_of(config)
    assert_same_run(config, reference)
    assert complete_steps(s3) == [10, 12]


@pytest.mark.slow
def test_a_checkpoint_that_is_damaged_on_the_disk_never_replaces_a_good_one(mirrored, s3, reference):
    config = mirrored("checkpoint.keep=1")
    train(mirrored("checkpoint.keep=1", "run.stop_after_step=2"))
    train(mirrored("checkpoint.keep=1", "run.stop_after_step=4", "checkpoint.mirror=null"))
    file = config.run.dir / "checkpoints/step-00000004/rank-00000.safetensors"
    intact = file.read_bytes()

    def damage_once_loaded(run):
        file.write_bytes(intact[:-5000] + bytes(100) + intact[-4900:])
        released.set()
        wait_for(lambda: "It is not mirrored" in log_of(config))
        raise InterruptedError

    released = threading.Event()
    s3.fault = lambda request: None if request.method != "PUT" or released.wait(60) else 503
    with pytest.raises((InterruptedError, RunError)):
        train(config, callbacks=[At(5, damage_once_loaded)])
    assert complete_steps(s3) == [2]
    train(config)
    assert f"Resuming from step 2, in {s3.url}" in log_of(config)
    assert_same_run(config, reference)


def test_rotation_spares_the_checkpoint_that_is_going_up(mirrored, s3):
    config, released = mirrored("checkpoint.keep=1", "checkpoint.background=false"), threading.Event()

    def slow_link(request):
        if request.method == "PUT" and request.path.endswith("step-00000002/rank-00000.safetensors"):
            released.wait(60)

    def uploading(run):
        wait_for(lambda: any(request.path.endswith("2/rank-00000.safetensors") for request in s3.requests))

    def release(run):
        wait_for(lambda: saved_steps(config) == [2, 8])
        released.set()
        wait_for(lambda: "Mirrored step 8" in log_of(config))

    s3.fault = slow_link
    train(config, callbacks=[At(3, uploading), At(9, release)])
    assert saved_steps(config) == complete_steps(s3) == [12]


@pytest.mark.slow
def test_an_old_disk_resumes_from_the_newer_mirror_and_never_sets_it_back(mirrored, s3, reference, tmp_path):
    train(config := mirrored("run.stop_after_step=2"))
    shutil.copytree(config.run.dir, tmp_path / "old")
    train(mirrored("run.stop_after_step=8"))
    before = s3.objects(f"{s3.url}/run")
    s3.fault = lambda request: 503
    comes_back = At(3, lambda run: setattr(s3, "fault", lambda request: None))
    go_back_to_the_old_disk(tmp_path)
    with pytest.raises(RunError, match="it is left as it is until this job has passed"):
        train(mirrored("run.stop_after_step=4"), callbacks=[comes_back])
    assert s3.objects(f"{s3.url}/run") | {"mirror.json": b""} == before | {"mirror.json": b""}
    train(old := mirrored())
    assert "Resuming from step 8" in log_of(old)
    assert_same_run(old, reference)


@pytest.mark.slow
def test_a_rollback_reaches_a_checkpoint_that_only_the_mirror_has(mirrored, s3, tiny):
    settings = (ROLLBACK, "checkpoint.every=3", "checkpoint.keep=1")
    train(expected := tiny("expected", *STEPS, *settings), callbacks=[spike_after(7)])
    stop_and_lose_the_disk(mirrored, 6, *settings)
    train(config := mirrored(*settings, "run.stop_after_step=9"), callbacks=[spike_after(7)])
    assert "Resuming from step 6" in log_of(config)
    assert "Going back to step 3" in log_of(config)
    shutil.rmtree(config.run.dir)
    train(config := mirrored(*settings))
    assert_same_run(config, expected)


@pytest.mark.slow
def test_checkpoints_that_a_rollback_has_undone_leave_the_mirror(mirrored, s3, tiny):
    settings = (ROLLBACK, "checkpoint.keep=null", "checkpoint.every=null", "checkpoint.keep_steps=[4, 7]")
    train(mirrored(*settings, "run.stop_after_step=6"))
    assert complete_steps(s3) == [0, 3, 4, 6]
    train(config := mirrored(*settings), callbacks=[spike_after(7)])
    assert complete_steps(s3) == saved_steps(config) == [0, 3, 4, 7, 9, 12]


def test_the_mirror_of_another_run_is_refused_and_left_alone(mirrored, s3, tiny):
    train(first := mirrored("run.stop_after_step=2"))
    before = s3.objects(f"{s3.url}/run")
    train(mirrored("checkpoint.mirror=null", "run.stop_after_step=2", name="twin"))
    with pytest.raises(UserError, match="belongs to another run, which trained in"):
        train(mirrored(name="twin"))
    with pytest.raises(UserError, match=r"belongs to another run, .* optimizer.lr was 0.003, and is 0.1"):
        train(mirrored("optimizer.lr=0.1", name="faster"))
    shutil.rmtree(first.run.dir)
    with pytest.raises(UserError, match=r"belongs to another run, .* run.seed was 0, and is 1"):
        train(mirrored("run.seed=1"))
    assert not (first.run.dir / "metrics.jsonl").exists()
    assert s3.objects(f"{s3.url}/run") == before
    s3.put(f"{s3.url}/used/config.yaml", b"theirs")
    with pytest.raises(UserError, match=r"has config.yaml but no mirror.json"):
        train(mirrored(f"checkpoint.mirror={s3.url}/used", name="new"))


def test_a_job_stops_writing_to_a_mirror_that_another_has_taken_over(mirrored, s3):
    def read_owner():
        return s3.client.get_object(Bucket=s3.url.removeprefix("s3://"), Key="run/mirror.json")["Body"].read()

    def take_over(run):
        wait_for(lambda: "Mirrored step 2" in log_of(config))
        wait_for(lambda: json.loads(read_owner())["has_saved"])
        owner = json.loads(read_owner())
        s3.put(f"{s3.url}/run/mirror.json", json.dumps(owner | {"job": "another"}).encode())

    with pytest.raises(UserError, match="another job has taken over"):
        train(config := mirrored("checkpoint.background=false"), callbacks=[At(3, take_over)])
    assert complete_steps(s3) == [2]


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3://no-such-bucket/run", "The bucket s3://no-such-bucket does not exist"),
        ("s4://bucket/run", "Protocol not known: s4"),
        ("s3://key:made-up@bucket/run", "has a password or a query"),
        ("{run}/copy", "is inside run.dir"),
    ],
)
def test_a_mirror_that_cannot_serve_is_refused_before_the_first_step(mirrored, tmp_path, url, message):
    with pytest.raises(UserError, match=message) as refused:
        train(mirrored(f"checkpoint.mirror={url.format(run=tmp_path / 'run')}"))
    assert "made-up" not in str(refused.value)
    assert not (tmp_path / "run/train.log").exists()


def test_wrong_credentials_are_named(mirrored, s3):
    s3.fault = lambda request: 403
    with pytest.raises(UserError, match="Check the credentials"):
        train(mirrored())


def test_a_folder_on_another_disk_serves_as_a_mirror(tiny, reference, tmp_path):
    def config_with(*overrides):
        return tiny("run", *STEPS, f"checkpoint.mirror={tmp_path / 'other disk/run'}", *overrides)

    with pytest.raises(UserError, match=r"other disk does not exist\. Mount its disk"):
        train(config_with())
    (tmp_path / "other disk").mkdir()
    stop_and_lose_the_disk(config_with, 6)
    train(config := config_with())
    assert_same_run(config, reference)
    torch.testing.assert_close(saved_tensors(tmp_path / "other disk/run"), saved_tensors(reference.run.dir))


@pytest.mark.slow
def test_each_node_uploads_a_share_and_each_rank_fetches_only_its_own(mirrored, s3, tiny):
    settings = ("train.deepspeed=zero2", "model.config.intermediate_size=3001", "checkpoint.milestones=null")
    settings += ("train.duration=4", "eval.every=null")

    def on_two_hosts(config):
        def work():
            os.environ["AWS_ACCESS_KEY_ID"] = f"rank{os.environ['RANK']}"
            join = World.join
            World.join = lambda *arguments: replace(join(*arguments), hosts=("host0", "host1"))
            Trainer(config).train()

        on_ranks(2, work)

    on_two_hosts(config := mirrored(*settings, "run.stop_after_step=2"))
    uploads = {
        (each.key_id, each.path[-17:-12]) for each in s3.requests if each.method == "PUT" and "/rank-" in each.path
    }
    assert uploads == {("rank0", "00000"), ("rank1", "00001")}
    sizes = [len(content) for name, content in s3.objects(f"{s3.url}/run").items() if "/rank-" in name]
    shutil.rmtree(config.run.dir)
    s3.requests.clear()
    on_two_hosts(config := mirrored(*settings))
    for rank, size in enumerate(sizes):
        reads = [
            each
            for each in s3.requests
            if each.key_id == f"rank{rank}" and each.method == "GET" and "/rank-" in each.path
        ]
        assert {each.path[-17:-12] for each in reads} == {f"{rank:05d}"}
        assert sum(int(last) + 1 - int(first) for first, last in (each.range[6:].split("-") for each in reads)) == size
    train(expected := tiny("expected", *STEPS, *settings), ranks=2)
    assert_same_run(config, expected)


@pytest.mark.slow
def test_each_trial_of_a_sweep_has_a_mirror_of_its_own(mirrored, s3, started_trials, tmp_path):
    (file := tmp_path / "run.yaml").write_text(dump_config(mirrored("train.duration=2", "checkpoint.milestones=null")))
    pretrain("sweep", file, "--vary=run.seed=[1, 2]")
    assert {name for name in s3.objects(f"{s3.url}/run") if name.endswith("mirror.json")} == {
        f"{name}/mirror.json" for name in started_trials
    }


def test_a_mirror_that_has_lost_its_checkpoints_is_not_taken_for_a_new_run(tiny, tmp_path):
    train(config := tiny("run", f"checkpoint.mirror={tmp_path / 'mirror'}", "train.duration=1"))
    for lost in (config.run.dir, tmp_path / "mirror/checkpoints"):
        shutil.rmtree(lost)
    with pytest.raises(RunError, match=r"neither that nor .* holds a checkpoint"):
        train(config)


@pytest.mark.slow
def test_a_download_of_a_mirror_is_a_run_and_a_folder_mirror_keeps_an_earlier_final(tiny, tmp_path):
    def config_of(steps):
        return tiny("run", f"checkpoint.mirror={tmp_path / 'mirror'}", f"train.duration={steps}")

    train(config_of(1))
    shutil.rmtree(tmp_path / "run")
    train(config_of(1))
    assert f"Name its mirror instead, {tmp_path / 'mirror'}" in refusal("export", tmp_path / "run")
    train(config_of(2))
    shutil.rmtree(tmp_path / "run")
    shutil.copytree(tmp_path / "mirror", tmp_path / "run")
    train(config_of(3))
    exports = (tmp_path / "mirror").glob("**/training.json")
    assert {path.parent.name: json.loads(path.read_text())["step"] for path in exports} == {
        "final-step-00000001": 1,
        "final-step-00000002": 2,
        "final": 3,
    }


def test_another_corpus_is_another_run_before_the_first_save(mirrored, tmp_path):
    def second_job(run):
        with pytest.raises(UserError, match="belongs to another run"):
            Mirror(mirrored(f"data.sources.0.path={tmp_path / 'other.jsonl'}", name="other")).owner()
        run.request_stop()

    train(mirrored(), callbacks=[At(1, second_job)])


@pytest.mark.slow
def test_what_a_rollback_undoes_never_stays_in_the_mirror_or_returns_from_an_old_disk(mirrored, s3, tiny, tmp_path):
    settings = (ROLLBACK, "checkpoint={every: 3, keep: null, milestones: [6], background: false}")
    train(expected := tiny("expected", *STEPS, *settings), callbacks=[spike_after(7)])
    settings += (f"checkpoint.mirror={s3.url}/run",)
    held, released, name = threading.Event(), threading.Event(), "exports/step-00000006/model.safetensors"

    def slow_link(request):
        if request.method == "PUT" and request.path.endswith(name):
            held.set()
            released.wait(60)

    def copy_the_disk(run):
        if not run.state.rollbacks:
            assert held.wait(60)
            shutil.copytree(run.config.run.dir, tmp_path / "old", ignore=shutil.ignore_patterns(".*"))
        else:
            wait_for((run.config.run.dir / name).exists)
            released.set()

    s3.fault = slow_link
    train(mirrored(*settings, "run.stop_after_step=9"), callbacks=[At(7, copy_the_disk), spike_after(7)])
    assert s3.objects(f"{s3.url}/run")[name] == (expected.run.dir / name).read_bytes()
    go_back_to_the_old_disk(tmp_path)
    train(old := mirrored(*settings))
    assert s3.objects(f"{s3.url}/run")[name] == (expected.run.dir / name).read_bytes()
    assert complete_steps(s3) == [0, 3, 6, 9, 12]
    assert_same_run(old, expected)


def test_a_slow_milestone_does_not_cost_its_checkpoint_and_a_hurried_job_sends_only_the_newest(mirrored, s3):
    config, released = mirrored("checkpoint.milestones=[2]", "checkpoint.background=false"), threading.Event()

    def is_milestone(request):
        return request.method == "PUT" and request.path.endswith("step-00000002/model.safetensors")

    def stop(run):
        wait_for(lambda: saved_steps(config) == [2, 6, 8])
        run.stop_for(StopCause.TIME_LIMIT, "its time is up")

    class Release(Callback):
        def on_save(self, run):
            if run.step == 9:
                threading.Timer(0.5, released.set).start()

    s3.fault = lambda request: None if not is_milestone(request) or released.wait(60) else 503
    is_sending = At(3, lambda run: wait_for(lambda: any(map(is_milestone, s3.requests))))
    train(config, callbacks=[is_sending, At(9, stop), Release()])
    assert (complete_steps(s3), saved_steps(config)) == ([2, 9], [8, 9])


def test_a_server_that_hangs_does_not_hold_the_end_of_a_job(mirrored, s3, monkeypatch):
    for module, name in ((mirror, "_PROBE_SECONDS"), (mirroring, "_POLL_SECONDS"), (mirroring, "_CLOSING_SECONDS")):
        monkeypatch.setattr(module, name, 0.2)
    released = threading.Event()
    hang = At(1, lambda run: setattr(s3, "fault", lambda request: released.wait(60) and 503))
    with pytest.raises(RunError, match=r"it does not answer \(TimeoutError\)"):
        train(mirrored("train.duration=2", "checkpoint.milestones=null"), callbacks=[hang])
    released.set()


def test_a_file_that_is_on_its_way_into_the_mirror_stays_out_of_an_export(tiny, tmp_path):
    train(tiny("run", f"checkpoint.mirror={tmp_path / 'mirror'}"))
    (tmp_path / "mirror/model/.config.json.tmp").write_text("{")
    pretrain("export", f"file://{tmp_path / 'mirror'}", "--out", tmp_path / "export")
    assert {path.name for path in (tmp_path / "export").iterdir()} == {
        path.name for path in (tmp_path / "run/final").iterdir()
    }
