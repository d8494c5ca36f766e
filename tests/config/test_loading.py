"""Reading a config."""

import json
from operator import attrgetter
from pathlib import Path

import pytest

from framework import load_config
from framework.config import dump_config
from framework.config.values import Span
from framework.system.errors import UserError


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, name="run.yaml"):
        (tmp_path / name).write_text(text)
        return load_config(tmp_path / name, overrides)

    return load


def test_numbers_are_read_as_people_write_them(load):
    config = load(
        "optimizer: {lr: 3e-4}\ntrain: {duration: 2.5B tokens}\ncheckpoint: {every: 10_000}", "eval.max_tokens=1.5M"
    )
    assert (config.optimizer.lr, config.eval.max_tokens) == (0.0003, 1_500_000)
    assert (config.train.duration, config.checkpoint.every) == (Span(2_500_000_000, "tokens"), Span(10_000))


def test_text_stays_text_whatever_it_looks_like(load):
    config = load("run: {dir: 1e3}\neval: {prompts: [no, 12:30, 007]}", "log.wandb.name=a: b # c")
    assert (str(config.run.dir), config.eval.prompts, config.log.wandb.name) == (
        "1e3",
        ("no", "12:30", "007"),
        "a: b # c",
    )


def test_json_and_yaml_give_the_same_config(load):
    tree = {"optimizer": {"lr": 1e-5, "betas": [0.8, 0.9]}, "model": {"config": {"model_type": "gpt2", "n_embd": 64}}}
    text = "optimizer: {lr: 1e-5, betas: [0.8, 0.9]}\nmodel: {config: {model_type: gpt2, n_embd: 64}}"
    assert load(json.dumps(tree), name="run.json") == load(text)


def test_overrides_reach_into_lists_and_can_append(load):
    config = load("data: {sources: [{path: a, column: body}]}", "data.sources.0.path=x", "data.sources.1.path=y")
    assert [(source.path, source.column) for source in config.data.sources] == [("x", "body"), ("y", None)]


def test_an_override_of_the_models_source_replaces_the_files():
    config = load_config("demo", ["model.pretrained=gpt2"])
    assert (config.model.pretrained, config.model.config) == ("gpt2", None)


@pytest.mark.parametrize(
    "key",
    [
        *("run.dir", "run.init_from", "log.dir", "log.wandb.env_file", "data.cache_dir"),
        *("model.pretrained", "model.config", "model.factory", "tokenizer.pretrained"),
    ],
)
def test_a_tilde_is_the_home_folder(key, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    assert str(attrgetter(key)(load_config("demo", [f"{key}=~/x"]))) == "/home/someone/x"


def test_a_resolved_config_loads_as_itself(load):
    config = load_config("demo", ["run.dir=1e3", "run.time_limit=23.5 h", "eval.prompts=['1', 'null', 'a\n b']"])
    assert load(dump_config(config)) == config


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("optimizer: {weight_dekay: 0}", [], "optimizer: unknown key 'weight_dekay'. Did you mean 'weight_decay'?"),
        ("{}", ["trian.duration=5"], "Did you mean 'train'?"),
        ("run:\n  seed: 1\n  seed: 2", [], "line 3: the key 'seed' is given twice"),
        ("run: [", [], "run.yaml, line 1"),
        ("- a", [], "must hold a mapping"),
        ("{}", ["optimizer.lr=fast"], 'optimizer.lr: got "fast"'),
        ("{}", ["optimizer.lr=true"], "optimizer.lr: expected a number"),
        ("{}", ["train.duration=3 min"], r"train.duration: expected a number of steps, or .*tokens"),
        ("{}", ["train.global_batch_size=0"], "train.global_batch_size: got .*greater than 0"),
        ("{}", ["data.sources.2.path=x"], "use an index from 0 to 0"),
        ("{}", ["train.max_steps=5"], "Did you mean train.duration"),
        ("{}", ["train.lr=1"], "Did you mean optimizer.lr"),
        ("seed: 1", [], "config: unknown key 'seed'. Did you mean run.seed"),
        ("{}", ["data.sources[0].path=x"], "as in data.sources.0.path"),
        ("data: {sources: [a.txt]}", [], "data.sources.0: got .* Write {path: FILE}"),
        ("{}", ["log.wandb=true"], "Write {} for its defaults"),
        ("{}", ["schedule.warmup=0.1"], "such as 10%"),
        ("model: {config: gpt2}", ["model.config.n_layer=1"], "set model.overrides.n_layer"),
        ("{}", ["optimizer.lr"], "write key=value"),
        ("model: {pretrained: a, config: b}", [], "pretrained and config exclude each other"),
        ("{}", ["eval.generation.temperature=0.5"], "no effect without sampling"),
        ("{}", ["optimizer={name: muon, implementation: fused_adam}"], "muon does not pair with .*fused_adam"),
    ],
)
def test_a_mistake_is_named(load, text, overrides, message):
    with pytest.raises(UserError, match=message):
        load(text, *overrides)


def test_a_duplicate_key_in_json_is_an_error(load):
    with pytest.raises(UserError, match="'seed' is given twice"):
        load('{"run": {"seed": 1, "seed": 2}}', name="run.json")


def test_a_misspelt_recipe_gets_a_suggestion():
    with pytest.raises(UserError, match="Did you mean 'demo'"):
        load_config("deno")


@pytest.mark.parametrize("overrides", ["optimizer.lr=1", {"optimizer.lr": 1}])
def test_overrides_are_a_list(overrides):
    with pytest.raises(TypeError, match="a list of strings"):
        load_config("demo", overrides)


def test_a_mapping_stands_for_a_file_and_is_left_as_it_is():
    tree = {"optimizer": {"lr": 1e-5}}
    config = load_config(tree, ["optimizer.eps=1"])
    assert (config.optimizer.lr, config.optimizer.eps, config.data.sources) == (1e-5, 1, ())
    assert tree == {"optimizer": {"lr": 1e-5}}
    assert load_config({"model": {"pretrained": Path("run/final")}}).model.pretrained == "run/final"


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "train:\n  duration:\u00a03\n  z_loss: 0\n", "Line 2 has a no-break space"),
        ("a.yaml", "run: {seed: 1}\ntrain:\u00a0\n  duration: 3\n", "Line 2 has a no-break space"),
        ("a.yaml", "train:\n  duration:\u202f3\n", "has a narrow no-break space"),
        ("a.yaml", "train:\n\u00a0\u00a0duration: 3\n", "has a no-break space"),
        ("a.yaml", "train: {duration:\u00a03}\n", "has a no-break space"),
        ("a.yaml", "train:\n  duration\u200b: 3\n", "has a zero width space"),
        ("a.yaml", "train:\n  z_loss: 0\n  duration\uff1a 3\n", "Line 3 has a fullwidth colon"),
        ("a.json", '{\n"train":\u00a0{}}', "Line 2 has a no-break space"),
    ],
)
def test_a_character_that_only_looks_like_a_space_or_a_colon_is_named(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(UserError, match=cause):
        load_config(tmp_path / name)


def test_a_no_break_space_in_a_text_stays(tmp_path, caplog):
    (tmp_path / "a.yaml").write_text("eval:\n  prompts:\n  - Question\u00a0:\u00a0quoi\n", encoding="utf-8")
    assert load_config(tmp_path / "a.yaml").eval.prompts == ("Question\u00a0:\u00a0quoi",)
    assert not caplog.text
    (tmp_path / "a.yaml").write_text("run:\n  dir: \u00a0out\n", encoding="utf-8")
    load_config(tmp_path / "a.yaml")
    assert "may not say what it seems to. Line 2 has a no-break space" in caplog.text
