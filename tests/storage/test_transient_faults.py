"""Only wrong content is damage. A fault of a disk, a tracker or the hub never costs a checkpoint or a run.

Checkpoints, tokens, sources, the hub and the mirror are retried. Any other fault may end the job, with one line and
status 1, and the next start is bit-equal.
"""

import errno
import hashlib
import json
import os
import pathlib
import resource
import shutil
import signal
import subprocess
import sys
import threading
from itertools import count
from types import SimpleNamespace

import pytest
from bases import exports_of, pretrained, save_base
from commands import call, figures, pretrain
from ranks import Ranks, on_ranks, wait_for
from runs import ROOT, TINY, At, assert_same_run, log_of, metrics, saved_steps, tiny_config, train, write_corpus
from servers import serving

from framework import RunError, Trainer, UserError
from framework.system.files import entries, exists
from framework.system.remote import locate
from framework.system.retry import is_transient


def listing(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_sample_of_all_reads_and_writes_may_each_fail():
    done = subprocess.run(
        [sys.executable, ROOT / "benchmarks/faults.py", "--sample=10"], capture_output=True, text=True, timeout=280
    )
    assert done.returncode == 0 and "80 points" in done.stdout, done.stdout + done.stderr


def fail_once(monkeypatch, method, is_victim, number=errno.EIO, *, after=False):
    """A method of `Path` fails once. A network file system may report that `after` the call has succeeded."""
    real, failed = getattr(pathlib.Path, method), []

    def failing(path, *arguments, **options):
        if failed or not is_victim(str(path)):
            return real(path, *arguments, **options)
        failed.append(real(path, *arguments, **options) if after else path)
        raise OSError(number, os.strerror(number), str(path))

    monkeypatch.setattr(pathlib.Path, method, failing)
    return failed


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, corpus):
    train(config := tiny_config(tmp_path_factory.mktemp("unbroken"), corpus))
    return config


@pytest.mark.parametrize(
    ("method", "name", "after"),
    [("open", "rank-00000", False), ("replace", "manifest.json", False), ("rename", "", False), ("rename", "", True)],
)
def test_a_fault_in_saving_a_checkpoint_is_outlasted(tiny, unbroken, monkeypatch, method, name, after):
    failed = fail_once(monkeypatch, method, lambda path: "/.step-00000004." in path and name in path, after=after)
    train(config := tiny())
    assert failed and saved_steps(config) == [4, 8] and "damaged" not in pretrain("verify", config.run.dir)
    assert_same_run(config, unbroken)


@pytest.mark.parametrize("number", [errno.EIO, errno.ENOTEMPTY])
def test_a_fault_in_another_write_ends_the_job_with_one_line_and_the_next_start_is_equal(
    tiny, unbroken, corpus, monkeypatch, number
):
    config = tiny()
    command = ["run", TINY, f"run.dir={config.run.dir}", f"data.sources.0.path={corpus}"]
    fail_once(monkeypatch, "replace", lambda path: "/.config.yaml." in path, number)
    status, _, printed = call(command)
    assert status == 1 and "Traceback" not in printed
    assert printed.splitlines()[-1].startswith("error: ") and os.strerror(number) in printed.splitlines()[-1]
    pretrain(*command)
    assert_same_run(config, unbroken)


@pytest.mark.parametrize("place", [pathlib.Path, lambda path: locate(f"file://{path}")], ids=["disk", "mirror"])
def test_a_look_up_that_keeps_failing_is_an_outage_and_no_missing_file(tmp_path, monkeypatch, place):
    def fail(path, *_, **__):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    folder = place(tmp_path)
    assert exists(folder) and not exists(folder / "absent") and entries(folder / "absent") == []
    with monkeypatch.context() as failing:
        for name in ("stat", "listdir", "scandir"):
            failing.setattr(os, name, fail)
        for look in (exists, entries):
            with pytest.raises(RunError, match="Input/output error"):
                look(folder)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "generation_config.json"])
def test_a_models_file_that_a_disk_fails_to_find_is_not_taken_for_missing(tiny, tmp_path, monkeypatch, name):
    ((base := save_base(tmp_path / "base")) / "generation_config.json").write_text('{"repetition_penalty": 1.1}')
    train(plain := tiny("plain", *pretrained(base), "train.duration=1"))
    real, calls = os.stat, count()

    def stat(path, **options):
        if str(path) == str(base / name) and next(calls) % 2 == 0:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(path, **options)

    monkeypatch.setattr(os, "stat", stat)
    train(config := tiny("run", *pretrained(base), "train.duration=1"))
    found, expected = ({p.name: text for p, text in listing(run.run.dir / "model").items()} for run in (config, plain))
    assert found == expected and next(calls)


