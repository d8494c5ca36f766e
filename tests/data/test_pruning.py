"""`pretrain cache`."""

import os
import shutil
import time

import pytest
from commands import pretrain, refusal
from ranks import Ranks, wait_for
from runs import ENDLESS, TINY, is_training, write_corpus

from framework import Trainer
from framework.data import usage


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PRETRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def age(folder, days):
    for path in folder.rglob("*"):
        os.utime(path, (time.time() - days * 86400,) * 2)


def files_in(folder):
    return {path: path.stat().st_size for path in folder.rglob("*") if path.is_file() and "readers" not in path.parts}


def line_of(name, listing):
    (line,) = (line for line in listing.splitlines() if str(name) in line)
    return line


def test_only_what_is_old_is_removed_and_the_listing_says_so_first(cache, tmp_path, corpus):
    assert "Nothing is cached" in pretrain("cache")
    (compiled := cache / "compiled/node-0/kernels").mkdir(parents=True)
    (compiled / "a.so").write_bytes(bytes(3 * 1024))
    old = write_corpus(tmp_path / "old.jsonl", seed=1)
    for path in (old, corpus):
        pretrain("prepare", TINY, f"data.sources.0.path={path}")
    (cache / "tokens/shards/notes.txt").write_text("A user's own file.")
    age(cache, 40)
    pretrain("inspect", TINY, f"data.sources.0.path={corpus}", "--step=1")
    before, listing = files_in(cache), pretrain("cache")
    assert "3 KiB" in line_of("node-0", listing)
    assert [("would remove" in line_of(name, listing)) for name in (old, corpus, "node-0")] == [True, False, True]
    assert time.strftime("%Y-%m-%d", time.localtime(time.time() - 40 * 86400)) in line_of(old, listing)
    assert "Freed 0 B" in pretrain("cache", "--prune", "--older-than=41")
    assert files_in(cache) == before

    assert "will be removed" in line_of(old, pretrain("cache", "--prune"))
    assert not compiled.parent.exists()
    assert len(list(cache.glob("tokens/shards/*/tokens.bin"))) == 1
    assert (cache / "tokens/shards/notes.txt").exists()
    kept = files_in(cache)
    pretrain("prepare", TINY, f"data.sources.0.path={corpus}")
    assert files_in(cache) == kept


def test_a_shard_stays_while_a_recent_store_shares_it(cache, corpus):
    pretrain("prepare", TINY, f"data.sources.0.path={corpus}")
    age(cache, 40)
    pretrain("prepare", TINY, f"data.sources.0.path={corpus}")
    (manifest,) = cache.glob("tokens/sources/*")
    os.utime(shutil.copy(manifest, manifest.with_stem("0" * 32)), (0, 0))
    assert (len(list(cache.glob("tokens/sources/*"))), len(shards := list(cache.glob("tokens/shards/*")))) == (2, 1)
    pretrain("cache", "--prune")
    assert (len(list(cache.glob("tokens/sources/*"))), list(cache.glob("tokens/shards/*"))) == (1, shards)


def test_what_a_live_run_reads_stays_even_if_its_source_has_changed(cache, tiny, tmp_path, corpus):
    source = shutil.copy(corpus, tmp_path / "live.jsonl")
    config = tiny("run", *ENDLESS, f"data.sources.0.path={source}", f"data.cache_dir={cache / 'own'}")
    with Ranks(1, lambda: Trainer(config).train()):
        wait_for(is_training(config))
        read = files_in(cache / "own/shards")
        write_corpus(source, seed=2)
        pretrain("prepare", config.run.dir / "config.yaml")
        pretrain("prepare", TINY, f"data.sources.0.path={corpus}", f"data.cache_dir={cache / 'own'}")
        (cache / "own/node-3").write_text("A user's own file.")
        age(cache, 400)
        listing = pretrain("cache", cache / "own", "--prune", "--older-than=0")
        assert sorted("in use" in line for line in listing.splitlines() if str(source) in line) == [False, True]
        assert "will be removed" in line_of(corpus, listing)
        assert read.items() <= files_in(cache).items()
    age(cache, 400)
    pretrain("cache", cache / "own", "--prune")
    assert not [*cache.glob("own/shards/*"), *cache.glob("own/readers/*")]
    assert (cache / "own/node-3").exists()
    assert "is not a token cache" in refusal("cache", tmp_path)


def test_nothing_is_pruned_while_a_process_tokenizes_or_compiles(cache, corpus):
    pretrain("prepare", TINY, f"data.sources.0.path={corpus}")
    (compiled := cache / "compiled/node-3").mkdir(parents=True)
    with usage.reading(cache / "tokens"), usage.reading(compiled.parent, [compiled]):
        age(cache, 400)
        assert pretrain("cache", "--prune").count("in use") == 2
    assert compiled.exists()
    assert list(cache.glob("tokens/shards/*"))
