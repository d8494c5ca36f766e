import bz2
import errno
import gzip
import json
import lzma
import sysconfig
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import fsspec
import pyarrow
import pytest
from corpora import TEXT_FORMATS, corpus_of, documents, encoded, read, stored, write_jsonl, write_text_format

from framework.config.data import Source, TextFormat, TokenFormat
from framework.data import parts, readers, reading
from framework.data.listing import FORMATS, list_files
from framework.data.reading import zstd
from framework.system import limits
from framework.system.errors import RunError, UserError

TEXTS = ['She said "no", then; left', "007", "café\nsecond\tline", "null", "a\u2029b\u2028c\x85d", " 1e3 ", "NA"]
COMPRESSORS = {"gz": gzip.compress, "zst": zstd.compress, "bz2": bz2.compress, "xz": lzma.compress}


def written(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def jsonl(texts):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode()


@pytest.mark.parametrize("kind", TEXT_FORMATS)
def test_each_format_gives_the_tokens_that_transformers_gives(tmp_path, kind):
    texts = TEXTS + documents(20)
    assert stored(corpus_of(tmp_path, write_text_format(kind, tmp_path, texts))) == encoded(texts)


@pytest.mark.parametrize("kind", TEXT_FORMATS)
def test_limit_takes_the_first_documents_across_parts(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 400)
    texts = documents(30)
    assert read(tmp_path, **write_text_format(kind, tmp_path, texts), limit=17) == texts[:17]


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "lance", "text", "hub"])
def test_a_source_cut_into_parts_loses_and_repeats_nothing(tmp_path, kind, monkeypatch):
    texts = documents(30)
    source = write_text_format(kind, tmp_path, texts)
    whole = corpus_of(tmp_path / "whole", source)
    monkeypatch.setattr(parts, "PART_BYTES", 150)
    cut = corpus_of(tmp_path / "cut", source)
    assert len(cut.training["source0"].store.shards) > 1
    assert stored(cut) == encoded(texts)
    assert cut.identity == whole.identity


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "tsv"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_boms_line_ends_and_blank_lines_give_the_documents_of_the_clean_file(tmp_path, kind, encoding, line_end):
    path = Path(write_text_format(kind, tmp_path, TEXTS)["path"])
    content = "\ufeff" * encoding.endswith("be") + f"\n{path.read_text(encoding='utf-8')}\n \n"
    path.write_bytes(content.replace("\n", line_end).encode(encoding))
    assert read(tmp_path, path) == TEXTS


@pytest.mark.parametrize(
    "content",
    [
        'id;text\n1;a, b\n2;"c;d"\n',
        "ID|Text |Extra\n1|a, b|x\n||\n\n2|c;d|y\n",
        'Export of text, 2024\n\nid,TEXT\n1,"a, b"\n2,c;d',
        'sep=;\nid;text;;\n1;a, b;;\n2;"c;d"\n',
        "text\na, b\nc;d\n",
        'id, "text"\n1, "a, b"\n2, c;d\n',
        'id,text\n1,"a, b"\nid,text\n2,c;d\n',
    ],
)
def test_tables_as_people_save_them_give_the_same_documents(tmp_path, content):
    assert read(tmp_path, written(tmp_path, "a.CSV", content)) == ["a, b", "c;d"]


@pytest.mark.parametrize(
    "content",
    [
        '{"text": "a"}\n{"Text": "b"}',
        '[{"text": "a"}, {"text": "b"}]',
        '[{"text": "a", "score": NaN}, {"text": "b", "id": 18446744073709551615},]',
        '{\n "text": "a"\n}\n{\n "text": "b"\n}\n',
        '{"version": 1, "data": [{"text": "a"}, {"text": "b"}]}',
        '\ufeff{"text": "a"}\n\ufeff{"text": "b"}\n',
    ],
)
def test_json_is_read_in_whichever_shape_it_has(tmp_path, content, monkeypatch):
    monkeypatch.setattr(readers, "_BLOCK", 3)
    assert read(tmp_path, written(tmp_path, "a.json", content)) == ["a", "b"]


def test_a_text_file_splits_as_the_source_says(tmp_path):
    path = written(tmp_path, "a.anything", "one\r\n two\u2029\r\n \r\n\r\nthree")
    assert read(tmp_path, path) == ["one\n two\u2029\n \n\nthree"]
    assert read(tmp_path, path, document="line") == ["one", " two\u2029", "three"]
    assert read(tmp_path, path, document="paragraph") == ["one\n two\u2029", "three"]


