"""What is asked for is what trains: the model's mode and parameters, a dataset's positions, and towers."""

import families
import pytest
import torch
import torch.nn.functional as F
from bases import IDS, SIZES, load_strictly, pretrained, save_base, small_tokenizer
from runs import DROPOUT, ZERO3, At, assert_close, assert_same_run, log_of, train
from safetensors.torch import load_file
from test_own_loss import ITEMS, LABELS, WHOLE_BATCH, Bigrams, llama, plain_loop
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaForCausalLM,
)

from framework import Callback, UserError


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
