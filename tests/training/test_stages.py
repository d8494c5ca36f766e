"""A run whose batch, mixture, context and RoPE change on the way."""

import json

import pytest
import torch
import torch.nn.functional as F
from commands import figures, pretrain
from layouts import assert_follows, save_family, train_each
from ranks import Exited, die, on_ranks
from runs import (
    TINY,
    ZERO3,
    At,
    assert_close,
    assert_same_run,
    log_of,
    metrics,
    spike_after,
    train,
    weights,
    write_corpus,
)
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from framework import Trainer, UserError, load_config
from framework.config import dump_config
from framework.data.loader import CorpusLoader, open_corpora
from framework.system.run_folder import RunFolder

YARN = {"rope_theta": 500.0, "rope_scaling": {"rope_type": "yarn", "factor": 2.0}}
RAMP, MIXTURE, CONTEXT, COOLDOWN, END = 2, 4, 6, 8, 10


def plan_in(folder, name, *overrides):
    sources = [{"name": each, "path": folder / f"{each}.jsonl", "weight": 1} for each in "ab"]
    stages = [{"start": RAMP, "global_batch_size": 8}, {"start": "640 tokens", "seq_len": 32, "overrides": YARN}]
    settings = {
        "run": {"dir": folder / name, "seed": 1},  # With this seed, no step has a source's last row, which is short.
        "model": {"pretrained": folder / "base"},
        "data": {"seq_len": 16, "sources": sources, "stages": [{"start": "40%", "weights": {"a": 1, "b": 3}}]},
        "train": {"duration": "1664 tokens", "global_batch_size": 4, "stages": stages},
        "optimizer": {"lr": 3e-3, "eps": 1e-6},
        "schedule": {"name": "wsd", "warmup": "256 tokens", "decay": "512 tokens", "min_lr_ratio": 0},
        "checkpoint": {"every": 1, "keep": None, "background": False, "milestones": ["640 tokens", "896 tokens"]},
        "eval": {"every": 3, "max_tokens": 128},
        "log": {"every": 1},
    }
    return load_config(settings, overrides)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    save_family("llama", folder / "base", max_position_embeddings=16)
    AutoTokenizer.from_pretrained(folder / "base", model_max_length=16).save_pretrained(folder / "base")
    write_corpus(folder / "a.jsonl"), write_corpus(folder / "b.jsonl", seed=1)
    train(plan_in(folder, "whole"))
    return folder


def batch_of(config, step, *overrides):
    path = config.run.dir.with_suffix(".yaml")
    path.write_text(dump_config(config))
    return figures("inspect", path, *overrides, "--step", step)


def test_the_plan_follows_a_plain_torch_loop(folder):
    config, model = plan_in(folder, "whole"), AutoModelForCausalLM.from_pretrained(folder / "base").train()
    matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == decays] for decays in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
    optimizer, rows, shapes = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-6), [], []
    for step, rate in enumerate([1 / 3, 2 / 3, *[1] * 6, 1 / 2, 0], 1):
        if step == CONTEXT + 1:
            rope = {"rope_type": "yarn", "factor": 2.0, "rope_theta": 500.0, "original_max_position_embeddings": 16}
            longer = AutoConfig.from_pretrained(folder / "base", rope_parameters=rope, max_position_embeddings=32)
            model.model.rotary_emb = type(model.model.rotary_emb)(longer)
        ids, labels, positions = map(torch.tensor, batch_of(config, step).values())
        logits = model(ids, position_ids=positions, use_cache=False).logits
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = 3e-3 * rate
        optimizer.step()
        optimizer.zero_grad()
        rows.append({"step": step, "train/loss": loss.item(), "train/grad_norm": norm.item(), "train/lr": 3e-3 * rate})
        shapes.append(tuple(ids.shape))
    assert shapes == [(4, 16)] * 2 + [(8, 16)] * 4 + [(8, 32)] * 4
    assert_close(metrics(config), rows)
    assert metrics(config)[-1]["train/tokens"] == 1664
    torch.testing.assert_close(weights(config), dict(model.named_parameters()), atol=1e-5, rtol=0)
    events = [(row["step"], row["changes"]) for row in RunFolder(config.run.dir).events if row["event"] == "stage"]
    assert [step for step, _ in events] == [3, 5, 7] and events[1][1] == "weights a 1 b 3"


