"""From a spike in the report to the line that caused it."""

import gzip
import html
import json
import random
import re
import shlex
import shutil
import subprocess
import sys

import pyarrow
import pytest
from commands import figures, pretrain, refusal
from pyarrow import parquet
from ranks import on_ranks
from runs import DROPOUT, FIXTURES, ZERO3, At, metrics, spike_after, train, write_corpus

from framework import load_config
from framework.data.loader import CorpusLoader, open_corpora
from framework.data.pipeline import prepare
from framework.data.provenance import passages_of
from framework.model.tokenizer import build_tokenizer


def files_in(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in [folder, *folder.rglob("*")]
    }


def write_records(path, texts):
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.table({"text": texts}), path, row_group_size=7000)
    else:
        path.write_bytes(gzip.compress("".join(json.dumps({"text": text}) + "\n" for text in texts).encode(), 1))


def plant(config, path, texts, step):
    """Garble a record that the step reads, by shuffling its letters, which moves no token. Return its line."""
    write_records(path, texts)
    prepare(config.data, tokenizer := build_tokenizer(config))
    loader = CorpusLoader(config, open_corpora(config, config.data, tokenizer, True), {})
    stream = loader.stream_at(step)
    passages = [each for sample in loader.samples(step) for each in passages_of(stream, sample)]
    token = max(passages, key=lambda passage: len(passage.columns)).token
    line = next(line for line, text in enumerate(texts, 1) if (token := token - len(text) - 1) < 0)
    texts[line - 1] = "".join(random.Random(0).sample(texts[line - 1], len(texts[line - 1])))
    write_records(path, texts)
    return line


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("records.jsonl.gz", marks=pytest.mark.slow),
        pytest.param("records.parquet", marks=pytest.mark.matrix),
    ],
)
def test_the_report_and_a_replay_lead_to_one_garbled_record_among_100_000(tiny, tmp_path, name):
    texts = [json.loads(line)["text"] for line in write_corpus(tmp_path / "clean", 100_000).read_text().splitlines()]
    keys = [
        "data={seq_len: 96, validation: null}",
        f"data.sources.0.path={tmp_path / name}",
        "optimizer.lr=1e-2",
        "log.every=10",
    ]
    config = tiny("run", *keys, "train={duration: 200, global_batch_size: 8}", "checkpoint.every=50", "eval.every=null")
    line = plant(config, tmp_path / name, texts, 163)
    train(config)
    page, before = (config.run.dir / pretrain("report", config.run.dir).strip()).read_text(), files_in(config.run.dir)
    (command,) = re.findall(r"<pre>pretrain (replay .*?)</pre>", page)

    result = figures(*shlex.split(html.unescape(command)))
    assert (result["step"], result["matches"], result["checkpoint"][-3:]) == (163, True, "150")
    worst = result["documents"][0]
    assert (worst["source"], worst["file"], worst["line"]) == ("source0", str(tmp_path / name), line)
    assert worst["text"] in texts[line - 1] and result["layers"][0]["grad_norm_growth"] > 1.5
    assert sum(each["tokens"] for each in result["documents"]) == 8 * 96
    assert sum(each["tokens"] * each["loss"] for each in result["documents"]) / (8 * 96) == pytest.approx(
        result["loss"]
    )
    assert "step 163 has the highest loss" in pretrain("replay", config.run.dir, "--step=170")
    shown = pretrain(*shlex.split(html.unescape(command)))
    assert "matches the log bit for bit" in shown and f"{tmp_path / name}:{line} " in shown
    assert files_in(config.run.dir) == before

    pretrain(*shlex.split(shown.splitlines()[-1])[1:])
    assert "pretrain replay" not in (tmp_path / pretrain("report", tmp_path / "run-skipped").strip()).read_text()
    assert metrics(load_config(tmp_path / "run-skipped/config.yaml"))[-1]["train/skipped_steps"] == 1


def test_a_fault_that_does_not_repeat_is_told_from_bad_data(tiny):
    flipped_bit = At(5, lambda run: run.model.model.norm.weight.data[0].mul_(2**4))
    train(config := tiny("run", DROPOUT), callbacks=[flipped_bit])
    assert figures("replay", config.run.dir, "--step=3")["matches"] is True, "from the fresh weights"
    result = figures("replay", config.run.dir, "--step=7")
    assert (result["matches"], result["first_difference"]["step"]) == (False, 6)
    assert "suspect the hardware" in pretrain("replay", config.run.dir, "--step=7")


