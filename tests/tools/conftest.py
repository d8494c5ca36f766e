"""Finished runs, trained once. A test that changes one works on a copy."""

import shutil

import pytest
from commands import OWN_MODULE
from runs import tiny_config, train


@pytest.fixture(scope="session")
def trained(tmp_path_factory, corpus):
    """`trained(kind)` is the config of that kind of run."""
    configs = {}

    def get(kind):
        if kind not in configs:
            overrides = {
                "plain": lambda: ["train.duration=24", "optimizer.lr=2e-2", "eval.prompts=[the cat]"],
                "module": lambda: [*OWN_MODULE, "eval.prompts=[the cat]"],
                "lora": lambda: [
                    f"model.pretrained={shutil.copytree(get('plain').run.dir / 'final', folder / 'base')}",
                    *("tokenizer.train=null", "tokenizer.add_tokens=[moon]", "model.lora={r: 2}"),
                    *("optimizer.lr=2e-2", "eval.prompts=[the cat]"),
                ],
            }
            folder = tmp_path_factory.mktemp(kind)
            config = tiny_config(folder / "run", corpus, *overrides[kind]())
            train(config)
            configs[kind] = config
        return configs[kind]

    return get


@pytest.fixture
def copy_of(trained, tmp_path):
    """`copy_of(kind)` is the folder of a copy of that run."""
    return lambda kind: shutil.copytree(trained(kind).run.dir, tmp_path / kind)
