"""Compiled blocks train as eager ones do."""

import copy
from contextlib import closing

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from as_on_gpu import skip_code_generation, train_as_on_gpu
from bases import logits_of
from layouts import assert_follows
from probing import configured
from ranks import on_ranks
from runs import ZERO3, At, assert_close, assert_same_run, log_of, metrics, train
from tiny_families import built, family
from torch.multiprocessing.reductions import StorageWeakRef

from framework import Trainer
from framework.data.batch import Batch
from framework.model.compile import compiled_forwards, parts_to_compile
from framework.model.loss.model_call import MicroBatch
from framework.model.loss.model_with_loss import ModelWithLoss


@pytest.mark.slow
@pytest.mark.parametrize("packed", [False, True])
def test_a_decoder_with_its_loss_traces_as_one_graph_with_a_mask_only_for_packed_rows(tiny, packed):
    model, cpu, graphs = built(tiny, "llama"), torch.device("cpu"), []
    ids, positions = np.arange(26).reshape(2, 13), np.tile(np.arange(12) % (5 if packed else 12), (2, 1))
    micro = MicroBatch.of(Batch(ids[:, :-1], ids[:, 1:], positions, 24), slice(None), cpu)

    def backend(module, inputs):
        graphs.append(module.graph)
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    with closing(ModelWithLoss(model)) as module:
        with torch.no_grad():
            configured(module, 300, 13)
            loss = module.loss_config
        torch.compiler.reset()
        losses = [
            call(micro).total for call in (module.train(), torch.compile(module, backend=backend, fullgraph=True))
        ]
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, list(model.parameters()))) for loss in losses))
    attentions = [node.kwargs for node in graphs[0].nodes if node.target is F.scaled_dot_product_attention]
    assert loss.chunked and len(graphs) == 1
    assert [(named["attn_mask"] is None, named["is_causal"]) for named in attentions] == [(not packed, not packed)] * 2


def count_compilations(config, **given):
    """Train with a backend that only traces, which takes seconds."""
    from torch._dynamo.utils import counters

    skip_code_generation()
    Trainer(config, **given).train()
    return counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["model.cuda_graphs=true", "model.gradient_checkpointing=selective"],
        [ZERO3],
        [ZERO3, "model.gradient_checkpointing=true"],
        [family("qwen3_moe"), "train.precision=bf16", "model.gradient_checkpointing=true"],
    ],
)
@pytest.mark.slow
def test_fifty_packed_batches_compile_once(tiny, overrides):
    common = ["train.duration=50", "data.seq_len=64", "eval.every=20", "eval.prompts=[the]", "checkpoint.every=null"]
    config = tiny("run", "model.compile=true", *common, *overrides)
    assert on_ranks(1, lambda: count_compilations(config)) == [(1, 0)]
    assert "documents isolated" in log_of(config) and "2 of 2 blocks are compiled" in log_of(config)


@pytest.mark.slow
def test_blocks_that_each_need_a_compilation_of_their_own_are_all_compiled(tiny):
    sizes = ["model_type=diffllama", "num_hidden_layers=9", "num_attention_heads=2", "num_key_value_heads=2"]
    config = tiny("run", *(f"model.config.{size}" for size in sizes), "model.compile=true", "train.duration=1")
    assert on_ranks(1, lambda: count_compilations(config)) == [(9, 0)]
    assert "9 of 9 blocks are compiled" in log_of(config)


@pytest.mark.parametrize(("recomputation", "compiled"), [("true", 2), ("selective", 0)])
def test_a_block_that_cannot_be_traced_whole_is_counted_as_it_runs(tiny, recomputation, compiled):
    keys = [family("mamba"), "train.duration=2", f"model.gradient_checkpointing={recomputation}"]
    train_as_on_gpu(1, config := tiny("run", *keys, "model.compile=true"), inductor=False)
    assert f"{compiled} of 2 blocks are compiled" in log_of(config)
    train(plain := tiny("plain", *keys))
    assert_follows(config, plain)


@pytest.mark.slow
def test_compiled_blocks_keep_no_gathered_weight_alive_under_zero3(tiny):
    config = tiny("run", "model.compile=true", ZERO3, "train.duration=2", "data.validation=null")

    def work():
        gathered, alive = [], []

        def watch(run):
            for block in run.model.model.layers:
                note = lambda module, _: gathered.append(StorageWeakRef(module.mlp.up_proj.weight.untyped_storage()))  # noqa: E731
                block.register_forward_pre_hook(note)
            run.model.register_forward_hook(lambda *_: alive.extend(not storage.expired() for storage in gathered))

        Trainer(config, callbacks=[At(1, watch)]).train()
        return alive

    assert on_ranks(2, work, timeout=280) == [[False, False]] * 2


def test_the_whole_decoder_compiles_as_one_part_and_is_restored(tiny, tmp_path, monkeypatch):
    model, ids, compile, graphs = built(tiny, "llama"), torch.arange(24).view(2, 12), torch.compile, []
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch, "compile", lambda f, **_: compile(f, backend=lambda g, _: graphs.append(g) or g))
    torch.compiler.reset()
    with compiled_forwards(parts_to_compile(model, whole=True, norms=True), tmp_path):
        logits = model(ids, use_cache=False).logits
    assert len(graphs) == 1 and "forward" not in vars(model.model)
    torch.testing.assert_close(logits, model(ids).logits)


def test_a_callbacks_copy_of_a_compiled_model_computes_with_its_own_weights(tiny):
    def compare(run):
        twin, ids = copy.deepcopy(run.model), torch.arange(9)[None]
        assert torch.equal(logits_of(twin, ids), logits_of(run.model, ids))
        twin.model.layers[0].mlp.up_proj.weight.data.zero_()
        run.log({"moved": (twin(ids).logits - logits_of(run.model, ids)).abs().max()})

    config = tiny("run", "model.compile=true", "train.duration=1")
    on_ranks(1, lambda: count_compilations(config, callbacks=[At(1, compare)]))
    assert metrics(config)[0]["moved"] > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["train.deepspeed=zero2", ZERO3])
def test_compiled_blocks_match_eager_ones_and_resume_bit_for_bit(tiny, engine):
    overrides = ["model.compile=true", engine, "data.isolate_documents=false"]

    def compiling(config):
        Trainer(config).train()
        from torch._dynamo.utils import counters

        return counters["stats"]["unique_graphs"]

    compiled = tiny("compiled", *overrides)
    assert on_ranks(2, lambda: compiling(compiled), timeout=280) == [1, 1]
    assert_close(metrics(compiled), train(tiny("eager", "data.isolate_documents=false")))
    for stop in (3, "null"):
        train(broken := tiny("broken", *overrides, f"run.stop_after_step={stop}"), 2)
    assert_same_run(broken, compiled)


def test_a_fault_of_the_tracer_leaves_the_blocks_uncompiled_and_the_log_says_so(tiny):
    config = tiny("run", "model.compile=true", "train.duration=2")

    def work():
        from torch._dynamo.symbolic_convert import InstructionTranslator

        def fail(_):
            raise AssertionError("a fault of the tracer")

        InstructionTranslator.run = fail
        Trainer(config).train()

    on_ranks(1, work)
    assert "0 of 2 blocks are compiled" in log_of(config) and len(metrics(config)) == 2


def test_without_a_compiler_the_run_warns_and_trains(tiny):
    config = tiny("run", "model.compile=true")

    def work():
        from torch._inductor import config as inductor

        inductor.cpp.cxx = (None, "no-such-compiler")
        Trainer(config).train()

    on_ranks(1, work)
    assert "lacks a C++ compiler" in log_of(config) and len(metrics(config)) == 8
