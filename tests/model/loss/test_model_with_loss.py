"""In every family, the loss and its gradients are the model's own, or the chunked loss steps aside."""

from contextlib import closing

import pytest
import torch
from commands import figures
from probing import configured
from runs import At, log_of, train
from tiny_families import FAMILIES, GROUPED, built, family
from transformers import masking_utils

from framework.checkpoint.manifest import Checkpoint
from framework.config import dump_config
from framework.data.batch import Batch
from framework.engine import hardware
from framework.model.facts import ProbeInputs
from framework.model.kernels import cross_entropy
from framework.model.loss.model_call import MicroBatch
from framework.model.loss.model_with_loss import ModelWithLoss
from framework.system.errors import UserError


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()), allow_unused=True, materialize_grads=True)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_loss_and_its_gradients_are_the_models_own(tiny, name, monkeypatch):
    monkeypatch.setitem(cross_entropy.CHUNK_ELEMENTS, "cpu", 2**10)
    monkeypatch.setattr(cross_entropy, "_CPU_TILE", 128)
    model, cpu = built(tiny, name), torch.device("cpu")
    model.get_output_embeddings().weight.data.mul_(30)  # Large logits, on which a soft cap acts.
    micro = ProbeInputs(300, 13, cpu).batch()
    labels = micro.input_ids.roll(-1, 1)
    labels[:, -1] = labels[0, 3] = -100
    batch = Batch(micro.input_ids.numpy(), labels.numpy(), micro.position_ids.numpy(), 24)
    with closing(ModelWithLoss(model)) as module:
        facts, loss = configured(module, 300, 13), module.loss_config
        assert (loss.chunked, not facts.leak) == FAMILIES[name][1:]
        ours = module(MicroBatch.of(batch, slice(None), cpu), cross_entropy_only=True).total / 21
    switches = dict(loss.call.switches)
    theirs = model(micro.input_ids, labels=labels.roll(1, 1), use_cache=False, **switches).loss
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)
    found, expected = gradients(model, ours), gradients(model, theirs)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5 * max(g.abs().max().item() for g in expected))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.factory=commands:Bigram", "model.factory_args.width=4", "model.chunked_loss=true"], "own module"),
        ([family("mamba"), "data.isolate_documents=true"], "MambaForCausalLM lets packed documents see each other"),
    ],
)
def test_what_a_model_cannot_honour_is_refused_when_it_is_demanded(tiny, overrides, message):
    with pytest.raises(UserError, match=message):
        train(tiny("run", *overrides))


@pytest.mark.parametrize(
    "change", [torch.nn.functional.softsign, lambda x: x.clamp(-30, 30), lambda x: x + 1, torch.neg]
)
def test_logits_that_are_changed_in_another_way_are_never_chunked(tiny, change):
    model = built(tiny, "llama")
    model.lm_head.register_forward_hook(lambda _head, _hidden, logits: change(logits))
    with pytest.raises(UserError, match="does more to its logits than to scale and cap them"):
        train(tiny("run", "model.chunked_loss=true"), model=model)


def test_the_micro_batch_is_chosen_for_the_loss_that_runs_and_the_plan_agrees(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "usable_memory", lambda *_: 80 * 2**20)
    monkeypatch.setitem(cross_entropy.CHUNK_ELEMENTS, "cpu", 2**20)
    sizes = {}
    for name in ("llama", "dory"):  # Both are stock models, and the second's head is no plain linear layer.
        keys = [f"model.config={{model_type: {name}, {GROUPED}, vocab_size: 65536}}", "train.duration=1"]
        (file := tmp_path / "run.yaml").write_text(dump_config(config := tiny(name, *keys)))
        planned = figures("plan", file)["configured"]["micro_batch_size"]
        train(config)
        sizes[name] = planned, Checkpoint.find(config.run.dir).manifest.plan.stages[0].micro_batch
    assert sizes == {"llama": (6, 6), "dory": (2, 2)}


def test_outside_a_step_the_model_gives_logits_and_after_the_run_it_is_as_it_was(tiny):
    model, finder, shapes = built(tiny, "llama"), masking_utils.find_packed_sequence_indices, []
    looking = At(1, lambda run: shapes.append(run.model(torch.arange(10)[None]).logits.shape))
    train(config := tiny("run", "train.duration=2"), model=model, callbacks=[looking])
    assert "chunked loss" in log_of(config) and shapes == [(1, 10, 300)]
    assert type(model.lm_head) is torch.nn.Linear and not hasattr(model.lm_head, "context")
    assert masking_utils.find_packed_sequence_indices is finder