def test_a_stated_encoding_format_or_quoting_is_used(tmp_path):
    assert read(tmp_path, written(tmp_path, "b.txt", b"\x80\xe9"), encoding="latin-1") == ["\x80é"]
    assert read(tmp_path, written(tmp_path, "c.txt", "é".encode("utf-8-sig")), encoding="latin-1") == ["é"]
    assert read(tmp_path, written(tmp_path, "a.txt", "café €".encode("cp1252")), encoding="cp1252") == ["café €"]
    assert read(tmp_path, written(tmp_path, "a.json", '{"a": 1}'), format="text") == ['{"a": 1}']
    assert read(tmp_path, written(tmp_path, "a.tsv", 'id\ttext\n1\t"Hi" she said\n'), quoted=False) == ['"Hi" she said']


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_every_member_of_a_compressed_file_is_read(tmp_path, suffix):
    content = COMPRESSORS[suffix](jsonl(TEXTS[:3])) + COMPRESSORS[suffix](jsonl(TEXTS[3:]))
    assert read(tmp_path, written(tmp_path, f"a.jsonl.{suffix}", content)) == TEXTS


@pytest.mark.parametrize(("name", "kind"), [("A.JSONL.GZ", "gz"), ("a.jsonl.gzip", "gz"), ("a.jsonl.zstd", "zst")])
def test_other_spellings_of_a_compressed_suffix_are_known(tmp_path, name, kind):
    assert read(tmp_path, written(tmp_path, name, COMPRESSORS[kind](jsonl(TEXTS)))) == TEXTS


def test_zstd_with_a_long_window_is_read(tmp_path):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    content = compressor.compress(jsonl(TEXTS)) + compressor.flush()
    with pytest.raises(zstd.ZstdError):
        zstd.decompress(content)
    assert read(tmp_path, written(tmp_path, "a.jsonl.zst", content)) == TEXTS


def test_a_compressed_table_is_read(tmp_path):
    content = Path(write_text_format("parquet", tmp_path, TEXTS)["path"]).read_bytes()
    assert read(tmp_path, written(tmp_path, "a.parquet.gz", gzip.compress(content))) == TEXTS


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_compressed_file_cut_short_is_an_error(tmp_path, suffix):
    path = written(tmp_path, f"a.jsonl.{suffix}", COMPRESSORS[suffix](jsonl(documents(50)))[:-9])
    with pytest.raises(UserError, match=rf"a\.jsonl\.{suffix}.*cut short"):
        read(tmp_path, path)


@pytest.mark.parametrize("kind", ["json", "parquet", "arrow"])
def test_a_file_cut_short_is_an_error(tmp_path, kind):
    path = Path(write_text_format(kind, tmp_path, TEXTS)["path"])
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(UserError, match=rf"corpus\.{kind}.*cut short"):
        read(tmp_path, path)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.zst", "a.csv", "a.parquet", "a.arrow", "a.bin", "a.ds"])
def test_a_git_lfs_pointer_is_named_as_one(tmp_path, name):
    with pytest.raises(UserError, match=f"{name}.*git lfs pull"):
        read(tmp_path, written(tmp_path, name, "version https://git-lfs.github.com/spec/v1\noid sha256:4d\nsize 123\n"))


BROKEN_LINES = {
    b'{"text": null}': "'text' is null",
    b'{"text": 5}': "'text' is 5",
    b'{"text": "caf\xe9"}': "not valid UTF-8",
    b'{"text": "\\ud83d"}': "surrogate",
    b'{"text": "a", "text": "b"}': "given twice",
    b'{"text": "a': "not valid JSON",
    b'"text"': "expected an object",
    b'{"body": "a", "url": 1}': "columns are 'body', 'url'",
    b'{"text": "a", "x": ' + b"[" * 100 + b"]" * 100 + b"}": "limit of 100 levels",
    b'{"text": ' + b"[" * 5000: "limit of 100 levels",
    b'{"text": "' + b"a" * 20_000 + b'"}': "limit of 10,000 characters",
}


@pytest.mark.parametrize("line", BROKEN_LINES, ids=BROKEN_LINES.values())
def test_a_broken_record_is_named_by_line_or_skipped_and_counted(tmp_path, line, caplog, monkeypatch):
    monkeypatch.setattr(limits, "RECORD_CHARACTERS", 10_000)
    path = written(tmp_path, "a.jsonl", jsonl("a") + b"\n" + line + b"\n" + jsonl("b"))
    with pytest.raises(UserError, match=rf"a\.jsonl, line 3: .*{BROKEN_LINES[line]}.*on_error: skip"):
        read(tmp_path, path)
    assert read(tmp_path, path, on_error="skip") == ["a", "b"]
    assert "Broken records left out: 1. The first fault: " in caplog.text


def test_a_file_of_only_broken_records_is_counted_as_having_no_documents(tmp_path, caplog):
    written(tmp_path, "a.jsonl", "5\n")
    write_jsonl(tmp_path / "b.jsonl", ["b"])
    assert read(tmp_path, tmp_path / "*.jsonl", on_error="skip") == ["b"]
    assert "Broken records left out: 1; files with no documents: 1." in caplog.text


