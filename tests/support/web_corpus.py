"""A corpus in folders, like a crawl's, whose documents each say where they stand."""

import gzip
import json
import re
from collections import Counter

import pyarrow
from corpora import flat, prose, targets, tokenizer
from pyarrow import parquet


def text_of(folder, file, line):
    """The mark ends a document, so that one that is cut in two is still counted once."""
    return f"{prose(f'{folder} {file} {line}', 6).replace(chr(10), ' ')} [{folder}.{file}.{line}]"


def write_crawl(root, kind="jsonl", folders=range(4), files=3, lines=40):
    for folder in folders:
        (root / f"crawl-{folder:02}").mkdir(parents=True)
        for file in range(files):
            rows = [{"text": text_of(folder, file, line), "score": line % 5} for line in range(1, lines + 1)]
            path, content = path_of(root, folder, file, kind), "".join(json.dumps(row) + "\n" for row in rows).encode()
            if kind == "parquet":
                parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=16)
            elif kind == "json":
                path.write_text("[" + ",\n".join(map(json.dumps, rows)) + "]")
            else:
                path.write_bytes(gzip.compress(content, mtime=0) if kind.endswith("gz") else content)
    return root


def path_of(root, folder, file, kind="jsonl"):
    return root / f"crawl-{folder:02}/{file:03}.{kind}"


def marks_in(text):
    return [tuple(map(int, found)) for found in re.findall(r"\[(\d+)\.(\d+)\.(\d+)\]", text)]


def marks_of(layouts):
    """How often each document stands in these rows."""
    ids = (
        flat(segment.ids[1:].tolist() for at in range(len(layout)) for segment in layout.row(at).segments)
        for layout in layouts
    )
    return Counter(mark for each in ids for mark in marks_in(tokenizer().decode(each)))


def marks_trained(batch, tok=None):
    """Those that no row's edge cuts through."""
    return [mark for ids in targets(batch) for mark in marks_in((tok or tokenizer()).decode(ids))]
