"""Signals, stop files, time limits, dead ranks, and two jobs in one folder."""

import errno
import json
import os
import signal
import socket
import time

import pytest
from ranks import Ranks, on_ranks, wait_for
from runs import (
    DROPOUT,
    ENDLESS,
    ZERO3,
    At,
    assert_same_run,
    is_training,
    last_step,
    log_of,
    metrics,
    saved_steps,
    train,
)

from framework import Callback, Outcome, Trainer
from framework.system import lease
from framework.system.errors import UserError
from framework.system.run_folder import RunFolder, StopCause


@pytest.mark.parametrize(("name", "rank"), [("SIGTERM", 1), ("SIGUSR1", 0), ("SIGUSR2", 1), ("SIGINT", 1)])
def test_a_signal_to_one_rank_makes_all_save_the_same_step_and_leave(tiny, name, rank):
    config = tiny("run", *ENDLESS, *[ZERO3] * (name == "SIGTERM"))
    with Ranks(2, lambda: last_step(config)) as ranks:
        wait_for(is_training(config))
        os.kill(ranks.processes[rank].pid, signal.Signals[name])
        assert ranks.outcomes() == saved_steps(config) * 2
    assert f"because rank {rank} got {name}" in log_of(config)
    assert RunFolder(config.run.dir).status().state == "stopped"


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


def test_status_json_has_the_cause_of_a_stop_until_the_run_is_resumed(tiny):
    def cause_after(*overrides, callbacks=()):
        Trainer(config := tiny("run", *overrides), callbacks=callbacks).train()
        return RunFolder(config.run.dir).status().cause

    assert cause_after("run.stop_after_step=2") == StopCause.STEP
    assert cause_after(callbacks=[At(3, lambda run: run.request_stop("run.time_limit is 1 h"))]) == StopCause.CALLBACK
    assert cause_after(callbacks=[At(4, lambda run: run.folder.stop_file.touch())]) == StopCause.STOP_FILE
    assert cause_after(callbacks=[At(5, lambda _: signal.raise_signal(signal.SIGUSR1))]) == StopCause.SIGNAL
    assert cause_after() is None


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


def test_two_live_jobs_cannot_share_a_folder_but_a_killed_one_blocks_nobody(tiny):
    config = tiny("run", *ENDLESS)
    with Ranks(1, lambda: last_step(config)) as first:
        wait_for(is_training(config))
        with pytest.raises(UserError, match=f"in use by process {first.processes[0].pid}"):
            last_step(config)
    assert (config.run.dir / ".lease").exists()
    assert last_step(tiny()) == 8
    assert len(metrics(config)) == 8


@pytest.fixture
def quick_lease(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 1.0)
    return tmp_path / "lease"


def test_a_job_on_another_host_is_judged_by_its_heartbeat(quick_lease):
    def hold_as_another_host():
        socket.gethostname, os.getpid = (lambda: "elsewhere"), (lambda: 2**30)
        lease.BEAT_SECONDS, lease.SILENCE_SECONDS = 0.05, 1.0
        with lease.hold(quick_lease):
            time.sleep(600)

    with Ranks(1, hold_as_another_host):
        wait_for(lambda: lease.owner_of(quick_lease))
        with pytest.raises(UserError, match=r"in use by process \d+ on elsewhere"), lease.hold(quick_lease):
            pass
    with lease.hold(quick_lease) as token:
        assert lease.owner_of(quick_lease)["token"] == token
    assert not quick_lease.exists()


@pytest.mark.parametrize("left", ["an empty file", "a folder"])
def test_whatever_a_crash_has_left_in_the_place_of_the_lease_is_taken_over(quick_lease, left):
    """Releases 1 and 2 made the folder."""
    if left == "a folder":
        quick_lease.mkdir()
        (quick_lease / "owner.json").write_text(json.dumps({"token": "0a1b2c3d", "host": "node1", "pid": 2**30}))
    else:
        quick_lease.touch()
    with lease.hold(quick_lease) as token:
        assert lease.owner_of(quick_lease)["token"] == token


def test_a_lease_that_is_a_folder_with_a_live_owner_is_respected(quick_lease):
    with lease.announce(quick_lease.parent):
        (folder,) = quick_lease.parent.iterdir()
        with pytest.raises(UserError, match="in use"), lease.hold(folder):
            pass


def test_the_heartbeat_returns_after_an_outage_that_is_longer_than_the_lease(quick_lease, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.EIO, "I/O error")

    with lease.hold(quick_lease):
        with monkeypatch.context() as outage:
            outage.setattr(os, "utime", fail)
            time.sleep(1.5)
            last = lease.last_beat(quick_lease)
        wait_for(lambda: lease.last_beat(quick_lease) > last, timeout=10)


def test_a_job_that_lost_its_lease_ends(tiny):
    config = tiny("run", *ENDLESS)
    with Ranks(1, lambda: last_step(config)) as ranks:
        wait_for(is_training(config))
        (config.run.dir / ".lease").write_text("another job's")
        assert ranks.outcome(0, timeout=60).status == 1
