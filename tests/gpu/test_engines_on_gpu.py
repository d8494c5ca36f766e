"""Each engine, on as many GPUs as there are, up to two."""

import os

import pytest
import torch
import torch.distributed as dist
from gpu import ALIGNED, MARKS, comparing_values, train_all
from ranks import on_ranks
from runs import DROPOUT, ROOT, ZERO3, assert_close, assert_same_run, log_of, metrics, saved_tensors
from step_reference import WHOLE_BATCH, llama, plain_loop, uneven_rows

from framework import Trainer

pytestmark = MARKS
FSDP = "parallel.fsdp=true"
ZERO = ("zero1", "zero2", "zero3", "zero2_offload", "zero3_offload")
ENGINES = ["train.deepspeed=null", FSDP, *(f"train.deepspeed={name}" for name in ZERO)]
TOLERANCES = {"fp32": 1e-5, "bf16": 2e-2, "fp16": 1e-2}


@pytest.mark.parametrize("engine", ENGINES)
def test_each_engine_matches_a_plain_loop_on_cpu_in_each_precision(tiny, engine):
    common = ["tokenizer.train=null", "train.micro_batch_size=1", *WHOLE_BATCH, "train.tf32=false"]
    configs = [tiny(name, *common, engine, f"train.precision={name}") for name in TOLERANCES]
    curves = train_all(*configs, ranks=2, given=lambda: {"model": llama(), "train_data": uneven_rows()})
    for rows, tolerance in zip(curves, TOLERANCES.values(), strict=True):
        with comparing_values():
            assert_close(rows, plain_loop(llama(), uneven_rows()), tolerance)
    kernel = "DeepSpeedCPUAdam" if "offload" in engine else "FusedAdam" if "zero" in engine else "torch's fused AdamW"
    assert kernel in log_of(configs[0])


@pytest.mark.parametrize(
    "overrides",
    [
        ["train.deepspeed=zero1"],
        ["train.deepspeed=zero2", "optimizer.name=muon"],
        [ZERO3, "model.compile=true"],
        ["train.deepspeed=zero3_offload", "optimizer.implementation=torch"],
        [FSDP, "model.compile=true", "model.gradient_checkpointing=true"],
        [FSDP, "optimizer.name=muon"],
    ],
    ids=" ".join,
)
def test_a_deterministic_sharded_run_resumes_bit_for_bit(tiny, overrides):
    overrides = [*ALIGNED, DROPOUT, "train.deterministic=true", "eval.prompts=[the]", *overrides]
    broken = [tiny("broken", *overrides, f"run.stop_after_step={stop}") for stop in (3, "null")]
    train_all(unbroken := tiny("unbroken", *overrides), *broken, ranks=2)
    with comparing_values():
        assert_same_run(broken[0], unbroken)


@pytest.mark.parametrize("engine", ["train.deepspeed=null", FSDP, ZERO3, "train.deepspeed=zero2_offload"])
def test_stages_resume_bit_for_bit_and_layer_metrics_change_no_weight(tiny, corpus, engine):
    keys = [*ALIGNED, engine, "train.deterministic=true", "optimizer.implementation=torch", "model.compile=true"]
    keys += [f"data.sources.1.path={corpus}", f"callbacks=[{{factory: '{ROOT}/examples/average.py:Average'}}]"]
    keys += ["train.stages=[{start: 2, global_batch_size: 12}, {start: 5, seq_len: 48, overrides: {rope_theta: 99}}]"]
    broken = [tiny("broken", *keys, "log.layers=2", f"run.stop_after_step={stop}") for stop in (3, 5, "null")]
    train_all(unbroken := tiny("unbroken", *keys), *broken, ranks=2)
    found, expected = saved_tensors(broken[0].run.dir), saved_tensors(unbroken.run.dir)
    row = metrics(broken[0])[-1]
    norms = torch.tensor([value for key, value in row.items() if key.startswith("layers/") and "grad_norm" in key])
    assert len(norms) == 4
    with comparing_values():
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        assert norms.norm().item() == pytest.approx(row["train/grad_norm"]) and row["train/source1/loss"] > 0


def test_two_ranks_that_share_a_gpu_over_gloo_follow_one_process(tiny):
    """NCCL refuses two ranks on one GPU. This still shows that the reduction waits for the right streams."""
    common = [*ALIGNED, "train.micro_batch_size=1"]
    configs = [tiny(wanted, *common, f"model.cuda_graphs={wanted}") for wanted in ("auto", "false")]
    alone = tiny("alone", *common)

    def work():
        os.environ["LOCAL_RANK"] = "0"
        dist.init_process_group("gloo")
        torch.cuda.set_device(0)
        for config in configs:
            Trainer(config).train()

    on_ranks(2, work, timeout=400, fresh=True)
    (expected,) = train_all(alone)
    for config in configs:
        with comparing_values():
            assert_close(metrics(config), expected, tolerance=5e-3)
    assert "CUDA graphs," in log_of(configs[0])
