"""What the null GPU shows of a job, since it is all on the host: the generators' states, and NCCL's records."""

import ctypes
import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from gpu import ALIGNED, on_gpu
from ranks import Ranks, wait_for
from runs import DROPOUT, ENDLESS, At, is_training, last_step, log_of

from framework import Trainer

pytestmark = pytest.mark.rehearsal


@pytest.mark.parametrize("graphs", ["false", "true"])
def test_recomputed_dropout_in_compiled_blocks_draws_from_the_steps_seed(tiny, graphs):
    keys = [*ALIGNED, DROPOUT, "model.compile=true", "model.gradient_checkpointing=true", "train.duration=3"]
    keys += [f"model.cuda_graphs={graphs}", "data.isolate_documents=false", "data.validation=null"]
    config = tiny("run", *keys)

    def work():
        from null_counts import watch_kernels

        draws, seeds, generator = [], [], torch.cuda.init() or torch.cuda.default_generators[0]

        def note(named):
            if named["dropout_p"] and not torch.cuda.is_current_stream_capturing():
                draws.append((generator.initial_seed(), generator.get_offset()))

        watch_kernels(library := torch.library.Library("aten", "IMPL"), "_flash_attention_forward", note)
        hooks = [At(2, lambda _: draws.clear()), At(3, lambda _: seeds.append(generator.initial_seed()))]
        Trainer(config, callbacks=hooks).train()
        del library
        return draws, seeds

    draws, seeds = on_gpu(work)
    assert "2 of 2 blocks are compiled" in log_of(config)
    if graphs == "true":
        assert not draws  # The last step was a replay.
    else:
        assert [seed for seed, _ in draws] == 4 * seeds
        assert draws[0] != draws[1] and draws[:2] == draws[:1:-1]


@pytest.mark.parametrize("holds_gil", [True, pytest.param(False, marks=pytest.mark.matrix)])
def test_ranks_that_hang_end_and_their_records_name_the_one_that_stayed_away(tiny, holds_gil):
    config = tiny("run", "run.step_timeout=4 s")

    def hang(run):
        if run.rank == 0:
            dist.all_reduce(torch.zeros(7, device="cuda"))
        (ctypes.PyDLL if holds_gil else ctypes.CDLL)(None).sleep(600)

    with Ranks(2, lambda: last_step(config, At(3, hang)), fresh=True) as ranks:
        assert all(outcome.status for outcome in ranks.outcomes(timeout=120))
    reader = [sys.executable, "-m", "torch.distributed.flight_recorder.fr_trace", config.log_dir / "logs"]
    found = subprocess.run([*reader, "-p", "nccl-trace-"], capture_output=True, text=True, timeout=120, check=False)
    assert "missing ranks: {1}" in found.stderr + found.stdout, found


@pytest.mark.matrix
def test_a_job_ends_although_the_rank_that_serves_its_store_is_frozen(tiny):
    config = tiny("run", *ENDLESS, "run.step_timeout=4 s")
    with Ranks(2, lambda: last_step(config), fresh=True) as ranks:
        wait_for(is_training(config))
        os.kill(ranks.processes[0].pid, signal.SIGSTOP)
        assert ranks.outcome(1, timeout=90).status == 1
