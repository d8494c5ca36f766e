"""Each axis of parallelism, and each pair, follows one process. `make test-layouts` runs the whole matrix."""

import json
import re

import families
import pytest
import torch
from bases import load_strictly, logits_of, small_tokenizer
from layouts import CLIP, LAYOUTS, ON_TWO_RANKS, SIZES, assert_follows, config_of, save_family, train_each
from ranks import Ranks, die, on_ranks, wait_for
from runs import ROOT, ZERO3, At, assert_close, assert_same_run, log_of, metrics, samples, saved_steps, train
from spies import During, KeptForBackward, Operators
from transformers import CONFIG_MAPPING

from framework import Callback, Trainer

# The changes to each family's tiny config, and the axes that it lacks.
FAMILIES = {
    "llama": ({"tie_word_embeddings": True, "intermediate_size": 37, "attention_bias": True}, ["expert"]),
    "qwen3": ({}, ["expert"]),
    "mistral": ({}, ["expert"]),
    "gemma2": ({}, ["expert"]),
    "gemma3_text": ({"layer_types": ["sliding_attention", "full_attention"]}, ["expert"]),
    "phi3": ({}, ["expert"]),
    "olmo2": ({}, ["expert"]),
    "gpt_neox": ({}, ["expert"]),
    "gpt2": ({}, ["tensor", "expert"]),
    "mixtral": ({"router_aux_loss_coef": 0.1}, []),
    "qwen3_moe": ({"router_aux_loss_coef": 0.1}, []),
    "deepseek_v3": ({}, []),
    "gpt_oss": ({"router_aux_loss_coef": 0.1}, ["tensor"]),
}
SAMPLE = {
    ("qwen3_moe", "adamw"): ["sequence, tensor", "sequence, expert", "replicate, expert", "sequence, zero3"],
    ("mixtral", "muon"): ["tensor, expert", "fsdp, expert", "sequence, zero2"],
    ("llama", "muon"): ["fsdp, tensor", "replicate, tensor", "sequence, replicate", "sequence on 4"],
    ("qwen3_moe", "muon"): ["pipeline, expert", "pipeline, replicate"],
    ("gemma3_text", "adamw"): ["sequence", "tensor"],
}


HYBRIDS = ("qwen3_next", "nemotron_h", "granitemoehybrid", "lfm2")


def follow(folder, family, optimizer, layouts):
    changes = FAMILIES[family][0]
    if any("pipeline" in name for name in layouts):  # It takes four blocks to interleave.
        changes = changes | {"n_layer" if family == "gpt2" else "num_hidden_layers": 4}
        if family in ("gemma2", "gemma3_text", "gpt_oss"):
            changes["layer_types"] = ["sliding_attention", "full_attention"] * 2
    save_family(family, folder / "base", **changes)
    alone = config_of(folder, "alone", f"optimizer.name={optimizer}")
    assert all(row["train/grad_norm"] > CLIP for row in train(alone)) and "documents isolated" in log_of(alone)
    for ranks in sorted({LAYOUTS[name][0] for name in layouts}):
        names = [name for name in layouts if LAYOUTS[name][0] == ranks]
        configs = [config_of(folder, name, f"optimizer.name={optimizer}", *LAYOUTS[name][1]) for name in names]
        train_each(ranks, configs)
        for config in configs:
            assert_follows(config, alone)
            assert "gives the same loss and gradients" in log_of(config)


@pytest.mark.parametrize(
    ("family", "optimizer"), [pytest.param(*key, marks=[] if "mixtral" in key else pytest.mark.slow) for key in SAMPLE]
)
@pytest.mark.slow
def test_a_sample_of_the_layouts_follows_one_process(tmp_path, family, optimizer):
    follow(tmp_path, family, optimizer, SAMPLE[family, optimizer])


@pytest.mark.layouts
@pytest.mark.timeout(900)
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("depth", ["whole", "cut"])
def test_every_layout_follows_one_process(tmp_path, depth, family, optimizer):
    names = [name for name in LAYOUTS if ("pipeline" in name) == (depth == "cut")]
    follow(tmp_path, family, optimizer, [name for name in names if not any(a in name for a in FAMILIES[family][1])])


