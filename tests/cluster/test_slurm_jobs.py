"""Jobs under real Slurm: first with real training, then with a stand-in for the ranks, which costs no imports."""

import json
import shlex
import sys

import pytest
from commands import figures, pretrain, refusal
from lab import script, until
from layouts import assert_follows, config_of, save_family
from runs import ROOT, TINY, log_of, saved_steps, train

from framework.cluster.status import JobRecord
from framework.config import dump_config
from framework.system.run_folder import RunFolder, StopCause

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("cluster"), pytest.mark.timeout(1200)]

AWKWARD = """it's a "run" $HOME `id` 100%j é"""


@pytest.fixture
def submit(on_login_node, trial):
    def command(*options):
        pretrain("submit", *trial.arguments, "--scheduler=slurm", *options)
        return JobRecord.read(RunFolder(trial.folder)).id

    return command


@pytest.fixture
def status(on_login_node):
    return lambda folder: figures("status", folder)


@pytest.mark.parametrize("trial", [AWKWARD], indirect=True, ids=["awkward"])
@pytest.mark.parametrize("in_full", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["quick", "full"])
def test_a_job_is_warned_saves_requeues_and_finishes(lab, trial, submit, status, monkeypatch, in_full):
    """In full, a job of its own tokenizes first, ZeRO trains, and the warning waits for Slurm's clock."""
    monkeypatch.setenv("HF_TOKEN", "made-up-for-this-test")
    trial.hold_after(2)
    not_in_cache = f"tokenizer.train.sample_size={10**7 + in_full}"
    job = submit("--nodes=2", "--time=10h", not_in_cache, *["train.deepspeed=zero2", "--prepare"] * in_full)
    trial.wait_until_held()
    assert status(trial.folder).items() >= {"state": "running", "step": 2, "hosts": ["n1", "n2"]}.items()
    assert "is running already" in refusal("submit", *trial.arguments)

    if in_full:
        lab.run("head", "scontrol", "update", f"JobId={job}", "TimeLimit=10")  # The warning is now due.
    else:
        lab.run("head", "scancel", "--batch", "--signal=USR1", job)
    until(lambda: lab.slurm_state(job) == ("PENDING", 1), "the requeue")
    lab.run("head", "scontrol", "update", f"JobId={job}", "TimeLimit=600", "StartTime=now+600")
    assert saved_steps(trial.config) == [3]
    assert status(trial.folder).items() >= {"state": "queued", "job": job}.items()
    assert "is queued already" in refusal("submit", *trial.arguments)

    assert lab.wait_until_over(job) == ("COMPLETED", 1)
    trial.assert_finished_like_one_process()
    assert status(trial.folder).items() >= {"state": "finished", "step": 8, "total_steps": 8}.items()
    assert (trial.folder / f"slurm-{job}.out").read_text().count("n1: rank 0 on CPU\n  n2: rank 1 on CPU") == 2
    assert ("Training a char tokenizer" in trial.log) != in_full
    assert "#SBATCH --mem=0G" in (trial.folder / "job.sh").read_text(), "this cluster does not know its nodes' memory"
    assert not [path for path in trial.folder.rglob("*") if path.is_file() and b"made-up-for" in path.read_bytes()]


@pytest.mark.slow
def test_a_job_that_loses_a_rank_recovers(lab, trial, submit):
    trial.hold_after(5)
    job = submit("train.deepspeed=zero3", "--nodes=2")
    trial.wait_until_held()
    until(lambda: saved_steps(trial.config) == [4], "the save")
    lab.run("n2", "kill", "-KILL", (trial.folder / "pid-1").read_text())
    (trial.folder / "hold").unlink()
    assert lab.wait_until_over(job) == ("COMPLETED", 1)
    trial.assert_finished_like_one_process()
    assert "Resuming from step 4" in trial.log
    assert "n2: task 1: Killed" in (trial.folder / f"slurm-{job}.out").read_text()


@pytest.mark.slow
def test_a_job_cancelled_on_two_nodes_saves_is_not_requeued_and_can_finish_on_one(lab, trial, submit, status):
    trial.hold_after(2)
    job = submit("train.deepspeed=zero1", "--nodes=2")
    trial.wait_until_held()
    lab.run("head", "scancel", job)
    assert lab.wait_until_over(job) == ("CANCELLED", 0)
    assert status(trial.folder).items() >= {"state": "stopped", "step": 3}.items()
    assert saved_steps(trial.config) == [3]

    assert lab.wait_until_over(submit("--nodes=1")) == ("COMPLETED", 0)
    trial.assert_finished_like_one_process()
    assert "Resuming from step 3" in trial.log


