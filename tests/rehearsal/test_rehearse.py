"""Each recipe takes its fast path at its intended size, on the null GPU."""

import json
import os
import re
import subprocess
import sys

import pytest
from commands import figures
from runs import ROOT

pytestmark = [pytest.mark.rehearsal, pytest.mark.timeout(600)]
GPUS = {"llama-70b": 512, "moe-30b": 64, "moe-1b": 8, "llama-8b-64k": 64, "llama-7b": 8, "summarize": 8}
TOO_SHORT_TO_COMPILE = ("demo", "shakespeare-char", "shakespeare-speedrun")
IN_CI = ("llama-70b", "moe-30b", "summarize")
MOST_FLOPS = {"llama-70b": 1.1, "moe-30b": 1.05}
LLAMA_8B = (
    "model.config={model_type: llama, vocab_size: 128256, hidden_size: 4096, intermediate_size: 14336, "
    "num_hidden_layers: 32, num_attention_heads: 32, num_key_value_heads: 8, max_position_embeddings: 8192}"
)
LLAMA_1B = (
    "model.config={model_type: llama, vocab_size: 128256, hidden_size: 2048, intermediate_size: 8192, "
    "num_hidden_layers: 16, num_attention_heads: 32, num_key_value_heads: 8, tie_word_embeddings: true}"
)


def in_matrix(*values):
    return pytest.param(*values, marks=pytest.mark.matrix)


def run_rehearsal(*arguments, **variables):
    command = [sys.executable, ROOT / "benchmarks/rehearse.py", *map(str, arguments), "--json"]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=560, check=False)


def rehearse(*arguments, **variables):
    result = run_rehearsal(*arguments, **variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout) | {"log": result.stderr}


def assert_is_estimated(found, least=0.85):
    assert least <= found["peak_bytes"] / found["estimate_bytes"] <= 1.05, found


def assert_is_compiled(found):
    assert found["compiled_blocks"] == found["blocks"] and found["compilations"] == 0, found
    assert f"{found['blocks']} of {found['blocks']} blocks are compiled" in found["log"]


@pytest.fixture
def bare(tmp_path):
    """A config with no model, sources or tokenizer."""
    (path := tmp_path / "bare.yaml").write_text("data: {seq_len: 2048}\ntrain: {global_batch_size: 256}\n")
    return path


@pytest.mark.parametrize(
    "recipe", [path.stem if path.stem in IN_CI else in_matrix(path.stem) for path in sorted(ROOT.glob("recipes/*"))]
)
def test_a_recipe_isolates_compiles_and_needs_the_memory_that_was_estimated(recipe):
    found = rehearse(recipe, "--gpus", GPUS.get(recipe, 1))
    assert found["isolated"] == ("variable-length attention" in found["log"]) == (recipe != "mamba-fim")
    assert_is_estimated(found)
    if recipe in TOO_SHORT_TO_COMPILE:
        assert (found["compiled_blocks"], found["not_compiled"]) == (0, "the run is too short to gain")
    else:
        assert_is_compiled(found)
    if recipe in MOST_FLOPS:
        assert found["flops"] <= MOST_FLOPS[recipe] * found["model_flops"] and found["launches"] <= 20_000
        assert found["reserved_bytes"] <= 1.05 * found["peak_bytes"]
        assert found["host_waits"] == 2 + (48 * 4 if recipe == "moe-30b" else 0)
    if recipe in ("llama-7b", "summarize"):
        assert "Optimizer: DeepSpeed's FusedAdam" in found["log"]


@pytest.mark.matrix
@pytest.mark.parametrize(("recipe", "gpus"), [("moe-30b", 64), ("moe-1b", 8)])
def test_balancing_adds_no_host_wait(recipe, gpus):
    small = recipe, "model.config.num_hidden_layers=3", f"--gpus={gpus}"
    balanced, left = rehearse(*small), rehearse(*small, "train.router_loss_weight=0", "train.router_bias_rate=0")
    assert "experts balanced by" in balanced["log"] and "experts not balanced" in left["log"]
    assert balanced["host_waits"] == left["host_waits"]


@pytest.mark.matrix
@pytest.mark.parametrize(
    "layout",
    [
        *("{fsdp: true}", "{replicate: 8}", "{tensor: 8}", "{fsdp: true, sequence: 4}"),
        *("{pipeline: 4, interleave: 1}", "{pipeline: 4}", "{pipeline: 2, tensor: 4}"),
    ],
)
def test_8b_on_each_axis_recomputes_nothing_waits_twice_and_needs_what_was_estimated(bare, layout):
    found = rehearse(bare, LLAMA_8B, "data.seq_len=8192", f"parallel={layout}", "--gpus=64")
    assert "recomputed" not in found["layout"] and found["host_waits"] == 2
    assert "pipeline" in layout or found["flops"] == found["model_flops"]
    assert_is_compiled(found)
    assert_is_estimated(found, least=0.9)


@pytest.mark.matrix
def test_six_of_a_tensor_parallel_blocks_collectives_are_fused_with_their_matmuls(bare):
    shape = [LLAMA_8B, "model.config.num_hidden_layers=2", "parallel.tensor=8", "--gpus=8"]
    log = rehearse(bare, *shape, TORCH_LOGS="post_grad_graphs", TORCHINDUCTOR_FORCE_DISABLE_CACHES="1")["log"]
    assert len(re.findall(r"= torch\.ops\.symm_mem\.fused_", log)) == 6


@pytest.mark.matrix
def test_a_step_on_one_gpu_moves_each_weights_gradient_only_for_the_norm_and_the_update(bare):
    found = rehearse(bare, LLAMA_1B, "train.global_batch_size=8", "--kernels")
    assert found["moved_bytes"] < 114e9 and found["kernels"].get("copy_.default", [0, 0])[1] < 1e8


