import gc
import os
import shutil
import uuid

import environment  # noqa: F401
import pytest


@pytest.fixture(scope="session", autouse=True)
def _cache(tmp_path_factory):
    os.environ["PRETRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A JSON Lines file of short documents with some structure to learn."""
    from runs import write_corpus

    return write_corpus(tmp_path_factory.mktemp("corpus") / "corpus.jsonl")


@pytest.fixture
def tiny(tmp_path, corpus):
    """`tiny("name", "key=value", ...)` is the config of a tiny Llama's run in the folder `name`."""
    from runs import tiny_config

    return lambda name="run", *overrides: tiny_config(tmp_path / name, corpus, *overrides)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, corpus):
    """`trained(kind)` is the config of that kind of run, trained once. A test that changes it works on a copy."""
    from commands import OWN_MODULE
    from runs import tiny_config, train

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


@pytest.fixture(scope="session")
def _s3_server():
    from s3_server import S3Server

    return S3Server()


@pytest.fixture
def s3(_s3_server):
    """The server, with a new bucket at `s3.url`."""
    _s3_server.fault, _s3_server.url = lambda request: None, f"s3://bucket-{uuid.uuid4().hex}"
    _s3_server.client.create_bucket(Bucket=_s3_server.url.removeprefix("s3://"))
    _s3_server.requests.clear()
    return _s3_server


@pytest.fixture
def started_trials(monkeypatch):
    """The trials of a sweep or a ladder train in this process, which saves 10 s each. It lists their folders' names."""
    from commands import call

    from framework.tuning import launchers

    names = []

    def spawn(command, ranks, **_):
        names.append(next(word for word in reversed(command) if word.startswith("run.dir=")).rpartition("/")[2][:-1])
        return call(command[3:])[0]

    monkeypatch.setattr(launchers, "spawn", spawn)
    return names


def pytest_collection_modifyitems(config, items):
    import torch

    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.path.parent.name == "rehearsal" and "NULL_GPU_RUNTIME" not in os.environ:
            item.add_marker(pytest.mark.skip(reason="needs the null GPU: run `make test-rehearsal`"))
    gc.freeze()  # Each full collection would otherwise walk all that the libraries have imported.
