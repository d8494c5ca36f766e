"""A token store in a bucket."""

import os

import numpy as np
import pytest
from commands import call, pretrain
from corpora import corpus_of, documents, write_jsonl
from ranks import on_ranks
from runs import assert_close, assert_same_run, log_of, metrics, train

from framework import RunError, Trainer
from framework.data import order, parts, read_ahead
from framework.data.loader import CorpusLoader
from framework.data.rows import Windows
from framework.distributed.parallel_dims import ParallelDims


def fetched(s3):
    """The size of each request for tokens."""
    spans = (each.range[6:].split("-") for each in list(s3.requests) if each.range and each.path.endswith("tokens.bin"))
    return [int(last) + 1 - int(first) for first, last in spans]


@pytest.fixture
def sources(tmp_path, corpus):
    pairs = write_jsonl(tmp_path / "pairs.jsonl", [{"q": f"{n} and {n}", "a": f"{2 * n}"} for n in range(99)])
    return f"data.sources=[{{name: text, path: {corpus}}}, {{name: pairs, path: {pairs}, prompt: q, completion: a}}]"


def test_a_run_from_a_bucket_is_the_run_from_a_disk_and_a_new_machine_tokenizes_nothing(
    tiny, tmp_path, s3, sources, monkeypatch
):
    train(local := tiny("local", sources))
    pretrain(
        "prepare", local.run.dir / "config.yaml", f"run.dir={tmp_path / 'none'}", f"data.cache_dir={s3.url}/tokens"
    )
    monkeypatch.setenv("PRETRAIN_CACHE", str(tmp_path / "new machine"))
    s3.requests.clear()
    train(tiny("run", sources, f"data.cache_dir={s3.url}/tokens", "run.stop_after_step=3"))
    (tmp_path / "pairs.jsonl").unlink()
    train(config := tiny("run", sources, f"data.cache_dir={s3.url}/tokens"))
    assert_same_run(config, local)
    assert {each.method for each in s3.requests} == {"GET", "HEAD"} and "Preparing" not in log_of(config)
    assert not list(tmp_path.glob("new machine/tokens"))


@pytest.mark.parametrize("fault", ["a flipped bit", "a missing object"])
def test_no_step_trains_on_a_damaged_object_and_the_next_start_replaces_it(tiny, s3, fault):
    settings = f"data.cache_dir={s3.url}/tokens", "data.validation=null"
    train(tiny("run", *settings, "run.stop_after_step=2"))
    objects = s3.objects(f"{s3.url}/tokens")
    (name,) = (name for name in objects if name.endswith("tokens.bin"))
    if fault == "a flipped bit":
        s3.put(f"{s3.url}/tokens/{name}", bytes(byte ^ (at % 500 == 0) for at, byte in enumerate(objects[name])))
    else:
        s3.client.delete_object(Bucket=s3.url.removeprefix("s3://"), Key=f"tokens/{name}")
    config = tiny("run", *settings)
    assert call(["verify", config.run.dir])[0] == 1
    with pytest.raises(RunError, match="is damaged"):
        train(config)
    assert len(metrics(config)) == 2
    train(config)
    assert s3.objects(f"{s3.url}/tokens")[name] == objects[name] and not s3.names(f"{s3.url}/tokens/damaged")


def test_the_ranks_of_a_job_share_the_tokenizing(tiny, s3):
    def work():
        parts.PART_BYTES, os.environ["AWS_ACCESS_KEY_ID"] = 5000, f"rank-{os.environ['RANK']}"
        Trainer(config).train()

    config = tiny("run", f"data.cache_dir={s3.url}/tokens")
    on_ranks(2, work)
    writers = [each.key_id for each in s3.requests if each.method == "PUT" and each.path.endswith("shard.json")]
    assert len(writers) > 3 and abs(writers.count("rank-0") - writers.count("rank-1")) <= 1
    assert_close(metrics(config), train(tiny("alone")))


@pytest.mark.parametrize("weights", [[1], [0.7, 0.3]], ids=["one source", "a mixture"])
def test_ranks_fetch_runs_of_rows_and_together_little_more_than_they_train_on(tiny, tmp_path, s3, monkeypatch, weights):
    monkeypatch.setattr(order, "LANES", 16)
    monkeypatch.setattr(order, "_LANE_RANKS", order._LANE_RANKS[:16])
    paths = [
        write_jsonl(tmp_path / f"{seed}.jsonl", documents(int(2400 * weight), seed, 60))
        for seed, weight in enumerate(weights)
    ]
    sources = [{"path": path, "weight": weight} for path, weight in zip(paths, weights, strict=True)]
    local, remote = (
        corpus_of(tmp_path, *sources, seq_len=256, **place) for place in ({}, {"cache_dir": f"{s3.url}/t"})
    )
    config = tiny("run", "data.seq_len=256", "train.global_batch_size=16", "train.duration=24")
    whole, trained = CorpusLoader(config, {256: local}), 0
    s3.requests.clear()
    for rank in range(4):
        loader = CorpusLoader(config, {256: remote}, dims=ParallelDims.of(config.parallel, 4, rank))
        for step in range(1, 25):
            batch = loader.batch(step)
            assert np.array_equal(batch.labels, whole.read(step).labels[4 * rank : 4 * rank + 4])
            trained += 2 * batch.tokens
    assert sum(fetched(s3)) < 2 * trained and len(fetched(s3)) < 24 * 16 / 3
    rows = [each.address for step in range(1, 25) for each in whole.samples(step)]
    assert {*rows} == {whole.stream_at(1).locate(sample).address for sample in range(24 * 16)}


def test_an_outage_that_is_over_before_a_rows_step_costs_nothing(tiny, tmp_path, s3):
    path = write_jsonl(tmp_path / "a.jsonl", documents(40))
    local, remote = (corpus_of(tmp_path, path, seq_len=24, **place) for place in ({}, {"cache_dir": f"{s3.url}/t"}))
    loader, s3.fault = CorpusLoader(config := tiny("run"), {24: remote}), lambda request: 503
    with pytest.raises(RunError, match="status 503"):
        loader.batch(1)
    s3.fault = lambda request: None
    assert np.array_equal(loader.batch(2).labels, CorpusLoader(config, {24: local}).read(2).labels)


def test_a_rank_holds_no_rows_beyond_its_horizon(tiny, tmp_path, s3, monkeypatch):
    monkeypatch.setattr(read_ahead, "HORIZON_ROWS", 60)
    path = write_jsonl(tmp_path / "a.jsonl", documents(400))
    local, remote = (corpus_of(tmp_path, path, seq_len=24, **place) for place in ({}, {"cache_dir": f"{s3.url}/t"}))
    config, read, rows = tiny("run", "train.duration=1000"), [], Windows.rows
    monkeypatch.setattr(Windows, "rows", lambda self, some, shift: read.append(len(some)) or rows(self, some, shift))
    loader = CorpusLoader(config, {24: remote})
    for step in range(1, 9):
        assert np.array_equal(loader.batch(step).labels, CorpusLoader(config, {24: local}).read(step).labels)
        assert 6 * step <= sum(read) <= 6 * (step + 1) + 60