@pytest.mark.slow
def test_killed_on_either_side_of_each_boundary_it_is_bit_equal(folder):
    config = plan_in(folder, "killed")
    for step in range(RAMP, END + 1):  # The job dies before it saves that step.
        with pytest.raises(Exited):
            on_ranks(1, lambda step=step: Trainer(config, callbacks=[At(step, die)]).train())
    train(config)
    assert_same_run(config, plan_in(folder, "whole"))
    assert [row["step"] for row in RunFolder(config.run.dir).events if row["event"] == "stage"] == [3, 5, 7]


@pytest.mark.slow
def test_it_agrees_when_each_boundary_is_crossed_on_another_layout(folder):
    layouts = [
        *(["train.micro_batch_size=1"], ["train.deepspeed=zero2_offload", "train.micro_batch_size=1"]),
        *(["parallel.fsdp=true"], ["train.deepspeed=zero1"], ["parallel.sequence=2"], [ZERO3], ["parallel.tensor=2"]),
    ]
    stops = (1, RAMP + 1, MIXTURE, MIXTURE + 1, CONTEXT + 1, COOLDOWN + 1, END)
    jobs = [
        plan_in(folder, "moved", *keys, f"run.stop_after_step={at}") for keys, at in zip(layouts, stops, strict=True)
    ]
    train_each(2, jobs)
    assert_follows(jobs[-1], plan_in(folder, "whole"))


@pytest.mark.matrix
@pytest.mark.parametrize(
    "layout", [ZERO3, "train.deepspeed=zero2", "parallel.fsdp=true", "parallel.sequence=2", "log.every=1"]
)
def test_on_two_ranks_a_stop_at_any_step_changes_no_bit(folder, layout, request):
    name, stops = request.node.name[-8:-1].replace("/", ""), range(1, END + 1)
    whole, jobs = (
        plan_in(folder, name, layout),
        [plan_in(folder, f"{name}2", layout, f"run.stop_after_step={at}") for at in stops],
    )
    train_each(2, [whole, *jobs])
    assert_same_run(jobs[-1], whole)
    assert_follows(whole, plan_in(folder, "whole"))


@pytest.mark.matrix
@pytest.mark.timeout(900)
def test_a_compiled_model_takes_each_stage_as_a_plain_one_does(folder):
    assert_close(train(plan_in(folder, "compiled", "model.compile=true")), metrics(plan_in(folder, "whole")))


def test_recorded_graphs_take_each_stage_as_plain_calls_do(folder):
    assert_close(train(plan_in(folder, "graphs", "model.cuda_graphs=true")), metrics(plan_in(folder, "whole")))


def test_exports_state_their_own_context_and_score_as_in_the_loop(folder):
    run, rows = folder / "whole", metrics(plan_in(folder, "whole"))
    exported = pretrain("export", run / "checkpoints/step-00000009", "--out", folder / "nine").strip()
    for path, context in (
        ("exports/chck_640_tokens", 16),
        ("exports/chck_896_tokens", 32),
        ("final", 32),
        (exported, 32),
    ):
        stated = AutoConfig.from_pretrained(run / path)
        assert AutoTokenizer.from_pretrained(run / path).model_max_length == context
        assert (stated.max_position_embeddings, stated.rope_parameters["rope_type"] == "yarn") == (
            context,
            context == 32,
        )
    for path, step in (("exports/chck_640_tokens", 6), ("checkpoints/step-00000009", 9), ("final", 10)):
        assert figures("eval", run / path)["eval/loss"] == pytest.approx(rows[step - 1]["eval/loss"], rel=1e-6)


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma3", "phi3", "gpt_neox", "qwen3_moe"])
def test_after_a_stage_a_family_computes_what_its_export_does(tmp_path, corpus, family):
    save_family(family, tmp_path / "base", max_position_embeddings=16)
    scaling = {"rope_type": "yarn", "factor": 4.0, "mscale_all_dim": 1.0, "mscale": 1.0}
    changes = {"rope_theta": 77} | ({"rope_scaling": scaling} if family == "deepseek_v3" else {})
    stages = json.dumps([{"start": 1, "seq_len": 80, "overrides": changes}])
    keys = [
        f"model.pretrained={tmp_path / 'base'}",
        "tokenizer.train=null",
        "data.seq_len=16",
        f"train.stages={stages}",
    ]
    config = load_config(
        TINY, [f"run.dir={tmp_path / 'run'}", f"data.sources.0.path={corpus}", "train.duration=2", *keys]
    )
    ids, found = torch.randint(90, (1, 80), generator=torch.Generator().manual_seed(0)), []
    train(config, callbacks=[At(2, lambda run: found.append(run.model.eval()(ids).logits.detach()))])
    exported = AutoModelForCausalLM.from_pretrained(config.run.dir / "final")
    assert exported.config.get_text_config().max_position_embeddings == 80
    assert "77" in str(exported.config.get_text_config().rope_parameters)
    torch.testing.assert_close(found[0], exported(ids).logits)


