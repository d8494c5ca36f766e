"""Each parallel axis on two GPUs, and the doctor."""

import json

import pytest
import torch
from commands import call
from gpu import MARKS, comparing_values, on_gpu, train_all
from layouts import AXES, assert_follows, config_of, save_family
from runs import TINY

pytestmark = MARKS


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each rank")
def test_each_axis_follows_one_process(tmp_path):
    save_family("qwen3_moe", tmp_path / "base", router_aux_loss_coef=0.1)
    exact = ["train.precision=fp32", "train.tf32=false", "model.compile=false"]
    configs = [config_of(tmp_path, name, *exact, *overrides) for name, (_, overrides) in AXES.items()]
    train_all(alone := config_of(tmp_path, "alone", *exact))
    train_all(*configs, ranks=2)
    for config in configs:
        with comparing_values():
            assert_follows(config, alone)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_doctor_finds_nothing_wrong(tmp_path, corpus, ranks):
    paths = [f"run.dir={tmp_path / 'run'}", f"data.sources.0.path={corpus}", f"data.cache_dir={tmp_path / 'cache'}"]
    status, out, _ = on_gpu(lambda: call(["doctor", TINY, *paths, "--json"]), ranks)
    problems = json.loads(out)["problems"]
    assert {problem["check"] for problem in problems} <= {"result", "speed"}
    with comparing_values():
        assert (status, problems) == (0, [])
