import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from lab import open_lab, until, why_unavailable
from runs import TINY, assert_close, log_of, metrics, train

from framework import load_config


@pytest.fixture(scope="session")
def _lab():
    if reason := why_unavailable():
        (pytest.fail if os.environ.get("PRETRAIN_REQUIRE_CLUSTER") == "1" else pytest.skip)(reason)
    with open_lab() as lab:
        yield lab


@pytest.fixture
def lab(_lab):
    yield _lab
    _lab.run("head", "scancel", "--user=root")


@pytest.fixture
def on_login_node(lab, monkeypatch):
    """Commands in this process reach the lab's Slurm, and its jobs inherit the lab's environment."""
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    for name, value in (lab.env | {"PATH": f"{lab.state}/login:{lab.env['PATH']}"}).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def fake_bin(tmp_path, monkeypatch):
    """A folder that comes first on PATH, for stand-ins of a scheduler's commands."""
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    return tmp_path / "bin"


@dataclass(frozen=True)
class Trial:
    """A tiny run that a test can pause at a step."""

    folder: Path
    corpus: Path
    expected: list | None = None

    @property
    def arguments(self):
        factory = Path(__file__).with_name("held_model.py")
        overrides = {"run.dir": self.folder, "data.sources.0.path": self.corpus, "train.global_batch_size": 12}
        overrides |= {"model.factory": f"{factory}:build", "model.factory_args.folder": self.folder}
        return [str(TINY), *(f"{key}={value}" for key, value in overrides.items())]

    @property
    def config(self):
        return load_config(self.arguments[0], self.arguments[1:])

    @property
    def log(self):
        return log_of(self.config)

    def hold_after(self, step):
        self.folder.mkdir(exist_ok=True)
        (self.folder / "hold").write_text(str(step))

    def wait_until_held(self):
        until((self.folder / "held").exists, "the run to reach its hold")

    def assert_finished_like_one_process(self):
        assert_close(metrics(self.config), self.expected)
        assert (self.folder / "final" / "model.safetensors").exists()


@pytest.fixture(scope="session")
def single_process_curve(_lab, tmp_path_factory, corpus):
    return train(Trial(tmp_path_factory.mktemp("alone"), corpus).config)


@pytest.fixture
def trial(request, tmp_path, corpus, single_process_curve):
    return Trial(tmp_path / getattr(request, "param", "run"), corpus, single_process_curve)
