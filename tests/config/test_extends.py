"""A config that extends another."""

import pytest

from framework import UserError, load_config
from framework.config.loading import self_contained


@pytest.fixture
def files(tmp_path):
    def write(**texts):
        for name, text in texts.items():
            (tmp_path / f"{name}.yaml").write_text(text)
        return tmp_path / f"{name}.yaml"

    return write


def test_a_files_keys_win_over_those_of_the_chain_that_it_extends(files):
    path = files(
        base="extends: demo\noptimizer: {lr: 1e-3, eps: 1e-6}\neval: {prompts: [a, b]}\n"
        "model: {config: {num_hidden_layers: 9}}",
        run="extends: base.yaml\noptimizer: {lr: 2e-3}\neval: {prompts: [c]}\n"
        "data: {validation: null}\nrun: {dir: 1e3}",
    )
    changes = ["optimizer.lr=2e-3", "optimizer.eps=1e-6", "eval.prompts=[c]", "model.config.num_hidden_layers=9"]
    expected = load_config("demo", [*changes, "data.validation=null", "run.dir=1e3"])
    assert load_config(path) == load_config({"extends": path}) == expected
    assert load_config(path, ["optimizer.eps=1"]).optimizer.eps == 1
    (copy := path.with_name("copy.yaml")).write_bytes(self_contained(path)[0])
    path.with_name("base.yaml").unlink()
    assert load_config(copy) == expected


def test_a_rival_key_or_another_family_replaces_the_bases(files):
    config = load_config(files(run="extends: demo\nmodel: {pretrained: gpt2}\ntokenizer: {pretrained: gpt2}"))
    assert (config.model.config, config.tokenizer.train) == (None, None)
    config = load_config(files(run="extends: demo\nmodel: {config: {model_type: gpt2}}"))
    assert config.model.config == {"model_type": "gpt2"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: base.yaml", r"base\.yaml: extends leads in a circle"),
        ("extends: dmeo", r"run\.yaml: extends: .* Did you mean 'demo'"),
        ("extends: [demo, base.yaml]", "one file or recipe"),
    ],
)
def test_a_wrong_base_is_refused_with_the_file_that_names_it(files, text, message):
    with pytest.raises(UserError, match=message):
        load_config(files(base="extends: run.yaml", run=text))