def test_a_ramp_keeps_the_order_and_a_new_context_has_contiguous_rows_in_another(tiny):
    plain, ramp = (
        tiny("plain"),
        tiny("ramp", "train.stages=[{start: 1, global_batch_size: 2}, {start: 3, global_batch_size: 8}]"),
    )
    rows = [
        [row for step in steps for row in batch_of(config, step)["labels"]]
        for config, steps in ((plain, (1, 2, 3)), (ramp, (1, 2, 3, 4)))
    ]
    assert rows[0] == rows[1]

    config = tiny("longer", "data.validation=null", "train.stages=[{start: 1, seq_len: 48}, {start: 2, seq_len: 24}]")
    train(config)
    tokenizer = AutoTokenizer.from_pretrained(config.run.dir / "model")
    text = "".join(json.loads(line)["text"] + "$" for line in open(config.data.sources[0].path))  # noqa: SIM115
    for row in batch_of(config, 2)["labels"]:
        assert len(row) == 48 and tokenizer.decode(row).replace(tokenizer.eos_token, "$") in text
    assert batch_of(config, 2) != batch_of(config, 1, "run.dir=none", "data.seq_len=48", "train.stages=null")
    assert batch_of(config, 3) == batch_of(config, 2, "run.dir=none", "train.stages=null"), "the first order reads on"


