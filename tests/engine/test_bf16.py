"""bf16 means bf16 working weights and fp32 masters, on every engine."""

import accelerate
import pytest
import torch
from ranks import on_ranks
from runs import At, assert_close, assert_same_run, log_of, train, weights
from safetensors.torch import load_file
from spies import During, Operators
from step_reference import WHOLE_BATCH, llama, uneven_rows
from tiny_families import family
from torch import nn

from framework import Trainer
from framework.checkpoint.manifest import Checkpoint

BF16 = "train.precision=bf16"
GIVEN = ["tokenizer.train=null", *WHOLE_BATCH, BF16]


def operators_of_a_step(config):
    train(config, callbacks=[During(2, operators := Operators())])
    return operators


def test_a_llama_block_has_at_most_20_casts(tiny):
    casts = [
        operators_of_a_step(tiny(f"{n}", BF16, "train.duration=2", f"model.config.num_hidden_layers={n}")).casts
        for n in (1, 3)
    ]
    assert 0 < (casts[1] - casts[0]) / 2 <= 20


@pytest.mark.parametrize("overrides", [[], [BF16], [BF16, "optimizer.name=muon"], [BF16, "model.cuda_graphs=true"]])
def test_a_step_reads_from_the_device_once(tiny, monkeypatch, overrides):
    operators, original = Operators(), torch.Tensor.tolist

    def tolist(tensor):
        """On CPU this is no operator, so it is made to count as one read."""
        tensor.new_zeros(()).item()
        return original(tensor)

    monkeypatch.setattr(torch.Tensor, "tolist", tolist)
    config = tiny("run", "train.duration=3", "train.micro_batch_size=2", "data.isolate_documents=false", *overrides)
    train(config, callbacks=[During(3, operators)])
    assert [operators.counts[name] for name in ("_local_scalar_dense", "nonzero", "equal")] == [1, 0, 0]


def test_experts_multiply_in_bf16(tiny):
    calls = operators_of_a_step(tiny("run", BF16, "train.duration=2", family("mixtral"))).calls
    assert {args[1].dtype for name, args, _ in calls if name == "_grouped_mm"} == {torch.bfloat16}


def test_updates_too_small_for_bf16_add_up_in_the_masters(tiny):
    config, seen = tiny("run", *GIVEN, "optimizer.lr=1e-6", "optimizer.weight_decay=0"), []
    look = At(6, lambda run: seen.append(run.model.model.norm.weight.detach().clone()))
    train(config, model=llama(), train_data=uneven_rows(), callbacks=[look])
    assert seen[0].dtype == torch.bfloat16 and (seen[0] == 1).all()
    assert (weights(config)["model.norm.weight"] != 1).all()


@pytest.mark.parametrize("engine", ["null", pytest.param("zero1", marks=pytest.mark.matrix), "zero2", "zero3"])
def test_a_model_that_is_passed_in_fp32_ends_in_fp32_as_the_checkpoint_has_it(tiny, engine):
    config = tiny("run", *GIVEN, f"train.deepspeed={engine}")

    def work():
        model = llama()
        model.model.layers[0].mlp.requires_grad_(False)
        Trainer(config, model=model, train_data=uneven_rows()).train()
        model(torch.arange(5)[None], labels=torch.arange(5)[None]).loss.backward()
        assert model.model.norm.weight.grad.dtype == torch.float32
        return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}

    for found in on_ranks(2, work):
        saved = {name: values.float() for name, values in weights(config).items()}
        torch.testing.assert_close(found, saved, rtol=0, atol=0)
    if engine == "null":
        assert torch.equal(found["model.layers.0.mlp.up_proj.weight"], llama().model.layers[0].mlp.up_proj.weight)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_what_a_callback_writes_to_the_weights_lasts_and_resumes(tiny, precision):
    def clear(run):
        in_place, replaced = run.model.model.norm.weight, run.model.model.layers[0].input_layernorm.weight
        in_place.data[:3] = 0
        replaced.data = torch.zeros_like(replaced)

    setting = f"train.precision={precision}"
    train(unbroken := tiny("unbroken", setting), callbacks=[At(3, clear)])
    for name in ("model.norm.weight", "model.layers.0.input_layernorm.weight"):
        assert 0 < weights(unbroken)[name][:3].abs().max() < 0.1
    for stop in (3, "null"):
        train(broken := tiny("broken", setting, f"run.stop_after_step={stop}"), callbacks=[At(3, clear)])
    assert_same_run(broken, unbroken)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_callback_can_save_every_weight_with_accelerate_and_one_with_torch(tiny, tmp_path, precision):
    expected = {}

    def save(run):
        expected.update({name: weight.detach().clone() for name, weight in run.model.named_parameters()})
        accelerate.utils.save(run.model.state_dict(), tmp_path / "all", safe_serialization=True)
        torch.save(run.model.model.norm.weight, tmp_path / "one")

    train(tiny("run", f"train.precision={precision}"), callbacks=[At(3, save)])
    torch.testing.assert_close(load_file(tmp_path / "all"), expected, rtol=0, atol=0)
    norm = torch.load(tmp_path / "one", weights_only=True)
    assert norm.untyped_storage().nbytes() == norm.nbytes


class NeedsFp32(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.norm, self.head = nn.Embedding(41, 8), nn.LayerNorm(8), nn.Linear(8, 41)
        self.register_buffer("positions", torch.randn(64, 8))

    def forward(self, ids):
        return self.head(self.norm(self.embedding(ids) + self.positions[: ids.shape[1]]))


def test_a_module_that_fails_on_bf16_weights_trains_under_autocast(tiny):
    rows = train(config := tiny("run", *GIVEN), model=NeedsFp32(), train_data=uneven_rows())
    assert "fp32 weights under autocast, since it fails in bf16" in log_of(config)
    exact = train(tiny("fp32", *GIVEN, "train.precision=fp32"), model=NeedsFp32(), train_data=uneven_rows())
    assert_close(rows, exact, tolerance=2e-2)


def test_the_estimate_of_a_model_that_falls_back_to_autocast_is_that_of_autocast(tiny):
    def estimate(name, precision, shift_dtype):
        model = llama()
        model.model.norm = nn.LayerNorm(model.config.hidden_size)
        model.model.norm.register_forward_pre_hook(lambda _, inputs: inputs[0] + torch.ones(1, dtype=shift_dtype))
        settings = [f"train.precision={precision}", "model.gradient_checkpointing=true", "train.duration=3"]
        train(config := tiny(name, *GIVEN, *settings), model=model, train_data=uneven_rows())
        return Checkpoint.find(config.run.dir).manifest.plan.stages[0].memory

    fallback, autocast = estimate("fallback", "bf16", torch.float32), estimate("autocast", "fp16", torch.float32)
    assert fallback == autocast > estimate("plain", "bf16", torch.bfloat16)


def test_frozen_weights_keep_their_fp32_values_and_a_callbacks_edits_even_after_a_failure(tiny):
    (model := llama()).model.layers[0].requires_grad_(False)
    edit = At(2, lambda run: run.model.model.layers[0].input_layernorm.weight.data.fill_(2))
    with pytest.raises(ZeroDivisionError):
        train(
            config := tiny("run", *GIVEN),
            model=model,
            train_data=uneven_rows(),
            callbacks=[edit, At(5, lambda _: 1 / 0)],
        )
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    for found in (weights(config), model.state_dict()):
        assert (found["model.layers.0.input_layernorm.weight"] == 2).all()
        assert torch.equal(found["model.layers.0.mlp.up_proj.weight"], llama().model.layers[0].mlp.up_proj.weight)
