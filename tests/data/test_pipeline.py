import json
import logging
import os
import shutil
import subprocess
import sys

import pytest
from corpora import (
    corpus_of,
    data_config,
    documents,
    documents_in,
    encoded,
    epoch,
    flat,
    prose,
    stored,
    stream_of,
    targets,
    tokenizer,
    write_jsonl,
    write_text_format,
    write_token_format,
)
from runs import ROOT
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from framework.data import building, parts, readers, sample, tokenizing
from framework.data.corpus import open_corpus
from framework.data.encoder import Encoder
from framework.data.pipeline import prepare
from framework.data.workers import Workers
from framework.system.errors import UserError

TEXTS = documents(60)


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 1000)
    return write_jsonl(tmp_path / "a.jsonl", TEXTS)


@pytest.fixture
def made(monkeypatch):
    """The keys of the shards that get tokenized."""
    keys, write = [], building.write_shard
    monkeypatch.setattr(
        building, "write_shard", lambda folder, key, *rest: keys.append(key) or write(folder, key, *rest)
    )
    return keys


def test_a_store_is_reused_until_the_source_or_the_tokenizer_changes(tmp_path, source, made):
    corpus_of(tmp_path, source)
    shards = len(made)
    corpus_of(tmp_path, {"path": source, "name": "other", "weight": 2}, seq_len=5, seed=3)
    assert len(made) == shards > 3
    assert stored(corpus_of(tmp_path, source, tok=tokenizer("llama"))) == encoded(TEXTS, tokenizer("llama"))
    write_jsonl(source, TEXTS[::-1])
    assert stored(corpus_of(tmp_path, source)) == encoded(TEXTS[::-1])


def test_an_interrupted_preparation_shows_nothing_and_resumes_where_it_stopped(tmp_path, source, made, monkeypatch):
    def dying(texts, *rest, **options):
        yield from tokenizing.encode_texts(texts, *rest, **options)
        if len(made) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(building, "encode_texts", dying)
    with pytest.raises(KeyboardInterrupt):
        corpus_of(tmp_path, source)
    with pytest.raises(UserError, match="no token store"):
        open_corpus(data_config(tmp_path, source), tokenizer(), seed=0, isolated=True)
    assert stored(corpus_of(tmp_path, source)) == encoded(TEXTS)
    assert [key for key in set(made) if made.count(key) > 1] == [made[2]]


def test_the_jobs_of_an_array_share_the_work_and_the_last_completes_the_store(tmp_path, source, made):
    limited = {"path": write_jsonl(tmp_path / "b.jsonl", TEXTS), "limit": 30}
    data, counts = data_config(tmp_path, source, limited), []
    for job in (2, 0, 1):
        with pytest.raises(UserError, match="no token store"):
            open_corpus(data, tokenizer(), seed=0, isolated=True)
        prepare(data, tokenizer(), workers=Workers(job, 3))
        counts.append(len(made))
    corpus = open_corpus(data, tokenizer(), seed=0, isolated=True)
    assert (stored(corpus), stored(corpus, "source1")) == (encoded(TEXTS), encoded(TEXTS[:30]))
    assert 0 < counts[0] < counts[1] < counts[2] == len(set(made))


def test_a_damaged_shard_alone_is_rebuilt(tmp_path, source, made):
    corpus_of(tmp_path, source)
    damaged = made[1]
    made.clear()
    os.truncate(tmp_path / "cache/shards" / damaged / "tokens.bin", 10)
    assert stored(corpus_of(tmp_path, source)) == encoded(TEXTS)
    assert made == [damaged]


def test_a_cache_that_has_lost_its_files_but_not_its_folders_is_rebuilt(tmp_path, source):
    before = targets(epoch(corpus_of(tmp_path, source, packing=False)))
    for path in [*(tmp_path / "cache").rglob("*.bin"), *(tmp_path / "cache").rglob("rows.json")]:
        path.unlink()
    assert targets(epoch(corpus_of(tmp_path, source, packing=False))) == before


def test_only_old_temporary_folders_are_removed(tmp_path, source):
    old, young = (tmp_path / f"cache/shards/.{name}.tmp" for name in ("old", "young"))
    old.mkdir(parents=True)
    young.mkdir()
    os.utime(old, (0, 0))
    corpus_of(tmp_path, source)
    assert young.exists() and not old.exists()


