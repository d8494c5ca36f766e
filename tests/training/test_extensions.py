"""What a config can add to a run: groups, frozen weights, a loss, an optimizer and callbacks with a state."""

import shutil

import lab_code
import pytest
import torch
import torch.nn.functional as F
from commands import pretrain
from examples_reference import assert_is_the_average
from layouts import assert_follows, train_each
from ranks import on_ranks
from runs import ROOT, ZERO3, assert_same_run, log_of, metrics, saved_tensors, spike_after, train, weights
from step_reference import ENGINES, WHOLE_BATCH, cosine, llama, uneven_rows

from framework import Callback, Trainer, UserError

LAB = lab_code.__file__
GROUPS = "optimizer.groups=[{match: 'lm_head.*', lr_ratio: 3, weight_decay: 0},"
GROUPS += " {match: '*.0.*', lr_ratio: 0.5, weight_decay: 2}]"
FROZEN = "model.freeze=['model.layers.1.mlp.*', '*.0.input_layernorm.*']"
OPTIMIZERS = {
    "adamw": ([], lambda groups: torch.optim.AdamW(groups, betas=(0.9, 0.95))),
    "own": (
        [f"optimizer.factory={LAB}:Averaging", "optimizer.factory_args.decay=0.8"],
        lambda groups: lab_code.Averaging(groups, 1, 0.8),
    ),
    "nadam": (["optimizer.factory=torch.optim:NAdam"], lambda groups: torch.optim.NAdam(groups, betas=(0.9, 0.95))),
    "adafactor": (["optimizer.factory=torch.optim:Adafactor"], torch.optim.Adafactor),
}
SAMPLE = ("one process, accumulating", "zero3, nothing kept", "fsdp")


def weighted_rows():
    return [row | {"weight": 0.5 + index, "note": "text"} for index, row in enumerate(uneven_rows())]


def plain_loop(make_optimizer, own_loss):
    model, items, rows, groups = llama(), weighted_rows(), [], []
    for name, p in model.named_parameters():
        p.requires_grad = not (name.startswith("model.layers.1.mlp") or ".0.input_layernorm" in name)
        ratio, decay = (3, 0) if "embed" in name else (0.5, 2) if ".0." in name else (1, 0.1 * (p.ndim > 1))
        groups += [{"params": [p], "ratio": ratio, "weight_decay": decay}] if p.requires_grad else []
    optimizer = make_optimizer(groups)
    ids, labels = (torch.stack([item[key] for item in items]) for key in ("input_ids", "labels"))
    batch = {"labels": labels[:, 1:], "weight": torch.tensor([item["weight"] for item in items])}
    for step in range(1, 7):
        outputs, targets = model(ids[:, :-1]), (batch["labels"] != -100).sum()
        terms = {name: term / targets for name, term in lab_code.weighted_loss(outputs, batch, 0.1).items()}
        loss = sum(terms.values()) if own_loss else F.cross_entropy(outputs.logits.transpose(1, 2), batch["labels"])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.85)
        for group in optimizer.param_groups:
            group["lr"] = cosine(step) * group["ratio"]
        optimizer.step()
        optimizer.zero_grad()
        rows.append({"step": step, "train/loss": loss.item(), "train/grad_norm": norm.item()})
        rows[-1] |= {f"train/loss/{name}": term.item() for name, term in terms.items() if own_loss}
    return rows, dict(model.named_parameters())


@pytest.mark.parametrize(
    "engine", [pytest.param(name, marks=() if name in SAMPLE else pytest.mark.matrix) for name in ENGINES]
)
def test_groups_freezing_a_loss_and_an_optimizer_match_a_plain_loop(tiny, engine):
    ranks, layout = ENGINES[engine]
    is_partitioned = any("deepspeed" in key or ("parallel" in key and "sequence" not in key) for key in layout)
    own_loss = "sequence" not in engine and engine != "pipeline"
    keys = ["tokenizer.train=null", *WHOLE_BATCH, *layout, GROUPS, FROZEN]
    keys += [f"train.loss={LAB}:weighted_loss", "train.loss_args.penalty=0.1"] if own_loss else []
    names = ["adamw", "own", "nadam"][: 3 if ranks == 1 else 2] + ([] if is_partitioned else ["adafactor"])
    configs = {name: tiny(name, *keys, *OPTIMIZERS[name][0]) for name in names}
    on_ranks(
        ranks, lambda: [Trainer(each, model=llama(), train_data=weighted_rows()).train() for each in configs.values()]
    )
    for name, config in configs.items():
        expected, trained = plain_loop(OPTIMIZERS[name][1], own_loss)
        for row, wanted in zip(metrics(config), expected, strict=True):
            assert {key: row[key] for key in wanted} == pytest.approx(wanted, abs=1e-5, rel=1e-6), name
        torch.testing.assert_close(weights(config), trained, atol=2e-5, rtol=0)
    assert "the column 'note' is not used" in log_of(config)


