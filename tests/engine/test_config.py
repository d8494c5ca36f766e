"""The choice of the precision and the micro-batch."""

import os
from types import SimpleNamespace

import pytest
from ranks import on_ranks
from runs import log_of

from framework import Trainer, UserError
from framework.engine import hardware
from framework.engine.config import choose_precision
from framework.engine.zero_config import ZeroConfig
from framework.model.memory import MemoryModel


def test_the_micro_batch_is_the_largest_that_the_smallest_rank_can_hold(tiny):
    config = tiny("run", "train.global_batch_size=24", "train.duration=1")

    def work():
        MemoryModel.of_step = lambda _, micro_batch, __: SimpleNamespace(total=micro_batch)
        hardware.usable_memory = lambda *_: 5 if os.environ["RANK"] == "1" else 100
        Trainer(config).train()

    on_ranks(2, work)
    assert "micro-batch 4, accumulation 3" in log_of(config)


@pytest.mark.parametrize(
    ("wanted", "in_json", "launchers", "gpu", "expected"),
    [
        ("fp32", None, "no", "H100", "fp32"),
        ("auto", "fp16", "bf16", "H100", "fp16"),
        ("auto", None, "fp16", "H100", "fp16"),
        ("auto", None, "no", "H100", "bf16"),
        ("auto", None, "no", "V100", "fp16"),
        ("auto", None, "no", None, "fp32"),
    ],
)
def test_the_first_that_states_a_precision_decides(monkeypatch, wanted, in_json, launchers, gpu, expected):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launchers)
    devices = hardware.Hardware.of_gpu_type(gpu, 1) if gpu else hardware.Hardware("CPU", "cpu", 1, 1, 2**30)
    zero = ZeroConfig("a file", {in_json: {"enabled": True}}) if in_json else None
    assert choose_precision(wanted, devices, zero) == expected


def test_a_micro_batch_that_does_not_divide_is_blamed_on_the_file_that_states_it(tiny, tmp_path):
    (tmp_path / "ds.json").write_text('{"train_micro_batch_size_per_gpu": 4}')
    with pytest.raises(UserError, match=r"ds\.json: train_micro_batch_size_per_gpu is 4, which does not divide"):
        Trainer(tiny("run", f"train.deepspeed={tmp_path / 'ds.json'}")).train()
