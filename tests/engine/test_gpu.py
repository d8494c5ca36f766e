"""The CUDA paths, on as many GPUs as there are, up to two. `make test-gpu` runs them, and then the benchmark."""

import pytest
import torch
from ranks import on_ranks
from runs import DROPOUT, assert_close, assert_same_run, log_of, metrics
from step_reference import WHOLE_BATCH, llama, plain_loop, uneven_rows

from framework import Trainer

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]
ENGINES = ["null", "zero1", "zero2", "zero3", "zero2_offload", "zero3_offload"]


def train(config, **given):
    on_ranks(min(2, torch.cuda.device_count()), lambda: Trainer(config, **given).train(), timeout=800, gpu=True)
    return metrics(config)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 2e-2), ("fp16", 1e-2)])
def test_each_engine_matches_a_plain_loop_on_cpu(tiny, engine, precision, tolerance):
    overrides = [f"train.deepspeed={engine}", f"train.precision={precision}", "train.tf32=false"]
    config = tiny("run", "tokenizer.train=null", "train.micro_batch_size=1", *WHOLE_BATCH, *overrides)
    assert_close(train(config, model=llama(), train_data=uneven_rows()), plain_loop(llama(), uneven_rows()), tolerance)
    assert ("DeepSpeedCPUAdam" if "offload" in engine else "DeepSpeed's FusedAdam") in log_of(config)


@pytest.mark.parametrize(
    "overrides",
    [
        *([f"train.deepspeed={engine}"] for engine in ENGINES[:4]),
        ["train.deepspeed=zero3_offload", "optimizer.implementation=torch"],
        ["train.deepspeed=zero2", "optimizer.name=muon"],
        ["model.compile=true"],
    ],
)
def test_a_deterministic_run_resumes_bit_for_bit(tiny, overrides):
    overrides = [DROPOUT, "train.deterministic=true", "eval.prompts=[the]", *overrides]
    train(unbroken := tiny("unbroken", *overrides))
    for stop in (3, "null"):
        train(broken := tiny("broken", *overrides, f"run.stop_after_step={stop}"))
    assert_same_run(broken, unbroken)


@pytest.mark.parametrize("attention", ["flex_attention", "flash_attention_2"])
def test_fast_attention_isolates_documents_as_a_mask_does(tiny, attention):
    if attention.startswith("flash"):
        pytest.importorskip("flash_attn")
    common = ["model.config.head_dim=16", "data.isolate_documents=true"]
    fast = train(tiny("fast", *common, f"model.attention={attention}", "model.compile=true"))
    assert_close(fast, train(tiny("masked", *common, "model.attention=sdpa")), tolerance=2e-2)
