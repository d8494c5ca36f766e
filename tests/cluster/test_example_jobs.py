"""The examples of extensions, from their YAML and Python files alone, under ZeRO-3 and real Slurm."""

import shutil

import pytest
import torch
from commands import figures, pretrain
from examples_reference import assert_is_the_average
from lab import until
from runs import ROOT, TINY, assert_close, metrics, train
from transformers import AutoModelForCausalLM

from framework import load_config
from framework.cluster.status import JobRecord
from framework.system.run_folder import RunFolder

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("cluster"), pytest.mark.timeout(1200)]


@pytest.fixture
def project(tmp_path, monkeypatch, corpus):
    """A folder with the examples, in which the `demo` that they extend is a tiny run."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    keys = f"run: {{dir: runs/demo}}\ndata:\n  sources: [{{name: text, path: {corpus}}}]\n"
    (tmp_path / "examples/demo").write_text(f"extends: {TINY}\n{keys}")
    return tmp_path


def submit(*arguments):
    pretrain("submit", *arguments, "train.deepspeed=zero3", "--scheduler=slurm", "--nodes=2", "--time=10h")
    return JobRecord.read(RunFolder(load_config(arguments[0]).run.dir)).id


@pytest.mark.matrix
def test_distillation_from_a_frozen_teacher(lab, on_login_node, project):
    train(load_config("examples/demo", ["optimizer.lr=2e-2"]))
    expected = train(
        alone := load_config("examples/distill.yaml", ["run.dir=alone", "checkpoint={every: 1, keep: null}"])
    )
    student = pretrain("export", "alone/checkpoints/step-00000007", "--out", "student").strip()
    ids, labels, positions = map(torch.tensor, figures("inspect", alone.run.dir / "config.yaml", "--step=8").values())
    models = map(AutoModelForCausalLM.from_pretrained, (student, "runs/demo/final"))
    own, taught = ((model(ids, position_ids=positions, use_cache=False).logits / 2).softmax(-1) for model in models)
    divergence = (taught * (taught / own).log()).sum(-1)[labels != -100].mean()
    assert expected[-1]["train/loss/teacher"] == pytest.approx(0.5 * 4 * divergence.item(), rel=1e-4)

    job = submit("examples/distill.yaml")
    (project / "examples/demo").unlink()  # The job has a copy that needs no other config.
    assert lab.wait_until_over(job) == ("COMPLETED", 0)
    assert_close(metrics(load_config("runs/distilled/config.yaml")), expected)


@pytest.mark.slow
def test_an_average_of_the_weights_across_a_requeue(lab, on_login_node, project):
    held = f"callbacks.1={{factory: '{ROOT}/tests/support/lab_code.py:Hold', args: {{step: 3}}}}"
    job = submit("examples/average.yaml", held, "checkpoint={every: 1, keep: null}", "stability.rollback={}")
    run = project / "runs/averaged"
    until((run / "held").exists, "the run to reach its hold")
    lab.run("head", "scancel", "--batch", "--signal=USR1", job)
    assert lab.wait_until_over(job) == ("COMPLETED", 1)
    log = (run / "train.log").read_text()
    assert "Resuming from step 3" in log and log.count("ZeRO-3") == 2
    assert_is_the_average(run, 0.95)
