"""What is asked for is what trains: experts' balancing, a model's own loss, its mode, and a dataset's positions."""

import copy

import families
import pytest
import torch
import torch.nn.functional as F
from bases import IDS, SIZES, load_strictly, pretrained, save_base, small_tokenizer
from runs import DROPOUT, ZERO3, At, assert_close, assert_same_run, log_of, train
from safetensors.torch import load_file
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
)

from framework import Callback, UserError
from framework.model import probe
from framework.model.objective import Objective

LABELS = IDS.masked_fill(torch.arange(20) < torch.tensor([[3], [15]]), -100)
ITEMS = [{"input_ids": ids, "labels": labels} for ids, labels in zip(IDS, LABELS, strict=True)]
WHOLE_BATCH = ["tokenizer.train=null", "train={global_batch_size: 2, duration: 3}", "optimizer.weight_decay=0"]
WHOLE_BATCH += ["schedule={name: constant, warmup: 0}"]


def plain_loop(model, loss_of):
    model, rows = copy.deepcopy(model).train(), []
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, (0.9, 0.95), weight_decay=0)
    for step in range(1, 4):
        (loss := loss_of(model)).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        rows.append({"step": step, "train/loss": loss.item(), "train/grad_norm": norm.item()})
    return rows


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
            assert probe.isolates(Objective(model, "transformers"), 96, 16, torch.device("cpu"), True)


def llama(forward):
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=100, initializer_range=0.1, **SIZES["llama"])
    model = type("Own", (LlamaForCausalLM,), {"forward": forward})(config)
    model.register_buffer("start", model.lm_head.weight.detach().clone())
    return model


def with_loss(change):
    def forward(self, input_ids=None, labels=None, **settings):
        output = LlamaForCausalLM.forward(self, input_ids, labels=labels, **settings)
        if labels is not None:
            output.loss = change(self, output, labels)
        return output

    return forward


def distilled(self, output, labels):
    """Towards a teacher that finds all tokens alike."""
    divergence = -output.logits[:, :-1].log_softmax(-1).mean(-1)[labels[:, 1:] != -100].mean()
    return 0.3 * output.loss + 0.7 * divergence


def drift(self, output, labels):
    return output.loss + 50 * (self.lm_head.weight - self.start).square().sum()


def after_a_while(self, output, labels):
    """Not even the autograd graph shows this one at the start."""
    moved = not torch.equal(self.lm_head.weight, self.start)
    return output.loss + output.logits.square().mean() if moved else output.loss


@pytest.mark.parametrize("change", [distilled, drift, after_a_while, lambda self, output, labels: 0 * output.loss])
def test_a_subclass_trains_on_its_own_loss_with_the_right_targets(tiny, change):
    model = llama(with_loss(change))
    expected = plain_loop(model, lambda model: model(IDS, labels=LABELS).loss)
    assert_close(train(tiny("run", *WHOLE_BATCH), model=model, train_data=ITEMS), expected)


def test_an_own_loss_is_the_same_on_two_ranks_of_which_one_has_no_target(tiny):
    labels = torch.stack([LABELS[0], torch.full((20,), -100)])
    items = [{"input_ids": ids, "labels": row} for ids, row in zip(IDS, labels, strict=True)]
    expected = plain_loop(llama(with_loss(distilled)), lambda model: model(IDS, labels=labels).loss)
    assert_close(train(tiny("run", *WHOLE_BATCH), 2, model=llama(with_loss(distilled)), train_data=items), expected)


