import json
import subprocess
import sys

import pytest
import torch
from commands import Bigram, figures, pretrain, refusal
from layouts import LAYOUTS, config_of, save_family
from ranks import on_ranks
from runs import ROOT, At, train, write_corpus
from spies import During, Traffic
from transformers import AutoConfig, AutoModelForCausalLM

from framework import Trainer
from framework.config import dump_config
from framework.distributed.parallel_dims import Sharding
from framework.engine.hardware import GPUS, known_gpu
from framework.model.cost import Cost
from framework.model.memory import MemoryModel

LLAMA_70B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
EVEN = ("model.config.hidden_size=24", "model.config.intermediate_size=40", "model.config.vocab_size=32")
"""Sizes that two ranks share without padding."""
MIXTURE = ("data.sources.0.weight=3", "data.sources.1.name=other", "data.sources.1.weight=1")


@pytest.fixture
def file_of(tmp_path):
    def write(config):
        (tmp_path / "config.yaml").write_text(dump_config(config))
        return tmp_path / "config.yaml"

    return write


@pytest.fixture
def large(tmp_path):
    config = {
        "model": {"config": LLAMA_70B},
        "data": {"seq_len": 8192, "sources": [{"name": "web", "path": "/elsewhere/*.parquet"}]},
        "train": {"duration": "1.4T tokens", "global_batch_size": 1024},
    }
    (tmp_path / "70b.json").write_text(json.dumps(config))
    return tmp_path / "70b.json"