@pytest.mark.parametrize(
    ("family", "layouts"),
    [
        pytest.param("qwen3_next", ["sequence"], marks=pytest.mark.slow),
        *(
            pytest.param(
                name, ["sequence", "sequence on 4", "sequence, zero3", "sequence, tensor"], marks=pytest.mark.layouts
            )
            for name in (*HYBRIDS, "jamba")
        ),
    ],
)
def test_a_hybrid_with_split_rows_follows_one_process(tmp_path, family, layouts):
    heads = {"linear_num_key_heads": 4, "linear_num_value_heads": 8} if family == "qwen3_next" else {}
    save_family(family, tmp_path / "base", **heads)
    train(alone := config_of(tmp_path, "alone"))
    for name in layouts:
        ranks, overrides = LAYOUTS[name]
        train(config := config_of(tmp_path, name, *overrides, "model.gradient_checkpointing=true"), ranks)
        assert_follows(config, alone)


@pytest.mark.layouts
@pytest.mark.timeout(900)
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "glm4_moe", "gpt_oss"])
def test_a_fresh_mixture_is_balanced_alike_on_every_engine_and_resumes_bit_for_bit(tmp_path, family):
    sizes = SIZES | {"num_(local_)?experts|n_routed_experts|moe_num_experts": 16}
    keys = families.small(CONFIG_MAPPING[family], sizes) | {"model_type": family, "num_hidden_layers": 6}
    keys |= {"num_key_value_heads": 4} | ({"num_nextn_predict_layers": 1} if "n_routed_experts" in keys else {})
    small_tokenizer().save_pretrained(tmp_path / "base")
    fresh = f"model={json.dumps({'pretrained': None, 'config': keys})}", f"tokenizer.pretrained={tmp_path / 'base'}"
    layouts = {name: keys for name, keys in ON_TWO_RANKS.items() if (name, family) != ("tensor", "gpt_oss")}
    train(alone := config_of(tmp_path, "alone", *fresh))
    for name, layout in layouts.items():
        whole, resumed = (config_of(tmp_path, f"{name}{kind}", *fresh, *layout) for kind in ("", "-resumed"))
        train_each(
            2, [whole, config_of(tmp_path, f"{name}-resumed", *fresh, *layout, "run.stop_after_step=2"), resumed]
        )
        assert_follows(whole, alone)
        assert_same_run(whole, resumed)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_manual_has_the_axes_of_these_families(family):
    row = re.search(rf"^\| (.*) \| [^|]*`{family}`", (ROOT / "docs/families.md").read_text().split("\n## ")[-1], re.M)
    axes = ("fsdp", "sequence", "tensor", "expert", "pipeline")
    assert row[1].split(" | ") == ["no" if axis in FAMILIES[family][1] else "yes" for axis in axes]


JOURNEY = [
    (2, [ZERO3]),
    (3, ["parallel.fsdp=true"]),
    (4, ["parallel.replicate=2"]),
    (4, ["parallel.tensor=2"]),
    (2, ["parallel.sequence=2", "train.deepspeed=zero2"]),
    (4, ["parallel.pipeline=2"]),
    (4, ["parallel.expert=2"]),
    (1, []),
]


class Logits(Callback):
    """What the model in memory, split as it is, gives at the job's end."""

    def on_end(self, run):
        torch.save(logits_of(run.model), run.config.run.dir / f"logits-{run.step}.pt")


