"""A mixture of experts is balanced, and the start-up probes allow for its routing."""

import copy
import re
from contextlib import nullcontext

import families
import mixtures
import pytest
import torch
import torch.nn.functional as F
from bases import pretrained
from layouts import save_family
from loss_reference import ITEMS, WHOLE_BATCH
from probing import configured
from runs import ROOT, ZERO3, assert_close, assert_same_run, curve, log_of, metrics, spike_after, train, weights
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, MixtralForCausalLM

from framework import Callback, UserError
from framework.checkpoint.manifest import Checkpoint
from framework.model.building.builder import ModelBuilder
from framework.model.loss.balancing import Balancing
from framework.model.loss.model_with_loss import ModelWithLoss


def experts(kind="mixtral", **keys):
    settings = families.small(CONFIG_MAPPING[kind]) | {"model_type": kind} | keys
    return f"model.config={str(settings).replace('True', 'true').replace('False', 'false')}"


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "ernie4_5_moe", "llama4_text", "gemma4_text"])
def test_the_loss_and_the_biases_follow_a_plain_loop_at_any_micro_batch(tmp_path, family):
    mixtures.compare(*mixtures.reference(family, tmp_path), tmp_path, "train.micro_batch_size=2")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("ernie4_5_moe", [ZERO3, "model.gradient_checkpointing=true", "train.micro_batch_size=1"]),
        ("afmoe", ["parallel.expert=2"]),
    ],
)
def test_a_bias_that_is_a_parameter_moves_on_engines_that_partition_those(tmp_path, family, overrides):
    mixtures.compare(*mixtures.reference(family, tmp_path), tmp_path, *overrides, ranks=2)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([experts("olmoe", router_aux_loss_coef=0.5)], Balancing(0.5)),
        ([experts("olmoe", router_aux_loss_coef=0.5), "train.router_loss_weight=0.2"], Balancing(0.2)),
        ([experts("olmoe", router_aux_loss_coef=0.0)], Balancing()),
        ([experts("olmoe", output_router_logits=False)], Balancing()),
        ([experts("hunyuan_v1_moe")], Balancing(0.01)),
        ([experts("mixtral")], Balancing(0.01)),
        ([experts("glm4_moe"), "optimizer.lr=2e-4"], Balancing(0, 0.001)),
        ([experts("glm4_moe"), "optimizer.lr=1e-3"], Balancing(0, 0.004)),
        ([experts("glm4_moe"), "train.router_bias_rate=0"], Balancing()),
        ([], Balancing()),
    ],
)
def test_fresh_experts_are_balanced_unless_the_config_turns_that_off(tiny, overrides, expected):
    config = tiny("run", *overrides, "model.config.vocab_size=96")
    assert Balancing.choose(ModelBuilder(config, None).meta_model, config) == expected


def test_a_pretrained_bias_stays_and_a_small_loss_balances_in_its_place(tiny, tmp_path):
    base = save_family("glm4_moe", tmp_path / "base")
    rows = train(config := tiny("run", *pretrained(base), "train.duration=2"))
    assert rows[0]["train/router_loss"] == pytest.approx(1) and "balanced by a loss of weight 0.0001," in log_of(config)
    assert not weights(config)["model.layers.1.mlp.gate.e_score_correction_bias"].any()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([experts("doge", is_moe=True)], "DogeForCausalLM cannot be balanced"),
        ([experts(), "train.router_bias_rate=0.01"], "no router of the model has a bias"),
        (["train.router_loss_weight=0.01"], "the model has no experts"),
    ],
)
def test_balancing_that_cannot_be_done_is_refused(tiny, overrides, message):
    with pytest.raises(UserError, match=message):
        train(tiny("run", *overrides))


def test_a_resume_and_a_rollback_take_up_the_loads_and_the_biases(tiny):
    keys = experts("minimax_m2", router_aux_loss_coef=0.1), "stability.rollback={window: 4}"
    train(tiny("stopped", *keys, "run.stop_after_step=3"))
    for config in (configs := [tiny("stopped", *keys), tiny("whole", *keys)]):
        train(config, callbacks=[spike_after(5)])
    assert_same_run(*configs)
    rows = train(
        tiny("skipped", *keys, f"train.skip_steps={[*map(list, Checkpoint.find(config.run.dir).manifest.state.skips)]}")
    )
    assert rows[-1]["train/router_loss"] == metrics(config)[-1]["train/router_loss"]


def test_transformers_own_balancing_loss_is_not_added_to_ours(tiny):
    def rows(name, **keys):
        return curve(train(tiny(name, experts(router_aux_loss_coef=0.5, **keys), "train.duration=2")))

    assert rows("asked", output_router_logits=True) == rows("default")


def test_a_subclass_reads_the_routers_logits_and_is_balanced_once(tiny):
    def rows(name, z_loss):
        class Own(MixtralForCausalLM):
            def forward(self, input_ids, **named):
                output = super().forward(input_ids, **named)
                if output.loss is not None:
                    output["loss"] = output.loss + z_loss * (len(output.router_logits) == 2)
                return output

        torch.manual_seed(0)
        model = (MixtralForCausalLM if z_loss is None else Own)(mixtral(router_aux_loss_coef=0.5).config)
        return [row["train/loss"] for row in train(tiny(name, *WHOLE_BATCH), model=model, train_data=ITEMS)]

    assert rows("own", 3.0) == pytest.approx([loss + 3 for loss in rows("stock", None)], abs=1e-5)


class Teacher(Callback):
    def on_start(self, run):
        Teacher.models = copy.deepcopy(run.model), run.model


def loss_that_calls_models(outputs, batch):
    assert len(outputs.router_logits) == 2
    with torch.no_grad():
        for model in Teacher.models:
            model(batch["input_ids"])
    return {"ce": F.cross_entropy(outputs.logits.flatten(0, 1), batch["labels"].flatten(), reduction="sum")}


def test_a_users_loss_reads_the_routers_logits_and_its_own_calls_are_no_load(tiny):
    own = tiny("own", experts(), "train.duration=2", f"train.loss={__name__}:loss_that_calls_models")
    assert_close(train(own, callbacks=[Teacher()]), train(tiny("plain", experts(), "train.duration=2")))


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


@pytest.mark.parametrize("moved", [1, 8])
def test_a_mixture_is_causal_even_if_later_tokens_send_one_to_another_expert(moved):
    model = mixtral().eval()

    def look_ahead(module, arguments, settings, output):
        output.logits[:, :moved] += settings["input_ids"][:, -1, None, None]

    model.register_forward_hook(look_ahead, with_kwargs=True)
    with torch.no_grad(), pytest.raises(UserError, match="is not causal") if moved > 1 else nullcontext():
        configured(ModelWithLoss(model), 100, 17, chunked_loss=False)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "minimax_m2", "gemma4_text", "doge"])
def test_the_manual_says_how_a_family_is_balanced(family):
    table = (ROOT / "docs/families.md").read_text().partition("## Mixtures of experts")[2]
    assert re.search(rf"^\| (.*?) \(\d+\) \| .*`{family}`", table, re.M)[1] == mixtures.default_of(family)
