import os
import struct
import subprocess
import sys
import tracemalloc
from pathlib import Path

import fsspec
import numpy as np
import pytest
from corpora import (
    TOKEN_FORMATS,
    corpus_of,
    documents,
    encoded,
    epoch,
    flat,
    stored,
    stream_of,
    targets,
    tokenizer,
    write_datatrove,
    write_lance,
    write_llmc,
    write_megatron,
    write_token_format,
)

from framework.data import arrays, checksums
from framework.system.errors import RunError, UserError

DOCS = encoded(documents(25))
IDS = flat(DOCS)


def in_order(corpus):
    (layout,) = corpus.training["source0"].layouts
    return corpus.collate([layout.row(index) for index in range(len(layout))])


def patch(path, offset, content):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(content)


@pytest.mark.parametrize("kind", TOKEN_FORMATS)
def test_each_format_is_read_in_place(tmp_path, kind):
    corpus = corpus_of(tmp_path, write_token_format(kind, tmp_path, DOCS))
    assert flat(targets(in_order(corpus))) == IDS
    assert not list((tmp_path / "cache").rglob("tokens.bin"))


@pytest.mark.parametrize("kind", TOKEN_FORMATS)
def test_without_packing_a_row_is_a_document_and_limit_takes_the_first(tmp_path, kind):
    source = {**write_token_format(kind, tmp_path, DOCS), "limit": 9}
    corpus = corpus_of(tmp_path, source, packing=False, seq_len=20)
    assert targets(in_order(corpus)) == [ids[1:21] for ids in DOCS[:9]]
    assert flat(targets(in_order(corpus_of(tmp_path, source)))) == flat(DOCS[:9])


@pytest.mark.parametrize("kind", ["megatron", "datatrove", "lance-lists"])
def test_an_index_isolates_documents_that_have_no_end_token(tmp_path, kind):
    docs = [[5, 6, 7], [], [8, 9], [10, 11, 12, 13, 14, 15], [16]]
    batch = in_order(corpus_of(tmp_path, write_token_format(kind, tmp_path, docs), seq_len=6))
    assert batch.input_ids.tolist() == [[0, 5, 6, 7, 8, 9], [10, 11, 12, 13, 14, 15]]
    assert batch.position_ids.tolist() == [[0, 0, 1, 2, 0, 1], [0, 1, 2, 3, 4, 5]]


def test_end_token_names_another_separator(tmp_path):
    source = {**write_token_format("nanogpt", tmp_path, [[5, 6, 9], [7, 8, 9]]), "end_token": 9}
    assert in_order(corpus_of(tmp_path, source, seq_len=6)).position_ids.tolist() == [[0, 0, 1, 2, 0, 1]]


@pytest.mark.parametrize("dtype", ["u1", "i1", "<i2", "<i4", "<i8", "<u2"])
@pytest.mark.parametrize("suffix", ["", ".idx"])
def test_megatron_is_read_in_each_type_by_prefix_or_index(tmp_path, dtype, suffix):
    docs = [[id % 128 for id in ids] for ids in DOCS]
    write_megatron(tmp_path / "corpus", docs, dtype)
    assert stored(corpus_of(tmp_path, tmp_path / f"corpus{suffix}")) == docs


def test_wide_ids_and_documents_that_span_files_are_read(tmp_path):
    (tmp_path / "llmc").mkdir()
    for index, ids in enumerate((IDS[:101], IDS[101:])):
        write_llmc(tmp_path / f"llmc/{index}.bin", ids, 20240801, 7, "<u4")
    (tmp_path / "llmc/meta.pkl").write_bytes(b"not to be loaded")
    assert flat(targets(in_order(corpus_of(tmp_path, tmp_path / "llmc")))) == IDS
    path = write_datatrove(tmp_path / "a.ds", DOCS, 4)
    assert stored(corpus_of(tmp_path, path)) == DOCS
    os.remove(f"{path}.index")
    assert flat(targets(in_order(corpus_of(tmp_path, path)))) == IDS


