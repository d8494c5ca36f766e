"""A source that grows at a resume: the past stays, and new text comes before any repeat."""

import gzip
import json
import shutil
from collections import Counter

import pytest
from commands import figures, pretrain
from corpora import corpus_of, stream_of, targets, tokenizer, write_token_format
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import Ranks, die, wait_for
from runs import At, assert_close, assert_same_run, log_of, metrics, saved_tensors, train
from torch.testing import assert_close as assert_tensors_close
from web_corpus import marks_in, marks_of, path_of, write_crawl

from framework import Trainer, UserError
from framework.checkpoint.manifest import Checkpoint
from framework.data.order import Passes


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(st.lists(st.tuples(st.integers(1, 30), st.integers(0, 70)), min_size=1, max_size=5))
def test_however_a_source_grows_no_row_repeats_while_another_is_unread(jobs):
    sizes, begun, drawn = {}, [], []
    for portion, (rows, samples) in enumerate(jobs):
        sizes[portion] = rows
        passes = Passes(sizes, [each for each in begun if each[1] < len(drawn)], len(drawn), 3, 2, 64)
        assert [passes.locate(at)[:2] for at in range(len(drawn))] == drawn
        for _ in range(samples):
            row = passes.locate(len(drawn))[:2]
            assert row not in drawn or len({*drawn}) == sum(sizes.values())
            assert row[0] in passes.portions_in(len(drawn), len(drawn) + 1)
            drawn.append(row)
        begun = json.loads(json.dumps(passes.firsts))


def test_the_order_does_not_depend_on_when_a_resume_finds_new_files(tmp_path):
    first = corpus_of(tmp_path, write_crawl(tmp_path / "crawl", folders=[0]), seq_len=64)
    grown = corpus_of(tmp_path, write_crawl(tmp_path / "crawl", folders=[1]), seq_len=64, after=first)
    early, late = (stream_of(grown, stream_of(first).history, position) for position in (3, 40))
    assert grown.identity == first.identity and len(grown.training["source0"]) > 1.9 * len(first.training["source0"])
    assert targets(early.batch(0, 500)) == targets(late.batch(0, 500))


@pytest.mark.parametrize("max_tokens", [None, 10**6])
def test_files_that_are_renamed_moved_or_converted_are_no_new_text(tmp_path, max_tokens):
    root = write_crawl(tmp_path / "crawl")
    corpus = first = corpus_of(tmp_path, {"path": root, "max_tokens": max_tokens})
    path_of(root, 1, 1).rename(path_of(root, 1, 7))
    root = write_crawl(root.rename(tmp_path / "moved"), folders=[4])
    corpus = corpus_of(tmp_path, {"path": root, "max_tokens": max_tokens}, after=corpus)
    marks = marks_of(corpus.training["source0"].layouts)
    assert corpus.identity == first.identity and (len(marks), set(marks.values())) == (5 * 3 * 40, {1})
    if not max_tokens:
        shutil.rmtree(root / "crawl-04")
        corpus = corpus_of(tmp_path, write_crawl(root, "parquet", [4]), after=corpus)
        assert marks_of(corpus.training["source0"].layouts) == marks
        shutil.rmtree(root)
        with pytest.raises(UserError, match="seems to hold the run's text in other files"):
            corpus_of(tmp_path, write_crawl(root, "json", range(5)), after=corpus)


def test_a_narrower_path_or_a_new_filter_is_other_text_and_a_file_that_is_compressed_is_no_growth(tmp_path):
    first = corpus_of(tmp_path, root := write_crawl(tmp_path / "crawl", folders=[0, 1]))
    narrowed = corpus_of(tmp_path, root / "crawl-00", after=first)
    assert {folder for folder, _, _ in marks_of(narrowed.training["source0"].layouts)} == {0}
    content = (path := path_of(root, 1, 1)).read_bytes()
    path.unlink()
    assert corpus_of(tmp_path, root, after=first).identity == first.identity
    assert corpus_of(tmp_path, {"path": root, "filters": [["score", ">", 2]]}, after=first).identity != first.identity
    path_of(root, 1, 1, "jsonl.gz").write_bytes(gzip.compress(content))
    with pytest.raises(UserError, match="seems to hold the run's text in other files"):
        corpus_of(tmp_path, root, after=first)
    shutil.rmtree(root)
    with pytest.raises(UserError, match="no such file"):
        corpus_of(tmp_path, {"path": root, "filters": [["score", ">", 1]]}, after=first)


def test_a_branch_on_other_text_tokenizes_only_what_it_draws_itself(tiny, tmp_path):
    one, other = (f"data.sources.0.path={write_crawl(tmp_path / name, folders=[at])}" for at, name in enumerate("ab"))
    train(parent := tiny("parent", one, auto := "data.sources.0.max_tokens=auto", "train.duration=16"))
    for stop in (17, 18):
        train(
            tiny(
                "branch",
                other,
                auto,
                f"run.init_from={parent.run.dir}",
                "train.duration=18",
                f"run.stop_after_step={stop}",
            )
        )
        assert 2 * 144 < Checkpoint.find(tmp_path / "branch").manifest.identity.stocks["text"].tokens < 3 * 144


def test_growth_neither_changes_the_validation_set_nor_trains_on_a_copy_of_it(tmp_path):
    root = write_crawl(tmp_path / "crawl", folders=[0])
    first = corpus_of(tmp_path, root, validation={"fraction": 0.2})
    write_crawl(root / "again", "parquet", [0, 1])
    grown = corpus_of(tmp_path, root, validation={"fraction": 0.2}, after=first)
    held = marks_of([first.validation["source0"].layout])
    assert len(held) > 10 and marks_of([grown.validation["source0"].layout]) == held
    trained = marks_of(grown.training["source0"].layouts)
    assert not held.keys() & trained.keys() and Counter(folder for folder, _, _ in trained)[1] > 80


