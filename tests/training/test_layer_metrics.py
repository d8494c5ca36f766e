"""What is logged of layers, experts and sources, against values computed by hand in one process."""

import pytest
import torch
import torch.nn.functional as F
from commands import figures
from layouts import AXES, config_of, save_family, train_each
from ranks import on_ranks
from runs import DROPOUT, ZERO3, At, metrics, saved_tensors, train
from step_reference import ENGINES, WHOLE_BATCH, cosine, llama, uneven_rows
from transformers import AutoModelForCausalLM

from framework import Trainer

SAMPLE = ("one process", "ddp, accumulating", "zero3, nothing kept")


def padded_rows():
    return [
        {key: values[: 61 - 7 * index] for key, values in row.items()}
        for index, row in enumerate(uneven_rows((9, 20, 30, 60)))
    ]


def by_hand():
    """Each row goes through the model alone, so there is no padding."""
    model, items, rows = llama(), padded_rows(), []
    layers = {"model.embed_tokens": model.model.embed_tokens, "model.norm": model.model.norm}
    layers |= (blocks := {f"model.layers.{index}": block for index, block in enumerate(model.model.layers)})
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in model.parameters()]
    optimizer, outputs = torch.optim.AdamW(groups, betas=(0.9, 0.95)), {}
    for name, block in blocks.items():
        block.register_forward_hook(lambda _, __, out, name=name: outputs.setdefault(name, []).append(out.detach()[0]))

    def flat(layer, of):
        return torch.cat([of(p).detach().flatten().clone() for p in layer.parameters()])

    for step in range(1, 7):
        outputs.clear()
        logits = torch.cat([model(item["input_ids"][None, :-1]).logits[0] for item in items])
        F.cross_entropy(logits, torch.cat([item["labels"][1:] for item in items])).backward()
        row = {f"{name}/grad_norm": flat(layer, lambda p: p.grad).norm() for name, layer in layers.items()}
        before = {name: flat(layer, lambda p: p) for name, layer in layers.items()}
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.85)
        for group in optimizer.param_groups:
            group["lr"] = cosine(step)
        optimizer.step()
        optimizer.zero_grad()
        for name, layer in layers.items():
            after = flat(layer, lambda p: p)
            row |= {f"{name}/weight_norm": after.norm(), f"{name}/update_norm": (after - before[name]).norm()}
        for name, values in ((name, torch.cat(each)) for name, each in outputs.items()):
            row |= {
                f"{name}/activation_rms": values.square().mean().sqrt(),
                f"{name}/activation_max": values.abs().max(),
            }
        rows.append({f"layers/{key}": value.item() for key, value in row.items()})
    return rows


def layers_in(row):
    return {key: value for key, value in row.items() if key.startswith("layers/")}


@pytest.mark.parametrize(
    "engine", [pytest.param(name, marks=() if name in SAMPLE else pytest.mark.matrix) for name in ENGINES]
)
def test_layer_metrics_equal_those_by_hand_and_change_no_weight(tiny, engine):
    ranks, layout = ENGINES[engine]
    keys = ["tokenizer.train=null", *WHOLE_BATCH, *layout, "log.every=100", "eval.every=null"]
    on, off = tiny("on", *keys, "log.layers=2"), tiny("off", *keys)
    on_ranks(ranks, lambda: [Trainer(each, model=llama(), train_data=padded_rows()).train() for each in (on, off)])
    assert [row["step"] for row in metrics(on)] == [2, 4, 6] and not layers_in(metrics(off)[-1])
    for row, expected in zip(metrics(on), by_hand()[1::2], strict=True):
        assert layers_in(row) == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(saved_tensors(on.run.dir), saved_tensors(off.run.dir), rtol=0, atol=0)


