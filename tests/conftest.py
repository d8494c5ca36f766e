import os

# Before torch is imported. One thread makes sums repeat whatever the machine, and lets tests run side by side.
os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "GLOO_SOCKET_IFNAME": "lo"}
os.environ |= {"WANDB_MODE": "offline", "WANDB_SILENT": "true", "WANDB_ERROR_REPORTING": "false"}
os.environ |= {"PRETRAIN_RETRY_SECONDS": "0.2", "AWS_EC2_METADATA_DISABLED": "true"}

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


def pytest_collection_modifyitems(config, items):
    import torch

    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
