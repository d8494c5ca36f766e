"""ZeRO-3 follows one process, also where its ranks could fall out of step."""

import json
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from ranks import on_ranks
from runs import ZERO3, At, assert_close, assert_same_run, samples, train
from tiny_families import family

from framework import Callback, Trainer
from framework.distributed.environment import read_launch
from framework.distributed.world import World
from framework.engine.hardware import host_threads_for_offload


@pytest.mark.parametrize(
    "name", ["mixtral", "mamba", *(pytest.param(name, marks=pytest.mark.matrix) for name in ("gemma2", "opt"))]
)
def test_zero3_matches_one_process_on_other_families(tiny, name):
    """With one short row each, the ranks route to different experts."""
    overrides = [family(name), "train.micro_batch_size=1", "data.seq_len=4", "train.duration=3", "eval.max_tokens=12"]
    overrides += ["eval.prompts=[the]", "eval.generation.max_new_tokens=3"]
    assert_close(train(tiny("zero", ZERO3, *overrides), 2), train(tiny("plain", *overrides)))


@pytest.mark.slow
def test_hierarchical_partitioning_matches_and_resumes(tiny, tmp_path):
    (tmp_path / "hpz.json").write_text(json.dumps({"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 2}}))
    for stop in (2, "null"):
        overrides = ["train.global_batch_size=4", "train.duration=4", f"run.stop_after_step={stop}", "eval.every=1"]
        rows = train(tiny("hpz", f"train.deepspeed={tmp_path / 'hpz.json'}", *overrides), 4)
    assert_close(rows, train(tiny("plain", *overrides)))


@pytest.mark.parametrize("rows", [1, 3])
def test_zero3_evaluates_fewer_rows_than_its_ranks_can_share(tiny, rows):
    overrides = [f"eval.max_tokens={24 * rows}", "train.micro_batch_size=1", "train.duration=2", "eval.at_start=true"]
    assert_close(train(tiny("zero", ZERO3, *overrides), 2), train(tiny("plain", *overrides)))


def test_zero3_does_not_hang_when_generation_ends_early_on_one_rank(tiny):
    class EndAtOnceOnRank1(Callback):
        def on_start(self, run):
            def force(_module, _inputs, output):
                if output.past_key_values is not None:
                    output.logits[..., run.tokenizer.eos_token_id] = 100 if run.rank else -100

            run.model.register_forward_hook(force)

    config = tiny("run", ZERO3, "eval.prompts=[the]", "eval.generation.max_new_tokens=9")
    assert len(train(config, 2, callbacks=[EndAtOnceOnRank1()])) == 8
    assert [len(sample["text"]) for sample in samples(config)] == [9, 9]


def test_a_callback_may_call_the_model_between_steps_under_zero3(tiny):
    def call(run):
        with torch.no_grad():
            for _ in range(2):
                run.model(torch.arange(10)[None])

    quiet, calling = (tiny(name, ZERO3, "train.duration=4") for name in ("quiet", "calling"))
    train(quiet, 2), train(calling, 2, callbacks=[At(1, call), At(3, call)])
    assert_same_run(calling, quiet)


@pytest.mark.slow
def test_no_weight_is_fetched_on_demand_at_a_7b_models_proportions(tiny):
    """Widths are a 32nd of Llama-7B's, and each limit that counts parameters is scaled to match."""
    sizes = "hidden_size: 128, intermediate_size: 344, num_attention_heads: 4, num_hidden_layers: 32, vocab_size: 1000"
    overrides = ["train.global_batch_size=2", "train.duration=4", "data.seq_len=8", "data.validation=null"]
    config = tiny(
        "run", "model.config=null", f"model.config={{model_type: llama, {sizes}}}", *overrides, "train.deepspeed=zero3"
    )

    def work():
        from deepspeed.runtime.zero.partitioned_param_profiler import PartitionedParameterProfiler as Profiler

        from framework.engine.zero_config import ZeroConfig
        from framework.model.cost import Divisible

        filled, fetched = ZeroConfig.filled, Counter()

        def scaled(self, config, precision, micro_batch, sharding, cost):
            sizes = {"trained_weights": Divisible(1024 * cost.trainable), "largest_part": 1024 * cost.largest_part}
            large = replace(cost, width=32 * cost.width, **sizes)
            zero = filled(self, config, precision, micro_batch, sharding, large)
            for key in ("prefetch_bucket_size", "max_live_parameters", "max_reuse_distance"):
                zero.tree["zero_optimization"][f"stage3_{key}"] //= 1024
            zero.tree["zero_optimization"] |= {"stage3_param_persistence_threshold": 1280, "reduce_bucket_size": 2**16}
            return zero

        ZeroConfig.filled, Profiler.stop_event = scaled, lambda _, name, values: fetched.update({name: values})
        Trainer(config, callbacks=[At(3, lambda _: fetched.clear())]).train()
        return fetched

    for fetched in on_ranks(2, work):
        assert fetched["forward_fetch_submit"] == fetched["backward_fetch_submit"] == 0, fetched
        assert fetched["forward_prefetch_submit"] > 32 * 3 * 128 * 344 / 2


def test_ranks_that_offload_share_the_hosts_cores():
    def work():
        os.sched_getaffinity = lambda _: set(range(6))
        with host_threads_for_offload(World.join(read_launch(Path()))):
            during = torch.get_num_threads()
        return during, torch.get_num_threads()

    assert on_ranks(2, work) == [(3, 1), (3, 1)]