@pytest.mark.slow
def test_a_run_on_two_hosts_moves_from_split_experts_and_rows_through_a_pipeline_to_split_matrices(
    lab, on_login_node, tmp_path
):
    save_family("qwen3_moe", tmp_path / "base", router_aux_loss_coef=0.1)
    train(alone := config_of(tmp_path, "alone"))
    (tmp_path / "run.yaml").write_text(dump_config(config := config_of(tmp_path, "run")))
    for layout, stop in (("{expert: 2, sequence: 2}", 1), ("{pipeline: 2}", 2), ("{tensor: 2}", "null")):
        pretrain("submit", tmp_path / "run.yaml", f"parallel={layout}", f"run.stop_after_step={stop}", "--nodes=2")
        assert lab.wait_until_over(JobRecord.read(RunFolder(config.run.dir)).id) == ("COMPLETED", 0)
    assert_follows(config, alone)
    assert log_of(config).count("n1: rank 0 on CPU\n  n2: rank 1 on CPU") == 3
    assert all(f"FSDP2, {axes}" in log_of(config) for axes in ("expert 2, sequence 2", "pipeline 2", "tensor 2"))


@pytest.mark.slow
def test_a_sweep_queues_each_trial_once_and_ranks_them_when_they_are_over(lab, on_login_node, tiny, corpus, tmp_path):
    command = ["sweep", TINY, f"run.dir={tmp_path}/sweep", f"data.sources.0.path={corpus}", "--submit=--time 1h"]
    command.append("--vary=optimizer.lr=[1e-3, 1e-2]")

    def jobs():
        return [JobRecord.read(RunFolder(tmp_path / f"sweep/lr-{rate}")).id for rate in (0.001, 0.01)]

    assert {trial["state"] for trial in figures(*command)["trials"]} <= {"queued", "running"}
    first = jobs()
    figures(*command)
    assert [lab.wait_until_over(job) for job in first] == [("COMPLETED", 0)] * 2
    best, _ = figures(*command)["trials"]
    assert jobs() == first and best["overrides"] == {"optimizer.lr": 0.01}
    assert best["metrics"]["eval/loss"] == pytest.approx(train(tiny("alone", "optimizer.lr=1e-2"))[-1]["eval/loss"])


@pytest.mark.slow
def test_the_doctor_names_the_node_that_has_another_folder_at_that_path(lab, on_login_node, trial):
    trial.folder.mkdir()
    (tokens := trial.folder.with_name("tokens")).mkdir()
    lab.run("n2", "mount", "-t", "tmpfs", "none", tokens)
    try:
        printed = pretrain("submit", *trial.arguments, f"data.cache_dir={tokens}", "--nodes=2", "--doctor")
        job = printed.split()[2].rstrip(":")
        assert lab.wait_until_over(job) == ("FAILED", 0)
    finally:
        lab.run("n2", "umount", tokens)
    output = (trial.folder / f"slurm-{job}.out").read_text()
    assert "2 x CPU on 2 nodes" in output and f"Problem with rank 1 on n2: {tokens} is not the folder" in output
    assert {path.name for path in trial.folder.iterdir()} == {"doctor.sh", "doctor-config.yaml", f"slurm-{job}.out"}


@pytest.mark.slow
def test_the_error_of_the_rank_that_failed_first_is_in_the_jobs_output(lab, trial, submit, status):
    trial.folder.mkdir()
    (trial.folder / "fail-1").touch()
    job = submit("--nodes=2", "--retries=0")
    assert lab.wait_until_over(job) == ("FAILED", 0)
    for name in (f"slurm-{job}.out", "logs/rank-00001.log"):
        assert "ZeroDivisionError: the model broke on rank 1" in (trial.folder / name).read_text()
    facts = status(trial.folder)
    assert facts["state"] == "failed"
    assert "n2: task 1: Exited with exit code 1" in facts["reason"]


@pytest.fixture
def stand_in(lab, tmp_path):
    """Queues a user's edited copy of launch/slurm.sh, whose nodes run some bash in place of the ranks."""

    def queue(body, *options):
        ranks = script(tmp_path / "ranks", f"cd {tmp_path}/run\nstart=${{SLURM_RESTART_COUNT:-0}}\n{body}")
        text = (ROOT / "launch/slurm.sh").read_text().replace("#SBATCH --gpus-per-node=8\n", "")
        text = text.replace("retries=10", "retries=2").replace('"$launcher"', f'"$launcher {ranks}"')
        (tmp_path / "copy.sh").write_text(text)
        command = "sbatch", "--parsable", "--cpus-per-task=16", *options, "copy.sh", TINY, "run.dir=run"
        return lab.run("head", *command, cwd=tmp_path, env={"PYTHON": sys.executable}).strip()

    return queue