def held_between_micro_batches(config):
    """Train, and add up the storages that the engine really holds while it accumulates."""
    from framework.engine import flat
    from framework.engine.ddp import DDPEngine
    from framework.engine.zero import ZeroEngine

    held, flat._ALIGNMENT = {}, 4  # The padding would count in so small a model.

    def tensors(node):
        if isinstance(node, dict | list | tuple):
            return [t for item in (node.values() if isinstance(node, dict) else node) for t in tensors(item)]
        return [node] if isinstance(node, torch.Tensor) and node.ndim and not node.is_meta else []

    def measure(engine):
        weights, seen = list(engine.model.parameters()), set()
        parts = {
            "parameters": [getattr(p, "ds_tensor", p) for p in weights],
            "gathered": weights,
            "optimizer": list(engine.optimizer.state.items()),  # Its keys are the master weights.
            # Whatever else the engine keeps, under any name.
            "gradients": [[p.grad for p in weights], vars(getattr(engine, "_zero", None) or engine._weights)],
        }
        for part, node in parts.items():
            storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors(node)}
            held[part] = sum(size for place, size in storages.items() if place not in seen and size > 8)
            seen |= storages.keys()

    for kind in (DDPEngine, ZeroEngine):

        def run_passes(engine, *arguments, original=kind._run_passes):
            for count, loss in enumerate(original(engine, *arguments), 1):
                if count < engine.config.accumulation:
                    measure(engine)
                yield loss

        kind._run_passes = run_passes
    Trainer(config).train()
    return held


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        *(
            f"train.deepspeed={z} train.precision={p}"
            for z in ("null", "zero1", "zero2", "zero3")
            for p in ("fp32", "bf16")
        ),
        "train.deepspeed=zero3 optimizer.name=muon",
    ],
)
def test_state_bytes_equal_those_of_a_real_run(tiny, file_of, overrides):
    config = tiny(
        "run",
        *EVEN,
        *overrides.split(),
        "train.duration=2",
        "train.micro_batch_size=1",
        "data.validation=null",
        "train.global_batch_size=4",
    )
    ranks = on_ranks(2, lambda: held_between_micro_batches(config))
    plan = figures("plan", file_of(config), "--gpus", 2)
    planned = plan["configured"]
    for held in ranks:
        assert held["parameters"] == planned["parameters"]
    assert sum(held["optimizer"] for held in ranks) == 2 * planned["optimizer"]
    if "zero2 train.precision=fp32" in overrides:  # Both ranks keep the whole gradient of a tensor that they share.
        assert 0 <= sum(held["gradients"] for held in ranks) - 2 * planned["gradients"] <= 4 * (24 * 40 + 24)
    else:
        assert [held["gradients"] for held in ranks] == [planned["gradients"]] * 2
    manifest = json.loads((config.run.dir / "checkpoints/step-00000002/manifest.json").read_text())
    assert plan["checkpoint_bytes"] == sum(4 * torch.Size(t["shape"]).numel() for t in manifest["tensors"].values())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_a_70b_llama_is_planned_in_under_2_gb_without_its_corpus(large):
    code = "import atexit, sys, framework.cli as c; atexit.register(lambda: print(open('/proc/self/status').read(), file=sys.stderr)); c.main()"  # noqa: E501
    arguments = ["plan", large, "--gpus", "512", "--gpu-type", "H100", "--json"]
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True)
    assert int(done.stderr.partition("VmHWM:")[2].split()[0]) * 1024 < 2e9
    plan = json.loads(done.stdout)
    assert plan["parameters"] == 70_553_706_496  # As Meta's Llama 3 70B.
    assert plan["steps"] == -(-1_400 * 10**9 // (1024 * 8192))
    matrices = plan["parameters"] - 128256 * 8192 - 161 * 8192
    flops = plan["tokens"] * (6 * matrices + 6 * 80 * 8192 * 8192)
    assert plan["hours"] == pytest.approx(flops / (512 * 989e12 * plan["mfu"]) / 3600)
    assert plan["hours"] == pytest.approx(plan["steps"] * plan["configured"]["step_seconds"] / 3600, rel=1e-3)
    assert plan["sources"] == {"web": {"tokens": None, "share": 1.0, "epochs": None}}
    assert any("web cannot be read" in note for note in plan["notes"])
    assert not plan["configured"]["fits"]
    assert plan["fastest"]["fits"] and plan["fastest"]["gradient_checkpointing"] < 1


@pytest.mark.slow
def test_the_text_names_the_overrides_that_fit_and_marks_estimates(large):
    text = pretrain("plan", large, "--gpus", 512, "--gpu-type", "h100", "--mfu", 0.5)
    assert "The config does not fit" in text and "at 50% MFU" in text and "~total" in text
    overrides = next(line for line in text.splitlines() if "train.deepspeed=" in line).split()
    assert "The config fits, and is likely the fastest" in pretrain(
        "plan", large, *overrides, "--gpus=512", "--gpu-type=H100"
    )
    assert "nor does any other setting" in pretrain("plan", large, "--gpus=8", "--gpu-type=T4")


@pytest.mark.matrix
def test_the_time_follows_recomputation_the_bubble_fp8_and_the_network(large):
    def seconds(*arguments):
        shape = ["model.config.num_hidden_layers=8", "train.global_batch_size=8", "train.micro_batch_size=1"]
        plan = figures("plan", large, "--gpus=16", "--gpu-type=H100", *shape, "parallel.tensor=2", *arguments)
        return plan["configured"]["step_seconds"]

    plain = seconds()
    assert 1.15 < seconds("model.gradient_checkpointing=true") / plain < 4 / 3
    assert 0.6 < seconds("model.fp8=true") / plain < 0.85
    assert seconds("--bandwidth=1") > 3 * plain
    assert seconds("parallel.pipeline=2", "parallel.interleave=1") > seconds(
        "parallel.pipeline=2", "parallel.interleave=2"
    )


def test_a_model_that_fits_everywhere_needs_neither_zero_nor_recomputation(tiny, file_of):
    plan = figures("plan", file_of(tiny("run", "train.deepspeed=zero3")), "--gpus=2", "--gpu-type=V100")
    assert (plan["fastest"]["deepspeed"], plan["fastest"]["gradient_checkpointing"]) == (None, False)
    assert (plan["precision"], plan["configured"]["micro_batch_size"]) == ("fp16", 3)


def test_steps_and_epochs_are_estimated_before_preparing_and_counted_after(tiny, file_of, tmp_path):
    other = write_corpus(tmp_path / "other.jsonl", documents=100, seed=1)
    stage = "data.stages=[{start: 50%, weights: {other: 1}}]"
    config = tiny("run", *MIXTURE, f"data.sources.1.path={other}", stage, "train.duration=0.1 epochs")
    config = config.model_copy(update={"data": config.data.model_copy(update={"cache_dir": tmp_path / "cache"})})
    before = figures("plan", file_of(config))
    assert not (tmp_path / "cache").exists() and not config.run.dir.exists()
    last = train(config)[-1]
    after = figures("plan", file_of(config))
    assert (before["counted"], after["counted"]) == (False, True)
    assert (after["steps"], after["parameters"] < before["parameters"]) == (last["step"], True)
    assert after["tokens"] == pytest.approx(last["train/tokens"], abs=2 * 24)  # A source's last row is short.
    for name, portion in after["sources"].items():
        one_sample = 24 / portion["tokens"]
        assert portion["epochs"] == pytest.approx(last[f"train/{name}/epoch"], abs=one_sample)
        assert before["sources"][name]["epochs"] == pytest.approx(portion["epochs"], rel=0.15)


def test_what_depends_on_a_corpus_out_of_reach_is_unknown(large):
    assert figures("plan", large, "train.duration=2 epochs", "--gpu-type=H100")["steps"] is None
    assert "pretrain prepare" in pretrain("plan", large, "train.duration=2 epochs", "--gpu-type=H100")


def tied(vocab_size, width):
    module = Bigram(vocab_size, width)
    module.head.weight = module.embedding.weight
    assert module.head.weight.is_meta
    return module


def test_a_factory_is_planned_without_its_weights_and_keeps_them_tied(tiny, file_of):
    factory = (f"model.factory={__name__}:tied", "model.factory_args.width=1000")
    plan = figures("plan", file_of(tiny("run", *factory, "tokenizer.train.vocab_size=4000")))
    assert plan["parameters"] == 4000 * 1000 + 4000


def test_only_adapters_have_gradients_and_reach_a_checkpoint(trained):
    config = trained("lora")
    plan = figures("plan", config.run.dir / "config.yaml")
    manifest = json.loads((config.run.dir / "checkpoints/step-00000008/manifest.json").read_text())
    saved = sum(torch.Size(tensor["shape"]).numel() for tensor in manifest["tensors"].values())
    assert (plan["checkpoint_bytes"], plan["configured"]["gradients"]) == (4 * saved, 4 * saved // 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpu-type=H1000"], "--gpu-type: 'H1000' is not known"),
        (["tokenizer.pretrained=/gone"], "give model.config.vocab_size=N"),
        (["--mfu=40"], "--mfu is 40"),
        (["--bandwidth=0"], "--bandwidth is 0"),
        (["--gpus=5"], "train.global_batch_size is 6"),
        (["train.micro_batch_size=4"], "train.micro_batch_size is 4"),
        (["data.seq_len=100k"], "data.seq_len is 100000"),
    ],
)
def test_mistakes_are_named(tiny, file_of, arguments, message):
    assert message in refusal("plan", file_of(tiny()), *arguments)


