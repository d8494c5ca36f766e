"""Signals, stop files, time limits, dead ranks, and two jobs in one folder."""

import os
import signal
import time

import pytest
from ranks import Exited, Ranks, on_ranks, wait_for
from runs import DROPOUT, ZERO3, At, assert_same_run, log_of, metrics, saved_steps, train

from framework import Callback, Outcome, Trainer
from framework.cluster import lease
from framework.errors import RunError, UserError
from framework.folder import RunFolder
from framework.training import assembly

ENDLESS = ["train.duration=1M", "checkpoint.every=null", "eval.every=null"]


class LastStep(Callback):
    def on_end(self, run):
        self.step = run.step


def last_step(config, *callbacks):
    last = LastStep()
    Trainer(config, callbacks=[*callbacks, last]).train()
    return last.step


def is_training(config):
    return lambda: any(RunFolder(config.run.dir).metrics)


@pytest.mark.parametrize(("name", "rank"), [("SIGTERM", 1), ("SIGUSR1", 0), ("SIGUSR2", 1), ("SIGINT", 1)])
def test_a_signal_to_one_rank_makes_all_save_the_same_step_and_leave(tiny, name, rank):
    config = tiny("run", *ENDLESS, *[ZERO3] * (name == "SIGTERM"))
    with Ranks(2, lambda: last_step(config)) as ranks:
        wait_for(is_training(config))
        os.kill(ranks.processes[rank].pid, signal.Signals[name])
        assert ranks.outcomes() == saved_steps(config) * 2
    assert f"because rank {rank} got {name}" in log_of(config)
    assert RunFolder(config.run.dir).read_status()["state"] == "stopped"


def test_a_signal_during_evaluation_saves_that_step(tiny):
    class SignalWhileEvaluating(Callback):
        def on_start(self, run):
            if run.rank == 1:
                run.model.register_forward_pre_hook(
                    lambda m, _: None if m.training else os.kill(os.getpid(), signal.SIGTERM)
                )

    config, unbroken = (tiny(name, DROPOUT, "eval.every=3") for name in ("run", "unbroken"))
    assert on_ranks(2, lambda: last_step(config, SignalWhileEvaluating())) == [3, 3]
    assert saved_steps(config) == [3]
    train(config, 2)
    train(unbroken, 2)
    assert_same_run(config, unbroken)


def test_a_second_ctrl_c_leaves_at_once(tiny, tmp_path):
    config = tiny()

    def interrupt_and_linger(_):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.1)
        (tmp_path / "lingering").touch()
        time.sleep(600)

    with Ranks(1, lambda: last_step(config, At(2, interrupt_and_linger))) as ranks:
        wait_for((tmp_path / "lingering").exists)
        os.kill(ranks.processes[0].pid, signal.SIGINT)
        assert ranks.outcome(0).status == -signal.SIGINT


def test_a_stop_file_stops_the_run_once(tiny):
    config = tiny()
    assert last_step(config, At(3, lambda _: (config.run.dir / "STOP").touch())) == 3
    assert not (config.run.dir / "STOP").exists()
    (config.run.dir / "STOP").touch()
    assert last_step(config) == 8


def test_train_says_whether_the_run_has_finished_and_else_why_it_stopped(tiny):
    config = tiny()
    asking = At(3, lambda _: (config.run.dir / "STOP").write_text("the node is needed\n"))
    stopped, finished, again = (Trainer(config, callbacks=[asking]).train() for _ in range(3))
    assert stopped == Outcome(step=3, final=None, reason="STOP says: the node is needed")
    assert finished == again == Outcome(step=8, final=config.run.dir / "final", reason=None)
    assert (stopped.finished, finished.finished) == (False, True)


def test_the_time_limit_saves_and_leaves(tiny):
    config = tiny("run", *ENDLESS, "run.time_limit=3 s")
    step = last_step(config)
    assert saved_steps(config) == [step] * bool(step) and "because run.time_limit is 3 s" in log_of(config)


