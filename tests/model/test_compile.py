"""Compiled blocks train as eager ones do."""

import pytest
from ranks import on_ranks
from runs import assert_close, assert_same_run, log_of, metrics, train

from framework import Trainer


@pytest.mark.slow
def test_compiled_blocks_match_eager_ones_and_resume_bit_for_bit(tiny):
    zero2 = ["model.compile=true", "train.deepspeed=zero2", "data.isolate_documents=false"]

    def compiling(config):
        Trainer(config).train()
        from torch._dynamo.utils import counters

        return counters["stats"]["unique_graphs"]

    compiled = tiny("compiled", *zero2)
    assert on_ranks(1, lambda: compiling(compiled), timeout=280) == [1]
    assert_close(metrics(compiled), train(tiny("eager", "data.isolate_documents=false")))
    for stop in (3, "null"):
        train(broken := tiny("broken", *zero2, f"run.stop_after_step={stop}"))
    assert_same_run(broken, compiled)


def test_without_a_compiler_the_run_warns_and_trains(tiny):
    config = tiny("run", "model.compile=true")

    def work():
        from torch._inductor import config as inductor

        inductor.cpp.cxx = (None, "no-such-compiler")
        Trainer(config).train()

    on_ranks(1, work)
    assert "lacks a C++ compiler" in log_of(config) and len(metrics(config)) == 8
