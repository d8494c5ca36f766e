"""One step on every engine, against a plain torch loop."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from ranks import on_ranks
from runs import ZERO3, At, assert_close, log_of, metrics, train, weights
from transformers import AutoConfig, AutoModelForCausalLM

from framework import Callback, Trainer
from framework.errors import UserError

TARGETS = (1, 3, 17, 60)
ENGINES = {
    "one process": (1, []),
    "one process, accumulating": (1, ["train.micro_batch_size=1"]),
    "ddp": (2, []),
    "ddp, accumulating": (2, ["train.micro_batch_size=1"]),
    **{name: (2, [f"train.deepspeed={name}", "train.micro_batch_size=1"]) for name in ("zero1", "zero2", "zero3")},
    **{f"zero{n}_offload": (2, [f"train.deepspeed=zero{n}_offload", "train.micro_batch_size=1"]) for n in (1, 2, 3)},
    "zero3, nothing kept": (2, [ZERO3, "model.gradient_checkpointing=true"]),
    "zero2 on one rank": (1, ["train.deepspeed=zero2"]),
}
WHOLE_BATCH = ["train.global_batch_size=4", "train.duration=6", "data.seq_len=64", "optimizer.max_grad_norm=0.85"]


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 18, "head_dim": 6, "intermediate_size": 37, "num_attention_heads": 3, "vocab_size": 41}
    config = AutoConfig.for_model(
        "llama", num_hidden_layers=2, tie_word_embeddings=True, initializer_range=0.1, **sizes
    )
    return AutoModelForCausalLM.from_config(config)


def uneven_rows(targets=TARGETS):
    ids = torch.randint(41, (len(targets), 61), generator=torch.Generator().manual_seed(1))
    labels = torch.stack(
        [row.masked_fill(torch.arange(61) < 61 - n, -100) for row, n in zip(ids, targets, strict=True)]
    )
    return [{"input_ids": row, "labels": row_labels} for row, row_labels in zip(ids, labels, strict=True)]


def cosine(step, total=6, warmup=2, peak=3e-3):
    if step <= warmup:
        return peak * step / warmup
    return peak * (0.1 + 0.9 * (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2)


def plain_loop(model, items, z_loss=0.0):
    """Every step trains on all of `items`, so their order does not matter."""
    matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == decays] for decays in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
    optimizer, rows = torch.optim.AdamW(groups, betas=(0.9, 0.95)), []
    ids, labels = (torch.stack([item[key] for item in items]) for key in ("input_ids", "labels"))
    for step in range(1, 7):
        logits, wanted = model(ids).logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        loss = F.cross_entropy(logits, wanted) + z_loss * logits[wanted != -100].logsumexp(-1).square().mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.85)
        for group in optimizer.param_groups:
            group["lr"] = cosine(step)
        optimizer.step()
        optimizer.zero_grad()
        rows.append({"step": step, "train/loss": loss.item(), "train/grad_norm": norm.item(), "train/lr": cosine(step)})
    return rows


@pytest.fixture
def whole_batch(tiny):
    return lambda *overrides, name="run": tiny(name, "tokenizer.train=null", *WHOLE_BATCH, *overrides)


@pytest.mark.parametrize("engine", ENGINES)
def test_every_engine_matches_a_plain_loop_with_uneven_masks(whole_batch, engine):
    ranks, overrides = ENGINES[engine]
    reference = llama()
    expected = plain_loop(reference, uneven_rows())
    norms = [row["train/grad_norm"] for row in expected]
    assert min(norms) < 0.85 < max(norms), "some steps must clip, and some must not"
    config = whole_batch(*overrides)
    assert_close(train(config, ranks, model=llama(), train_data=uneven_rows()), expected)
    torch.testing.assert_close(weights(config), dict(reference.named_parameters()), atol=2e-5, rtol=0)


@pytest.mark.parametrize("engine", ["ddp, accumulating", "zero1", "zero2", "zero3", "zero2_offload"])
def test_bf16_stays_close_to_fp32(whole_batch, engine):
    ranks, overrides = ENGINES[engine]
    rows = train(whole_batch("train.precision=bf16", *overrides), ranks, model=llama(), train_data=uneven_rows())
    assert_close(rows, plain_loop(llama(), uneven_rows()), tolerance=2e-2)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_bf16_gradients_accumulate_in_fp32(whole_batch, stage):
    """64 equal gradients summed in bf16 would lose about a percent."""
    norms = []
    for copies in (2, 128):
        overrides = [f"train.global_batch_size={copies}", "train.micro_batch_size=1", "train.duration=1"]
        config = whole_batch(*overrides, "train.precision=bf16", f"train.deepspeed=zero{stage}", name=f"{copies}")
        row = {"input_ids": uneven_rows()[0]["input_ids"][:9]}
        norms.append(train(config, 2, model=llama(), train_data=[row] * copies)[0]["train/grad_norm"])
    assert norms[1] == pytest.approx(norms[0], rel=1e-5)


@pytest.mark.parametrize("engine", ["one process", "zero1", "zero2", "zero3"])
def test_fp16_scales_its_loss_and_skips_the_steps_that_overflow(whole_batch, engine):
    ranks, overrides = ENGINES[engine]
    config = whole_batch("train.precision=fp16", "train.duration=12", "schedule.name=constant", *overrides)
    items = uneven_rows((1, 0, 1, 0))  # Few targets make large gradients.

    def work():
        import deepspeed

        deepspeed.get_accelerator().is_fp16_supported = lambda: True  # DeepSpeed asks for hardware that few CPUs have.
        Trainer(config, model=llama(), train_data=items).train()

    on_ranks(ranks, work)
    rows, expected = metrics(config), plain_loop(llama(), items)[0]
    skipped = [row for row in rows if row["train/grad_norm"] is None]
    assert 0 < len(skipped) < 8
    first = rows[len(skipped)]
    assert [row["train/loss_scale"] for row in [*skipped, first]] == [2.0 ** (16 - n) for n in range(len(skipped) + 1)]
    assert first["train/loss"] == pytest.approx(expected["train/loss"], rel=2e-3)
    assert first["train/grad_norm"] == pytest.approx(expected["train/grad_norm"], rel=1e-2)
    assert rows[-1]["train/loss"] < first["train/loss"] - 0.1


@pytest.mark.parametrize("engine", ["ddp", "zero2", "zero3, nothing kept"])
def test_a_rank_without_targets_leaves_the_mean_right(whole_batch, engine):
    ranks, overrides = ENGINES[engine]
    items = uneven_rows((0, 0, 0, 9))
    assert_close(train(whole_batch(*overrides), ranks, model=llama(), train_data=items), plain_loop(llama(), items))


def test_a_step_without_any_target_is_skipped_and_reports_no_loss(whole_batch):
    config, model = whole_batch("train.duration=2"), llama()
    rows = train(config, model=model, train_data=uneven_rows((0, 0, 0, 0)))
    assert [("train/loss" in row, row["train/skipped_steps"]) for row in rows] == [(False, 1), (False, 2)]
    torch.testing.assert_close(model.state_dict(), llama().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("chunked", ["true", "false"])
def test_z_loss_follows_its_formula(whole_batch, chunked):
    config = whole_batch("train.z_loss=0.01", f"model.chunked_loss={chunked}")
    assert_close(
        train(config, model=llama(), train_data=uneven_rows()), plain_loop(llama(), uneven_rows(), z_loss=0.01)
    )


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["one process", "zero2"])
def test_deepspeeds_fused_adam_matches_and_resumes(whole_batch, engine):
    ranks, overrides = ENGINES[engine]
    for stop in (3, "null"):
        config = whole_batch("optimizer.implementation=fused_adam", f"run.stop_after_step={stop}", *overrides)
        on_ranks(
            ranks, lambda config=config: Trainer(config, model=llama(), train_data=uneven_rows()).train(), timeout=280
        )
    assert "DeepSpeed's FusedAdam" in log_of(config)
    assert_close(metrics(config), plain_loop(llama(), uneven_rows()))


class AppliedRate(Callback):
    """With a constant gradient Adam moves a weight by exactly the rate, so that shows which rate was applied."""

    def on_start(self, run):
        run.model.model.norm.weight.register_hook(torch.ones_like)
        self.before = run.model.model.norm.weight[0].item()

    def on_step(self, run):
        self.before, before = run.model.model.norm.weight[0].item(), self.before
        run.log({"moved": before - self.before})


@pytest.mark.parametrize(
    ("ranks", "micro_batch", "engine"), [(1, 6, "null"), (1, 2, "null"), (2, 3, "null"), (2, 1, "zero2")]
)
def test_the_applied_rate_is_the_schedules_also_after_a_resume(tiny, ranks, micro_batch, engine):
    overrides = [f"train.micro_batch_size={micro_batch}", f"train.deepspeed={engine}", "optimizer.max_grad_norm=null"]
    for stop in (3, "null"):
        rows = train(tiny("run", *overrides, f"run.stop_after_step={stop}"), ranks, callbacks=[AppliedRate()])
    assert [row["moved"] for row in rows] == pytest.approx([cosine(step, total=8) for step in range(1, 9)], abs=2e-7)


FAMILIES = {
    "gpt2": "{model_type: gpt2, n_embd: 12, n_layer: 1, n_head: 2}",
    "llama": "{model_type: llama, hidden_size: 12, intermediate_size: 8, num_hidden_layers: 1, num_attention_heads: 2}",
    "mamba": "{model_type: mamba, hidden_size: 12, num_hidden_layers: 1, state_size: 4}",
}


@pytest.mark.parametrize("decay_embeddings", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_decay_spares_biases_norms_and_state_space_parameters(tiny, family, decay_embeddings):
    before = {}

    class ZeroGradients(Callback):
        def on_start(self, run):
            for name, parameter in run.model.named_parameters():
                parameter.data.add_(1)
                parameter.register_hook(torch.zeros_like)
                before[name] = parameter.detach().clone()

    overrides = ["optimizer.weight_decay=0.5", "optimizer.lr=0.2", "schedule.warmup=1", "train.duration=1"]
    config = tiny(
        "run", f"model.config={FAMILIES[family]}", f"optimizer.decay_embeddings={decay_embeddings}", *overrides
    )
    train(config, callbacks=[ZeroGradients()])
    for name, after in weights(config).items():
        spared = name.endswith(("bias", "A_log", ".D")) or "norm" in name or "ln_" in name
        spared |= not decay_embeddings and any(word in name for word in ("wte", "wpe", "embed"))
        torch.testing.assert_close(after, before[name] * (1 if spared else 0.9), msg=name)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gradient_accumulation_steps": 1}, "gradient_accumulation_steps to 1, but .* makes it 3"),
        ({"gradient_clipping": 1.0}, r"gradient_clipping to 1\.0, but optimizer.max_grad_norm is 0\.5"),
        ({"train_batch_size": 8}, "train_batch_size to 8, but train.global_batch_size is 6"),
        ({"bf16": {"enabled": True}}, "bf16.enabled to True, but train.precision fp32"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0.1}}}, "lr to 0.1, but optimizer.lr is 0.003"),
        ({"optimizer": {"type": "Lamb"}}, "Lamb, but optimizer.name is adamw"),
        ({"scheduler": {"type": "WarmupLR"}}, "sets scheduler, but"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "offload_param can only"),
    ],
)
def test_a_json_that_contradicts_the_config_is_refused_with_both_values(tiny, tmp_path, settings, message):
    (tmp_path / "own.json").write_text(json.dumps({"zero_optimization": {"stage": 2}} | settings))
    overrides = ["train.micro_batch_size=2", "optimizer.max_grad_norm=0.5", "train.precision=fp32"]
    with pytest.raises(UserError, match=message):
        Trainer(tiny("run", f"train.deepspeed={tmp_path / 'own.json'}", *overrides)).train()


def test_a_json_written_for_the_hugging_face_trainer_works(whole_batch, tmp_path):
    auto = dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")
    settings = {
        "optimizer": {"type": "AdamW", "params": auto},
        "fp16": {"enabled": "auto", "loss_scale": 0},
        "zero_optimization": {
            "stage": 3,
            "reduce_bucket_size": "auto",
            "stage3_gather_16bit_weights_on_model_save": "auto",
        },
        "gradient_accumulation_steps": 2,
        "gradient_clipping": "auto",
    }
    (tmp_path / "own.json").write_text(json.dumps(settings))
    config = whole_batch(f"train.deepspeed={tmp_path / 'own.json'}")
    assert_close(train(config, 2, model=llama(), train_data=uneven_rows()), plain_loop(llama(), uneven_rows()))
    assert "ZeRO-3, fp32, micro-batch 1, accumulation 2" in log_of(config)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_users_own_accelerator_is_used(whole_batch, stage):
    config = whole_batch()

    def work():
        from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs

        import deepspeed  # isort: skip

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        model = llama()
        zero = {
            "deepspeed_plugin": DeepSpeedPlugin(zero_stage=stage),
            "kwargs_handlers": [InitProcessGroupKwargs("gloo")],
        }
        accelerator = Accelerator(**zero) if stage else Accelerator(cpu=True)
        Trainer(config, model=model, train_data=uneven_rows(), accelerator=accelerator).train()
        return len(accelerator._models)

    assert on_ranks(2, work) == [1, 1]
    assert_close(metrics(config), plain_loop(llama(), uneven_rows()))
    assert (f"ZeRO-{stage}" if stage else "DDP") in log_of(config)


def test_nothing_is_read_back_from_the_device_within_a_micro_batch(tiny):
    """On a GPU each such read would stall the host."""
    counts = []
    for micro_batch in (6, 1):
        profiler = torch.profiler.profile()
        callbacks = [At(1, lambda _, p=profiler: p.start()), At(2, lambda _, p=profiler: p.stop())]
        train(tiny(f"{micro_batch}", f"train.micro_batch_size={micro_batch}", "train.duration=3"), callbacks=callbacks)
        counts.append(sum(event.name in ("aten::item", "aten::nonzero", "aten::equal") for event in profiler.events()))
    assert counts[0] == counts[1] > 0