def test_the_log_and_the_plan_say_how_much_is_seen_twice(tiny):
    config = tiny(
        "run",
        "train.duration=70",
        "eval.every=null",
        "checkpoint.every=null",
        "train.stages=[{start: 50, seq_len: 48}]",
    )
    train(config)
    loader = loader_of(config)
    seen = [
        {
            (index * seq_len) // 24 + part
            for step in steps
            for index in rows_of(loader, step)
            for part in range(seq_len // 24)
        }
        for seq_len, steps in ((24, range(1, 51)), (48, range(51, 71)))
    ]
    counted = len(seen[0] & seen[1]) / len(loader.stream_at(1).corpus.training["text"])
    plan = figures("plan", config.run.dir / "config.yaml")
    share = plan["sources"]["text"]["seen_twice"]
    assert share == pytest.approx(counted, abs=0.03) and share > 0.1
    assert f"about {share:.1%} of it is seen twice" in log_of(config)
    assert [(stage["steps"], stage["seq_len"]) for stage in plan["stages"]] == [(50, 24), (20, 48)]
    assert plan["tokens"] == pytest.approx(metrics(config)[-1]["train/tokens"], abs=72)
    assert "seen twice" in pretrain("plan", config.run.dir / "config.yaml")


def loader_of(config):
    tokenizer = AutoTokenizer.from_pretrained(config.run.dir / ("model" if config.tokenizer.train else "../base"))
    return CorpusLoader(config, open_corpora(config, config.data, tokenizer, True), {})


def rows_of(loader, step):
    return [sample.address.row for sample in loader.samples(step)]


def test_step_100_million_is_found_without_the_steps_before_it(folder):
    loader = loader_of(plan_in(folder, "whole", "train.duration=200M"))
    assert loader.schedule.samples(10**8) == range(8 * (10**8 - 7), 8 * (10**8 - 6))
    assert loader.read(10**8).input_ids.shape == (8, 32)


def test_a_start_in_percent_and_a_duration_in_tokens_are_both_true(tiny):
    config = tiny("run", "train.duration=4320 tokens", "train.stages=[{start: 50%, global_batch_size: 12}]")
    train(
        tiny(
            "run",
            "train.duration=4320 tokens",
            "train.stages=[{start: 50%, global_batch_size: 12}]",
            "run.stop_after_step=3",
        )
    )
    tokens = [row["train/tokens"] for row in train(config)]
    assert len(tokens) == 20 and 0 <= 1440 - tokens[9] <= 4320 - tokens[-1] < 24, "a source's last row is padded"


@pytest.mark.parametrize("way", ["live", "finished", "branch"])
def test_a_stage_that_is_added_later_gives_the_run_that_had_it_from_the_start(tiny, way):
    common = ["schedule.name=constant", "eval.every=4"]
    stage = "train.stages=[{start: 4, global_batch_size: 4, seq_len: 40, overrides: {rope_theta: 99}}]"
    train(whole := tiny("whole", *common, stage))
    train(first := tiny("run", *common, "train.duration=4" if way == "finished" else "run.stop_after_step=4"))
    rows = train(
        later := tiny(*(["branch", f"run.init_from={first.run.dir}"] if way == "branch" else ["run"]), *common, stage)
    )
    assert_close(rows[-4:], metrics(whole)[4:], 0)
    torch.testing.assert_close(weights(later), weights(whole), rtol=0, atol=0)


def test_your_own_module_is_built_for_the_longest_context_also_to_evaluate_an_earlier_stage(tiny):
    rows = train(config := tiny("run", "model.factory=lab_code:Positions", "train.stages=[{start: 4, seq_len: 48}]"))
    for step in (4, 8):
        found = figures("eval", config.run.dir / f"checkpoints/step-{step:08d}")
        assert found["eval/loss"] == pytest.approx(rows[step - 1]["eval/loss"])


def test_a_factorys_transformers_model_grows_in_a_stage_that_is_added_later(tiny):
    train(tiny("run", "model.factory=lab_code:small_llama", "train.duration=4"))
    rows = train(config := tiny("run", "model.factory=lab_code:small_llama", "train.stages=[{start: 4, seq_len: 48}]"))
    assert AutoConfig.from_pretrained(config.run.dir / "final").max_position_embeddings == 48
    assert figures("eval", config.run.dir)["eval/loss"] == pytest.approx(rows[-1]["eval/loss"])


def test_each_stage_keeps_its_own_micro_batch_at_a_resume(tiny):
    stages = "train.stages=[{start: 1, global_batch_size: 4}, {start: 5, micro_batch_size: 1}]"
    train(tiny("run", stages, "run.stop_after_step=3"))
    train(config := tiny("run", stages))
    assert log_of(config).count("Steps 2 to 5: 4 x 24 tokens, micro-batch 4") == 2
    assert log_of(config).count("Steps 6 to 8: 4 x 24 tokens, micro-batch 1") == 2


def test_a_stage_that_is_over_need_not_suit_the_ranks(tiny):
    keys = ["train.global_batch_size=3", "train.stages=[{start: 2, global_batch_size: 4}]"]
    with pytest.raises(UserError, match="global_batch_size is 3, which 2 ranks"):
        train(tiny("run", *keys), 2)
    train(tiny("run", *keys, "run.stop_after_step=2"))
    assert_close(train(tiny("run", *keys), 2), train(tiny("alone", *keys)))


def test_a_rollback_returns_to_the_earlier_stage(tiny):
    keys = ["train.stages=[{start: 5, seq_len: 30, overrides: {rope_theta: 9}}]", "checkpoint.every=2"]
    spike = spike_after(7)
    rows = train(
        tiny("run", *keys, "train.duration=9", "stability.rollback={window: 4, skip_before: 2, sigma: 1k}"),
        callbacks=[spike],
    )
    assert_close(rows, train(tiny("skipped", *keys, "train.duration=9", "train.skip_steps=[[6, 8]]")), 0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["data.stages=[{start: 4, weights: {text: 1}}, {start: 25%, weights: {text: 2}}]"], r"data\.stages\.1 starts"),
        (["train.stages=[{start: 2}]"], "changes nothing"),
        (["train.stages=[{start: 4, seq_len: 8}, {start: 2, seq_len: 9}]"], r"train\.stages\.1 starts at step 2"),
        (["train.stages=[{start: 2, overrides: {hidden_size: 8}}]"], "hidden_size cannot change during a run"),
        (["train.stages=[{start: 2, overrides: {rope_scaling: {factor: 2}}}]"], r"stages\.0: .* without a rope_type"),
        (["train.stages=[{start: 2, seq_len: 1M}]"], "at seq_len 1,000,000"),
        (
            ["train.micro_batch_size=3", "train.stages=[{start: 2, global_batch_size: 4}]"],
            r"In train\.stages\.0, train\.micro",
        ),
        (
            [
                "model.config={model_type: gpt2, n_embd: 8, n_head: 2, n_layer: 1, n_positions: 24}",
                "train.stages=[{start: 2, seq_len: 32}]",
            ],
            "learned positions",
        ),
    ],
)
def test_a_stage_that_cannot_work_is_refused_before_the_first_step(tiny, keys, message):
    with pytest.raises(UserError, match=message):
        train(tiny("run", *keys))