def test_a_line_number_counts_from_the_start_of_a_file_that_is_read_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 100)
    with pytest.raises(UserError, match="line 41: "):
        read(tmp_path, write_jsonl(tmp_path / "a.jsonl", [*documents(40), None, "a"]))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d\n', "line 4: the header has 2 fields, and this row 3"),
        ("a.csv", "id,text\n1,a\nb\n", "line 3: the header has 2 fields, and this row 1"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2: a quote opens and never closes"),
        ("a.tsv", 'id\ttext\n1\t"Hi" she said\n', "line 2: .*quoted: false"),
        ("a.csv", "text,text\na,b\n", "2 columns are named 'text'"),
        ("a.csv", "A title\nid;body\n1;a\n", "columns are 'id', 'body'"),
        ("a.csv", b"id,text\n1,a\n2,caf\xe9\n", "line 3: .*not valid UTF-8"),
        ("a.csv", "id,text\n", "holds no documents"),
        ("a.csv", "id,text\n1," + "a" * 20_000, "limit of 10,000 characters"),
        ("a.json", '[\n{"text": "a"},\n{"text":\n oops}]', "line 4: it is not valid JSON"),
        ("a.json", '[{"text": "' + "a" * 20_000 + '"}]', "limit of 10,000 characters"),
        ("a.txt", b"one\ntwo\ncaf\xe9\n", "line 3: .*not valid UTF-8.*encoding"),
        ("a.txt", "no mark".encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        ("a.txt", "marked".encode("utf-32"), "UTF-32"),
        ("a.zip", b"PK\x03\x04\x14\0\0\0\x08\0abc", "Unpack an archive"),
        ("a.txt", gzip.compress(jsonl(documents(50)), mtime=0), "give a compressed file its suffix"),
        ("a.txt.gz", "plain text", "not compressed as its suffix says"),
        ("a.json", '[{"text": "a\\ud83d b"}]', "surrogate"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_ambiguous_or_broken_file_names_the_cause(tmp_path, name, content, message, monkeypatch):
    monkeypatch.setattr(limits, "RECORD_CHARACTERS", 10_000)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(tmp_path, written(tmp_path, name, content))


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "parquet", "arrow", "lance", "saved", "hub"])
@pytest.mark.parametrize("on_error", ["fail", "skip"])
def test_a_wrong_column_lists_the_columns(tmp_path, kind, on_error):
    with pytest.raises(UserError, match=r"no column 'body'\. The columns are .*'text'"):
        read(tmp_path, **write_text_format(kind, tmp_path, TEXTS), column="body", on_error=on_error)


def test_a_bad_cell_in_a_table_is_named_by_row(tmp_path):
    from pyarrow import parquet

    column = pyarrow.array([b"a", b"caf\xe9", None, b"b"]).view(pyarrow.string())
    parquet.write_table(pyarrow.table({"text": column}), tmp_path / "a.parquet")
    with pytest.raises(UserError, match="row 2: the bytes are not valid UTF-8"):
        read(tmp_path, tmp_path / "a.parquet")
    assert read(tmp_path, tmp_path / "a.parquet", on_error="skip") == ["a", "b"]


def test_skipping_leaves_out_all_of_a_long_file_with_a_late_fault(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(readers, "_BLOCK", 16)
    written(tmp_path, "a.txt", b"fine words " * 20 + b"\xff")
    written(tmp_path, "b.txt", "all of it good " * 20)
    assert read(tmp_path, tmp_path / "*.txt", on_error="skip") == ["all of it good " * 20]
    assert "Broken files left out: 1" in caplog.text


def test_a_failing_disk_is_never_skipped_as_a_broken_file(tmp_path, monkeypatch):
    def failing(url, mode):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(reading, "open", failing, raising=False)
    with pytest.raises(RunError, match=r"a\.jsonl.*: Input/output error"):
        read(tmp_path, write_jsonl(tmp_path / "a.jsonl", TEXTS), on_error="skip")


def test_folders_and_globs_are_read_in_order_without_hidden_files_or_readmes(tmp_path, caplog):
    root = tmp_path / ".hidden" / "corpus"
    for name in ("b/2.txt", "a[1].txt", "b/1.txt", "b/.draft.txt", ".git/HEAD"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    assert read(tmp_path, root / "**") == read(tmp_path, root / "**/*.txt") == ["a[1].txt", "b/1.txt", "b/2.txt"]
    assert read(tmp_path, root / "a[1].txt") == ["a[1].txt"]
    (root / "README.md").write_text("About")
    (root / "empty.jsonl").touch()
    assert read(tmp_path, root) == ["a[1].txt", "b/1.txt", "b/2.txt"]
    assert "Files with no documents: 1" in caplog.text


def test_a_missing_file_and_a_key_with_no_effect_are_errors(tmp_path):
    with pytest.raises(UserError, match=r"nowhere/a\.jsonl: no such file"):
        read(tmp_path, "nowhere/a.jsonl")
    with pytest.raises(UserError, match="document has no effect"):
        read(tmp_path, write_jsonl(tmp_path / "a.jsonl", TEXTS), document="line")
    with pytest.raises(UserError, match="column has no effect"):
        read(tmp_path, written(tmp_path, "a.data", jsonl(TEXTS)), column="text")


def test_the_standard_library_is_a_source_without_its_tests_or_packages():
    root = Path(sysconfig.get_path("stdlib"))
    urls = [file.url for file in list_files(Source(path="stdlib://*.py"))]
    assert urls == sorted(urls)
    assert {str(root / "os.py"), str(root / "json/decoder.py")} <= set(urls)
    assert not {"test", "tests", "site-packages"} & {part for url in urls for part in Path(url).relative_to(root).parts}


@pytest.mark.parametrize("kind", ["saved", "hub"])
def test_a_split_is_chosen_and_a_wrong_one_lists_the_splits(tmp_path, kind):
    source = write_text_format(kind, tmp_path, TEXTS)
    assert read(tmp_path, **source, split="test") == TEXTS[:2]
    with pytest.raises(UserError, match=r"dev.*test"):
        read(tmp_path, **source, split="dev")


def test_a_hub_dataset_is_streamed_at_its_commit_and_used_as_prepared_offline(tmp_path, monkeypatch, caplog):
    import datasets
    from huggingface_hub import HfApi

    commits, loads, load = {"main": "c1"}, [], datasets.load_dataset
    folder = write_text_format("hub", tmp_path, TEXTS)["path"]

    def dataset_info(self, name, revision, timeout):
        if not commits:
            raise ConnectionError("no route")
        return SimpleNamespace(sha=commits[revision])

    def load_dataset(name, config, *, revision, **options):
        loads.append((name, revision, options["streaming"]))
        return load(folder, config, **options)

    monkeypatch.setattr(HfApi, "dataset_info", dataset_info)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    fetch = partial(read, tmp_path, "someone/corpus", config="en", revision="main")
    for commit, loaded in [("c1", {"c1"}), ("c1", set()), ("c2", {"c2"})]:
        commits["main"], loads[:] = commit, []
        assert fetch() == TEXTS
        assert set(loads) == {("someone/corpus", sha, True) for sha in loaded}
    commits.clear()
    with pytest.raises(RunError, match="Cannot reach the hub"):
        fetch()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert fetch() == TEXTS
    assert "as it was last prepared" in caplog.text
    with pytest.raises(RunError, match="Cannot reach the hub for someone/else, which is no file or folder here"):
        read(tmp_path, "someone/else")


def test_a_glob_of_fsspec_urls_is_read(tmp_path):
    memory = fsspec.filesystem("memory")
    memory.pipe(f"{tmp_path}/1.jsonl.gz", gzip.compress(jsonl(TEXTS[:3])))
    memory.pipe(f"{tmp_path}/2.parquet", Path(write_text_format("parquet", tmp_path, TEXTS[3:])["path"]).read_bytes())
    assert read(tmp_path, f"memory://{tmp_path}/*") == TEXTS


def test_a_file_on_a_web_server_is_read(tmp_path):
    written(tmp_path, "a.jsonl.zst", zstd.compress(jsonl(TEXTS)))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            assert read(tmp_path, f"http://127.0.0.1:{server.server_port}/a.jsonl.zst") == TEXTS
        finally:
            server.shutdown()


def test_each_format_of_the_config_is_described_and_each_of_text_has_a_reader():
    assert FORMATS.keys() >= {*get_args(TextFormat), *get_args(TokenFormat)}
    assert {name for name, known in FORMATS.items() if not known.holds_tokens} == readers._READERS.keys()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id,type,content\n1,text,hello\n2,text,there\n"),
        ("a.tsv", "id\tkind\tbody\n1\timage\tx\n2\tText\thello\n"),
        ("a.csv", "#,type,content (en)\n1,text,hello\n2,image,x\n"),
        ("a.csv", "type,what the user wrote?\ntext,hello\ntext,there\n"),
        ("a.csv", ",word,count\n0,the,9\n1,text,3\n2,cat,2\n"),
    ],
)
def test_a_row_that_spells_the_columns_name_is_not_taken_for_the_header(tmp_path, name, content):
    with pytest.raises(UserError, match="o column 'text'"):
        read(tmp_path, written(tmp_path, name, content))