@pytest.mark.parametrize(
    "shape",
    [
        {"model_type": "llama", "intermediate_size": 256, "num_key_value_heads": 2},
        {"model_type": "mixtral", "intermediate_size": 256, "num_key_value_heads": 2},
        {"model_type": "gpt2", "attn_pdrop": 0.0},
        {"model_type": "gpt2", "attn_pdrop": 0.1},
    ],
)
def test_activations_are_within_a_tenth_of_what_autograd_keeps(shape):
    config = AutoConfig.for_model(**shape, hidden_size=96, num_attention_heads=6, num_hidden_layers=4, vocab_size=64)
    model, kept = AutoModelForCausalLM.from_config(config).train(), {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(torch.zeros(2, 256, dtype=torch.long), use_cache=False)
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    estimate = MemoryModel(Cost.of(model, 256, device="cpu"), Sharding(), half=False).of_step(2).activations
    assert estimate == pytest.approx(sum(kept[place] for place in kept.keys() - weights), rel=0.1)


def test_a_plan_keeps_the_runs_micro_batch_and_notes_a_resume_that_would_be_refused(tiny, file_of):
    train(tiny("run", "train.micro_batch_size=2", "run.stop_after_step=1"))
    assert figures("plan", file_of(tiny()))["configured"]["micro_batch_size"] == 2
    anew = figures("plan", file_of(tiny()), "run.seed=7")
    assert anew["configured"]["micro_batch_size"] == 6 and "run.seed was" in "".join(anew["notes"])


@pytest.mark.slow
def test_a_layout_is_proposed_where_zero_does_not_fit_and_its_overrides_give_that_setting(large):
    long_rows = ["data.seq_len=131072", "model.config.max_position_embeddings=131072", "train.global_batch_size=512"]
    arguments = ["plan", large, *long_rows, "--gpus=512", "--gpu-type=H100"]
    plan = figures(*arguments)
    assert not any(each["fits"] for each in plan["settings"] if not each["parallel"]["fsdp"])
    assert plan["fastest"]["parallel"]["sequence"] > 1
    overrides = pretrain(*arguments).partition("is likely:\n")[2].partition("\n")[0].split()
    assert figures(*arguments, *overrides)["configured"] | {"host": 0} == plan["fastest"] | {"host": 0}


@pytest.mark.parametrize("layout", ["fsdp", "fsdp, replicate", "fsdp, tensor", "sequence, fsdp", "fsdp, expert"])
@pytest.mark.slow
def test_the_state_and_the_traffic_of_each_axis_are_those_of_a_real_run(tmp_path, file_of, layout):
    save_family("mixtral", tmp_path / "base", vocab_size=100, num_hidden_layers=4)
    ranks, overrides = LAYOUTS[layout]
    config = config_of(tmp_path, "run", *overrides, "train.duration=3", "train.global_batch_size=8")

    def work():
        held = []

        def weigh(run):
            held.append(sum(4 * parameter.to_local().numel() for parameter in run.model.parameters()))

        Trainer(config, callbacks=[During(2, sent := Traffic()), At(3, weigh)]).train()
        return held[0], sent.bytes

    held, sent = zip(*on_ranks(ranks, work), strict=True)
    planned = figures("plan", file_of(config), "--gpus", ranks)["configured"]
    assert planned["parameters"] == pytest.approx(sum(held) / ranks, abs=8)
    assert planned["traffic"] == pytest.approx(sum(sent) / ranks, rel=0.1)


@pytest.mark.slow
def test_the_estimate_is_within_15_percent_of_what_ranks_allocate_when_rows_and_matrices_are_split():
    command = [sys.executable, ROOT / "benchmarks/layout_memory.py", "tensor-sequence"]
    line = subprocess.run(command, capture_output=True, text=True, check=True, timeout=280).stdout
    assert abs(int(line.split()[-1].rstrip("%"))) <= 15, line


def test_gpus_are_known_by_the_names_that_cuda_gives():
    names = {"NVIDIA A100-SXM4-40GB": "A100", "NVIDIA A100 80GB PCIe": "A100-80GB", "NVIDIA H100 80GB HBM3": "H100"}
    names |= {"NVIDIA H100 PCIe": "H100-PCIe", "Tesla V100-SXM2-32GB": "V100-32GB", "NVIDIA L40S": "L40S"}
    assert [known_gpu(name) for name in names] == [GPUS[key] for key in names.values()]
    assert known_gpu("NVIDIA L40") is None


@pytest.mark.slow
def test_the_total_is_within_a_quarter_of_the_peak_of_a_135m_model():
    command = [sys.executable, ROOT / "benchmarks/memory.py", "plain", "data.seq_len=256"]
    line = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert abs(int(line.split()[-1].rstrip("%"))) <= 25, line
