"""Tokenize the Python files under a folder into the two Lance datasets that the mamba-fim recipe reads.

python examples/lance_tokens.py SOURCE_FOLDER data/python [--tokenizer state-spaces/mamba-790m-hf]
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import lance
import pyarrow as pa
from transformers import AutoTokenizer, PreTrainedTokenizerBase

SCHEMA = pa.schema({"input_ids": pa.int64()})
HELD_OUT = 20
"""One file in this many goes to validation."""


def documents(files: list[Path], tokenizer: PreTrainedTokenizerBase) -> Iterator[pa.RecordBatch]:
    """Yield a batch for each file, with one token per row. Each file ends with the end-of-text token."""
    for file in files:
        try:
            text = file.read_text(encoding="utf-8")
        except UnicodeError:
            print(f"Left out {file}, which is not UTF-8", file=sys.stderr)
            continue
        ids = tokenizer(text, split_special_tokens=True, verbose=False)["input_ids"]
        yield pa.record_batch([[*ids, tokenizer.eos_token_id]], schema=SCHEMA)


def write(source: Path, destination: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    files = sorted(file for file in source.rglob("*.py") if file.is_file())
    if len(files) < 2:
        sys.exit(f"{source} needs at least two .py files: one to train on, and one to validate on")
    held = files[1::HELD_OUT]
    for name, part in {"train": sorted(set(files) - set(held)), "validation": held}.items():
        dataset = lance.write_dataset(documents(part, tokenizer), destination / f"{name}.lance", SCHEMA)
        print(f"{dataset.uri}: {dataset.count_rows():,} tokens")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("destination", type=Path)
    parser.add_argument("--tokenizer", default="state-spaces/mamba-790m-hf")
    arguments = parser.parse_args()
    write(arguments.source, arguments.destination, AutoTokenizer.from_pretrained(arguments.tokenizer))
