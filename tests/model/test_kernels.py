"""The kernels of one GPU's step, and those from other packages, with a CPU standing in for the GPU."""

from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from as_on_gpu import skip_code_generation, train_as_on_gpu, varlen_attn
from layouts import assert_follows
from probing import configured
from ranks import on_ranks
from runs import assert_close, assert_same_run, metrics, saved_tensors, train
from tiny_families import built
from torch.nn.attention import _registry, current_flash_attention_impl
from transformers.integrations import moe, sonicmoe

from framework import Callback, Trainer, plan
from framework.checkpoint.manifest import Checkpoint
from framework.model.kernels import attention, packages
from framework.model.loss.model_with_loss import ModelWithLoss

ACCUMULATING = [
    "train.micro_batch_size=2",
    "train.duration=3",
    "optimizer.max_grad_norm=0.1",
    "model.config.pad_token_id=5",
]


def kernels_of(config):
    return Checkpoint.find(config.run.dir).manifest.plan.kernels


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.config.tie_word_embeddings=false", "model.config.attention_bias=true"],
        pytest.param(["model.cuda_graphs=true", "model.gradient_checkpointing=0.5"], marks=pytest.mark.matrix),
    ],
)
def test_gradients_that_are_added_directly_are_the_plain_ones(tiny, overrides):
    train_as_on_gpu(1, config := tiny("run", *ACCUMULATING, *overrides, "model.compile=true"), inductor=False)
    train(plain := tiny("plain", *ACCUMULATING, *overrides))
    assert "direct gradients" in kernels_of(config)
    assert_follows(config, plain)


@pytest.mark.slow
def test_a_hook_on_a_gradient_is_still_called(tiny):
    config = tiny("run", *ACCUMULATING, "model.compile=true", "optimizer.weight_decay=0")

    class Masking(Callback):
        def on_start(self, run):
            self.weight = run.model.model.layers[0].mlp.up_proj.weight
            self.before = self.weight.detach().clone()
            self.weight.register_hook(torch.zeros_like)

        def on_end(self, run):
            self.is_unmoved = torch.equal(self.weight, self.before)

    def work():
        plan.FUSING_DEVICES = {"cpu"}
        skip_code_generation()
        Trainer(config, callbacks=[masking := Masking()]).train()
        return masking.is_unmoved

    assert on_ranks(1, work) == [True] and "direct gradients" in kernels_of(config)


@pytest.mark.slow
def test_the_fused_update_follows_torchs_in_bf16_and_resumes_bit_for_bit(tiny):
    keys = [*ACCUMULATING, "train.precision=bf16", "optimizer.eps=1e-4"]
    whole, *resumed = (
        tiny(name, *keys, "model.compile=true", f"run.stop_after_step={stop}")
        for name, stop in (("whole", "null"), ("resumed", 2), ("resumed", "null"))
    )
    train_as_on_gpu(1, whole, *resumed, inductor=False)
    assert "fused update" in kernels_of(whole)
    assert_same_run(whole, resumed[1])
    assert_close(metrics(whole), train(plain := tiny("plain", *keys)), 2e-2)
    found, expected = saved_tensors(whole.run.dir), saved_tensors(plain.run.dir)
    assert all(torch.dist(found[key], values) <= 0.05 * values.norm() for key, values in expected.items())


def test_the_fused_update_is_adamws_to_the_last_digits():
    from framework.model.kernels.update import step_and_round

    torch.manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.linspace(-1, 1, 256)) for _ in range(2))
    optimizers = [
        torch.optim.AdamW([{"params": [each], "orthogonalize": False}], 0.1, (0.8, 0.9), 1e-3, 0.3, fused=True)
        for each in (ours, theirs)
    ]
    working = torch.empty(256, dtype=torch.bfloat16)
    for divisor in (None, torch.tensor(7.0), None):
        ours.grad = torch.randn(256)
        theirs.grad, optimizers[0].grad_scale, optimizers[1].grad_scale = ours.grad.clone(), divisor, divisor
        with torch.compiler.set_stance("force_eager"):
            step_and_round(optimizers[0], {ours: working})
        optimizers[1].step()
    torch.testing.assert_close([ours, optimizers[0].state[ours]], [theirs, optimizers[1].state[theirs]])
    assert torch.equal(working, ours.bfloat16())


def installed(model, *kinds, monkeypatch):
    """The names of those of these kernels that pass their checks, and the flash attention that is then active."""
    monkeypatch.setattr("framework.model.probes.kernels_for", lambda facts, *_: [kind(facts) for kind in kinds])
    with torch.no_grad(), closing(ModelWithLoss(model)) as module:
        configured(module, 300, 17)
        return [kernel.name for kernel in module.loss_config.kernels], current_flash_attention_impl()


@pytest.mark.parametrize(("wrong", "dropout", "active"), [("", 0, "FA4"), ("FA4", 0, "FA3"), ("", 0.1, None)])
def test_the_newest_flash_attention_that_is_right_for_the_model_is_active(tiny, monkeypatch, wrong, dropout, active):
    def kernel(*arguments, **named):
        return varlen_attn(*arguments, **named) * (2 if current_flash_attention_impl() == wrong else 1)

    monkeypatch.setattr(attention, "varlen_attn", kernel)
    for name in ("FA3", "FA4"):
        monkeypatch.setitem(_registry._FLASH_ATTENTION_IMPLS, name, lambda: SimpleNamespace(remove=lambda: None))
    (model := built(tiny, "llama")).config.attention_dropout = dropout
    assert installed(model, packages.FlashAttention3, packages.FlashAttention4, monkeypatch=monkeypatch)[1] == active
    assert current_flash_attention_impl() is None


@pytest.mark.parametrize("flaw", [None, "values", "no gradient", "cannot be fetched"])
def test_an_expert_kernel_is_used_only_if_it_is_right(tiny, monkeypatch, flaw):
    def kernel(*arguments):
        if flaw == "cannot be fetched":
            raise OSError("the hub is out of reach")
        result = moe.batched_mm_experts_forward(*arguments) * (2 if flaw == "values" else 1)
        return result.detach() if flaw == "no gradient" else result

    monkeypatch.setattr(sonicmoe, "sonicmoe_experts_forward", kernel)
    names, _ = installed(built(tiny, "mixtral"), packages.SonicExperts, monkeypatch=monkeypatch)
    assert names == ["SonicMoE"] * (flaw is None)