@pytest.mark.parametrize(
    "optimizer", [pytest.param("adamw", marks=pytest.mark.slow), pytest.param("muon", marks=pytest.mark.layouts)]
)
def test_one_run_moves_through_every_layout_on_one_curve_and_its_exports_give_its_logits(tmp_path, optimizer):
    save_family("qwen3_moe", tmp_path / "base", router_aux_loss_coef=0.1)
    common = [f"optimizer.name={optimizer}", f"train.duration={len(JOURNEY)}", "checkpoint.export_every=1"]
    train(alone := config_of(tmp_path, "alone", *common))
    for step, (ranks, layout) in enumerate(JOURNEY, 1):
        config = config_of(tmp_path, "moved", *common, *layout, f"run.stop_after_step={step}")
        train(config, ranks, callbacks=[Logits()])
        exported, expected = (logits_of(load_strictly(c.run.dir / f"exports/step-{step:08d}")) for c in (config, alone))
        torch.testing.assert_close(exported, expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(torch.load(config.run.dir / f"logits-{step}.pt"), exported, atol=1e-5, rtol=0)
    assert_follows(config, alone)


KILLED_SLOWLY = ("fsdp", "fsdp, replicate", "fsdp, tensor", "sequence, zero3", "fsdp, expert", "pipeline, tensor")


@pytest.mark.parametrize(
    ("layout", "optimizer"),
    [
        pytest.param("tensor, expert", "muon", marks=pytest.mark.slow),
        ("sequence, replicate", "adamw"),
        *(pytest.param(name, "adamw", marks=pytest.mark.slow) for name in KILLED_SLOWLY),
    ],
)
@pytest.mark.slow
def test_a_kill_and_a_resume_are_bit_equal_in_bf16_with_dropout(tmp_path, layout, optimizer):
    save_family("qwen3_moe", tmp_path / "base", attention_dropout=0.2, tie_word_embeddings="pipeline" in layout)
    ranks, overrides = LAYOUTS[layout]
    common = [*overrides, f"optimizer.name={optimizer}", "train.precision=bf16", "train.global_batch_size=8"]
    common += ["train.duration=4", "checkpoint.every=2"]
    killed, unbroken = (config_of(tmp_path, name, *common) for name in ("killed", "unbroken"))
    kill = At(3, lambda _: (wait_for(lambda: saved_steps(killed)), die()))
    with Ranks(ranks, lambda: Trainer(killed, callbacks=[kill]).train()) as job:
        assert all(isinstance(outcome, Exception) for outcome in job.outcomes())
    train_each(ranks, [killed, unbroken])
    assert "Resuming from step 2," in log_of(killed)
    assert_same_run(killed, unbroken)


@pytest.mark.slow
def test_tensor_parallel_ranks_drop_the_same_values_and_the_parts_of_a_row_do_not(tmp_path):
    save_family("starcoder2", tmp_path / "base", residual_dropout=0.3)
    config = config_of(tmp_path, "run", "parallel={tensor: 2, sequence: 2}", "train.global_batch_size=2")

    def work():
        seen = []

        class Watch(Callback):
            def on_start(self, run):
                run.model.model.layers[0].mlp.register_forward_hook(lambda *call: seen.append(call[2]))

        Trainer(config, callbacks=[Watch()]).train()
        return (seen[0] == 0).tolist()

    first, its_twin, second, _ = on_ranks(4, work)
    assert first == its_twin != second


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fsdp, tensor", "sequence, fsdp"])
def test_lora_with_new_tokens_and_recomputation_follows_one_process_and_writes_its_samples(tmp_path, layout):
    save_family("qwen3", tmp_path / "base", tie_word_embeddings=True)
    common = ["model.lora={r: 3}", "tokenizer.add_tokens=[moon, river]", "model.gradient_checkpointing=selective"]
    common += ["eval.prompts=[the cat]", "eval.generation.max_new_tokens=5", "train.global_batch_size=8"]
    train(alone := config_of(tmp_path, "alone", *common))
    ranks, overrides = LAYOUTS[layout]
    configs = [config_of(tmp_path, "split", *common, *overrides, f"run.stop_after_step={stop}") for stop in (2, "null")]
    train_each(ranks, configs)
    assert_follows(configs[1], alone)
    assert [each["text"] for each in samples(configs[1])] == [each["text"] for each in samples(alone)] != []


@pytest.mark.slow
def test_experts_write_the_samples_of_one_process(tmp_path):
    save_family("mixtral", tmp_path / "base")
    common = ["eval.prompts=[the cat]", "eval.generation.max_new_tokens=5", "train.duration=1"]
    train(alone := config_of(tmp_path, "alone", *common))
    train(split := config_of(tmp_path, "split", *common, "parallel.expert=2", "model.gradient_checkpointing=true"), 2)
    assert_follows(split, alone)
    assert [each["text"] for each in samples(split)] == [each["text"] for each in samples(alone)] != []


@pytest.mark.slow
def test_rows_that_end_in_padding_keep_their_balancing_loss_when_they_are_split(tmp_path):
    save_family("mixtral", tmp_path / "base", router_aux_loss_coef=0.5)
    train(alone := config_of(tmp_path, "alone", "data.packing=false"))
    train(split := config_of(tmp_path, "split", "data.packing=false", "parallel.sequence=2"), 2)
    assert_follows(split, alone)
    for row, other in zip(metrics(split), metrics(alone), strict=True):
        assert row["train/router_loss"] == pytest.approx(other["train/router_loss"], abs=1e-5)
        assert row["train/tokens"] == other["train/tokens"]


@pytest.mark.slow
def test_longrope_takes_the_frequencies_of_the_whole_row(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    save_family("phi3", tmp_path / "base", rope_parameters=rope, original_max_position_embeddings=20)
    train(alone := config_of(tmp_path, "alone", "data.isolate_documents=false"))
    train(split := config_of(tmp_path, "split", "data.isolate_documents=false", "parallel.sequence=2"), 2)
    assert_follows(split, alone)


@pytest.mark.slow
def test_fp8_follows_one_process_with_split_matrices_and_is_gathered_in_fp8(tmp_path):
    save_family("llama", tmp_path / "base")
    keys = ["model.fp8=true", "train.duration=1"]
    train(alone := config_of(tmp_path, "alone", *keys))
    split = config_of(tmp_path, "split", *keys, "parallel.tensor=2")

    def work():
        seen = set()

        class Watch(Callback):
            def on_start(self, run):
                note = lambda layer, _: seen.add((torch.is_grad_enabled(), type(layer.weight.to_local()).__name__))  # noqa: E731
                run.model.model.layers[0].mlp.up_proj.register_forward_pre_hook(note)

        Trainer(split, callbacks=[Watch()]).train()
        return seen

    assert on_ranks(4, work) == [{(True, "Float8TrainingTensor"), (False, "Tensor")}] * 4
    assert_follows(split, alone)


@pytest.mark.layouts
def test_fp8_is_not_gathered_for_a_model_that_reads_a_layers_weight_itself(tmp_path):
    save_family("mamba", tmp_path / "base", time_step_rank=16)
    keys = ["model.fp8=true", "train.duration=1"]
    rows = train(config_of(tmp_path, "split", *keys, "parallel.fsdp=true"), 2)
    assert_close(rows, train(config_of(tmp_path, "alone", *keys)))


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        pytest.param("qwen3", "sequence, tensor", marks=pytest.mark.slow),
        pytest.param("mixtral", "expert", marks=pytest.mark.slow),
        pytest.param("qwen3", "pipeline, tensor", marks=pytest.mark.layouts),
    ],
)
def test_compiled_blocks_follow_one_process(tmp_path, family, layout):
    save_family(family, tmp_path / "base")
    ranks, overrides = LAYOUTS[layout]
    train(alone := config_of(tmp_path, "alone"))
    config = config_of(tmp_path, "split", *overrides, "model.compile=true")

    def work():
        Trainer(config).train()
        return torch._dynamo.utils.counters["stats"]["unique_graphs"], dict(torch._dynamo.utils.counters["frames"])

    graphs, frames = on_ranks(ranks, work, timeout=280)[0]
    assert_follows(config, alone)
    assert 0 < graphs <= (2 if family == "qwen3" else 8) and re.search(
        r"(\d) of \1 blocks? are compiled", log_of(config)
    )
    assert frames["total"] - frames["ok"] == (family == "mixtral")  # A block with split experts is tried whole, once.


