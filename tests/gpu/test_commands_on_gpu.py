"""LoRA, Mamba and the commands that use a trained model."""

import pytest
import torch
from bases import load_strictly, pretrained, save_base
from commands import figures, pretrain
from gpu import MARKS, comparing_values, on_gpu
from runs import log_of, metrics
from tiny_families import family

from framework import Trainer

pytestmark = MARKS


@pytest.mark.parametrize("kind", [pytest.param("lora", marks=pytest.mark.rehearsal), "mamba"])
def test_a_run_learns_and_the_commands_agree_with_it(tiny, tmp_path, kind):
    model = [*pretrained(save_base(tmp_path / "base")), "model.lora={r: 8}"] if kind == "lora" else [family("mamba")]
    config = tiny("run", *model, "train.duration=24", "optimizer.lr=2e-2", "eval.prompts=[the cat]")
    folder = config.run.dir

    def work():
        Trainer(config).train()
        pretrain("verify", folder)
        pretrain("report", folder)
        pretrain("export", folder, "--out", tmp_path / "export", *(["--merge"] if kind == "lora" else []))
        text = pretrain("generate", folder, "--prompt", "the cat")
        pretrain("replay", folder, "--step=22")
        plan = figures("plan", folder / "config.yaml", "--gpus=1")
        return figures("eval", folder), text, plan, torch.cuda.get_device_name()

    scores, text, plan, device = on_gpu(work)
    rows = metrics(config)
    assert device in log_of(config)
    with comparing_values():
        assert rows[-1]["train/loss"] < rows[0]["train/loss"] - 0.5
        assert scores["eval/loss"] == pytest.approx(rows[-1]["eval/loss"], abs=2e-2)
    assert text.startswith("the cat") and plan["precision"] == "bf16"
    assert load_strictly(tmp_path / "export").dtype == torch.bfloat16