@pytest.mark.parametrize("dtype", ["uint32", "int64"])
def test_wide_ids_without_a_header_are_read_once_their_type_is_stated(tmp_path, dtype):
    np.array(IDS, dtype).tofile(path := tmp_path / "a.bin")
    with pytest.raises(UserError, match=r"every second id is 0.*Set the source's dtype"):
        corpus_of(tmp_path, path)
    assert flat(targets(in_order(corpus_of(tmp_path, {"path": str(path), "dtype": dtype})))) == IDS


def test_a_stated_type_that_is_too_narrow_is_refused(tmp_path):
    np.array(IDS, "int64").tofile(path := tmp_path / "a.bin")
    with pytest.raises(UserError, match="read as uint32, every second id is 0"):
        corpus_of(tmp_path, {"path": str(path), "dtype": "uint32"})


def test_a_stated_type_beside_a_header_is_refused(tmp_path):
    with pytest.raises(UserError, match="Remove the source's dtype"):
        corpus_of(tmp_path, {**write_token_format("llmc", tmp_path, DOCS), "dtype": "uint32"})


def test_a_npy_file_is_read_as_tokens_with_a_header_or_without(tmp_path):
    np.array(IDS, "<u2").tofile(tmp_path / "olmo.npy")
    np.save(tmp_path / "short.npy", np.array(IDS, "uint16"))
    np.save(tmp_path / "long.npy", np.array(IDS, "int64"))
    for name in ("olmo", "short", "long"):
        store = corpus_of(tmp_path, tmp_path / f"{name}.npy").training["source0"].store
        assert store.read(0, store.tokens).tolist() == list(IDS)
    np.save(tmp_path / "a.npy", np.array(IDS, "float32"))
    with pytest.raises(UserError, match="NumPy array of float32"):
        corpus_of(tmp_path, tmp_path / "a.npy")


def test_tokens_at_a_url_are_read_in_place(tmp_path):
    write_megatron(tmp_path / "corpus", DOCS)
    for name in ("corpus.bin", "corpus.idx"):
        fsspec.filesystem("memory").pipe(f"{tmp_path}/{name}", (tmp_path / name).read_bytes())
    assert stored(corpus_of(tmp_path, f"memory://{tmp_path}/corpus")) == DOCS


@pytest.mark.parametrize("kind", TOKEN_FORMATS)
def test_an_id_outside_the_vocabulary_names_the_file(tmp_path, kind):
    source = write_token_format(kind, tmp_path, [*DOCS, [1, len(tokenizer()), 0]])
    with pytest.raises(UserError, match=f"{source['path']}: token {len(IDS) + 1:,} is {len(tokenizer())}"):
        corpus_of(tmp_path, source)


def test_a_bad_id_that_the_spot_check_misses_is_found_when_it_is_read(tmp_path, monkeypatch):
    for name, value in {"SCANNED_TOKENS": 10, "SAMPLES": 2, "_SAMPLE_TOKENS": 4}.items():
        monkeypatch.setattr(checksums, name, value)
    corpus = corpus_of(tmp_path, write_token_format("nanogpt", tmp_path, [IDS, [60000], IDS]))
    with pytest.raises(UserError, match=r"train\.bin: token [\d,]+ is 60000"):
        epoch(corpus)