def test_an_own_loss_on_packed_examples_that_fill_the_context_is_the_cross_entropy_of_their_targets(tiny, tmp_path):
    (tmp_path / "pairs.jsonl").write_text(
        "".join(f'{{"q": "{n} and {n}", "a": "{"x" * (n % 23)}y"}}\n' for n in range(60))
    )
    source = f"data.sources=[{{path: {tmp_path}/pairs.jsonl, prompt: q, completion: a}}]", "train.duration=3"

    class Same(GPT2LMHeadModel):
        def forward(self, *arguments, **settings):
            return super().forward(*arguments, **settings)

    def trained(name, kind):
        torch.manual_seed(0)
        sizes = SIZES["gpt2"] | {"n_positions": 24, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        return train(tiny(name, *source), model=kind(GPT2Config(vocab_size=100, **sizes)), tokenizer=small_tokenizer())

    assert_close(trained("own", Same), trained("stock", GPT2LMHeadModel))
    assert "the model's own loss" in log_of(tiny("own")) and "documents isolated" in log_of(tiny("own"))


class Bigrams(nn.Module):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head, self.loss = nn.Embedding(100, 7), nn.Linear(7, 100), loss
        self.register_buffer("start", self.embedding.weight.detach().clone())

    def forward(self, ids, targets):
        logits = self.head(self.embedding(ids))
        return logits, self.loss(self, logits.flatten(0, 1), targets.flatten())


def by_hand(logits, targets):
    return -logits.log_softmax(-1).gather(1, targets[:, None]).mean()


def penalty(module):
    return 50 * (module.embedding.weight - module.start).square().sum()


@pytest.mark.parametrize(
    ("loss", "reference"),
    [
        (lambda self, x, y: F.cross_entropy(x, y) + penalty(self), None),
        (lambda self, x, y: F.cross_entropy(x, y, label_smoothing=0.3), None),
        (
            lambda self, x, y: 0.5 * F.cross_entropy(x, y, ignore_index=-1),
            lambda self, x, y: 0.5 * F.cross_entropy(x, y),
        ),
        (lambda self, x, y: by_hand(x, y) + penalty(self), lambda self, x, y: F.cross_entropy(x, y) + penalty(self)),
    ],
)
def test_a_module_trains_on_its_own_loss_whatever_label_it_ignores(tiny, loss, reference):
    expected = plain_loop(Bigrams(reference or loss), lambda model: model(IDS[:, :-1], LABELS[:, 1:])[1])
    assert_close(train(tiny("run", *WHOLE_BATCH), model=Bigrams(loss), train_data=ITEMS), expected)


def test_a_modules_loss_that_cannot_be_masked_is_refused(tiny):
    with pytest.raises(UserError, match="would train on padding and prompts"):
        train(tiny("run", *WHOLE_BATCH), model=Bigrams(lambda self, x, y: 0.5 * by_hand(x, y)), train_data=ITEMS)


@pytest.mark.parametrize("hook", ["on_start", "on_step", "on_evaluate", "on_save"])
def test_dropout_is_back_on_after_a_callback_has_evaluated(tiny, hook):
    evaluating = type("Evaluating", (Callback,), {hook: lambda self, run: run.model.eval()})
    train(plain := tiny("plain", DROPOUT))
    train(config := tiny("run", DROPOUT), callbacks=[evaluating()])
    assert_same_run(config, plain)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.model.norm.requires_grad_(True), "unfroze model.norm.weight"),
        (lambda model: model.lm_head.requires_grad_(False), "froze lm_head.weight"),
        (lambda model: setattr(model.lm_head, "weight", nn.Parameter(torch.zeros(100, 18))), "replaced lm_head.weight"),
    ],
)
def test_a_callback_that_changes_what_trains_fails_at_once(tiny, change, message):
    model = llama(LlamaForCausalLM.forward)
    model.model.norm.requires_grad_(False)
    with pytest.raises(UserError, match=f"At step 1 a callback {message}"):
        train(
            tiny("run", *WHOLE_BATCH), model=model, train_data=ITEMS, callbacks=[At(1, lambda run: change(run.model))]
        )


@pytest.mark.parametrize("positions", [torch.arange(20) % 7, torch.arange(20) + 50, 3 * torch.arange(20)])
def test_a_datasets_positions_are_honoured_and_other_columns_are_named_once(tiny, positions):
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=100, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **SIZES["gpt2"]))
    options = {"position_ids": positions.expand(2, -1), "use_cache": False}
    expected = plain_loop(model, lambda model: model(IDS, labels=LABELS, **options).loss)
    items = [item | {"position_ids": positions, "weight": 2} for item in ITEMS]
    assert_close(train(config := tiny("run", *WHOLE_BATCH), model=model, train_data=items), expected)
    assert log_of(config).count("the column 'weight' is not used") == 1


def test_positions_that_a_module_cannot_take_are_named(tiny):
    items = [item | {"position_ids": torch.arange(20) % 7} for item in ITEMS]
    train(
        config := tiny("run", *WHOLE_BATCH), model=Bigrams(lambda self, x, y: F.cross_entropy(x, y)), train_data=items
    )
    assert "'position_ids' is not used, because the model's forward takes none" in log_of(config)


@pytest.mark.parametrize("engine", [(), (ZERO3,)])
def test_a_wrappers_tower_stays_as_it_was_and_its_processor_is_exported(tiny, tmp_path, engine):
    families.reference("gemma3", base := tmp_path / "base")
    small_tokenizer().save_pretrained(base)
    (base / "preprocessor_config.json").write_text('{"size": 7}')
    train(config := tiny("run", *pretrained(base), "train.duration=2", *engine), 1 + len(engine))
    before, after = (load_file(folder / "model.safetensors") for folder in (base, config.run.dir / "final"))
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {name for name in before if "vision" in name or "projector" in name} != set()
    assert (config.run.dir / "final/preprocessor_config.json").read_text() == '{"size": 7}'


def test_a_tower_or_a_layer_that_is_left_out_is_named(tiny, tmp_path):
    families.reference("qwen3_5", base := tmp_path / "wrapper")
    CONFIG_MAPPING["qwen3_5"](**families.small(CONFIG_MAPPING["qwen3_5"])).save_pretrained(base)
    train(config := tiny("run", f"model.config={base}", "train.duration=1"))
    assert "such as the vision tower, is left out of the run and its exports (vision_config)" in log_of(config)
    shallow = *pretrained(save_base(tmp_path / "base")), "model.overrides.num_hidden_layers=1", "train.duration=1"
    train(config := tiny("shallow", *shallow))
    assert "9 tensors of model.pretrained, such as model.layers.1." in log_of(config)


@pytest.mark.parametrize("lora", [(), ("model.lora={merge: true}",)])
@pytest.mark.parametrize(
    "settings", ['{"temperature": 0.7, "top_p": 0.8}', '{"length_penalty": 2.0, "temperature": 0.7}']
)
def test_a_generation_config_that_transformers_would_not_save_is_exported(tiny, tmp_path, settings, lora):
    ((base := save_base(tmp_path / "base")) / "generation_config.json").write_text(settings)
    train(config := tiny("run", *pretrained(base), "train.duration=1", *lora))
    assert load_strictly(config.run.dir / "final").generation_config.temperature == 0.7
