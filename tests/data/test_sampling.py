"""`max_tokens`: a seeded, even sample, of which nothing else is read."""

import os
import shutil
import subprocess
import sys
from collections import Counter

import pytest
from commands import figures, pretrain, refusal
from corpora import (
    corpus_of,
    data_config,
    documents,
    encoded,
    flat,
    stream_of,
    tokenizer,
    write_jsonl,
    write_text_format,
    write_token_format,
)
from dataset_hub import NAME, serving_dataset
from runs import TINY, log_of, train
from servers import serving
from web_corpus import marks_in, marks_of, path_of, write_crawl

from framework.config import dump_config
from framework.data import origins, readers, sampling
from framework.data.loader import CorpusLoader, open_corpora
from framework.data.pipeline import prepare, prepare_contexts
from framework.data.provenance import Provenance, passages_of
from framework.data.workers import Workers
from framework.model.tokenizer import build_tokenizer
from framework.run.resume_point import ResumePoint
from framework.tuning.ladder import LadderPlan
from framework.tuning.trials import BaseConfig

KINDS = ["jsonl", "jsonl.gz", "json", "parquet"]


def tokens_of(corpus, name="source0"):
    return sum(len(layout.selection) for layout in corpus.training[name].layouts)


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


@pytest.mark.parametrize("kind", KINDS)
def test_a_sample_has_its_size_from_every_folder_and_little_more_is_tokenized(tmp_path, kind):
    root = write_crawl(tmp_path / "crawl", kind, range(8), lines=100)
    corpus = corpus_of(tmp_path, {"path": root, "max_tokens": 12_000})
    assert tokens_of(corpus) == 12_000
    assert sum(len(path.read_bytes()) for path in tmp_path.glob("cache/shards/*/tokens.bin")) < 2 * 1.5 * 12_000
    marks = marks_of(corpus.training["source0"].layouts)
    by_folder = Counter(folder for folder, _, _ in marks)
    assert set(marks.values()) == {1} and len(by_folder) == 8 and max(by_folder.values()) < 3 * min(by_folder.values())
    assert {line // 51 for _, _, line in marks} == {0, 1}, "from both halves of the files"


def test_the_seed_picks_the_sample_and_the_place_of_the_files_does_not(tmp_path):
    root = write_crawl(tmp_path / "crawl")
    places = [(root, 0), (shutil.copytree(root, tmp_path / "copy"), 0), (root, 1)]
    one, copy, other = (corpus_of(tmp_path, {"path": path, "max_tokens": 3000}, seed=seed) for path, seed in places)
    assert one.identity == copy.identity != other.identity


@pytest.mark.parametrize("kind", ["text", "jsonl", "json", "csv", "parquet", "arrow", "lance", "saved", "hub"])
def test_samples_that_grow_to_all_of_a_source_hold_each_document_once(tmp_path, kind):
    source, corpus = write_text_format(kind, tmp_path, texts := documents(50)), None
    for size in (300, 1200, None):
        corpus = corpus_of(tmp_path, source | {"max_tokens": size}, after=corpus)
        assert tokens_of(corpus) == (size or len(flat(encoded(texts))))
    stores = dict.fromkeys(layout.store for layout in corpus.training["source0"].layouts)
    text = "".join(tokenizer().decode(store.read(0, store.tokens)) for store in stores)
    assert sorted(text.split("</s>")[:-1]) == sorted(texts)


def test_a_large_compressed_file_gives_its_start_first_and_each_document_once(tmp_path, monkeypatch):
    for module in (readers, sampling):
        monkeypatch.setattr(module, "DEALT_BYTES", 0)
    source = {"path": write_crawl(tmp_path / "crawl", "jsonl.gz", [0], 2, 300)}
    first = corpus_of(tmp_path, source | {"max_tokens": 3000})
    assert max(line for _, _, line in marks_of(first.training["source0"].layouts)) < 100
    stores = {layout.store for layout in corpus_of(tmp_path, source, after=first).training["source0"].layouts}
    marks = [mark for store in stores for mark in marks_in(tokenizer().decode(store.read(0, store.tokens)))]
    assert len(marks) == len({*marks}) == 600


def test_of_token_files_only_the_sampled_ones_are_read(tmp_path):
    for number in range(10):
        (folder := tmp_path / f"ids/{number}").mkdir(parents=True)
        write_token_format("nanogpt", folder, [[number + 1] * 99 + [0]])
    corpus = corpus_of(tmp_path, {"path": tmp_path / "ids", "max_tokens": 250})
    assert (tokens_of(corpus), len(corpus.training["source0"].store.shards)) == (250, 3)


def test_a_broken_record_counts_only_in_the_slice_that_holds_it(tmp_path):
    path = path_of(write_crawl(tmp_path / "crawl", "json", [0], 1, 200), 0, 0, "json")
    path.write_text(path.read_text().replace('{"text"', '"no record",{"text"', 1))
    corpus = corpus_of(tmp_path, {"path": path, "max_tokens": 10**6, "on_error": "skip"})
    shards = corpus.training["source0"].store.shards
    assert sum(shard.notes.get("broken records left out", 0) for shard in shards) == 1
    assert sum(shard.documents for shard in shards) == 200


@pytest.mark.parametrize("max_tokens", [None, 20_000])
def test_an_array_makes_the_bytes_that_one_process_makes(tmp_path, monkeypatch, max_tokens):
    monkeypatch.setattr(sampling, "_SMALL_PART", 1)
    monkeypatch.setattr("framework.data.parts.PART_BYTES", 20_000)
    source = {"path": write_crawl(tmp_path / "crawl", "parquet", range(8)), "max_tokens": max_tokens}
    alone, shared = (data_config(tmp_path / name, source, validation={"fraction": 0.1}) for name in ("alone", "array"))
    prepare(alone, tokenizer())
    done = [prepare(shared, tokenizer(), workers=Workers(job, 3)) is not None for job in (1, 2, 0)]
    assert done == [False, False, True]
    assert files_in(shared.cache_dir) == files_in(alone.cache_dir)


@pytest.mark.parametrize(("kind", "counted"), [*((kind, 10**9) for kind in KINDS), ("jsonl", 0)])
def test_inspect_names_the_file_and_the_line_of_sampled_text(tiny, tmp_path, monkeypatch, kind, counted):
    monkeypatch.setattr(origins, "_COUNTED_BYTES", counted)
    root = write_crawl(tmp_path / "crawl", kind)
    config = tiny("run", f"data.sources=[{{path: {root}, max_tokens: 4000}}]", "data.packing=false", "data.seq_len=99")
    (tmp_path / "run.yaml").write_text(dump_config(config))
    lines = pretrain("inspect", tmp_path / "run.yaml", "--step=2").splitlines()
    assert len(lines) == 12
    for heading, text in zip(lines[::2], lines[1::2], strict=True):
        ((folder, file, line),) = marks_in(text)
        assert heading.endswith(f"from {path_of(root, folder, file, kind)}:{line}")


def test_auto_is_what_each_source_and_context_draws_so_that_nothing_repeats(tiny, tmp_path):
    one, other = (write_crawl(tmp_path / name, folders=folders) for name, folders in (("a", [0, 1]), ("b", [2, 3])))
    config = tiny(
        "run",
        f"data.sources.0={{name: a, path: {one}, weight: 3, max_tokens: auto}}",
        f"data.sources.1={{name: b, path: {other}, weight: 1, max_tokens: auto}}",
        "data.stages=[{start: 50%, weights: {a: 1, b: 1}}]",
        "train.stages=[{start: 20, seq_len: 48}]",
        "train.duration=6k tokens",
    )
    stocks = prepare_contexts(
        config.data, config.contexts, tok := build_tokenizer(config), ResumePoint().demand(config)
    )
    loader = CorpusLoader(config, open_corpora(config, config.data, tok, True, stocks))
    samples = [each for step in range(1, loader.schedule.total_steps + 1) for each in loader.samples(step)]
    for name in "ab":
        rows = [(layout, row) for source, (layout, row, _), _ in samples if source == name]
        spans = [
            span
            for layout, row in rows
            for span in layout.selection.resolve(
                row * layout.seq_len, min((row + 1) * layout.seq_len, len(layout.selection))
            )
        ]
        read = Counter(token for span in spans for token in range(*span))
        assert set(read.values()) == {1} and len(read) > 0.9 * stocks[name].lots[0].taken * stocks[name].lots[0].tokens


def test_auto_gives_prompts_a_sample_for_each_context_and_a_source_without_weight_one_row(tiny, tmp_path):
    pairs = write_jsonl(tmp_path / "pairs.jsonl", [{"q": f"[0.0.{at}]", "a": "yes"} for at in range(20_000)])
    config = tiny(
        "run",
        f"data.sources.0={{name: a, path: {pairs}, prompt: q, completion: a, weight: 1, max_tokens: auto}}",
        f"data.sources.1={{name: b, path: {write_crawl(tmp_path / 'crawl')}, weight: 0, max_tokens: auto}}",
        "train.stages=[{start: 4, seq_len: 96}]",
    )
    stocks = prepare_contexts(config.data, config.contexts, tok := tokenizer(), ResumePoint().demand(config))
    loader = CorpusLoader(config, open_corpora(config, config.data, tok, True, stocks))
    early, late = (
        {mark for step in steps for row in loader.read(step).input_ids for mark in marks_in(tok.decode(row))}
        for steps in (range(1, 5), range(5, 9))
    )
    assert len(early) >= 24 and len(early & late) < len(early) / 4


def test_a_sample_at_a_url_with_a_query_keeps_its_lines(tmp_path):
    content = path_of(write_crawl(tmp_path / "crawl", "jsonl", [0], 1, 200), 0, 0).read_bytes()
    with serving({"/a.jsonl": content}) as server:
        corpus = corpus_of(
            tmp_path, {"path": f"{server.url}/a.jsonl?version=2", "max_tokens": 500}, seq_len=99, packing=False
        )
    for number in range(8):
        (passage,) = passages_of(stream := stream_of(corpus), stream.locate(number))
        ((_, _, line),) = marks_in(tokenizer().decode(stream.batch(number, number + 1).input_ids[0]))
        assert Provenance(corpus).origin_of(passage).line == line


def test_auto_grows_with_the_run_and_keeps_the_steps_that_were_taken(tiny, tmp_path, corpus):
    source = f"data.sources=[{{name: web, path: {write_crawl(tmp_path / 'crawl')}, max_tokens: auto}}]"
    keys = source, f"data.decontaminate=[{{path: {corpus}}}]", "schedule.name=constant"
    rows = train(tiny("run", *keys, "train.duration=4"))
    batch = figures("inspect", tmp_path / "run/config.yaml", "--step=3")
    longer = train(config := tiny("run", *keys, "train.duration=12"))
    assert figures("inspect", tmp_path / "run/config.yaml", "--step=3") == batch
    assert "web grows from" in log_of(config) and 0.9 < rows[-1]["train/epoch"] <= 1
    evaluated = figures("eval", config.run.dir, "eval.max_tokens=240")
    assert evaluated["eval/loss"] == pytest.approx(longer[-1]["eval/loss"], abs=1e-5)


def test_runs_that_are_compared_hold_out_the_same_text_under_auto(tiny, tmp_path):
    source = f"data.sources=[{{path: {write_crawl(tmp_path / 'crawl', lines=400)}, max_tokens: auto}}]"
    found = set()
    for shape in ("train.global_batch_size=2", "train.global_batch_size=5", "data.seq_len=31"):
        config = tiny("run", source, "train.duration=50k tokens", shape)
        stocks = prepare(config.data, tokenizer(), ResumePoint().demand(config))
        found.add(stocks["source0"].lots[0].held_out)
    assert len(found) == 1
    base = BaseConfig(str(TINY), (source, f"run.dir={tmp_path / 'ladder'}", "schedule.warmup=1"))
    rungs = LadderPlan.of(base, [18, 36], [1, 2]).rungs
    (size,) = {rung.trial().config.data.sources[0].max_tokens for rung in rungs}
    assert 2 * rungs[-1].parameters < size < 2.2 * rungs[-1].parameters


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.duration=1 epoch"], "the run's length depends on its data"),
        (["data.sources.1={path: b.txt}"], "give every source a weight"),
        (["data.sources.0.limit=5"], "limit and max_tokens exclude each other"),
        (["data.validation={sources: [{path: b.txt, max_tokens: auto}]}"], "takes a number as its max_tokens"),
    ],
)
def test_an_auto_that_cannot_be_worked_out_is_refused(corpus, overrides, message):
    assert message in refusal("prepare", TINY, f"data.sources=[{{path: {corpus}, max_tokens: auto}}]", *overrides)