def test_gemma_2_caps_its_logits_in_the_chunked_loss_and_runs_as_it_was_planned(bare):
    shape = ["model.config={model_type: gemma2, vocab_size: 256000}", "parallel.fsdp=true", "--gpus=8"]
    found, planned = rehearse(bare, *shape), figures("plan", bare, *shape, "--gpu-type=H100")["configured"]
    assert found["isolated"] and "chunked loss" in found["log"]
    assert_is_compiled(found)
    assert_is_estimated(found)
    assert planned["total"] == found["estimate_bytes"]


@pytest.mark.parametrize("compiler", ["no-such-compiler", in_matrix("false")])
def test_without_a_compiler_the_micro_batch_is_one_that_fits_uncompiled(bare, compiler):
    found = rehearse(bare, LLAMA_1B, "--gpus=8", CC=compiler)
    assert (found["compiled_blocks"], found["not_compiled"]) == (0, "there is no compiler")
    assert_is_estimated(found)


def test_the_counts_of_a_plain_step_are_those_of_its_formulas(bare):
    found = rehearse(bare, LLAMA_1B, "--gpus=8", "model.compile=false", "train.micro_batch_size=4")
    assert found["flops"] == found["model_flops"]
    assert found["sent_bytes"] == pytest.approx(2 * 7 / 8 * 4 * 1_235_814_400, rel=1e-3)
    assert found["launches"] > 8 * 16 * 7 * 3 and found["host_waits"] == 2


def test_a_run_that_outgrows_its_estimate_says_which_micro_batch_to_set(bare, tmp_path):
    (hog := tmp_path / "hog.py").write_text(
        "import torch, framework\n"
        "class Hog(framework.Callback):\n"
        "    def on_start(self, run):\n"
        "        self.held = torch.empty(30 * 2**30, dtype=torch.uint8, device='cuda')\n"
    )
    arguments = [bare, LLAMA_1B, "model.compile=false", f"callbacks=[{{factory: '{hog}:Hog'}}]"]
    refused = run_rehearsal(*arguments)
    advice = re.search(r"set (train.micro_batch_size=(\d+)) .it is \d+, as auto chose", refused.stderr)
    assert refused.returncode == 2 and advice, refused.stderr
    assert f"micro-batch {advice[2]}," in rehearse(*arguments, advice[1])["layout"]


@pytest.mark.matrix
@pytest.mark.parametrize(
    "options",
    [
        *(f"train.deepspeed=zero{stage}{offload}" for stage in (1, 2, 3) for offload in ("", "_offload")),
        *(f"optimizer.name=muon {engine}" for engine in ("", "parallel.fsdp=true", "train.deepspeed=zero3")),
        "optimizer.name=muon optimizer.normuon=true train.deepspeed=zero2",
        "train.precision=fp16",
        "parallel.tensor=2 parallel.sequence=2 model.gradient_checkpointing=true data.isolate_documents=false",
        "parallel.tensor=2 model.gradient_checkpointing=true model.config.attention_dropout=0.1",
    ],
)
def test_each_engine_and_optimizer_compiles_and_needs_the_memory_that_was_estimated(options):
    found = rehearse("llama-1gpu", *options.split(), "--gpus=8")
    assert_is_compiled(found)
    assert_is_estimated(found, least=0.85 if "checkpointing" not in options else 0)
    if "deepspeed" in options and "muon" not in options:
        assert f"DeepSpeed's {'DeepSpeedCPUAdam' if 'offload' in options else 'FusedAdam'}\n" in found["log"]


@pytest.mark.matrix
@pytest.mark.parametrize(
    "arguments",
    [
        "llama-1gpu model.fp8=true",
        "llama-1gpu model.fp8=true train.deepspeed=zero3 --gpus=8",
        "llama-1gpu model.fp8=true parallel.tensor=2 --gpus=8",
        "llama-1gpu model.fp8=true parallel.pipeline=2 --gpus=8",
        "moe-30b model.fp8=true optimizer.name=muon --gpus=64",
        "summarize model.lora={} --gpus=8",
        "summarize model.lora={} train.deepspeed=null",
        "gpt2-chat model.cuda_graphs=false model.gradient_checkpointing=selective",
    ],
)
def test_other_options_compile_and_need_no_more_than_was_estimated(arguments):
    found = rehearse(*arguments.split())
    assert_is_compiled(found)
    assert_is_estimated(found, least=0)


@pytest.mark.parametrize("race", ["overhead", *map(in_matrix, ("135m-gpu", "1b", "1b-options", "zero2"))])
def test_each_race_reaches_its_table(race):
    command = [sys.executable, ROOT / "benchmarks/speed.py", race, "--turns=1"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=560, check=False)
    assert result.returncode == 0 and "our lead" in result.stdout, result.stderr


@pytest.mark.matrix
def test_the_fp8_benchmark_reaches_its_comparison():
    command = [sys.executable, ROOT / "benchmarks/fp8.py"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=560, check=False)
    assert "difference" in result.stdout, result.stderr  # It then divides one loss of 0 by another.


@pytest.mark.matrix
def test_a_mask_that_the_config_asks_for_is_in_the_plan(bare):
    shape = [LLAMA_1B, "model.attention=sdpa", "data.isolate_documents=true", "--gpus=8"]
    found, planned = rehearse(bare, *shape), figures("plan", bare, *shape, "--gpu-type=H100")["configured"]
    assert planned["total"] == found["estimate_bytes"]
    assert_is_estimated(found)
