"""Captured CUDA graphs, and what is compiled inside them."""

import warnings

import pytest
import torch
from gpu import ALIGNED, MARKS, comparing_values, on_gpu, train_all
from runs import DROPOUT, At, assert_close, assert_same_run, log_of
from tiny_families import family

from framework import Trainer
from framework.model.compile import parts_to_compile
from framework.training import building

pytestmark = MARKS
EVENTFUL = [*ALIGNED, "data.seq_len=64", "train.micro_batch_size=2", "train.skip_steps=[[2, 2]]", "eval.prompts=[the]"]


def compile_only_blocks():
    """Without graphs the whole decoder would be compiled, into kernels that round in another way."""
    building.parts_to_compile = lambda model, whole, norms: parts_to_compile(model, whole=False, norms=norms)
    return {}


@pytest.mark.parametrize(
    "overrides",
    [
        [DROPOUT],
        [DROPOUT, "model.compile=true"],
        [DROPOUT, "model.compile=true", "data.isolate_documents=false", "optimizer.name=muon"],
        ["model.compile=true", "model.gradient_checkpointing=selective"],
        [DROPOUT, "model.gradient_checkpointing=true", "train.precision=fp16"],
        [DROPOUT, "model.compile=true", "model.gradient_checkpointing=true"],
        ["model.fp8=true"],
    ],
    ids=" ".join,
)
def test_replays_equal_eager_steps_and_resume_bit_for_bit(tiny, overrides):
    overrides = [*EVENTFUL, "train.deterministic=true", *overrides]
    eager, unbroken = (tiny(name, *overrides, f"model.cuda_graphs={name}") for name in ("false", "true"))
    broken = [tiny("broken", *overrides, f"run.stop_after_step={stop}") for stop in (3, "null")]
    train_all(eager, unbroken, *broken, given=compile_only_blocks)
    assert "CUDA graphs," in log_of(broken[0]) and "graphs are off" not in log_of(broken[0])
    with comparing_values():
        assert_same_run(broken[0], unbroken)
        assert_same_run(unbroken, eager)


def test_the_fast_paths_together_follow_fp32_without_any(tiny):
    common = [*EVENTFUL, "data.isolate_documents=true", "train.z_loss=1e-3"]
    plain = ["train.precision=fp32", "train.tf32=false", "model.cuda_graphs=false", "model.attention=sdpa"]
    fast, expected = train_all(config := tiny("fast", *common, "model.compile=true"), tiny("plain", *common, *plain))
    assert "CUDA graphs, documents isolated, variable-length attention" in log_of(config)
    with comparing_values():
        assert_close(fast, expected, tolerance=3e-2)


@pytest.mark.parametrize("graphs", ["true", "false"])
def test_a_step_waits_for_the_device_once(tiny, graphs):
    config = tiny(
        "run", *ALIGNED, "train.micro_batch_size=2", "data.isolate_documents=false", f"model.cuda_graphs={graphs}"
    )

    def work():
        modes = [At(step, lambda _, mode=mode: torch.cuda.set_sync_debug_mode(mode)) for step, mode in ((5, 1), (7, 0))]
        with warnings.catch_warnings(record=True, action="always") as caught:
            Trainer(config, callbacks=modes).train()
        return [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]

    assert len(waits := on_gpu(work)) == 2, waits


@pytest.mark.rehearsal
def test_models_that_cannot_be_recorded_train_without_graphs_and_others_with(tiny):
    names = ["opt", "mixtral", "gpt2", "gemma2", "mamba", "mamba2", "bloom"]
    configs = {(n, w): tiny(f"{n}-{w}", family(n), f"model.cuda_graphs={w}") for n in names for w in ("auto", "false")}
    configs["waits", "auto"] = tiny("waits", family("mixtral"), "train.precision=fp32")
    configs["draws", "auto"] = tiny("draws", family("opt"), "model.config.layerdrop=0.1")
    curves = dict(zip(configs, train_all(*configs.values()), strict=True))
    for name in names:
        with comparing_values():
            assert_close(curves[name, "auto"], curves[name, "false"], tolerance=2e-2)
    causes = {
        name: log_of(config).partition("here on, because ")[2].partition("\n")[0]
        for (name, _), config in reversed(configs.items())
    }
    assert "on the host" in causes["draws"] and "waits for the device" in causes["waits"]
    assert causes["opt"] == causes["gpt2"] == causes["gemma2"] == ""