def test_a_folder_that_cannot_be_looked_up_is_a_passing_fault_and_a_file_in_its_place_is_not(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(FileExistsError) as lasting:
        os.makedirs(tmp_path / "file", exist_ok=True)
    with monkeypatch.context() as failing, pytest.raises(FileExistsError) as passing:
        failing.setattr(os.path, "isdir", lambda path: False)  # As it answers after an EIO.
        os.makedirs(tmp_path, exist_ok=True)
    assert is_transient(passing.value) and not is_transient(lasting.value)


@pytest.mark.parametrize(
    ("name", "number"),
    [("manifest.json", errno.EIO), ("rank-00000.safetensors", errno.ESTALE), ("manifest.json", errno.EACCES)],
)
def test_a_checkpoint_that_cannot_be_read_is_retried_and_never_set_aside(tiny, monkeypatch, name, number):
    train(tiny("run", "run.stop_after_step=6"))
    config, real, calls, failures = tiny(), pathlib.Path.open, count(), [10**6]

    def opener(path, *arguments, **options):
        if str(path).endswith(f"step-00000006/{name}") and next(calls) < failures[0]:
            raise OSError(number, os.strerror(number))
        return real(path, *arguments, **options)

    monkeypatch.setattr(pathlib.Path, "open", opener)
    with pytest.raises(RunError, match=os.strerror(number)):
        train(config)
    assert sorted(os.listdir(config.run.dir / "checkpoints")) == ["step-00000004", "step-00000006"]
    failures[0] = next(calls) + 3
    train(config)
    assert "Resuming from step 6," in log_of(config)


@pytest.mark.parametrize("loss", ["emptied", "removed", "a dangling link"])
def test_a_run_whose_checkpoints_are_out_of_sight_never_starts_again_by_itself(tiny, tmp_path, loss):
    train(tiny("run", "run.stop_after_step=6"))
    folder = (config := tiny()).run.dir
    (folder / "checkpoints").rename(tmp_path / "elsewhere")
    if loss != "removed":
        (folder / "checkpoints").mkdir() if loss == "emptied" else (folder / "checkpoints").symlink_to(
            tmp_path / "unmounted"
        )
    before = listing(folder)
    with pytest.raises(RunError, match=r"has saved step 6.*on purpose.*delete .*events\.jsonl"):
        train(config)
    assert listing(folder) == before
    (folder / "events.jsonl").unlink()
    (tmp_path / "unmounted").mkdir()
    assert len(train(config)) == 8


def test_checkpoints_and_exports_may_be_links_to_another_disk(tiny, tmp_path):
    (tmp_path / "run").mkdir()
    for name in ("checkpoints", "exports"):
        (tmp_path / "scratch/mine" / name).mkdir(parents=True)
        (tmp_path / "run" / name).symlink_to(tmp_path / "scratch/mine" / name)
    (tmp_path / "scratch/mine/checkpoints").rename(tmp_path / "scratch/mine/saved")
    (tmp_path / "run/checkpoints").unlink()
    (tmp_path / "run/checkpoints").symlink_to(tmp_path / "scratch/mine/saved")
    train(tiny("run", "checkpoint.milestones=[2]", "train.duration=4"))
    train(config := tiny("run", "checkpoint.milestones=[2]"))
    assert exports_of(config).keys() == {"step-00000002", "final-step-00000004"}
    pretrain("export", tmp_path / "scratch/mine/saved/step-00000008", "--out", tmp_path / "out")
    assert (tmp_path / "out/model.safetensors").read_bytes() == (
        config.run.dir / "final/model.safetensors"
    ).read_bytes()


def test_a_job_that_wakes_after_another_took_over_writes_nothing(tiny):
    config = tiny("run", "train.duration=2000", "checkpoint.every=1", "log.tensorboard=true")
    with Ranks(
        1, lambda: Trainer(config, callbacks=[At(3, lambda _: os.kill(os.getpid(), signal.SIGSTOP))]).train()
    ) as frozen:
        import psutil

        wait_for(lambda: psutil.Process(frozen.processes[0].pid).status() == psutil.STATUS_STOPPED)
        (config.run.dir / ".lease").unlink()  # As a job on another host does once the lease has expired.

        def wake(run):
            before = listing(config.run.dir)
            os.kill(frozen.processes[0].pid, signal.SIGCONT)
            assert frozen.outcome(0).status == 1
            assert [
                path
                for path, content in listing(config.run.dir).items()
                if before.get(path) != content and "tensorboard" not in str(path)
            ] == []

        train(
            tiny("run", "train.duration=2000", "run.stop_after_step=7", "checkpoint.every=100"), callbacks=[At(6, wake)]
        )
    assert [row["step"] for row in metrics(config)] == list(range(1, 8))


def test_a_copy_of_a_live_run_is_a_run_of_its_own(tiny, tmp_path):
    def copy(run):
        shutil.copytree(tmp_path / "run", tmp_path / "copy")
        assert figures("status", tmp_path / "copy")["state"] == "failed"
        on_ranks(1, lambda: Trainer(config).train())

    config = tiny("copy")
    train(original := tiny("run", "checkpoint.background=false"), callbacks=[At(6, copy)])
    assert_same_run(config, original)


@pytest.mark.parametrize("status", ['{"state": "running", "step": 7, "total_steps": 8}', "", "\0\0\0"])
def test_a_run_that_has_its_final_model_is_finished_whatever_its_status_file_says(tiny, status):
    train(config := tiny())
    (config.run.dir / "status.json").write_text(status)
    assert figures("status", config.run.dir)["state"] == "finished"
    pretrain("report", config.run.dir)
    assert Trainer(config).train().finished
    assert json.loads((config.run.dir / "status.json").read_text())["state"] == "finished"


def test_an_empty_status_file_does_not_keep_a_run_from_resuming(tiny):
    train(config := tiny("run", "run.stop_after_step=2"))
    (config.run.dir / "status.json").write_text("")
    assert figures("status", config.run.dir)["state"] == "stopped"
    assert len(train(tiny())) == 8


@pytest.mark.parametrize("victim", ["cache/tokenizers", "run/.model", "run/.final"])
def test_a_full_disk_is_named_wherever_it_is_met(tiny, tmp_path, victim):
    config = tiny("run", f"data.cache_dir={tmp_path / 'cache'}")

    def work():
        mkdir = pathlib.Path.mkdir

        def fill_up(path, *arguments, **options):
            mkdir(path, *arguments, **options)
            if victim in str(path):
                resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

        pathlib.Path.mkdir = fill_up
        Trainer(config).train()

    with pytest.raises(RunError, match=r"Cannot write.*File too large"):
        on_ranks(1, work)
    assert Trainer(config).train().finished


def test_a_folder_named_stop_stops_the_run_and_its_files_are_kept(tiny):
    config = tiny()
    assert not Trainer(config, callbacks=[At(2, lambda run: (config.run.dir / "STOP").mkdir())]).train().finished
    (config.run.dir / "STOP/notes").mkdir(parents=True)
    with pytest.raises(UserError, match="STOP is a folder with files in it"):
        train(config)
    (config.run.dir / "STOP/notes").rmdir()
    assert Trainer(config).train().finished


@pytest.mark.parametrize("command", ["eval", "generate", "export"])
def test_a_command_that_meets_a_damaged_checkpoint_names_the_one_before(tiny, command):
    train(config := tiny())
    os.truncate(config.run.dir / "checkpoints/step-00000008/rank-00000.safetensors", 9000)
    status, _, message = call([command, config.run.dir])
    assert status == 1 and "step-00000008 is damaged" in message and "step-00000004" in message


def test_a_disk_that_fails_under_pretrained_weights_is_no_users_mistake(tiny, tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM

    def fail(*_, **__):
        raise OSError("Input/output error (os error 5)")

    config = tiny("run", *pretrained(save_base(tmp_path / "base")))
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", fail)
    with pytest.raises(RunError, match="Input/output error"):
        train(config)


@pytest.mark.slow
def test_a_wandb_server_that_is_down_neither_ends_nor_holds_the_job(tiny, monkeypatch):
    with serving({}) as server:  # It has no POST, and so answers with status 501.
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        config = tiny("run", "log.wandb={mode: online}")
        assert on_ranks(1, lambda: Trainer(config).train().finished) == [True]
    assert "It logs offline" in log_of(config) and list(config.run.dir.glob("wandb/offline-run-*/*.wandb"))


@pytest.mark.parametrize("trouble", ["fails", "hangs"])
def test_a_tracker_that_fails_or_hangs_costs_no_step(tiny, monkeypatch, trouble):
    from accelerate.tracking import TensorBoardTracker

    last_step = threading.Event()

    def log(*_, **__):
        if trouble == "fails" or not last_step.wait(20):
            raise OSError(errno.EIO, "I/O error")

    monkeypatch.setattr(TensorBoardTracker, "log", log)
    assert len(train(config := tiny("run", "log.tensorboard=true"), callbacks=[At(8, lambda _: last_step.set())])) == 8
    assert ("TensorBoard has failed" in log_of(config)) == (trouble == "fails")


@pytest.fixture
def hub_dataset(tmp_path, monkeypatch):
    """A dataset with the commits `old` and `new`. `drops` is how many streams break after a few rows."""
    import datasets
    from huggingface_hub import HfApi

    hub, load = SimpleNamespace(head="old", loads=[], drops=0), datasets.load_dataset
    files = {
        commit: write_corpus(tmp_path / f"{commit}.jsonl", seed=seed) for seed, commit in enumerate(["old", "new"])
    }

    def drop(row, index):
        if index == 50 and hub.drops:
            hub.drops -= 1
            raise ConnectionError("Server disconnected")
        return row

    def load_dataset(name, config, *, revision, **options):
        hub.loads.append(revision)
        return load("json", data_files=str(files[revision]), **options).map(drop, with_indices=True)

    monkeypatch.setattr(HfApi, "dataset_info", lambda self, name, revision, timeout: SimpleNamespace(sha=hub.head))
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    hub.settings = f"data.sources.0.path=someone/{tmp_path.name}", f"data.cache_dir={tmp_path / 'cache'}"
    return hub


@pytest.mark.slow
def test_a_run_and_its_branch_keep_the_commit_of_a_dataset_while_new_runs_take_the_push(tiny, tmp_path, hub_dataset):
    train(unbroken := tiny("unbroken", *hub_dataset.settings))
    train(tiny("run", *hub_dataset.settings, "run.stop_after_step=4"))
    hub_dataset.head = "new"
    assert train(tiny("new", *hub_dataset.settings))[0]["train/loss"] != metrics(unbroken)[0]["train/loss"]
    hub_dataset.loads.clear()
    branch = train(tiny("branch", *hub_dataset.settings, f"run.init_from={tmp_path / 'run'}"))
    train(config := tiny("run", *hub_dataset.settings))
    assert_same_run(config, unbroken)
    assert branch[-1]["train/loss"] == metrics(unbroken)[-1]["train/loss"] and not hub_dataset.loads


def test_a_dropped_stream_is_read_again_and_is_no_users_mistake(tiny, hub_dataset):
    hub_dataset.drops = 10**6
    with pytest.raises(RunError, match="Server disconnected"):
        train(tiny("run", *hub_dataset.settings))
    hub_dataset.drops = 2
    train(config := tiny("run", *hub_dataset.settings))
    assert "text: 300 documents" in log_of(config)


@pytest.mark.slow
def test_an_adapter_resumes_and_merges_on_the_commit_of_its_base(tiny, tmp_path, corpus):
    files = {}

    def push(seed):
        commit, folder = f"{seed:040x}", save_base(tmp_path / f"base-{seed}", seed=seed)
        for revision in ("main", commit):
            for path in folder.iterdir():
                headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(path.read_bytes()).hexdigest()}"'}
                files[f"/someone/base/resolve/{revision}/{path.name}"] = path.read_bytes(), headers
        files["/api/models/someone/base"] = json.dumps({"id": "someone/base", "sha": commit}).encode()
        files[f"/api/models/someone/base/revision/{commit}"] = files["/api/models/someone/base"]
        files[f"/api/models/someone/base/tree/{commit}"] = files[
            f"/api/models/someone/base/tree/{commit}/additional_chat_templates"
        ] = b"[]"
        return folder

    lora = "tokenizer.train=null", "model.lora={merge: true}", "train.duration=4"
    train(unbroken := tiny("unbroken", *lora, f"model.pretrained={push(1)}"))
    with serving(files) as server:
        for stop in (2, "null"):
            arguments = [TINY, f"run.dir={tmp_path / 'run'}", f"data.sources.0.path={corpus}", *lora]
            arguments += ["model.pretrained=someone/base", f"run.stop_after_step={stop}"]
            environment = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / f"home-{stop}"), "HF_TOKEN": "made-up"}
            command = [sys.executable, "-m", "framework", "run", *arguments]
            done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=200)
            assert done.returncode == 0, done.stderr
            push(2)
    assert_same_run(config := tiny("run"), unbroken)
    assert len({(run.run.dir / "final/model.safetensors").read_bytes() for run in (config, unbroken)}) == 1