def test_a_store_of_a_newer_format_is_refused(tmp_path, source):
    corpus_of(tmp_path, source)
    (manifest,) = (tmp_path / "cache/sources").iterdir()
    manifest.write_text(json.dumps({"format_version": 3}))
    with pytest.raises(UserError, match=r"format version 3, and this release reads up to version 2\. Upgrade"):
        corpus_of(tmp_path, source)


def test_the_samples_depend_on_the_tokens_and_not_on_path_format_or_sharding(tmp_path, source):
    moved = shutil.copy(write_text_format("parquet", tmp_path, TEXTS)["path"], tmp_path / "elsewhere.parquet")
    one, other = (corpus_of(tmp_path, path, validation={"fraction": 0.1}) for path in (source, moved))
    assert one.identity == other.identity
    assert targets(epoch(one)) == targets(epoch(other))
    changed = corpus_of(tmp_path, write_jsonl(source, [TEXTS[1], TEXTS[0], *TEXTS[2:]]), validation={"fraction": 0.1})
    assert changed.identity != one.identity


def test_the_report_counts_documents_tokens_words_and_what_was_left_out(tmp_path, caplog):
    caplog.set_level(logging.INFO, "framework")
    corpus_of(tmp_path, write_jsonl(tmp_path / "a.jsonl", [*TEXTS, "", " \n"]))
    words = len(" ".join(TEXTS).split())
    assert f"source0: 60 documents, {len(flat(encoded(TEXTS))):,} tokens, {words:,} words" in caplog.text
    assert "Empty documents left out: 2" in caplog.text


@pytest.mark.parametrize("kind", ["bytes", "llama", "unigram"])
@pytest.mark.parametrize("separator", [" ", "\n", ""])
def test_a_long_document_has_the_tokens_and_words_that_it_has_in_one_piece(tmp_path, kind, separator, monkeypatch):
    monkeypatch.setattr(tokenizing, "PIECE", 200)
    monkeypatch.setattr(readers, "_BLOCK", 777)
    content = prose(1, 3000) if separator == " " else separator.join(prose(1, 3000).split())
    (tmp_path / "a.txt").write_text(content, encoding="utf-8")
    corpus = corpus_of(tmp_path, tmp_path / "a.txt", tok=tokenizer(kind))
    assert stored(corpus) == encoded([content], tokenizer(kind))
    (shard,) = corpus.training["source0"].store.shards
    assert (shard.words, shard.bytes) == (len(content.split()), len(content.encode()))


def test_words_end_at_every_kind_of_white_space_and_at_a_documents_end():
    spaces = [each for each in map(chr, range(sys.maxunicode + 1)) if each.isspace()]
    texts = [*(f"a{space}\U0001f600{space}{space}\u3001" for space in spaces), "", " ", "a", "", "b\u200bc ", " d"]
    (batch,) = tokenizing.encode_texts(texts, Encoder(tokenizer()), special=False)
    assert batch.words == [len(text.split()) for text in texts]


def test_a_document_of_20_mb_is_read_without_being_tokenized_at_once(tmp_path, monkeypatch):
    tok, sizes, encode = _words(["a" * 999]), [], tokenizing._encode
    monkeypatch.setattr(
        tokenizing, "_encode", lambda *args: sizes.append(sum(len(piece.text) for piece in args[-1])) or encode(*args)
    )
    corpus = corpus_of(tmp_path, write_jsonl(tmp_path / "a.jsonl", [("a" * 999 + " ") * 20_000]), tok=tok)
    assert stored(corpus) == [[2] * 20_000 + [0]]
    assert max(sizes) < 10**6


