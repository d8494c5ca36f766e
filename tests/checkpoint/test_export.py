"""Model families: the tuned path equals the model's own loss or steps aside, and fresh weights ignore the layout."""

import itertools
import json

import pytest
import torch
from ranks import on_ranks
from runs import DROPOUT, ZERO3, assert_close, assert_same_run, log_of, metrics, train, weights
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from framework import Callback, Trainer
from framework.config.schema import ModelConfig
from framework.errors import UserError
from framework.model import cross_entropy, probe
from framework.model.blueprint import Blueprint
from framework.model.placement import Placement

SMALL = "hidden_size: 16, intermediate_size: 24, num_hidden_layers: 2, num_attention_heads: 2"
GROUPED = f"{SMALL}, num_key_value_heads: 1, head_dim: 8"
EXPERTS = "num_experts_per_tok: 1, output_router_logits: true, router_aux_loss_coef: 0.05"
# Each family's settings, whether the chunked loss can serve it, and whether it keeps packed documents apart.
FAMILIES = {
    "llama": (GROUPED, True, True),
    "gpt2": ("n_embd: 16, n_layer: 2, n_head: 2", True, True),
    "gpt_neox": (SMALL, True, True),
    "qwen3": (GROUPED, True, True),
    "phi": (SMALL, True, True),
    "mistral": (f"{GROUPED}, sliding_window: 5", True, True),
    "opt": (
        "hidden_size: 16, ffn_dim: 24, num_hidden_layers: 2, num_attention_heads: 2, word_embed_proj_dim: 8",
        True,
        True,
    ),
    "bloom": ("hidden_size: 16, n_layer: 2, n_head: 2", True, False),
    "gemma2": (GROUPED, False, True),
    "cohere": (SMALL, False, True),
    "granite": (f"{SMALL}, logits_scaling: 4.0", False, True),
    "mixtral": (f"{GROUPED}, num_local_experts: 8, {EXPERTS}", True, True),
    "qwen3_moe": (f"{GROUPED}, num_experts: 8, moe_intermediate_size: 12, {EXPERTS}", True, True),
    "mamba": ("hidden_size: 16, num_hidden_layers: 2, state_size: 4", True, False),
    "mamba2": (
        "hidden_size: 16, num_hidden_layers: 2, state_size: 4, num_heads: 4, head_dim: 8, n_groups: 1, chunk_size: 8",
        True,
        False,
    ),
}


def family(name):
    return f"model.config={{model_type: {name}, {FAMILIES[name][0]}}}"


def built(tiny, name):
    config = tiny("run", family(name), "model.config.vocab_size=300")
    blueprint = Blueprint(config, None)
    return blueprint.build(Placement()).eval()


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()), allow_unused=True, materialize_grads=True)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_loss_and_its_gradients_are_the_models_own(tiny, name, monkeypatch):
    monkeypatch.setitem(cross_entropy.CHUNK_ELEMENTS, "cpu", 2**10)
    monkeypatch.setattr(cross_entropy, "_CPU_TILE", 128)
    model, cpu = built(tiny, name), torch.device("cpu")
    model.get_output_embeddings().weight.data.mul_(30)  # Large logits, on which a soft cap acts.
    micro = probe.trial_batch(300, 12, cpu)
    with torch.no_grad():
        objective = probe.find_objective(model, micro, 300, "auto", ModelConfig())
        assert (objective.chunked, probe.isolates(objective, 300, 12, cpu, "auto")) == FAMILIES[name][1:]

    labels = micro.input_ids.roll(-1, 1)
    labels[:, -1] = labels[0, 3] = -100
    batch = probe.Batch(micro.input_ids.numpy(), labels.numpy(), micro.position_ids.numpy(), 24)
    ours = objective(model, probe.MicroBatch.of(batch, slice(None), cpu)) / 21
    padding = {"attention_mask": (torch.arange(12) < 11).expand(2, -1).long()} if objective.router_weight else {}
    theirs = model(micro.input_ids, labels=labels.roll(1, 1), use_cache=False, **padding).loss
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)
    found, expected = gradients(model, ours), gradients(model, theirs)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5 * max(g.abs().max().item() for g in expected))