def test_plan_tells_the_size_of_the_store_before_and_after_it_is_made(tmp_path):
    arguments = TINY, f"data.cache_dir={tmp_path / 'cache'}", "data.validation=null"
    arguments += (f"data.sources=[{{path: {write_crawl(tmp_path / 'crawl', lines=400)}, max_tokens: 100k}}]",)
    before = figures("plan", *arguments)
    pretrain("prepare", *arguments)
    after, size = figures("plan", *arguments), sum(map(len, files_in(tmp_path / "cache/shards").values()))
    assert before["prepare_core_hours"] > after["prepare_core_hours"] == 0
    assert before["store_bytes"] == pytest.approx(size, rel=0.25) == after["store_bytes"]


@pytest.mark.parametrize(
    "kind", [pytest.param("parquet", marks=pytest.mark.slow), pytest.param("jsonl.gz", marks=pytest.mark.matrix)]
)
def test_of_a_dataset_on_the_hub_only_the_sampled_files_are_fetched(tmp_path, kind):
    write_crawl(tmp_path / "hub/data", kind, range(5), files=40, lines=20)
    tokenizer().save_pretrained(tmp_path / "tokenizer")
    source = f'data.sources=[{{path: {NAME}, max_tokens: 6000, filters: [[score, ">=", 3]]}}]'
    # `datasets` would also ask another host, whose name it derives from the hub's.
    start = "import datasets, framework.cli; datasets.config.USE_PARQUET_EXPORT = False; framework.cli.main()"
    command = [sys.executable, "-c", start, "inspect", TINY, source, "tokenizer.train=null", "--step=1"]
    command += [f"tokenizer.pretrained={tmp_path / 'tokenizer'}", "data.packing=false", "data.seq_len=99"]
    command += [f"data.cache_dir={tmp_path / 'cache'}"]
    with serving_dataset(tmp_path / "hub") as hub:
        variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert len(marks := marks_in(done.stdout)) == 6 and all(line % 5 >= 3 for _, _, line in marks)
    assert len({*hub.fetched}) < 50 and len({name.split("/")[1] for name in hub.fetched if "/" in name}) == 5