@pytest.mark.parametrize(
    ("body", "restarts", "reason"),
    [
        ("exit 1", 1, "2 starts in a row have added no checkpoint"),
        ("mkdir -p checkpoints/step-0000000$((start + 1)); exit 1", 2, "its 2 retries are used up"),
        ("((SLURM_PROCID)) && exec sleep 9999; exit 2", 0, "a mistake in the config"),
    ],
    ids=["no progress", "too many crashes", "config error"],
)
@pytest.mark.slow
def test_a_job_that_cannot_succeed_gives_up_and_says_why(lab, stand_in, status, tmp_path, body, restarts, reason):
    assert lab.wait_until_over(stand_in(body)) == ("FAILED", restarts)
    facts = status(tmp_path / "run")
    assert facts["state"] == "failed"
    assert reason in facts["reason"]


@pytest.mark.slow
def test_the_stop_file_is_written_again_if_starting_ranks_remove_it(lab, stand_in, tmp_path):
    stopped = shlex.quote(json.dumps({"state": "stopped", "cause": StopCause.STOP_FILE}))
    wait = "until [[ -e STOP ]]; do sleep .1; done"
    job = stand_in(f"((start)) && exit; touch up; {wait}; rm STOP; {wait}; echo {stopped} >status.json", "--nodes=1")
    until((tmp_path / "run/up").exists, "the start")
    lab.run("head", "scancel", "--batch", "--signal=USR1", job)
    assert lab.wait_until_over(job) == ("COMPLETED", 1)


@pytest.mark.slow
def test_ranks_have_time_to_save_after_scancel(lab, stand_in, tmp_path):
    job = stand_in("trap 'sleep 5; touch saved-$SLURM_PROCID; exit' TERM; touch up-$SLURM_PROCID; sleep 9999 & wait")
    until(lambda: len(list(tmp_path.glob("run/up-*"))) == 2, "the start")
    lab.run("head", "scancel", job)
    assert lab.wait_until_over(job) == ("CANCELLED", 0)
    assert len(list(tmp_path.glob("run/saved-*"))) == 2


def test_a_preempted_job_is_requeued_where_slurm_would_cancel_it(lab, stand_in, tmp_path):
    job = stand_in("((start)) && exit; touch up; exec sleep 9999")
    until((tmp_path / "run/up").exists, "the start")
    lab.run("head", "sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true", cwd=tmp_path)
    assert lab.wait_until_over(job) == ("COMPLETED", 1)
    assert "because it was preempted" in (tmp_path / f"slurm-{job}.out").read_text()


@pytest.mark.slow
def test_a_job_that_overruns_its_limit_is_still_requeued(lab, stand_in, tmp_path):
    job = stand_in("((start)) && exit; trap '' USR1 TERM; touch up; exec sleep 9999")
    until((tmp_path / "run/up").exists, "the start")
    lab.run("head", "scontrol", "update", f"JobId={job}", "EndTime=now+2")
    assert lab.wait_until_over(job) == ("COMPLETED", 1)
    assert "DUE TO TIME LIMIT" in (tmp_path / f"slurm-{job}.out").read_text()


def test_a_job_that_slurm_refuses_leaves_nothing_queued(lab, trial, on_login_node):
    options = "--prepare", "--prepare-directive=--hold", "--partition=nowhere"
    assert "invalid partition" in refusal("submit", *trial.arguments, *options)
    assert not lab.run("head", "squeue", "-h")


@pytest.mark.slow
def test_what_an_interactive_shell_has_inherited_does_no_harm(lab, trial, submit, status, monkeypatch):
    inherited = {"SLURM_PTY_PORT": "1234", "SLURM_MEM_PER_CPU": "100", "SLURM_STEP_NUM_TASKS": "1", "SLURM_NTASKS": "1"}
    inherited |= {"SQUEUE_PARTITION": "urgent", "SQUEUE_ACCOUNT": "another", "SBATCH_TIMELIMIT": "1"}
    with monkeypatch.context() as shell:
        for name, value in inherited.items():
            shell.setenv(name, value)
        job = submit("--nodes=2", "--time=10h")
        assert status(trial.folder)["state"] in ("queued", "running")
    assert lab.run("head", "squeue", "-h", "-OTimeLimit", "-j", job).strip() == "10:00:00"
    assert lab.wait_until_over(job) == ("COMPLETED", 0)
    trial.assert_finished_like_one_process()
    assert "n1: rank 0 on CPU\n  n2: rank 1 on CPU" in trial.log
