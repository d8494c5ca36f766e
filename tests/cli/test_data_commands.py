"""`pretrain prepare` and `pretrain inspect`, and every format through the Trainer."""

import json
import math

import pytest
from corpora import (
    TEXT_FORMATS,
    TOKEN_FORMATS,
    documents,
    encoded,
    tokenizer,
    write_jsonl,
    write_text_format,
    write_token_format,
)

from framework import load_config
from framework.cli import main
from framework.data.loader import CorpusLoader

MODEL = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXTS = documents(40)


def config_file(folder, *sources, **data):
    tokenizer().save_pretrained(folder / "tokenizer")
    config = {
        "run": {"dir": str(folder / "run"), "seed": 5},
        "model": {"config": MODEL},
        "tokenizer": {"pretrained": str(folder / "tokenizer")},
        "data": {
            "seq_len": 16,
            "sources": sources,
            "cache_dir": str(folder / "cache"),
            "validation": {"fraction": 0.1},
            **data,
        },
        "train": {"duration": 4, "global_batch_size": 4},
        "optimizer": {"lr": 0.02},
        "schedule": {"warmup": 1},
        "eval": {"at_start": True},
    }
    (folder / "run.json").write_text(json.dumps(config))
    return str(folder / "run.json")


def pretrain(capsys, *arguments):
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit:
        main(list(arguments))
    return exit.value.code, *capsys.readouterr()


def train(path):
    from framework import Trainer

    Trainer(config := load_config(path)).train()
    return [json.loads(line) for line in (config.run.dir / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("kind", TEXT_FORMATS + TOKEN_FORMATS)
def test_each_format_trains(tmp_path, kind):
    if kind in TEXT_FORMATS:
        source = write_text_format(kind, tmp_path, TEXTS)
    else:
        source = write_token_format(kind, tmp_path, encoded(TEXTS))
    first, *_, last = (row["eval/loss"] for row in train(config_file(tmp_path, source)) if "eval/loss" in row)
    assert first == pytest.approx(math.log(len(tokenizer())), abs=0.1)
    assert last < first - 0.2


def test_inspect_shows_the_batch_that_the_trainer_used(tmp_path, capsys, monkeypatch):
    sources = [
        {"name": name, "path": str(write_jsonl(tmp_path / f"{name}.jsonl", documents(20, name)))} for name in "ab"
    ]
    path = config_file(tmp_path, *sources, fim={}, stages=[{"start": "50%", "weights": {"b": 1}}])
    used, batch = {}, CorpusLoader.batch
    with monkeypatch.context() as patch:
        patch.setattr(CorpusLoader, "batch", lambda self, step: used.setdefault(step, batch(self, step)))
        train(path)
    for step in range(1, 5):
        status, out, _ = pretrain(capsys, "inspect", path, "--step", str(step), "--json")
        expected = used[step]
        assert status == 0
        assert json.loads(out) == {
            key: getattr(expected, key).tolist() for key in ("input_ids", "labels", "position_ids")
        }


def test_inspect_marks_what_is_read_but_not_learnt(tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", [{"q": "ABC", "a": "D"}, {"q": "E", "a": "F"}])
    config = config_file(tmp_path, {"path": str(path), "prompt": "q", "completion": "a"}, validation=None)
    _, out, _ = pretrain(capsys, "inspect", config, "train.global_batch_size=1", "--step", "3")
    assert out == f"--- step 3, row 1 of 1: row 0 of source0, from {path}:1, 2\n⟦ABC\n⟧D</s>⟦E\n⟧F</s>\n"


def test_prepare_reports_and_a_mistake_exits_with_status_2(tmp_path, capsys):
    path = config_file(tmp_path, write_text_format("jsonl", tmp_path, TEXTS))
    for arguments, status, message in [
        (["--shard", "2/2"], 2, "I from 0 to N - 1"),
        (["data.sources.0.column=body"], 2, "corpus.jsonl, line 1: there is no column 'body'"),
        (["--shard", "1/2"], 0, "Job 1/2 is done"),
        (["--shard", "0/2"], 0, "source0: 40 documents"),
    ]:
        code, _, err = pretrain(capsys, "prepare", path, *arguments)
        assert code == status and message in err
