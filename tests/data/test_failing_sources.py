"""A disk or a server that fails is retried, and never leaves a shorter corpus."""

import builtins
import errno
import gzip
import io
import os
import shutil
from itertools import count
from pathlib import Path

import pytest
from corpora import (
    corpus_of,
    documents,
    encoded,
    epoch,
    stored,
    targets,
    write_jsonl,
    write_text_format,
    write_token_format,
)
from servers import serving

from framework.data import building, parts
from framework.system.errors import RunError, UserError

TEXTS = documents(60)


@pytest.fixture
def failing(monkeypatch):
    """`failing(path, when, error)` makes the reads of a file fail, by their number. It returns the counter."""

    def arm(path, when, error):
        reads, real = count(1), io.open

        class File(io.FileIO):
            def read(self, size=-1):
                if when(next(reads)):
                    raise error
                return super().read(size)

            def readinto(self, buffer):
                content = self.read(len(buffer))
                buffer[: len(content)] = content
                return len(content)

        def opener(name, mode="r", buffering=-1, **options):
            if str(name) != str(path):
                return real(name, mode, buffering, **options)
            return io.BufferedReader(File(name)) if buffering else File(name)

        monkeypatch.setattr(builtins, "open", opener)
        return reads

    return arm


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "arrow"])
@pytest.mark.parametrize("error", [OSError(errno.EIO, "I/O error"), TimeoutError("timed out")], ids=["EIO", "timeout"])
def test_no_single_failed_read_loses_a_document_under_skip(tmp_path, monkeypatch, failing, kind, error):
    monkeypatch.setattr(parts, "PART_BYTES", 3000)
    source = write_text_format(kind, tmp_path, TEXTS) | {"on_error": "skip"}
    reads = failing(source["path"], lambda _: False, error)
    corpus_of(tmp_path / "unbroken", source)
    total = next(reads)
    assert total > 2
    for number in range(1, total):
        failing(source["path"], number.__eq__, error)
        assert stored(corpus_of(tmp_path / str(number), source)) == encoded(TEXTS), number


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_fault_that_lasts_is_no_users_mistake_and_caches_nothing(tmp_path, failing, kind):
    source = write_text_format(kind, tmp_path, TEXTS) | {"on_error": "skip"}
    failing(source["path"], lambda number: number > 1, OSError(errno.ESTALE, "Stale file handle"))
    with pytest.raises(RunError, match="Stale file handle"):
        corpus_of(tmp_path, source)
    failing(source["path"], lambda _: False, None)
    assert stored(corpus_of(tmp_path, source)) == encoded(TEXTS)


def test_a_full_disk_while_unpacking_a_table_is_not_a_broken_file(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "a.parquet.gz").write_bytes(
        gzip.compress(Path(write_text_format("parquet", tmp_path, TEXTS)["path"]).read_bytes())
    )
    write_jsonl(tmp_path / "a.jsonl", TEXTS)
    monkeypatch.setattr(shutil, "copyfileobj", full)
    with pytest.raises(RunError, match="No space left"):
        corpus_of(tmp_path, {"path": tmp_path / "a.*[zl]", "on_error": "skip"})


def test_a_folder_that_a_glob_fails_to_list_is_not_left_out(tmp_path, monkeypatch):
    for name, texts in {"a": TEXTS[:30], "b": TEXTS[30:]}.items():
        (tmp_path / "text" / name).mkdir(parents=True)
        write_jsonl(tmp_path / "text" / name / "part.jsonl", texts)
    scandir, faults = os.scandir, [OSError(errno.EIO, "I/O error")]

    def flaky(path):
        if str(path).endswith("text/b") and faults:
            raise faults.pop()
        return scandir(path)

    monkeypatch.setattr(os, "scandir", flaky)
    assert stored(corpus_of(tmp_path, tmp_path / "text/*/*.jsonl")) == encoded(TEXTS) and not faults


