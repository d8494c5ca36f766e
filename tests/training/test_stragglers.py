"""The metrics name the rank that the others wait for, although every rank's step takes as long."""

import os
import time

import pytest
from runs import ZERO3, train

from framework import Callback

DELAY = 0.5


class Slow(Callback):
    def __init__(self, where):
        self.where = where

    def on_start(self, run):
        if self.where == "block":
            run.model.model.layers[0].mlp.register_forward_hook(lambda *_: self.wait())

    def on_step(self, run):
        if self.where == "callback":
            self.wait()

    def wait(self):
        time.sleep(DELAY if os.environ["RANK"] == "1" else 0)


@pytest.mark.parametrize(
    ("engine", "where"),
    [("train.deepspeed=null", "callback"), *((each, "block") for each in ("run.seed=0", ZERO3, "parallel.fsdp=true"))],
)
@pytest.mark.slow
def test_the_slowest_rank_is_named_with_its_lag(tiny, engine, where):
    config = tiny("run", engine, "train.duration=4", "log.every=2", "data.validation=null")
    last = train(config, 3, callbacks=[Slow(where)])[-1]
    assert last["perf/slowest_rank"] == 1 and last["perf/slowest_rank_lag_seconds"] > DELAY / 2


def test_one_process_has_no_slowest_rank(tiny):
    assert "perf/slowest_rank" not in train(tiny("run", "train.duration=1"))[0]
