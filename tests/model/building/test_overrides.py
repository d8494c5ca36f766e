"""Every override of a model's config takes effect and changes nothing else, in either spelling; or it is refused."""

import json

import pytest
from bases import load_strictly, pretrained, save_base
from runs import train
from transformers import AutoConfig

from framework import UserError, load_config
from framework.model.building.architecture import read_architecture

SCALED = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED |= {"original_max_position_embeddings": 64}
LLAMA = {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": SCALED, "max_position_embeddings": 512}
GEMMA = {"model_type": "gemma3_text", "rope_theta": 1e6, "rope_local_base_freq": 1e4, "num_hidden_layers": 6}
WRAPPER = {"model_type": "gemma3", "text_config": GEMMA | {"hidden_size": 64}, "vision_config": {"hidden_size": 48}}
QWEN = {"model_type": "qwen2", "num_hidden_layers": 4, "use_sliding_window": True, "max_window_layers": 3}
NEOX = {"model_type": "gpt_neox", "rotary_pct": 0.5, "rotary_emb_base": 500}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def overridden(folder, keys, spelling, overrides):
    """The config that a run gets from a file in the spelling of transformers 4 or 5."""
    (folder / "config.json").write_text(json.dumps(keys))
    if spelling == 5:
        AutoConfig.from_pretrained(folder).save_pretrained(folder)
    source = keys if spelling == "mapping" else str(folder)
    return read_architecture(load_config({"model": {"config": source, "overrides": overrides}}).model)


def described(config):
    keys = json.loads(config.to_json_string(use_diff=False))
    return {key: value for key, value in keys.items() if key != "_name_or_path"}


@pytest.mark.parametrize("spelling", [4, 5, "mapping"])
@pytest.mark.parametrize(
    ("keys", "overrides", "edited"),
    [
        (LLAMA, {"rope_theta": 2e6}, {"rope_theta": 2e6}),
        (LLAMA, {"rope_parameters": {"rope_theta": 2e6}}, {"rope_theta": 2e6}),
        (LLAMA, {"rope_scaling": {"factor": 32.0}}, {"rope_scaling": SCALED | {"factor": 32.0}}),
        (LLAMA, {"rope_scaling": YARN}, {"rope_scaling": YARN}),
        (LLAMA, {"rope_scaling": None}, {"rope_scaling": None}),
        (LLAMA, {"attention_dropout": 0.1}, {"attention_dropout": 0.1}),
        (NEOX, {"rotary_pct": 0.25, "rotary_emb_base": 10000}, {"rotary_pct": 0.25, "rotary_emb_base": 10000}),
        (GEMMA, {"rope_theta": 2e6}, {"rope_theta": 2e6}),
        (GEMMA, {"rope_local_base_freq": 2e4}, {"rope_local_base_freq": 2e4}),
        (GEMMA, {"rope_parameters": {"sliding_attention": {"rope_theta": 2e4}}}, {"rope_local_base_freq": 2e4}),
        (
            GEMMA,
            {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
            {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
        (GEMMA, {"num_hidden_layers": 12}, {"num_hidden_layers": 12}),
        (QWEN, {"max_window_layers": 1}, {"max_window_layers": 1}),
        (QWEN, {"head_dim": 32}, {"head_dim": 32}),
        (WRAPPER, {"text_config": {"rope_theta": 2e6}}, {"text_config": WRAPPER["text_config"] | {"rope_theta": 2e6}}),
        (WRAPPER, {"attention_dropout": 0.1}, {"text_config": WRAPPER["text_config"] | {"attention_dropout": 0.1}}),
        ({"model_type": "gpt2"}, {"num_hidden_layers": 3}, {"n_layer": 3}),
    ],
)
def test_an_override_gives_the_config_that_editing_the_original_file_would(tmp_path, spelling, keys, overrides, edited):
    expected = AutoConfig.for_model(**json.loads(json.dumps(keys | edited)))
    assert described(expected) != described(AutoConfig.for_model(**json.loads(json.dumps(keys))))
    assert described(overridden(tmp_path, keys, spelling, overrides)) == described(expected)


@pytest.mark.parametrize(
    ("keys", "overrides", "message"),
    [
        ({"model_type": "gpt2"}, {"rope_theta": 2e6}, "rope_theta"),
        (LLAMA, {"novelty": 1}, "novelty would have no effect"),
        (LLAMA, {"torch_dtype": "bfloat16"}, r"train\.precision"),
        (LLAMA, {"rope_local_base_freq": 5}, "rope_local_base_freq would have no effect"),
        ({"model_type": "llama"}, {"rope_scaling": {"factor": 2.0}}, "without a rope_type"),
        ({"model_type": "qwen2"}, {"sliding_window": 64}, "sliding_window would have no effect"),
        ({"model_type": "qwen2"}, {"use_sliding_window": True}, "since sliding_window is null"),
        (WRAPPER, {"text_config": {"hiden_size": 8}}, "Did you mean 'hidden_size'"),
    ],
)
def test_an_override_that_could_have_no_effect_is_refused(tmp_path, keys, overrides, message):
    with pytest.raises(UserError, match=message):
        overridden(tmp_path, keys, 5, overrides)


def test_overrides_of_a_pretrained_model_reach_its_export(tiny, tmp_path):
    base = save_base(tmp_path / "base")
    changes = "model.overrides={rope_theta: 2000000, eos_token_id: 7}"
    train(config := tiny("run", *pretrained(base), f"tokenizer.pretrained={base}", changes, "train.duration=1"))
    exported = load_strictly(config.run.dir / "final").config
    assert (exported.rope_parameters["rope_theta"], exported.eos_token_id) == (2e6, 7)