@pytest.mark.matrix
def test_a_frozen_embedding_and_a_frozen_first_block_stay_as_they_are_on_every_engine(tiny):
    keys = [
        "model.freeze=['model.embed_tokens.*', 'model.layers.0.*']",
        "log.layers=4",
        "stability.rollback={}",
        "checkpoint.keep=null",
    ]
    layouts = [
        [],
        ["train.deepspeed=zero2"],
        [ZERO3],
        [ZERO3, "model.gradient_checkpointing=true"],
        ["parallel.fsdp=true"],
    ]
    train(alone := tiny("alone", *keys))
    train_each(2, configs := [tiny(f"run{index}", *keys, *layout) for index, layout in enumerate(layouts)])
    for config in configs:
        assert_follows(config, alone)
    first, last = saved_tensors(alone.run.dir / "checkpoints/step-00000000"), saved_tensors(alone.run.dir)
    unchanged = {key for key in first if key.startswith("weight/") and first[key].equal(last[key])}
    assert unchanged == {key for key in first if "embed_tokens" in key or ".0." in key}


@pytest.mark.slow
def test_an_elementwise_optimizer_resumes_on_any_layout(tiny):
    keys = [*OPTIMIZERS["own"][0], GROUPS, "stability.rollback={}"]
    layouts = [
        [],
        ["train.deepspeed=zero1"],
        [ZERO3],
        ["parallel.fsdp=true"],
        ["train.deepspeed=zero2_offload"],
        ["parallel.replicate=2"],
    ]
    jobs = [tiny("moved", *keys, *layout, f"run.stop_after_step={step}") for step, layout in enumerate(layouts, 1)]
    train_each(
        2,
        [
            *jobs,
            tiny("whole", *keys, ZERO3),
            tiny("stopped", *keys, ZERO3, "run.stop_after_step=3"),
            tiny("stopped", *keys, ZERO3),
        ],
    )
    assert_same_run(tiny("stopped"), tiny("whole"))
    train(moved := tiny("moved", *keys))
    train(alone := tiny("alone", *keys))
    assert_follows(moved, alone)


@pytest.mark.parametrize("name", ["Adafactor", "Adagrad", "NAdam"])
def test_torchs_optimizers_resume_bit_for_bit(tiny, name):
    keys = [f"optimizer.factory=torch.optim:{name}"]
    train(whole := tiny("whole", *keys))
    train(tiny("run", *keys, "run.stop_after_step=3"))
    train(config := tiny("run", *keys))
    assert_same_run(config, whole)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["optimizer.factory=torch.optim:Adafactor", "train.deepspeed=zero1"], "so ZeRO would change it"),
        ([f"optimizer.factory={LAB}:Lars", "parallel.fsdp=true"], "so FSDP2 would change it"),
        ([f"optimizer.factory={LAB}:sparing_stacks", "train.deepspeed=zero2"], "so ZeRO would change it"),
        ([f"optimizer.factory={LAB}:Projecting"], "optimizer.factory: its state_dict holds a object"),
        (["optimizer.factory=torch.optim:Muon"], "refuses tensors of the kinds that the model has"),
        ([f"optimizer.factory={LAB}:Forgetful"], "other steps after a resume"),
        (["optimizer.factory=torch.optim:SGD", "optimizer.betas=[0.5, 0.5]"], r"optimizer\.betas does not reach"),
        (["optimizer.groups=[{match: embed_tokens}]"], r"matches no parameter .* such as model\.embed_tokens\.weight"),
        (["optimizer.groups=[{match: '*'}, {match: '*norm*'}]"], r"groups\.1 has no effect"),
        (["model.freeze=[layers.0.*]"], r"model\.freeze\.0: 'layers\.0\.\*' matches no parameter"),
        (["model.freeze=['*']"], "nothing to train"),
        ([f"train.loss={LAB}:mean_loss"], "Return named terms"),
        ([f"train.loss={LAB}:unsummed_loss"], r"'each' has the shape \[6, 24\]"),
        ([f"train.loss={LAB}:mean_loss", "train.loss_args.typo=1"], r"train\.loss_args: .*'typo'"),
        ([f"train.loss={LAB}:mean_loss", "parallel.sequence=2"], "needs whole rows"),
        (["callbacks=[{factory: 'collections:Counter'}]"], "returned Counter, not a framework.Callback"),
        (["callbacks=[{factory: 'none.py:Probe'}]"], r"callbacks\.0\.factory: 'none\.py' does not exist"),
    ],
)
def test_an_extension_that_would_go_wrong_is_refused_by_name(tiny, keys, message):
    with pytest.raises(UserError, match=message):
        Trainer(tiny("run", *keys)).train()


