"""Each token of a batch is traced to the line on which its document stands."""

import json
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from bases import small_tokenizer
from commands import figures, pretrain
from pyarrow import parquet

from framework.config import dump_config
from framework.data import parts
from framework.data.loader import CorpusLoader, open_corpora
from framework.data.pipeline import prepare
from framework.data.provenance import Provenance, passages_of
from framework.model.tokenizer import build_tokenizer


def word(number):
    """A document is one letter, repeated, so any part of it tells which it is."""
    return chr(0x4E00 + number) * (3 + number % 17)


def write(folder, kind, numbers):
    """The path, the source's other keys, and the line of each document. Lines that give no document lie between."""
    path, lines, text = folder / f"{numbers[0]}.{kind.split()[0]}", {}, {"csv": "text\n", "json": "[\n"}.get(kind, "")
    if kind == "parquet":
        texts = [each for number in numbers for each in ("", word(number))]
        parquet.write_table(pyarrow.table({"text": texts}), path, row_group_size=9)
        return {word(number)[0]: (str(path), 2 * at + 2) for at, number in enumerate(numbers)}
    for number in numbers:
        text += {"jsonl": '\n{"text": ""}\nbroken\n', "json": ",\n" if lines else ""}.get(kind, "\n") * (
            number % 2 or kind == "json"
        )
        lines[word(number)[0]] = str(path), text.count("\n") + 1
        record = json.dumps({"text": word(number), "q": word(number)})
        text += {
            "txt line": f"{word(number)}\n",
            "txt paragraph": f"{word(number)}\n{word(number)}\n\n",
            "csv": f'"{word(number)}\n"\n',
        }.get(kind, record + "\n")
    path.write_text(text + ("]" if kind == "json" else ""))
    return lines


KINDS = {
    "jsonl": ["data.sources.0.on_error=skip"],
    "jsonl examples": ["data.sources.0.prompt=q", "data.sources.0.completion=text"],
    "jsonl infilled": ["data.fim={rate: 1}"],
    "jsonl unpacked": ["data.packing=false"],
    "json": [],
    "csv": [],
    "parquet": [],
    "txt line": ["data.sources.0.document=line"],
    "txt paragraph": ["data.sources.0.document=paragraph"],
}


def traced(config):
    """The origin of each letter of an epoch."""
    prepare(config.data, tokenizer := build_tokenizer(config))
    stream = CorpusLoader(config, open_corpora(config, config.data, tokenizer, True), {}).stream_at(1)
    provenance, found = Provenance(stream.corpus), set()
    for sample in range(len(stream.corpus.training["text"])):
        (labels,) = stream.batch(sample, sample + 1).labels
        for passage in passages_of(stream, stream.locate(sample)):
            ids = labels[passage.columns]
            letters = {letter for letter in tokenizer.decode(ids[ids >= 0]) if ord(letter) >= 0x4E00}
            found |= {(letter, provenance.origin_of(passage)[:2]) for letter in letters}
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_every_token_leads_to_its_file_and_line_also_in_a_store_without_them(tiny, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(parts, "PART_BYTES", 1500)  # The small files share a shard, and the large one has several.
    (folder := tmp_path / "data").mkdir()
    lines = {}
    for numbers in (range(3), range(3, 6), range(6, 120)):
        lines |= write(folder, kind, numbers)
    config = tiny("run", f"data.sources.0.path={folder}", f"data.cache_dir={tmp_path / 'cache'}", *KINDS[kind])
    found = traced(config)
    assert found <= set(lines.items()) and len(found) > 105, "all but those that are held out"
    found = traced(config := config.changed(data={"validation": None}))  # Version 1 kept them among the others.
    for path in [*tmp_path.rglob("origins.json"), *tmp_path.rglob("lines.bin")]:
        path.unlink()
    assert traced(config) == found


def test_in_a_text_file_that_is_one_document_a_passage_has_its_own_line(tiny, tmp_path):
    (tmp_path / "data").mkdir()
    texts = {tmp_path / f"data/{n}.txt": "".join(f"{word(k)}\r\n" for k in range(n, n + 40)) for n in (0, 40)}
    for path, text in texts.items():
        path.write_bytes(text.encode())
    config = tiny("run", f"data.sources.0.path={tmp_path / 'data'}", "data.validation=null")
    lines_by_origin = {}
    for letter, (file, line) in traced(config):
        assert letter in texts[Path(file)]
        lines_by_origin.setdefault((file, line), []).append((ord(letter) - 0x4E00) % 40 + 1)
    # A row's first input, which is no target, may be the end of the line before.
    assert len(lines_by_origin) > 30 and all(
        0 <= min(lines) - line <= 1 for (_, line), lines in lines_by_origin.items()
    )


def test_a_token_file_without_an_index_gives_the_offset(tiny, tmp_path):
    small_tokenizer().save_pretrained(tmp_path / "tokenizer")
    (ids := np.random.default_rng(0).integers(5, 90, 2000).astype("<u2")).tofile(tmp_path / "ids.bin")
    config = tiny(
        "run", f"data.sources.0.path={tmp_path / 'ids.bin'}", f"tokenizer.pretrained={tmp_path / 'tokenizer'}"
    )
    (tmp_path / "run.yaml").write_text(dump_config(config))
    offset = int(
        pretrain("inspect", tmp_path / "run.yaml", "--step=1").splitlines()[0].rpartition("ids.bin, token ")[2]
    )
    assert figures("inspect", tmp_path / "run.yaml", "--step=1")["input_ids"][0][:4] == ids[offset:][:4].tolist()


def test_inspect_names_each_rows_lines(tiny, tmp_path):
    lines = write(tmp_path, "txt line", range(60))
    config = tiny("run", f"data.sources.0.path={tmp_path / '0.txt'}", *KINDS["txt line"], "data.validation=null")
    (tmp_path / "run.yaml").write_text(dump_config(config))
    heading, text = pretrain("inspect", tmp_path / "run.yaml", "--step=1").splitlines()[:2]
    expected = [lines[letter][1] for letter in dict.fromkeys(text.partition("⟧")[2]) if letter in lines]
    assert f"from {tmp_path / '0.txt'}:" in heading and len(expected) > 1
    assert list(map(int, heading.rpartition(":")[2].split(", ")))[-len(expected) :] == expected