@pytest.mark.slow
def test_a_replay_on_any_layout_follows_stages_and_changed_mixtures(tiny, tmp_path):
    keys = [
        f"data.sources.1.path={write_corpus(tmp_path / 'other.jsonl', seed=1)}",
        "checkpoint.every=3",
        "data.fim={}",
    ]
    keys += ["train.stages=[{start: 4, seq_len: 32, global_batch_size: 4, overrides: {rope_theta: 9}}]"]
    keys += ["train.stages.1={start: 7, micro_batch_size: 2}"]
    keys += [
        f"model.config.{key}" for key in ("num_attention_heads=2", "num_key_value_heads=2", "intermediate_size=36")
    ]
    train(tiny("run", *keys, "parallel.tensor=2", "run.stop_after_step=6"), 2)
    train(config := tiny("run", *keys, "data.sources.1.weight=0", "optimizer.lr=1e-2"))
    alone = figures("replay", config.run.dir, "--step=5")
    assert alone["matches"] and {each["source"] for each in alone["documents"]} == {"text", "source1"}
    assert figures("replay", config.run.dir, "--step=8")["matches"]
    layouts = [[], ["parallel={}", ZERO3], ["parallel={sequence: 2}"], ["parallel={pipeline: 2}"]]
    for printed in on_ranks(
        2, lambda: [pretrain("replay", config.run.dir, *own, "--step=5", "--json") for own in layouts]
    )[0]:
        result = json.loads(printed)
        assert result["matches"] and [each["name"] for each in result["layers"]] == [
            each["name"] for each in alone["layers"]
        ]
        assert len(result["documents"]) == len(alone["documents"])
        worst, expected = result["documents"][0], alone["documents"][0]
        assert (worst["line"], worst["loss"]) == (expected["line"], pytest.approx(expected["loss"], rel=1e-4))


@pytest.mark.matrix
def test_nproc_prints_one_result(trained):
    command = [
        sys.executable,
        "-m",
        "framework",
        "replay",
        trained("plain").run.dir,
        "--step=22",
        "--nproc=2",
        "--json",
    ]
    assert json.loads(subprocess.run(command, capture_output=True, check=True, timeout=200).stdout)["matches"] is True


def test_a_step_that_was_rolled_back_is_replayed_as_it_was_first_taken(tiny):
    spike = spike_after(6)
    train(
        config := tiny(
            "run", "stability.rollback={window: 4, skip_before: 1, sigma: 1k}", "checkpoint={every: 1, keep: null}"
        ),
        callbacks=[spike],
    )
    result = figures("replay", config.run.dir, "--step=7")
    assert (result["matches"], result["loss"]) == (True, train(tiny("plain"))[6]["train/loss"]) and result["documents"]
    assert figures("replay", config.run.dir, "--step=8")["matches"] is True
    assert figures("replay", config.run.dir, "--step=6")["matches"] is None


def test_a_config_that_has_changed_since_the_last_checkpoint_is_not_taken_for_bad_hardware(tiny):
    train(tiny("run", "train.duration=4"))
    train(config := tiny("run", "checkpoint.keep=1"))
    assert figures("replay", config.run.dir, "--step=2")["matches"] is True, "it warmed up alike"
    assert figures("replay", config.run.dir, "--step=6")["matches"] is None
    assert "after step 4, train.duration was 4, and is 8" in pretrain("replay", config.run.dir, "--step=6")


def test_a_branch_is_replayed_from_its_parents_checkpoint(tiny):
    train(parent := tiny("parent", "run.stop_after_step=4"))
    train(config := tiny("branch", f"run.init_from={parent.run.dir}", "schedule.name=cooldown", "log.every=3"))
    train(child := tiny("child", f"run.init_from={parent.run.dir}", "run.init_weights_only=true"))
    train(tiny("parent"))
    assert figures("replay", child.run.dir, "--step=2")["matches"] is True
    assert figures("replay", config.run.dir, "--step=5")["matches"] is True
    assert "Replay the parent" in refusal("replay", config.run.dir, "--step=4")
    assert "has reached only step 8" in refusal("replay", config.run.dir, "--step=9")


def test_a_run_of_release_1_is_replayed(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "v1", tmp_path / "v1"))
    result = figures("replay", "run", "data.sources.0.path=text.jsonl", "data.sources.1.path=pairs.jsonl", "--step=2")
    assert result["matches"] is True and all(each["line"] for each in result["documents"])