@pytest.mark.parametrize(
    "keys", [[DROPOUT, "optimizer.name=muon"], ["model.cuda_graphs=true"], ["train.precision=fp16"]]
)
def test_they_add_up_to_the_whole_and_change_no_weight_under_other_settings(tiny, keys):
    on, off = tiny("on", *keys, "log.layers=3"), tiny("off", *keys)
    row = train(on)[5]
    train(off)
    torch.testing.assert_close(saved_tensors(on.run.dir), saved_tensors(off.run.dir), rtol=0, atol=0)
    norms = torch.tensor([value for key, value in layers_in(row).items() if key.endswith("/grad_norm")])
    assert len(norms) == 4 and norms.norm().item() == pytest.approx(row["train/grad_norm"])


@pytest.mark.slow
def test_the_experts_load_and_the_loss_of_each_source_are_right_on_every_axis(tmp_path):
    base = save_family("mixtral", tmp_path / "base")
    keys = ["log.layers=1", "train.duration=1", "data.isolate_documents=false"]
    layouts = {"zero3": [ZERO3], "full logits": ["model.chunked_loss=false"]} | {
        name: own for name, (_, own) in AXES.items()
    }
    configs = [config_of(tmp_path, name, *keys, *layout) for name, layout in layouts.items()]
    train_each(2, configs)

    path = configs[0].run.dir / "config.yaml"
    ids, labels, _ = map(torch.tensor, figures("inspect", path, "--step=1").values())
    model = AutoModelForCausalLM.from_pretrained(base)
    outputs = model(ids, output_router_logits=True)
    losses = F.cross_entropy(outputs.logits.transpose(1, 2), labels, reduction="none")
    is_pair = labels[:, 0] == -100
    expected = {
        f"train/{name}/loss": losses[rows].sum() / (labels[rows] != -100).sum()
        for name, rows in (("text", ~is_pair), ("pairs", is_pair))
    }
    is_text = torch.tensor(
        [[any(label != -100 for label in row[at:]) for at in range(len(row))] for row in labels.tolist()]
    )
    for index, logits in enumerate(outputs.router_logits):
        chosen = logits[is_text.flatten()].topk(model.config.num_experts_per_tok).indices
        load = chosen.flatten().bincount(minlength=logits.shape[1]) / chosen.numel()
        found = {"load_min": load.min(), "load_max": load.max(), "imbalance": load.max() / load.mean()}
        expected |= {f"layers/model.layers.{index}/expert_{key}": value for key, value in found.items()}
    expected = {key: value.item() for key, value in expected.items()}
    assert expected["layers/model.layers.0/expert_imbalance"] > 1
    for config in configs:
        (row,) = metrics(config)
        assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-5), config.run.dir.name
        assert layers_in(row) == pytest.approx(layers_in(metrics(configs[0])[0]), rel=1e-3) and row["train/router_loss"]


def test_a_row_has_each_sources_mean_and_its_worst_step(tmp_path):
    save_family("llama", tmp_path / "base")
    steps = train(config_of(tmp_path, "each", "data.sources.1.weight=0.02"))
    Trainer(config_of(tmp_path, "all", "data.sources.1.weight=0.02", "log.every=3", "run.stop_after_step=2")).train()
    (row,) = train(config_of(tmp_path, "all", "data.sources.1.weight=0.02", "log.every=3"))
    assert [row["train/pairs/loss"]] == pytest.approx(
        [each["train/pairs/loss"] for each in steps if "train/pairs/loss" in each]
    )
    assert (row["train/max_loss"], row["train/max_loss_step"]) == max(
        (each["train/loss"], each["step"]) for each in steps
    )


@pytest.mark.parametrize(("interval", "passes"), [("null", 5), (3, 7)])
def test_only_a_step_that_logs_layers_has_another_forward_pass(tiny, interval, passes):
    calls = []
    count = At(1, lambda run: run.model.model.norm.register_forward_hook(lambda *_: calls.append(1)))
    train(tiny("run", "train.duration=6", "data.validation=null", f"log.layers={interval}"), callbacks=[count])
    assert len(calls) == passes