@pytest.mark.parametrize("name", FAMILIES)
def test_fresh_weights_have_the_spread_that_transformers_gives_them(tiny, name):
    ours = built(tiny, name)
    torch.manual_seed(0)
    theirs = AutoModelForCausalLM.from_config(ours.config)
    assert [name for name, _ in ours.named_parameters()] == [name for name, _ in theirs.named_parameters()]
    for (key, mine), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        slack = 4 / mine.numel() ** 0.5
        assert mine.std().item() == pytest.approx(other.std().item(), rel=slack), key
        assert mine.mean().item() == pytest.approx(other.mean().item(), abs=2 * slack * other.std().item()), key
    torch.testing.assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()))


@pytest.mark.parametrize(
    ("dtype", "tile", "compiled"),
    [
        (torch.float32, 7, False),
        (torch.bfloat16, 7, False),
        pytest.param(torch.float32, 50, True, marks=pytest.mark.slow),
    ],
)
def test_the_chunked_loss_takes_a_bias_and_logits_far_from_zero(monkeypatch, dtype, tile, compiled):
    monkeypatch.setattr(cross_entropy, "_CPU_TILE", tile)
    torch.manual_seed(0)
    inputs = [
        tensor.to(dtype).requires_grad_() for tensor in (torch.randn(33, 8), torch.randn(50, 8), torch.randn(50) - 120)
    ]
    targets, logits = torch.randint(50, (33,)), (inputs[0] @ inputs[1].T + inputs[2]).float()
    ours = cross_entropy.linear_cross_entropy(*inputs, targets, 1e-3, compiled=compiled)
    theirs = (
        torch.nn.functional.cross_entropy(logits, targets, reduction="sum") + 1e-3 * logits.logsumexp(1).square().sum()
    )
    torch.testing.assert_close(ours, theirs)
    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, inputs) for loss in (ours, theirs)), atol=tolerance, rtol=tolerance
    )


def test_the_chunked_loss_never_holds_the_full_logits():
    hidden, weight = torch.randn(2048, 8, requires_grad=True), torch.randn(50_000, 8, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        cross_entropy.linear_cross_entropy(hidden, weight, None, torch.randint(50_000, (2048,)), 0.0).backward()
    changes = (
        event.self_cpu_memory_usage for event in sorted(profile.events(), key=lambda event: event.time_range.start)
    )
    assert 0 < max(itertools.accumulate(changes)) < 2048 * 50_000 * 4 / 5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([family("gemma2"), "model.chunked_loss=true"], "changes the logits after its head"),
        ([family("mamba"), "data.isolate_documents=true"], "MambaForCausalLM lets packed documents see each other"),
    ],
)
def test_what_a_model_cannot_honour_is_refused_when_it_is_demanded(tiny, overrides, message):
    with pytest.raises(UserError, match=message):
        train(tiny("run", *overrides))


def test_fresh_weights_depend_on_the_seed_and_not_on_the_layout(tiny):
    whole, partitioned, reseeded = (
        tiny(name, "optimizer.lr=0", "train.duration=1", *extra)
        for name, extra in {"whole": [], "partitioned": [ZERO3], "reseeded": ["run.seed=1"]}.items()
    )
    train(whole), train(partitioned, 3), train(reseeded)
    torch.testing.assert_close(weights(partitioned), weights(whole), rtol=0, atol=0)
    first, second = (weights(whole)[f"model.layers.{n}.mlp.up_proj.weight"] for n in (0, 1))
    assert not torch.equal(first, second)
    assert not torch.equal(first, weights(reseeded)["model.layers.0.mlp.up_proj.weight"])
    assert f"{sum(w.numel() for w in weights(whole).values()):,} parameters" in log_of(partitioned)


def test_under_zero3_no_more_than_a_block_is_ever_whole(tiny):
    config = tiny("run", ZERO3, "model.config.num_hidden_layers=12", "train.duration=1")

    def work():
        from framework.model import fresh

        draw, seen, whole = fresh._draw, [], []

        def watched(*arguments):
            whole.append(sum(p.numel() for p in seen if not p.is_meta))
            return draw(*arguments)

        materialize = fresh.skeleton_of
        fresh._draw, fresh.skeleton_of = watched, lambda model: (seen.extend(model.parameters()), materialize(model))[1]
        Trainer(config).train()
        return whole

    assert on_ranks(2, work) == [[0] * 13] * 2


