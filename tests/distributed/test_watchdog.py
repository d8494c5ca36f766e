"""A job with a dead, frozen or stuck rank ends, and one that is only slow does not."""

import ctypes
import os
import signal
import time

import psutil
import pytest
from ranks import Exited, Ranks, on_ranks, wait_for
from runs import ENDLESS, At, is_training, last_step, log_of

from framework import Callback
from framework.system.errors import RunError
from framework.training import data


@pytest.mark.parametrize(
    ("fault", "engine"),
    [
        ("SIGKILL", "null"),
        ("SIGKILL", "zero2"),
        ("SIGSTOP", "zero2"),
        pytest.param("SIGSTOP", "null", marks=pytest.mark.matrix),
    ],
)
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


def test_a_process_that_hangs_with_the_gil_ends(tiny):
    config = tiny("run", "run.step_timeout=1 s")
    with Ranks(1, lambda: last_step(config, At(3, lambda _: ctypes.PyDLL(None).sleep(600)))) as ranks:
        assert ranks.outcome(0, timeout=60).status == -signal.SIGVTALRM


@pytest.mark.slow
@pytest.mark.parametrize("whole_job", [False, True])
def test_time_in_which_a_job_is_suspended_does_not_count(tiny, whole_job):
    config = tiny("run", *ENDLESS, "run.step_timeout=2 s")
    with Ranks(1, lambda: last_step(config)) as ranks:
        wait_for(is_training(config))
        rank = psutil.Process(ranks.processes[0].pid)
        suspended = [rank, *(rank.children() if whole_job else [])]
        for number, seconds in ((signal.SIGSTOP, 6), (signal.SIGCONT, 1), (signal.SIGTERM, 0)):
            for process in suspended:
                process.send_signal(number)
            time.sleep(seconds)
        assert ranks.outcome(0, timeout=60) > 1


@pytest.mark.slow
def test_tokenizing_and_saving_may_take_longer_than_a_step_may(tiny):
    config = tiny("run", "run.step_timeout=5 s", "train.deepspeed=zero2", "checkpoint.background=false")

    class SlowAfterSaving(Callback):
        def on_save(self, run):
            time.sleep(6 * (run.rank == 0 and run.step == 4))

    def work():
        prepare = data.prepare_contexts
        data.prepare_contexts = lambda *given, **named: (time.sleep(15), prepare(*given, **named))[1]
        return last_step(config, SlowAfterSaving())

    assert on_ranks(2, work) == [8, 8]


def test_when_the_rank_that_tokenizes_dies_the_others_fail(tiny):
    config = tiny()

    def work():
        data.prepare_contexts = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
        last_step(config)

    with Ranks(2, work) as ranks:
        assert isinstance(ranks.outcome(1, timeout=60), RunError)
