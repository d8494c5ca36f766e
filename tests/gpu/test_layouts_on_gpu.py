"""FSDP2 and the doctor on as many GPUs as there are, up to two, and each axis on two."""

import pytest
import torch
from commands import figures
from gpu import ALIGNED, MARKS, TOLERANCES, on_gpu, train_all
from layouts import AXES, assert_follows, config_of, save_family
from runs import DROPOUT, TINY, assert_close, assert_same_run
from step_reference import WHOLE_BATCH, llama, plain_loop, uneven_rows

pytestmark = MARKS
FSDP = "parallel.fsdp=true"


def test_fsdp_matches_a_plain_loop_on_cpu_in_each_precision(tiny):
    common = ["tokenizer.train=null", "train.micro_batch_size=1", *WHOLE_BATCH, "train.tf32=false", FSDP]
    configs = [tiny(name, *common, f"train.precision={name}") for name in TOLERANCES]
    curves = train_all(*configs, ranks=2, given=lambda: {"model": llama(), "train_data": uneven_rows()})
    for rows, tolerance in zip(curves, TOLERANCES.values(), strict=True):
        assert_close(rows, plain_loop(llama(), uneven_rows()), tolerance)


@pytest.mark.parametrize("override", ["model.compile=true", "optimizer.name=muon"])
def test_a_deterministic_run_under_fsdp_resumes_bit_for_bit(tiny, override):
    overrides = [*ALIGNED, DROPOUT, "train.deterministic=true", "eval.prompts=[the]", FSDP, override]
    broken = [tiny("broken", *overrides, f"run.stop_after_step={stop}") for stop in (3, "null")]
    train_all(unbroken := tiny("unbroken", *overrides), *broken, ranks=2)
    assert_same_run(broken[0], unbroken)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each rank")
def test_each_axis_follows_one_process(tmp_path):
    save_family("qwen3_moe", tmp_path / "base", router_aux_loss_coef=0.1)
    exact = ["train.precision=fp32", "train.tf32=false", "model.compile=false"]
    configs = [config_of(tmp_path, name, *exact, *overrides) for name, (_, overrides) in AXES.items()]
    train_all(alone := config_of(tmp_path, "alone", *exact))
    train_all(*configs, ranks=2)
    for config in configs:
        assert_follows(config, alone)


def test_the_doctor_finds_nothing_wrong(tmp_path, corpus):
    paths = [f"run.dir={tmp_path / 'run'}", f"data.sources.0.path={corpus}", f"data.cache_dir={tmp_path / 'cache'}"]
    assert on_gpu(lambda: figures("doctor", TINY, *paths))["problems"] == []