@pytest.mark.parametrize("name", ["mixtral", "mamba", "gemma2", "opt"])
def test_zero3_matches_one_process_on_other_families(tiny, name):
    """With one short row each, the ranks route to different experts."""
    overrides = [family(name), "train.micro_batch_size=1", "data.seq_len=4", "train.duration=3", "eval.max_tokens=12"]
    overrides += ["eval.prompts=[the]", "eval.generation.max_new_tokens=3"]
    assert_close(train(tiny("zero", ZERO3, *overrides), 2), train(tiny("plain", *overrides)))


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


def samples(config):
    events = map(json.loads, (config.run.dir / "events.jsonl").read_text().splitlines())
    return [event for event in events if event["event"] == "sample"]


def test_samples_are_those_of_transformers_and_do_not_disturb_training(tiny):
    prompts = ["eval.prompts=[the cat]", "eval.generation={max_new_tokens: 12, repetition_penalty: 1.5}"]
    quiet, greedy = tiny("quiet", DROPOUT), tiny("greedy", DROPOUT, *prompts)
    sampling = tiny("sampling", DROPOUT, *prompts, "eval.generation.do_sample=true")
    for config in (quiet, greedy, sampling):
        train(config)
        assert_same_run(config, quiet)
    final = greedy.run.dir / "final"
    tokenizer, model = AutoTokenizer.from_pretrained(final), AutoModelForCausalLM.from_pretrained(final)
    ids = model.generate(**tokenizer("the cat", return_tensors="pt"), max_new_tokens=12, repetition_penalty=1.5)
    assert "the cat" + samples(greedy)[-1]["text"] == tokenizer.decode(ids[0], skip_special_tokens=True)
    assert samples(sampling)[-1]["text"] != samples(greedy)[-1]["text"]
    assert f"| the cat{samples(greedy)[-1]['text']}" in log_of(greedy)


class Logits(Callback):
    def __init__(self, path):
        self.path = path

    def on_end(self, run):
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            torch.save(run.model.eval()(torch.arange(10)[None]).logits, self.path / f"logits-{run.rank}.pt")


def assert_export_is_whole(config, tmp_path):
    final = config.run.dir / "final"
    model, report = AutoModelForCausalLM.from_pretrained(final, output_loading_info=True)
    assert not any(report.values())
    assert not any("_orig_mod" in key for key in load_file(final / "model.safetensors"))
    torch.testing.assert_close(model(torch.arange(10)[None]).logits, torch.load(tmp_path / "logits-0.pt"))
    return model


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "mixtral", "mamba"])
def test_each_kind_of_export_loads_strictly_with_the_same_logits(tiny, tmp_path, name):
    config = tiny("run", family(name), "train.duration=2")
    train(config, callbacks=[Logits(tmp_path)])
    assert_export_is_whole(config, tmp_path)


@pytest.mark.parametrize("extra", [[ZERO3], pytest.param(["model.compile=true"], marks=pytest.mark.slow)])
def test_a_tied_and_resized_export_stays_tied(tiny, tmp_path, extra):
    base = tiny("base", "train.duration=1")
    train(base)
    grown = [f"model.pretrained={base.run.dir / 'final'}", "tokenizer={add_tokens: [moon, river]}", "train.duration=2"]
    config = tiny("run", *grown, *extra)
    train(config, 2 if ZERO3 in extra else 1, callbacks=[Logits(tmp_path)])
    model, tokenizer = assert_export_is_whole(config, tmp_path), AutoTokenizer.from_pretrained(config.run.dir / "final")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert tokenizer("river")["input_ids"] == [len(model.lm_head.weight) - 1]


@pytest.mark.parametrize(("override", "dtype"), [("null", torch.bfloat16), ("fp32", torch.float32)])
def test_an_export_has_the_precision_of_the_run_unless_set(tiny, override, dtype):
    config = tiny("run", "train.precision=bf16", "train.duration=1", f"checkpoint.export_precision={override}")
    train(config)
    assert {tensor.dtype for tensor in load_file(config.run.dir / "final/model.safetensors").values()} == {dtype}
    assert AutoModelForCausalLM.from_pretrained(config.run.dir / "final").dtype == dtype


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


def test_latent_attention_is_not_held_to_a_count_of_shared_heads(tiny):
    config = tiny("run", f"model.config={{model_type: minicpm3, {SMALL}, num_key_value_heads: 3, vocab_size: 9}}")
    assert Blueprint(config, None).skeleton.config.num_attention_heads == 2