def test_requests_on_one_rank_are_served_by_all(tiny):
    class Heard(Callback):
        def __init__(self):
            self.calls = []

        def on_start(self, run):
            self.calls.append(("start", run.step))

        def on_evaluate(self, run):
            self.calls.append(("evaluate", run.step, run.metrics["eval/loss"] > 0))

        def on_save(self, run):
            self.calls.append(("save", run.checkpoint.name, (run.checkpoint / "manifest.json").exists()))

        def on_end(self, run):
            self.calls.append(("end", run.step))

    config = tiny("run", *ENDLESS, ZERO3)
    asking = [
        At(2, lambda run: run.request_evaluate(), 1),
        At(3, lambda run: run.request_save(), 1),
        At(5, lambda run: run.request_stop(), 1),
    ]

    def work():
        last_step(config, *asking, heard := Heard())
        return heard.calls

    saves = [("save", "step-00000003", True), ("save", "step-00000005", True)]
    assert on_ranks(2, work) == [[("start", 0), ("evaluate", 2, True), *saves, ("end", 5)]] * 2


@pytest.mark.parametrize("engine", ["null", "zero2"])
@pytest.mark.parametrize("fault", ["SIGKILL", "SIGSTOP"])
def test_a_dead_or_frozen_rank_ends_the_job(tiny, engine, fault):
    config = tiny("run", *ENDLESS, f"train.deepspeed={engine}", "run.step_timeout=5 s")
    with Ranks(2, lambda: last_step(config)) as ranks:
        wait_for(is_training(config))
        os.kill(ranks.processes[1].pid, signal.Signals[fault])
        outcome = ranks.outcome(0, timeout=60)
    if fault == "SIGKILL":
        assert isinstance(outcome, RunError) and "Another rank has died" in str(outcome)
    else:
        assert outcome.status == 1 and "took longer than run.step_timeout (5 s)" in log_of(config)


def test_a_rank_that_is_alive_but_stuck_ends_the_job(tiny):
    config = tiny("run", "run.step_timeout=4 s")
    with pytest.raises((Exited, RunError)):
        on_ranks(2, lambda: last_step(config, At(3, lambda _: time.sleep(600), rank=1)), timeout=60)
    assert "Step 3 took longer" in log_of(config) + (config.run.dir / "logs/rank-00001.log").read_text()


def test_tokenizing_and_saving_may_take_longer_than_a_step_may(tiny):
    config = tiny("run", "run.step_timeout=5 s", "train.deepspeed=zero2", "checkpoint.background=false")

    class SlowAfterSaving(Callback):
        def on_save(self, run):
            time.sleep(6 * (run.rank == 0 and run.step == 4))

    def work():
        prepare = assembly.prepare
        assembly.prepare = lambda *arguments: (time.sleep(15), prepare(*arguments))[1]
        return last_step(config, SlowAfterSaving())

    assert on_ranks(2, work) == [8, 8]


def test_when_the_rank_that_tokenizes_dies_the_others_fail(tiny):
    config = tiny()

    def work():
        assembly.prepare = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        last_step(config)

    with Ranks(2, work) as ranks:
        assert isinstance(ranks.outcome(1, timeout=60), RunError)


def test_two_live_jobs_cannot_share_a_folder_but_a_killed_one_blocks_nobody(tiny):
    config = tiny("run", *ENDLESS)
    with Ranks(1, lambda: last_step(config)) as first:
        wait_for(is_training(config))
        with pytest.raises(UserError, match=f"in use by process {first.processes[0].pid}"):
            last_step(config)
    assert (config.run.dir / ".lease").exists()
    assert last_step(tiny()) == 8
    assert len(metrics(config)) == 8


def test_a_job_on_another_host_is_judged_by_its_heartbeat(tmp_path, monkeypatch):
    def hold_as_another_host():
        lease._process_table, lease.BEAT_SECONDS = lambda: "elsewhere", 0.05
        with lease.hold(tmp_path / "lease"):
            time.sleep(600)

    with Ranks(1, hold_as_another_host):
        wait_for((tmp_path / "lease").exists)
        with pytest.raises(UserError, match="in use"), lease.hold(tmp_path / "lease"):
            pass
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 0.5)
    with lease.hold(tmp_path / "lease") as token:
        assert lease.owner_of(tmp_path / "lease")["token"] == token


def test_a_job_that_lost_its_lease_ends(tiny):
    config = tiny("run", *ENDLESS)
    with Ranks(1, lambda: last_step(config)) as ranks:
        wait_for(is_training(config))
        (config.run.dir / ".lease/owner.json").write_text('{"token": "another job"}')
        assert ranks.outcome(0, timeout=60).status == 1
