"""Tasks of lm-evaluation-harness during training."""

import json

import pytest
import torch
from commands import figures
from layouts import train_each
from runs import DROPOUT, ZERO3, metrics, saved_tensors, train

from framework import UserError

pytest.importorskip("lm_eval")

STARTS = ["the cat", "a dog sees the", "my", "the cat likes a bird. my friend", "a dog follows"]
KINDS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "ends",
        "doc_to_target": "right",
        "num_fewshot": 1,
        "metric_list": [{"metric": "acc"}, {"metric": "brier_score"}],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "start",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": "start",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 6, "do_sample": False, "repetition_penalty": 3.0},
        "metric_list": [{"metric": "chrf"}],
    },
}


@pytest.fixture
def tasks(tmp_path):
    questions = [
        {"start": start, "ends": ["sees", "moon", "x"], "right": index % 2} for index, start in enumerate(STARTS)
    ]
    (tmp_path / "questions.jsonl").write_text("".join(json.dumps(question) + "\n" for question in questions))
    files = {"data_files": {"test": str(tmp_path / "questions.jsonl")}, "cache_dir": str(tmp_path)}
    shared = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test", "doc_to_text": "start"}
    for name, settings in KINDS.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, **shared, **settings}))
    return ",".join(str(tmp_path / f"{name}.yaml") for name in KINDS)


LAYOUTS = {
    "ddp": [],
    "zero3": [ZERO3],
    "fsdp": ["parallel.fsdp=true"],
    "sequence": ["parallel.sequence=2"],
    "tensor": ["parallel.tensor=2"],
    "pipeline": ["parallel.pipeline=2"],
}


@pytest.mark.parametrize(
    "layout",
    [pytest.param(name, marks=pytest.mark.slow if name == "zero3" else pytest.mark.matrix) for name in LAYOUTS],
)
def test_scores_across_the_ranks_equal_those_of_the_export_and_change_no_weight(tiny, tasks, layout):
    keys = [*LAYOUTS[layout], DROPOUT, "optimizer.lr=2e-2", "checkpoint.export_every=4"]
    keys += [
        f"model.config.{key}" for key in ("num_attention_heads=2", "num_key_value_heads=2", "intermediate_size=36")
    ]
    keys += ["train.stages=[{start: 4, seq_len: 32, overrides: {rope_theta: 50}}]"]
    on, off = tiny("on", *keys, f"eval.tasks=[{tasks}]"), tiny("off", *keys)
    train_each(2, [on, off])
    torch.testing.assert_close(saved_tensors(on.run.dir), saved_tensors(off.run.dir), rtol=0, atol=0)
    for step in (4, 8):
        expected = figures("eval", on.run.dir / f"exports/step-{step:08d}", "--tasks", tasks)
        expected = {key: value for key, value in expected.items() if "chrf_stderr" not in key}
        assert len(expected) >= 5 and expected["tasks/writing/chrf"] > 0
        assert {key: metrics(on)[step - 1][key] for key in expected} == pytest.approx(expected, rel=1e-5)


def test_one_process_scores_a_task_as_eval_does(tiny, tasks):
    row = train(config := tiny("run", f"eval.tasks=[{tasks.split(',')[0]}]"))[-1]
    expected = figures("eval", config.run.dir / "final", "--tasks", config.eval.tasks[0])
    assert len(expected) >= 2 and {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-5)


def test_a_task_that_cannot_be_loaded_is_refused_before_the_first_step(tiny, tmp_path):
    (tmp_path / "task.yaml").write_text("task: broken\ndataset_path: json\ndataset_kwargs: {data_files: none.jsonl}")
    with pytest.raises(UserError, match=r"eval\.tasks: cannot load"):
        train(tiny("run", f"eval.tasks=[{tmp_path / 'task.yaml'}]"))


@pytest.mark.parametrize("settings", [{"max_gen_toks": 24}, {"max_new_tokens": 99}, {}])
def test_a_task_that_would_fill_the_context_is_refused_before_the_first_step(tiny, tasks, tmp_path, settings):
    task = json.loads((file := tmp_path / "writing.yaml").read_text())
    file.write_text(json.dumps(task | {"generation_kwargs": {"until": ["."], **settings}}))
    with pytest.raises(UserError, match="leaves no room for its prompt"):
        train(config := tiny("run", f"eval.tasks=[{tasks}]"))
    assert not (config.run.dir / "metrics.jsonl").exists()