def test_two_ranks_that_share_a_row_each_keep_at_most_three_fifths_of_its_activations(tiny):
    sizes = "{model_type: llama, hidden_size: 64, intermediate_size: 172, num_hidden_layers: 4, num_attention_heads: 4}"
    common = ["model.config=null", f"model.config={sizes}", "data.seq_len=512", "train.global_batch_size=2"]
    common += ["train.micro_batch_size=1", "train.duration=1", "data.validation=null"]

    def kept_with(config):
        Trainer(config, callbacks=[kept := KeptForBackward("model")]).train()
        return kept.bytes

    configs = tiny("whole", *common), tiny("split", *common, "parallel.sequence=2")
    for whole, split in on_ranks(2, lambda: [kept_with(config) for config in configs]):
        assert 0.4 * whole < split <= 0.6 * whole


@pytest.mark.slow
def test_a_model_that_was_passed_in_gets_its_trained_weights_back_and_stays_a_plain_one(tmp_path):
    base, config = save_family("llama", tmp_path / "base"), config_of(tmp_path, "run", "parallel.tensor=2")

    def work():
        Trainer(config, model=(model := load_strictly(base))).train()
        return type(model).__name__, logits_of(model).tolist()

    for name, logits in on_ranks(2, work):
        assert name == "LlamaForCausalLM" and logits == logits_of(load_strictly(config.run.dir / "final")).tolist()