def _words(words):
    backend = Tokenizer(models.WordLevel({word: id for id, word in enumerate(["</s>", "<unk>", *words])}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>")


def test_the_highest_id_survives_storage_when_added_tokens_pass_16_bits(tmp_path):
    tok = _words([f"w{id}" for id in range(2, 65_535)])
    tok.add_tokens(["<a>", "<b>", "<c>", "<d>"])
    corpus = corpus_of(tmp_path, write_jsonl(tmp_path / "a.jsonl", ["w65534 <a> <d>"]), tok=tok, seq_len=4)
    assert targets(epoch(corpus)) == [[65_534, 65_535, 65_538, 0]]


@pytest.mark.parametrize("kind", ["bytes", "llama", "unigram"])
def test_a_special_tokens_spelling_is_text_unless_the_source_says_so(tmp_path, kind):
    tok, path = tokenizer(kind), write_jsonl(tmp_path / "a.jsonl", ["the river</s>the stone"])
    (plain,) = stored(corpus_of(tmp_path, path, tok=tok, seq_len=2))
    (special,) = stored(corpus_of(tmp_path, {"path": path, "special_tokens": True}, tok=tok, seq_len=2))
    assert (plain.count(tok.eos_token_id), special.count(tok.eos_token_id)) == (1, 2)


def test_a_tokenizer_written_in_python_works(tmp_path, source):
    corpus = corpus_of(tmp_path, source, tok=ByT5Tokenizer())
    assert stored(corpus) == [[*(byte + 3 for byte in text.encode()), 1] for text in TEXTS]


def test_words_are_counted_exactly_for_an_epoch_and_within_a_percent_on_the_way(tmp_path):
    texts = [prose(seed, 6000) if seed % 2 else "x " * 9000 for seed in range(8)] + documents(400)
    corpus = corpus_of(tmp_path, write_jsonl(tmp_path / "a.jsonl", texts), seq_len=512)
    words, rows = len(" ".join(texts).split()), len(corpus.training["source0"])
    assert epoch(corpus).words == pytest.approx(words)
    assert corpus.rates(rows).words == pytest.approx(words)
    half, tok = stream_of(corpus).batch(0, rows // 2), tokenizer()
    seen = [tok.decode(ids).replace("</s>", " ") for ids in targets(half)]
    assert half.words == pytest.approx(sum(len(f"-{text}".split()) - 1 for text in seen), rel=0.01)


def test_too_little_data_or_none_is_an_error_when_preparing(tmp_path):
    with pytest.raises(UserError, match=r"fewer than one window of 64\. Add text, or lower data\.seq_len"):
        prepare(data_config(tmp_path, write_jsonl(tmp_path / "a.jsonl", ["short"]), seq_len=64), tokenizer())
    with pytest.raises(UserError, match=r"Set data\.sources"):
        prepare(data_config(tmp_path), tokenizer())


def test_a_wrong_path_is_found_before_any_source_is_tokenized(tmp_path, source, made):
    with pytest.raises(UserError, match="no such file"):
        corpus_of(tmp_path, source, tmp_path / "missing.txt")
    assert not made


def test_a_file_cannot_be_both_trained_and_validated_on(tmp_path, source):
    with pytest.raises(UserError, match=r"a\.jsonl is in both"):
        corpus_of(tmp_path, tmp_path / "*.jsonl", validation={"sources": [{"path": str(source)}]})


def test_one_source_cannot_train_on_what_another_holds_out(tmp_path, source):
    corpus_of(tmp_path, source, source, validation={"fraction": 0.1})
    both = source, {"path": source, "limit": 40}
    corpus = corpus_of(tmp_path, *both, validation={"fraction": 0.1})
    held = [ids for rows in corpus.validation.values() for ids in documents_in(rows.layout.store)]
    assert held and not any(ids in held for name in corpus.training for ids in stored(corpus, name))
    for settings in {"order": 1, "validation": {"fraction": 0.1}}, {"validation": {"fraction": 1e-6}}:
        with pytest.raises(UserError, match="one would train on what the other holds out"):
            corpus_of(tmp_path, *both, **settings)


UNGUARDED = """
import os, sys
from pathlib import Path
sys.path.insert(0, sys.argv[2])
import framework.data
assert "torch" not in sys.modules
import corpora
os.register_at_fork(before=lambda: print("forked"))
print("started")
folder = Path(sys.argv[1])
corpora.corpus_of(folder, corpora.write_jsonl(folder / "a.jsonl", corpora.documents(5000)))
"""


def test_preparing_from_an_unguarded_script_neither_forks_nor_runs_it_again(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    here = ROOT / "tests/support"
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py", tmp_path, here], env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "started\n"), done.stderr


def estimated(folder, source, tok=None):
    return sample.estimate_tokens(data_config(folder, source).sources[0], tok)[:2]


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "arrow", "lance"])
def test_an_estimate_from_the_start_of_a_source_is_near_the_count(tmp_path, kind, made, monkeypatch):
    monkeypatch.setattr(sample, "_READ_BYTES", 1 << 20)
    texts = documents(100, longest=300) * 40
    tokens, exact = estimated(tmp_path, write_text_format(kind, tmp_path, texts), tokenizer())
    assert tokens == pytest.approx(40 * len(flat(encoded(texts[:100]))), rel=0.25)
    assert not exact and not made


def test_an_estimate_is_exact_from_a_token_file(tmp_path):
    count = len(flat(encoded(TEXTS)))
    assert estimated(tmp_path, write_token_format("llmc", tmp_path, encoded(TEXTS))) == (count, True)