def served(folder, kind, texts=TEXTS):
    """The files of a source by their path on the server, and the path of its first."""
    written = (
        write_token_format(kind, folder, encoded(texts))
        if kind == "megatron"
        else write_text_format(kind, folder, texts)
    )
    stem = Path(written["path"])
    files = {f"/{path.name}": path.read_bytes() for path in sorted(folder.glob(f"{stem.stem}.*"))}
    return files, next(iter(files))


@pytest.mark.parametrize(("kind", "ranges"), [("jsonl", True), ("jsonl", False), ("parquet", True), ("megatron", True)])
@pytest.mark.parametrize("trouble", [503, pytest.param("cut", marks=pytest.mark.matrix), "close"])
def test_each_request_may_fail_while_preparing_and_training(tmp_path, kind, ranges, trouble):
    # Each document of a token file takes a request, so there are few, which are long.
    texts = ["".join(TEXTS[:30]), "".join(TEXTS[30:])] if kind == "megatron" else TEXTS
    files, path = served(tmp_path, kind, texts)
    options = {} if kind == "megatron" else {"on_error": "skip"}

    def read(name, fault):
        with serving(files, fault, ranges) as server:
            corpus = corpus_of(tmp_path / name, {"path": server.url + path, **options}, seq_len=2048)
            return stored(corpus), targets(epoch(corpus)), len(server.requests)

    *expected, requests = read("unbroken", lambda *_: None)
    assert expected[0] == encoded(texts)
    # Two in a row, since fsspec itself asks again with GET where HEAD fails.
    for first in range(1, requests + 1, 2 if kind == "megatron" else 1):
        assert (
            list(read(str(first), lambda number, _, first=first: trouble if 0 <= number - first < 2 else None)[:2])
            == expected
        ), first


@pytest.mark.parametrize("ranges", [True, False])
def test_a_large_file_on_a_server_is_read_in_parts_only_if_that_serves_ranges(tmp_path, monkeypatch, ranges):
    monkeypatch.setattr(parts, "PART_BYTES", 1500)
    files, path = served(tmp_path, "jsonl")
    with serving(files, ranges=ranges) as server:
        corpus = corpus_of(tmp_path, server.url + path)
    assert stored(corpus) == encoded(TEXTS)
    assert (len(corpus.training["source0"].store.shards) > 1) == ranges


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_read_that_the_server_forbids_is_not_skipped_as_a_broken_file(tmp_path, kind):
    files, path = served(tmp_path, kind)
    with (
        serving(files, lambda _, request: 403 if request.command == "GET" else None) as server,
        pytest.raises(UserError, match=r"^Cannot read .*status 403"),
    ):
        corpus_of(tmp_path, {"path": server.url + path, "on_error": "skip"})


def test_a_server_that_stays_down_is_an_outage_unless_the_run_has_read_the_source_before(tmp_path, caplog):
    files, path = served(tmp_path, "jsonl")
    down = [True]
    with serving(files, lambda *_: 503 if down else None) as server:
        with pytest.raises(RunError, match="status 503"):
            corpus_of(tmp_path, server.url + path)
        down.clear()
        corpus_of(tmp_path, server.url + path)
        with pytest.raises(UserError, match="no such file"):
            corpus_of(tmp_path, server.url + "/other.jsonl")
        down.append(True)
        with pytest.raises(RunError, match="status 503"):
            corpus_of(tmp_path, server.url + path)
        assert (
            stored(corpus_of(tmp_path, server.url + path, resumed=True)) == encoded(TEXTS)
            and "as it was last prepared" in caplog.text
        )


def test_a_url_that_redirects_to_a_signed_one_is_tokenized_once(tmp_path, monkeypatch):
    files, path = served(tmp_path, "jsonl")
    made, write = [], building.write_shard
    monkeypatch.setattr(building, "write_shard", lambda *arguments: made.append(1) or write(*arguments))
    with serving(files) as server:
        for _ in range(2):
            assert stored(corpus_of(tmp_path, f"{server.url}/signed{path}")) == encoded(TEXTS)
    assert len(made) == 1