def test_an_optimizer_that_needs_more_state_than_was_saved_says_so(tiny):
    train(tiny("run", "optimizer.factory=torch.optim:Adam", "run.stop_after_step=2"))
    with pytest.raises(UserError, match="misses 'max_exp_avg_sq' in its state"):
        train(tiny("run", "optimizer.factory=torch.optim:Adam", "optimizer.factory_args.amsgrad=true"))


def test_a_column_with_a_value_for_each_token_lines_up_in_rows_of_any_length(tiny):
    rows = [{"input_ids": torch.arange(size), "weights": torch.arange(size) % 2} for size in range(5, 11)]
    masked = [row | {"labels": row["input_ids"].where(row["weights"] == 1, -100)} for row in rows]
    keys = ["tokenizer.train=null", "train.duration=1", "train.micro_batch_size=2"]
    (own,) = train(tiny("own", *keys, f"train.loss={LAB}:token_weighted_loss"), model=llama(), train_data=rows)
    (plain,) = train(tiny("plain", *keys), model=llama(), train_data=masked)
    assert own["train/loss"] * 39 == pytest.approx(plain["train/loss"] * 21)


def test_a_callback_that_is_a_torch_module_keeps_its_own_state_dict_to_itself(tiny):
    class Probe(Callback, torch.nn.Linear):
        pass

    train(config := tiny("run", "train.duration=1"), callbacks=[probe := Probe(2, 2)])
    assert probe.state_dict().keys() == {"weight", "bias"}
    assert not any(key.startswith("state/") for key in saved_tensors(config.run.dir))


TALLIES = f"callbacks=[{{factory: '{LAB}:Tally'}}, {{factory: '{LAB}:Tally', args: {{start: 100}}}}]"


@pytest.mark.slow
def test_a_callbacks_state_returns_as_it_was_saved_to_each_rank(tiny):
    train(whole := tiny("whole", TALLIES), 2)
    assert metrics(whole)[-1]["tally/count"] == 108

    def stopped_and_resumed():
        Trainer(tiny("run", TALLIES, "run.stop_after_step=3")).train()
        Trainer(tiny("run", TALLIES)).train()
        Trainer(tiny("own", "run.stop_after_step=2"), callbacks=[first := lab_code.Tally()]).train()
        Trainer(tiny("own", "run.stop_after_step=2"), callbacks=[second := lab_code.Tally()]).train()
        return first.state, second.state

    for saved, loaded in on_ranks(2, stopped_and_resumed):
        assert saved.pop(7) == loaded.pop(7) == ("seven", None)
        torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
    assert_same_run(tiny("run"), whole)
    with pytest.raises(UserError, match="differed among the 2 ranks of another layout"):
        train(tiny("own"), callbacks=[tally := lab_code.Tally()])
    tally.takes_rank0_state = True
    assert train(tiny("own"), callbacks=[tally])[-1]["tally/count"] == 8


def test_a_rollback_takes_a_callback_back_too(tiny):
    spike = spike_after(6)
    rows = train(tiny("run", TALLIES, "stability.rollback={window: 4, skip_before: 1, sigma: 1k}"), callbacks=[spike])
    assert [row["tally/count"] for row in rows] == list(range(101, 109)) and rows[-1]["train/skipped_steps"] == 2


def test_a_state_that_cannot_be_saved_is_refused_before_the_first_step(tiny):
    tally = lab_code.Tally()
    tally.state["seen"] = {1, 2}
    with pytest.raises(UserError, match="Tally: its state_dict holds a set"):
        train(tiny(), callbacks=[tally])
    assert tally.state["count"] == 0


def test_verify_report_and_status_run_none_of_the_configs_code(tiny, tmp_path):
    code = shutil.copy(LAB, tmp_path / "lab.py")
    code.write_text(
        code.read_text() + "\ndef loss(outputs, batch):\n    return {'all': outputs.logits.square().sum()}\n"
    )
    keys = [
        f"callbacks=[{{factory: '{code}:Tally'}}]",
        f"train.loss={code}:loss",
        f"optimizer.factory={code}:Averaging",
    ]
    train(config := tiny("run", *keys))
    code.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for command in ("verify", "report", "status", "eval", "export"):
        pretrain(command, config.run.dir)
    assert not (tmp_path / "ran").exists()


@pytest.mark.matrix
def test_the_average_example_follows_the_checkpoints_across_layouts(tiny):
    keys = [f"callbacks=[{{factory: '{ROOT}/examples/average.py:Average', args: {{decay: 0.75}}}}]"]
    keys += ["checkpoint={every: 1, keep: null}", "stability.rollback={}", FROZEN]
    layouts = {2: ZERO3, 4: "parallel.fsdp=true", 6: "train.micro_batch_size=1", 8: "train.deepspeed=zero2"}
    train_each(2, [tiny("run", *keys, layout, f"run.stop_after_step={step}") for step, layout in layouts.items()])
    assert_is_the_average(tiny().run.dir, 0.75)
