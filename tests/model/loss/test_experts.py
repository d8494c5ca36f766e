"""A mixture of experts is balanced, and the start-up probes allow for its routing."""

from contextlib import nullcontext

import families
import pytest
import torch
from bases import IDS
from loss_reference import WHOLE_BATCH, plain_loop
from probing import configured
from runs import ZERO3, assert_close, log_of, train
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from framework import UserError
from framework.model.loss.model_with_loss import ModelWithLoss


def experts(kind="mixtral", **keys):
    settings = families.small(CONFIG_MAPPING[kind]) | {"model_type": kind} | keys
    return f"model.config={str(settings).replace('True', 'true').replace('False', 'false')}"


@pytest.mark.parametrize(
    ("kind", "key"),
    [("mixtral", "router_aux_loss_coef"), ("jetmoe", "aux_loss_coef"), ("olmoe", "router_aux_loss_coef")],
)
def test_experts_are_balanced_unless_the_users_config_turns_that_off(tiny, kind, key):
    def first_row(name, **keys):
        return train(tiny(name, experts(kind, **{key: 0.5}, **keys), "train.duration=1", "train.micro_batch_size=3"))[0]

    default, on, off = (
        first_row("default"),
        first_row("on", output_router_logits=True),
        first_row("off", output_router_logits=False),
    )
    assert (default["train/loss"], default["train/grad_norm"]) == (on["train/loss"], on["train/grad_norm"])
    assert default["train/router_loss"] == pytest.approx(2 * (on["train/loss"] - off["train/loss"]), abs=1e-5)
    assert default["train/router_loss"] > 1 and "train/router_loss" not in off


def test_a_resume_says_when_another_micro_batch_changes_the_balancing(tiny):
    for steps, rows in [(1, 3), (2, 3), (3, 6)]:
        train(config := tiny("run", experts(), f"run.stop_after_step={steps}", f"train.micro_batch_size={rows}"))
        assert ("which was 3 rows and is now 6" in log_of(config)) == (rows == 6)


def test_experts_that_transformers_cannot_balance_get_a_warning(tiny):
    train(config := tiny("run", experts("deepseek_v3"), "train.duration=1"))
    assert "The experts have no balancing loss, because DeepseekV3ForCausalLM computes none" in log_of(config)


@pytest.mark.slow
def test_the_balancing_loss_is_the_same_under_zero3_with_recomputation(tiny):
    settings = experts(router_aux_loss_coef=0.5), "train.duration=2", "train.micro_batch_size=3"
    alone = train(tiny("alone", *settings))
    sharded = train(tiny("sharded", *settings, ZERO3, "model.gradient_checkpointing=true"), 2)
    assert_close(sharded, alone)
    assert sharded[-1]["train/router_loss"] == pytest.approx(alone[-1]["train/router_loss"], abs=1e-5)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "olmoe"])
def test_the_isolation_probe_passes_a_mixture_in_bf16(kind):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "moe_intermediate_size": 512, "head_dim": 128}
    keys = families.small(CONFIG_MAPPING[kind])
    config = CONFIG_MAPPING[kind](**keys | {name: size for name, size in sizes.items() if name in keys})
    for seed in range(4):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

        def round_by_count(module, inputs, output, experts=model.model.layers[0].mlp.experts):
            """As a kernel does that is chosen by the number of an expert's rows."""
            counts = torch.bincount(inputs[1].flatten(), minlength=4)[inputs[1][:, 0]]
            return output * (1 + counts[:, None] % 2 / 128).to(output.dtype)

        model.model.layers[0].mlp.experts.register_forward_hook(round_by_count)
        with torch.no_grad():
            assert configured(ModelWithLoss(model), 96, 17, chunked_loss=False).leak is None


def mixtral(**keys):
    torch.manual_seed(0)
    kind = CONFIG_MAPPING["mixtral"]
    return AutoModelForCausalLM.from_config(kind(**families.small(kind) | {"vocab_size": 100} | keys))


def test_padding_does_not_count_in_the_balancing_loss(tiny):
    model, mask = mixtral(router_aux_loss_coef=0.5), torch.arange(19) < torch.tensor([[19], [5]])
    targets = IDS[:, 1:].masked_fill(~mask, -100).contiguous()
    settings = {"attention_mask": mask.long(), "labels": targets, "shift_labels": targets, "output_router_logits": True}
    expected = plain_loop(model, lambda model: model(IDS[:, :-1], **settings).loss)
    items = [{"input_ids": IDS[0]}, {"input_ids": IDS[1, :6]}]
    assert_close(train(tiny("run", *WHOLE_BATCH), model=model, train_data=items), expected)


@pytest.mark.parametrize("moved", [1, 8])
def test_a_mixture_is_causal_even_if_later_tokens_send_one_to_another_expert(moved):
    model = mixtral().eval()

    def look_ahead(module, arguments, settings, output):
        output.logits[:, :moved] += settings["input_ids"][:, -1, None, None]

    model.register_forward_hook(look_ahead, with_kwargs=True)
    with torch.no_grad(), pytest.raises(UserError, match="is not causal") if moved > 1 else nullcontext():
        configured(ModelWithLoss(model), 100, 17, chunked_loss=False)
