"""Damaged tokens are caught before they are trained on, in today's stores and in those of version 1."""

import os
import shutil

import numpy as np
import pytest
from bases import small_tokenizer
from commands import call, pretrain
from runs import FIXTURES, assert_same_run, metrics, train

from framework import RunError, UserError, load_config


def zero_half(path):
    """With its size and its time of change kept."""
    status, content = path.stat(), path.read_bytes()
    kept = content[: len(content) // 2] if path.suffix == ".bin" else b""  # A small store has only one checksum.
    path.write_bytes(kept.ljust(len(content), b"\0"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("name", ["tokens.bin", "targets.bin", "ends.bin", "members.bin", "ends.sums"])
def test_no_step_trains_on_damage_and_the_next_start_repairs_it(tiny, tmp_path, name):
    (tmp_path / "pairs.jsonl").write_text("".join(f'{{"q": "{n} and {n}", "a": "{2 * n}"}}\n' for n in range(99)))
    settings = (
        f"data.sources=[{{path: {tmp_path}/pairs.jsonl, prompt: q, completion: a}}]",
        f"data.cache_dir={tmp_path / 'cache'}",
        "data.validation=null",
    )
    train(unbroken := tiny("unbroken", *settings))
    train(tiny("run", *settings, "run.stop_after_step=2"))
    for path in (tmp_path / "cache").rglob(name):
        zero_half(path)
    config = tiny("run", *settings)
    with pytest.raises(RunError, match="is damaged"):
        train(config)
    assert len(metrics(config)) <= 3
    train(config)
    assert_same_run(config, unbroken)


def test_verify_finds_damage_and_changes_nothing_and_prepare_repairs_it(tiny, tmp_path):
    train(config := tiny("run", f"data.cache_dir={tmp_path / 'cache'}", "run.stop_after_step=1"))
    assert "The tokens of text are intact" in pretrain("verify", config.run.dir)
    (tokens,) = (tmp_path / "cache").rglob("held-out/tokens.bin")
    content, before = tokens.read_bytes(), sorted(tmp_path.rglob("*"))
    zero_half(tokens)
    status, out, _ = call(["verify", config.run.dir])
    assert status == 1 and f"{tokens.parent} is damaged" in out and sorted(tmp_path.rglob("*")) == before
    pretrain("prepare", config.run.dir / "config.yaml")
    assert tokens.read_bytes() == content


@pytest.fixture
def v1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "v1", tmp_path / "v1"))
    return tmp_path / "v1"


def read_all():
    from transformers import AutoTokenizer

    from framework.data.corpus import open_corpus

    config = load_config("run/config.yaml")
    corpus = open_corpus(config.data, AutoTokenizer.from_pretrained("run/model"), seed=0, isolated=True, order=1)
    return [
        layout.row(row) for each in corpus.training.values() for layout in each.layouts for row in range(len(layout))
    ]


@pytest.mark.parametrize("name", ["tokens.bin", "targets.bin", "ends.bin", "words.bin"])
def test_a_store_of_version_1_is_checked_too(v1, name):
    assert pretrain("verify", "run").count("The tokens of") == pretrain("verify", "run").count("are intact") == 2
    for path in v1.glob(f"store/shards/*/{name}"):
        zero_half(path)
    assert call(["verify", "run"])[0] == 1
    with pytest.raises(RunError, match="is damaged"):
        read_all()


def test_the_rows_of_version_1_are_checked_against_what_they_are_made_from(v1):
    for path in v1.glob("store/rows/*/members.bin"):
        zero_half(path)
    with pytest.raises(RunError, match=r"rows/\w+ is damaged"):
        read_all()


def test_a_store_of_version_1_serves_where_it_cannot_be_written(v1, monkeypatch, caplog):
    before = sorted(v1.rglob("*"))
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    assert read_all() and sorted(v1.rglob("*")) == before and "has no checksums" in caplog.text


@pytest.mark.parametrize("keeps_its_time", [False, True])
def test_a_large_token_file_that_is_rewritten_in_part_refuses_the_resume(tiny, tmp_path, keeps_its_time):
    ids = np.random.default_rng(0).integers(1, 100, 20_000_000, np.uint16)
    ids.tofile(path := tmp_path / "train.bin")
    small_tokenizer().save_pretrained(tmp_path / "tokenizer")
    settings = f"tokenizer.pretrained={tmp_path / 'tokenizer'}", "data.validation=null", f"data.cache_dir={tmp_path}"
    train(tiny("run", *settings, f"data.sources.0.path={path}", "run.stop_after_step=1"))
    moved = shutil.copy(path, tmp_path / "moved.bin")
    train(config := tiny("run", *settings, f"data.sources.0.path={moved}", "run.stop_after_step=2"))
    status, ids[10_000:305_000] = os.stat(moved), 5
    ids.tofile(moved)
    if keeps_its_time:
        os.utime(moved, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert call(["verify", config.run.dir])[0] == 1
        pretrain("prepare", config.run.dir / "config.yaml")
    with pytest.raises(UserError, match="source 'text' has other content"):
        train(tiny("run", *settings, f"data.sources.0.path={moved}"))


@pytest.mark.parametrize("pattern", ["cache/tokenizers/*/tokenizer.json", "cache/sources/*.json", "run/model/*.json"])
def test_a_file_that_a_crash_cut_short_is_rebuilt(tiny, tmp_path, pattern):
    cache = f"data.cache_dir={tmp_path / 'cache'}"
    train(tiny("run", cache, "run.stop_after_step=1"))
    for path in tmp_path.glob(pattern):
        os.truncate(path, 20)
    train(config := tiny("run", cache))
    train(unbroken := tiny("unbroken", cache))
    assert_same_run(config, unbroken)
    assert len({(run.run.dir / "final/tokenizer.json").read_bytes() for run in (config, unbroken)}) == 1
