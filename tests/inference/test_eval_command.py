import json
import math
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
from commands import OWN_MODULE, Bigram, figures, pretrain, refusal
from runs import ROOT, metrics, train, weights
from transformers import AutoModelForCausalLM, AutoTokenizer

FIGURES = ("eval/loss", "eval/perplexity", "eval/bits_per_byte")
QUESTIONS = [
    {"start": start, "ends": [" likes the moon.", " sees a bird.", " rrrr vvv wwww."], "right": right}
    for start, right in [("the cat", 0), ("a dog", 1), ("my friend", 2), ("a dog", 0)]
]


@torch.no_grad()
def by_transformers(name, text, window):
    """The summed loss of every token and an end token, in windows that do not overlap, and their number."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    end = tokenizer.eos_token_id
    ids = torch.tensor([end, *tokenizer.encode(text, add_special_tokens=False, verbose=False), end])
    rows = [ids[start : start + window + 1] for start in range(0, len(ids) - 1, window)]
    losses = (
        F.cross_entropy(model(row[None, :-1]).logits[0].double(), row[1:], reduction="sum").item() for row in rows
    )
    return sum(losses), len(ids) - 1


def assert_agrees(found, name, text, window):
    loss, tokens = by_transformers(name, text, window)
    expected = [loss / tokens, math.exp(loss / tokens), loss / math.log(2) / len(text.encode())]
    assert [found[key] for key in FIGURES] == pytest.approx(expected, rel=1e-5)
    assert found["eval/tokens"] == tokens


@pytest.mark.parametrize("kind", ["plain", "lora", "module"])
def test_a_checkpoint_scores_as_it_did_in_training(trained, kind):
    config = trained(kind)
    rows = {row["step"]: row for row in metrics(config)}
    last = max(rows)
    places = {config.run.dir: last, config.run.dir / f"checkpoints/step-{last - 4:08d}": last - 4}
    if kind != "module":
        places[config.run.dir / "final"] = last
    for place, step in places.items():
        found = figures("eval", place)
        assert [found[key] for key in FIGURES] == pytest.approx([rows[step][key] for key in FIGURES], rel=1e-5)


def test_any_folder_on_any_text_agrees_with_transformers(trained, tmp_path):
    model = shutil.copytree(trained("plain").run.dir / "final", tmp_path / "model")
    texts = {"long": "the cat sees a bird. my friend likes the river. " * 9, "short": "a dog"}
    for name, text in texts.items():
        (tmp_path / f"{name}.txt").write_text(text)
        assert_agrees(figures("eval", model, "--data", tmp_path / f"{name}.txt", "data.seq_len=32"), model, text, 32)
    both = figures("eval", model, *(f"--data={tmp_path / name}.txt" for name in texts), "data.seq_len=32")
    assert both[f"eval/{tmp_path}/short.txt/loss"] == pytest.approx(
        by_transformers(model, "a dog", 32)[0] / 6, rel=1e-5
    )
    assert both["eval/tokens"] == sum(len(text) + 1 for text in texts.values())


@pytest.mark.slow
def test_gpt2_agrees_with_transformers(tmp_path):
    text = (ROOT / "framework/training/restoring.py").read_text()[:3000] + "Naïve façade, 東京. " * 8
    (tmp_path / "text.txt").write_text(text)
    found = figures("eval", "openai-community/gpt2", "--data", tmp_path / "text.txt")
    assert found["eval/tokens"] > 1024
    assert_agrees(found, "openai-community/gpt2", text, 1024)


def test_overrides_describe_the_source_and_a_budget_is_reported(trained, tmp_path, caplog):
    (tmp_path / "rows.jsonl").write_text((json.dumps({"body": "the cat sees a bird."}) + "\n") * 20)
    arguments = ["eval", trained("plain").run.dir, "--data", tmp_path / "rows.jsonl"]
    arguments += ["data.validation.sources.0.column=body", "data.sources.0.path=/gone"]
    assert figures(*arguments)["eval/tokens"] <= 240
    assert "10 of 18 rows were read" in caplog.text
    assert "eval/tokens         420" in pretrain(*arguments, "eval.max_tokens=null")


def test_a_run_whose_model_came_from_python_is_scored(tiny, trained):
    folder = trained("plain").run.dir / "final"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for name, model in {
        "theirs": AutoModelForCausalLM.from_pretrained(folder),
        "own": Bigram(len(tokenizer), 12),
    }.items():
        config = tiny(name, "model.config=null", "tokenizer.train=null", "train.duration=2")
        expected = train(config, model=model, tokenizer=tokenizer)[-1]["eval/loss"]
        if name == "own":
            assert "model.factory=" in refusal("eval", config.run.dir)
            assert "is of another model" in refusal("eval", config.run.dir, OWN_MODULE[0], "model.factory_args.width=5")
        found = figures("eval", config.run.dir, *OWN_MODULE * (name == "own"))
        assert found["eval/loss"] == pytest.approx(expected, rel=1e-5)


def test_mistakes_are_named(trained, copy_of, tmp_path):
    run = trained("plain").run.dir
    alone = shutil.copytree(run / "final", tmp_path / "alone")
    assert "--data PATH" in refusal("eval", alone)
    assert "'optimizer.lr' has no effect" in refusal("eval", run, "optimizer.lr=1")
    assert "model.pretrained names an adapter's base" in refusal("eval", run, f"model.pretrained={alone}")
    assert "data.seq_len is 100000" in refusal("eval", run, "data.seq_len=100k")
    assert "does not exist" in refusal("eval", tmp_path / "missing")
    assert "Name the run instead" in refusal("eval", trained("module").run.dir / "final")
    shutil.rmtree((copy := copy_of("plain")) / "model")
    assert "copy RUN_DIR/model/" in refusal("eval", copy)


def test_a_run_without_checkpoints_is_scored_by_its_final_model(trained, copy_of):
    shutil.rmtree((copy := copy_of("plain")) / "checkpoints")
    assert figures("eval", copy)["eval/loss"] == pytest.approx(metrics(trained("plain"))[-1]["eval/loss"], rel=1e-5)


@pytest.fixture
def task(tmp_path):
    (tmp_path / "endings.jsonl").write_text("".join(json.dumps(question) + "\n" for question in QUESTIONS))
    settings = {
        "task": "endings",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "endings.jsonl")}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "start",
        "doc_to_choice": "ends",
        "doc_to_target": "right",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}, {"metric": "brier_score"}],
    }
    (tmp_path / "endings.yaml").write_text(json.dumps(settings))
    return tmp_path / "endings.yaml"


@pytest.mark.parametrize("kind", ["plain", "module"])
def test_the_harness_scores_a_local_task(trained, task, tmp_path, kind):
    pytest.importorskip("lm_eval")

    run = trained(kind).run.dir
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    if kind == "plain":
        scored = pretrain("export", run, "--out", tmp_path / "export").strip()
        model = AutoModelForCausalLM.from_pretrained(scored)
    else:
        scored, model = run, Bigram(len(tokenizer), 12)
        model.load_state_dict(weights(trained(kind)))

    @torch.no_grad()
    def likelihood(start, end):
        ids = torch.tensor(tokenizer.encode(start + end))
        output = model(ids[None, :-1])
        return -F.cross_entropy(getattr(output, "logits", output)[0, -len(end) :], ids[-len(end) :], reduction="sum")

    chances = torch.tensor([[likelihood(q["start"], end) for end in q["ends"]] for q in QUESTIONS]).softmax(1)
    right = torch.tensor([question["right"] for question in QUESTIONS])
    found = figures("eval", scored, "--tasks", task)
    assert found["tasks/endings/acc"] == (chances.argmax(1) == right).float().mean()
    assert found["tasks/endings/brier_score"] == pytest.approx(
        (chances - F.one_hot(right, 3)).square().sum(1).mean().item(), rel=1e-4
    )
    assert "eval/loss" not in found


def test_tasks_without_the_extra_say_how_to_install_it(trained, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval.tasks", None)
    assert "pip install lm-eval" in refusal("eval", trained("plain").run.dir, "--tasks", "hellaswag")


def test_an_export_is_scored_with_the_isolation_that_auto_chose_for_its_run(tiny):
    train(tiny("run", "data.isolate_documents=false", "run.stop_after_step=4"))
    last = train(config := tiny("run"))[-1]
    assert figures("eval", config.run.dir / "final")["eval/loss"] == pytest.approx(last["eval/loss"], rel=1e-6)
    shutil.rmtree(config.run.dir / "checkpoints")
    assert figures("eval", config.run.dir / "final")["eval/loss"] == pytest.approx(last["eval/loss"], rel=1e-6)