def test_a_tensor_parallel_block_reduces_twice_a_pass_and_its_norms_and_tables_are_split(tmp_path):
    save_family("llama", tmp_path / "base", num_hidden_layers=3)
    config = config_of(tmp_path, "run", "parallel.tensor=2", "train.global_batch_size=2")

    def work():
        widths, operators = set(), Operators()

        class Watch(Callback):
            def on_start(self, run):
                self.rows = len(run.model.lm_head.weight.to_local())
                norm = run.model.model.layers[1].post_attention_layernorm
                norm.register_forward_pre_hook(lambda _, given: widths.add((norm.training, given[0].shape[1])))

        Trainer(config, callbacks=[watch := Watch(), During(2, operators)]).train()
        names = [str(name) for name, _, result in operators.calls if getattr(result, "shape", [0])[-1:] == (32,)]
        kinds = ("all_gather_into_tensor", "reduce_scatter_tensor", "all_reduce")
        return watch.rows, {w for training, w in widths if training}, [sum(k in n for n in names) for k in kinds]

    # Beside the blocks, the embedding has a sum in each pass, and the last block's tokens are gathered.
    assert on_ranks(2, work) == [(rows, {16}, [3 * 4 + 1, 3 * 4 + 1, 2]) for rows in (51, 50)]


def test_a_users_own_module_with_shared_weights_and_branches_trains_under_fsdp(tiny):
    class Branches(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.embedding, self.even, self.odd = torch.nn.Embedding(9, 5), torch.nn.Linear(5, 9), torch.nn.Linear(5, 9)
            self.blocks = torch.nn.ModuleList(torch.nn.Sequential(torch.nn.Linear(5, 5)) for _ in range(2))
            self.blocks[1][0].weight = self.blocks[0][0].weight

        def forward(self, ids):
            return (self.odd if ids[0, 0] % 2 else self.even)(self.blocks[1](self.blocks[0](self.embedding(ids))))

    items = [{"input_ids": torch.arange(first, first + 5)} for first in range(2)]
    common = ["tokenizer.train=null", "train.global_batch_size=2", "train.micro_batch_size=1", "train.duration=3"]
    split = train(tiny("split", *common, "parallel.fsdp=true"), 2, model=Branches(), train_data=items)
    assert_close(split, train(tiny("alone", *common), model=Branches(), train_data=items))


def test_a_frozen_bias_that_must_stay_in_fp32_is_not_rounded_as_it_is_gathered(tmp_path):
    save_family("ernie4_5_moe", tmp_path / "base")
    common = ["model.lora={targets: [q_proj]}", "train.precision=bf16", "train.duration=1", "parallel.fsdp=true"]
    config = config_of(tmp_path, "run", *common)

    def work():
        seen = set()

        class Watch(Callback):
            def on_start(self, run):
                statics = next(m for m in run.model.modules() if hasattr(m, "e_score_correction_bias"))
                statics.register_forward_pre_hook(lambda module, _: seen.add(module.e_score_correction_bias.dtype))

        Trainer(config, callbacks=[Watch()]).train()
        return seen

    assert on_ranks(2, work) == [{torch.float32}] * 2


@pytest.mark.slow
def test_the_copies_in_a_tensor_group_stay_equal_even_if_their_gradients_differ(tmp_path):
    save_family("llama", tmp_path / "base")
    config = config_of(tmp_path, "run", "parallel.tensor=2")

    class Noisy(Callback):
        def on_start(self, run):
            self.norm = run.model.model.norm
            self.norm.register_forward_hook(lambda _, __, output: output * (1 + 0.01 * run.rank))

    def work():
        Trainer(config, callbacks=[noisy := Noisy()]).train()
        return noisy.norm.weight.to_local().tolist()

    first, second = on_ranks(2, work)
    assert first == second
