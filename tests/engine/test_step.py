"""One step on every engine, against a plain torch loop."""

import json

import pytest
import torch
from ranks import on_ranks
from runs import assert_close, log_of, metrics, train, weights
from step_reference import ENGINES, WHOLE_BATCH, llama, plain_loop, uneven_rows

from framework import RunError, Trainer
from framework.system.errors import UserError


@pytest.fixture
def whole_batch(tiny):
    return lambda *overrides, name="run": tiny(name, "tokenizer.train=null", *WHOLE_BATCH, *overrides)


def in_matrix(engine):
    return pytest.param(engine, marks=pytest.mark.matrix)


@pytest.mark.parametrize("engine", [in_matrix(name) if name == "zero1_offload" else name for name in ENGINES])
def test_every_engine_matches_a_plain_loop_with_uneven_masks(whole_batch, engine):
    ranks, overrides = ENGINES[engine]
    reference = llama()
    expected = plain_loop(reference, uneven_rows())
    norms = [row["train/grad_norm"] for row in expected]
    assert min(norms) < 0.85 < max(norms), "some steps must clip, and some must not"
    config = whole_batch(*overrides)
    assert_close(train(config, ranks, model=llama(), train_data=uneven_rows()), expected)
    torch.testing.assert_close(weights(config), dict(reference.named_parameters()), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    "engine", ["ddp, accumulating", "zero1", "zero2", "zero3", in_matrix("zero2_offload"), "fsdp", in_matrix("tensor")]
)
def test_bf16_stays_close_to_fp32(whole_batch, engine):
    ranks, overrides = ENGINES[engine]
    rows = train(whole_batch("train.precision=bf16", *overrides), ranks, model=llama(), train_data=uneven_rows())
    assert_close(rows, plain_loop(llama(), uneven_rows()), tolerance=2e-2)


@pytest.mark.parametrize("engine", ["ddp", "zero1", "zero2", "zero3", "fsdp"])
@pytest.mark.slow
def test_bf16_gradients_accumulate_in_fp32(whole_batch, engine):
    """64 equal gradients summed in bf16 would lose about a percent."""
    norms = []
    for copies in (2, 128):
        overrides = [f"train.global_batch_size={copies}", "train.micro_batch_size=1", "train.duration=1"]
        config = whole_batch(*overrides, "train.precision=bf16", *ENGINES[engine][1], name=f"{copies}")
        row = {"input_ids": uneven_rows()[0]["input_ids"][:9]}
        norms.append(train(config, 2, model=llama(), train_data=[row] * copies)[0]["train/grad_norm"])
    assert norms[1] == pytest.approx(norms[0], rel=1e-5)


@pytest.mark.parametrize("engine", ["one process", in_matrix("zero1"), "zero2", "zero3", "fsdp"])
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


@pytest.mark.parametrize("engine", ["ddp", "zero2", "zero3, nothing kept", "fsdp", in_matrix("tensor")])
def test_a_rank_without_targets_leaves_the_mean_right(whole_batch, engine):
    ranks, overrides = ENGINES[engine]
    items = uneven_rows((0, 0, 0, 9))
    assert_close(train(whole_batch(*overrides), ranks, model=llama(), train_data=items), plain_loop(llama(), items))


def test_a_step_without_any_target_is_skipped_and_reports_no_loss(whole_batch):
    config, model = whole_batch("train.duration=3"), llama()
    with pytest.raises(RunError, match="No step has changed the weights"):
        train(config, model=model, train_data=uneven_rows((0, 0, 0, 0)))
    rows = metrics(config)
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


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gradient_accumulation_steps": 1}, "gradient_accumulation_steps to 1, but .* makes it 3"),
        ({"gradient_clipping": 1.0}, r"gradient_clipping to 1\.0, but optimizer.max_grad_norm is 0\.5"),
        ({"train_batch_size": 8}, "train_batch_size to 8, but train.global_batch_size is 6"),
        ({"bf16": {"enabled": True}}, "bf16.enabled to True, but train.precision fp32"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0.1}}}, "lr to 0.1, but optimizer.lr is 0.003"),
        ({"optimizer": {"type": "Lamb"}}, "Lamb, but optimizer.name is adamw"),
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