@pytest.mark.parametrize(
    ("kind", "name", "offset", "content", "message"),
    [
        ("megatron", "corpus.idx", 0, b"XX", "not a Megatron index"),
        ("megatron", "corpus.idx", 9, b"\2", "version 2"),
        ("megatron", "corpus.idx", 17, b"\7", "for floats"),
        ("megatron", "corpus.idx", 17, b"\4", "cut short or damaged"),
        ("megatron", "corpus.idx", 18, b"\xff" * 8, "header needs"),
        ("megatron", "corpus.idx", 34, b"\3", "offsets do not follow"),
        ("llmc", "train.bin", 0, b"\1", "magic number"),
        ("llmc", "train.bin", 4, b"\2", "version 2"),
        ("llmc", "train.bin", 8, struct.pack("<i", 7), "counts 7 tokens"),
        ("datatrove", "corpus.ds.index", 8, bytes(8), "do not ascend"),
    ],
)
def test_a_damaged_header_is_a_clear_error(tmp_path, kind, name, offset, content, message):
    source = write_token_format(kind, tmp_path, DOCS)
    patch(tmp_path / name, offset, content)
    with pytest.raises(UserError, match=f"{source['path']}: .*{message}"):
        corpus_of(tmp_path, source)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("megatron", "corpus.bin"),
        ("megatron", "corpus.idx"),
        ("llmc", "train.bin"),
        ("nanogpt", "train.bin"),
        ("datatrove", "corpus.ds"),
        ("datatrove", "corpus.ds.index"),
    ],
)
def test_a_file_cut_short_after_it_was_prepared_is_noticed_at_the_next_start(tmp_path, kind, name):
    source = write_token_format(kind, tmp_path, DOCS)
    corpus_of(tmp_path, source)
    os.truncate(tmp_path / name, os.path.getsize(tmp_path / name) - 3)
    with pytest.raises(UserError, match="cut short"):
        corpus_of(tmp_path, source)


def test_a_file_cut_short_during_a_run_is_an_error(tmp_path):
    corpus = corpus_of(tmp_path, write_token_format("nanogpt", tmp_path, DOCS))
    os.truncate(tmp_path / "train.bin", 100)
    with pytest.raises(RunError, match="shorter than when it was prepared"):
        epoch(corpus)


def test_any_step_of_a_hundred_billion_tokens_takes_the_same_few_reads_and_no_memory(tmp_path, monkeypatch):
    with open(tmp_path / "train.bin", "wb") as file:
        file.truncate(2 * 10**11)
    sizes, read = [], arrays._LocalFile.read
    monkeypatch.setattr(arrays._LocalFile, "read", lambda self, at, size: sizes.append(size) or read(self, at, size))
    tok = tokenizer()
    tracemalloc.start()
    stream = stream_of(
        corpus_of(tmp_path, tmp_path / "train.bin", tok=tok, seq_len=1024, validation={"fraction": 0.01})
    )
    assert sum(sizes) < 10**6 + 2**22  # The last blocks are read for their checksums. The holes need not be.
    for step in (1, 10_000_000):
        sizes.clear()
        stream.batch(8 * (step - 1), 8 * step)
        # For each row a block of tokens or two, and a page of their checksums.
        assert 8 <= len(sizes) <= 16 and max(sizes) <= 2 * checksums.BLOCK_BYTES
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * 10**6


def test_open_files_are_bounded(tmp_path):
    (tmp_path / "many").mkdir()
    for index in range(arrays.MAX_OPEN_FILES + 50):
        np.arange(8, dtype="<u2").tofile(tmp_path / f"many/{index}.bin")
    before = len(os.listdir("/dev/fd"))
    epoch(corpus_of(tmp_path, tmp_path / "many"))
    assert len(os.listdir("/dev/fd")) - before <= arrays.MAX_OPEN_FILES


FORKING = """
import multiprocessing, sys
from framework.data.arrays import LanceTokens

tokens = LanceTokens(sys.argv[1], "value", None, None, 90)
first = tokens.read(3, 90).tolist()
worker = multiprocessing.get_context("fork").Process(
    target=lambda: sys.exit(tokens.read(3, 90).tolist() != first), daemon=True
)
worker.start()
worker.join(60)
worker.kill()
sys.exit(worker.exitcode != 0)
"""


def test_a_lance_dataset_opened_before_a_fork_is_read_in_the_child(tmp_path):
    path = write_lance(tmp_path / "a.lance", value=IDS)
    subprocess.run([sys.executable, "-c", FORKING, path], check=True, cwd=Path(__file__).parents[2])
