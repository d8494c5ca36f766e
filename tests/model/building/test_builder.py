"""The model that is built is the one that was asked for, towers and generation settings included."""

import families
import pytest
import torch
from bases import load_strictly, pretrained, save_base, small_tokenizer
from runs import ZERO3, log_of, train
from safetensors.torch import load_file
from tiny_families import SMALL
from transformers import (
    CONFIG_MAPPING,
)

from framework.model.building.builder import ModelBuilder
from framework.model.building.placement import Placement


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
    assert "as Qwen3_5ForCausalLM, without vision_config" in log_of(config)
    shallow = *pretrained(save_base(tmp_path / "base")), "model.overrides.num_hidden_layers=1", "train.duration=1"
    train(config := tiny("shallow", *shallow))
    assert "leaves out 9 pretrained weights, such as model.layers.1." in log_of(config)


@pytest.mark.parametrize("lora", [(), ("model.lora={merge: true}",)])
@pytest.mark.parametrize(
    "settings", ['{"temperature": 0.7, "top_p": 0.8}', '{"length_penalty": 2.0, "temperature": 0.7}']
)
def test_a_generation_config_that_transformers_would_not_save_is_exported(tiny, tmp_path, settings, lora):
    ((base := save_base(tmp_path / "base")) / "generation_config.json").write_text(settings)
    train(config := tiny("run", *pretrained(base), "train.duration=1", *lora))
    assert load_strictly(config.run.dir / "final").generation_config.temperature == 0.7


def test_latent_attention_is_not_held_to_a_count_of_shared_heads(tiny):
    config = tiny("run", f"model.config={{model_type: minicpm3, {SMALL}, num_key_value_heads: 3, vocab_size: 9}}")
    assert ModelBuilder(config, None).meta_model.config.num_attention_heads == 2


@pytest.mark.parametrize(
    ("family", "device", "dtype", "capability", "expected"),
    [
        ("gemma2", "cuda", torch.bfloat16, (8, 0), "flash_attention_2"),
        ("gemma2", "cuda", torch.float16, (7, 5), None),
        ("gemma2", "cuda", torch.float32, (8, 0), None),
        ("gemma2", "cpu", torch.bfloat16, (8, 0), None),
        ("llama", "cuda", torch.bfloat16, (8, 0), None),
        ("gpt_oss", "cuda", torch.bfloat16, (9, 0), None),
        ("mamba", "cuda", torch.bfloat16, (8, 0), None),
    ],
)
def test_flash_attention_serves_families_without_sdpa_where_it_can_run(
    tiny, monkeypatch, family, device, dtype, capability, expected
):
    monkeypatch.setattr("framework.model.building.builder.is_flash_attn_2_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    config = tiny("run", "model.config=null", f"model.config={{model_type: {family}, num_hidden_layers: 1}}")
    assert ModelBuilder(config, small_tokenizer()).choose_attention(device, dtype) == expected


def test_a_model_that_the_user_compiled_is_unwrapped_and_the_log_says_so(tiny, caplog):
    model = ModelBuilder(tiny("run"), small_tokenizer()).build(Placement())
    with caplog.at_level("INFO", "framework"):
        builder = ModelBuilder(tiny("given", "model.config=null"), small_tokenizer(), torch.compile(model))
    assert builder.build(Placement()) is model
    assert "torch.compile is undone" in caplog.text