def test_a_sample_grows_alike_whether_or_not_its_used_up_files_are_deleted(tmp_path):
    found = []
    for name in ("kept", "deleted"):
        source = {"path": write_crawl(tmp_path / name, "parquet", range(10), files=15, lines=5)}
        first = corpus_of(tmp_path, source | {"max_tokens": 3000})
        for file in first.training["source0"].stock.lots[0].files if name == "deleted" else ():
            (tmp_path / file.url).unlink()
        grown = corpus_of(tmp_path, source | {"max_tokens": 9000}, after=first)
        found.append(targets(stream_of(grown).batch(0, 9000 // 8)))
    assert found[0] == found[1]


@pytest.mark.parametrize("holds_tokens", [False, True])
def test_a_run_goes_on_without_used_up_files_and_their_tokens_unless_it_would_repeat_them(tiny, tmp_path, holds_tokens):
    def add(name, number):
        if not holds_tokens:
            return write_crawl(tmp_path / name, folders=[number], files=1, lines=26)
        (folder := tmp_path / name / f"crawl-{number:02}").mkdir(parents=True)
        return write_token_format("nanogpt", folder, [[(number + 3 * at) % 200 + 1 for at in range(800)]])

    def config_of(name, *more):
        places = f"data.sources.0.path={tmp_path / name}", f"data.cache_dir={tmp_path / name}-cache"
        return tiny(f"{name}-run", *places, *given, "data.validation=null", "train.duration=9", *more)

    tokenizer().save_pretrained(tmp_path / "tokenizer")
    given = "tokenizer.train=null", f"tokenizer.pretrained={tmp_path / 'tokenizer'}"
    for name in ("kept", "lost"):
        add(name, 0)
        train(config_of(name, "run.stop_after_step=2"))
        add(name, 1)
        train(config_of(name, "run.stop_after_step=7"))
    shutil.rmtree(tmp_path / "lost/crawl-00")
    shutil.rmtree(tmp_path / "lost-cache")
    with pytest.raises(UserError, match="whose files and tokens are both gone"):
        train(config_of("lost", "train.duration=40"))
    for name in ("kept", "lost"):
        train(config_of(name))
    assert_same_run(config_of("lost"), config_of("kept"))


@pytest.mark.parametrize("change", ["a lower budget", "an edited file"])
def test_a_source_that_has_lost_text_is_refused(tiny, tmp_path, change):
    root = write_crawl(tmp_path / "crawl", folders=[0], files=1)
    source = f"data.sources.0={{name: text, path: {root}, max_tokens: 300}}"
    train(tiny("run", source, "run.stop_after_step=1"))
    train(tiny("run", source, "data.sources.0.max_tokens=900", "run.stop_after_step=4"))
    if change == "an edited file":
        (path := path_of(root, 0, 0)).write_text(path.read_text().replace("river", "stone"))
    with pytest.raises(
        UserError, match="lacks text that the run has read" if "budget" in change else "has other content"
    ):
        train(tiny("run", source, *["data.sources.0.max_tokens=900"] * ("file" in change)))


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_run_that_grows_twice_is_killed_loses_its_disk_and_changes_its_layout_ends_as_it_would_have(
    tiny, tmp_path, s3
):
    def config_of(name, max_tokens, *more):
        source = f"data.sources.0={{name: text, path: {tmp_path / name}, max_tokens: {max_tokens}}}"
        places = f"data.cache_dir={tmp_path / name}-run/cache", f"checkpoint.mirror={s3.url}/{name}"
        return tiny(f"{name}-run/run", source, *places, *given, *more)

    tokenizer().save_pretrained(tmp_path / "tokenizer")
    given = "tokenizer.train=null", f"tokenizer.pretrained={tmp_path / 'tokenizer'}", "data.packing=false"
    given += "data.seq_len=80", "train.duration=36", "data.validation.fraction=0.1"
    for name in ("calm", "faulty"):
        write_crawl(tmp_path / name, "parquet", [0, 1], files=2, lines=30)
        train(config_of(name, 2000, "run.stop_after_step=4"))
        train(config_of(name, 4000, "run.stop_after_step=10"))
        write_crawl(tmp_path / name, "parquet", [2], files=2, lines=30)
    train(calm := config_of("calm", "null"))

    def wait_for_the_mirror(run):
        wait_for(lambda: "step 12 to s3" in log_of(faulty))

    faulty = config_of("faulty", "null")
    with Ranks(1, lambda: Trainer(faulty, callbacks=[At(14, wait_for_the_mirror), At(15, die)]).train()) as ranks:
        assert ranks.outcome(0).status == -9
    shutil.rmtree(tmp_path / "faulty-run")
    train(config_of("faulty", "null", "train.deepspeed=zero2"), 2)
    assert_close(metrics(faulty), metrics(calm))
    assert_tensors_close(saved_tensors(faulty.run.dir), saved_tensors(calm.run.dir), atol=1e-4, rtol=0)

    batches = (figures("inspect", faulty.run.dir / "config.yaml", f"--step={step}") for step in range(1, 37))
    seen = [mark for batch in batches for row in batch["input_ids"] for mark in marks_in(tokenizer().decode(row))]
    count = len({*seen})
    assert len(seen) == 216 and 150 < count < 180 and len({*seen[:count]}) == count
    documents = figures("replay", faulty.run.dir, "--step=22", "train.deepspeed=null")["documents"]
    places = {(str(path_of(tmp_path / "faulty", *mark[:2], "parquet")), mark[2]) for mark in seen[126:132]}
    assert {(each["file"], each["line"]) for each in documents} == places
    assert "The tokens of text are intact" in pretrain("verify", faulty.run.dir)
