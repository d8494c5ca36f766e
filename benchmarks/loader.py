"""How fast batches come on one core: from the page cache, from slow storage, and from a huge corpus.

    python benchmarks/loader.py CORPUS.txt [--seconds 5] [--tokenizer openai-community/gpt2]

The huge corpus is a sparse file of 100 billion tokens, which takes no room on a file system that has sparse files.
"""

import argparse
import json
import os
import tempfile
import time
import tracemalloc
from itertools import cycle
from pathlib import Path
from typing import Any
from unittest.mock import patch

from transformers import AutoTokenizer

from framework.config import Config
from framework.config.data import DataConfig
from framework.data.corpus import SampleStream, open_corpus
from framework.data.pipeline import prepare
from framework.model.tokenizer import complete_tokenizer

SEQ_LEN, BATCH = 1024, 32
DOCUMENT_CHARACTERS = 3000
DELAY = 0.005
HUGE = 10**11


def prepared(path: Path, tokenizer: Any, **keys: Any) -> DataConfig:
    keys |= {"seq_len": SEQ_LEN, "sources": [{"path": str(path)}], "cache_dir": path.parent}
    data = DataConfig.model_validate(keys)
    prepare(data, tokenizer)
    return data


def opened(data: DataConfig, tokenizer: Any) -> SampleStream:
    return open_corpus(data, tokenizer, seed=0, isolated=True).stream(lambda start: 0)


def tokens_per_second(stream: SampleStream, seconds: float) -> float:
    start, step, tokens = time.perf_counter(), 0, 0
    while (elapsed := time.perf_counter() - start) < seconds:
        tokens += stream.batch(step * BATCH, (step + 1) * BATCH).tokens
        step += 1
    return tokens / elapsed


def slow_read(descriptor: int, size: int, offset: int, read: Any = os.pread) -> bytes:
    time.sleep(DELAY)
    return read(descriptor, size, offset)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a UTF-8 text file")
    parser.add_argument("--megabytes", type=float, default=20, help="the corpus is repeated to this size")
    parser.add_argument("--seconds", type=float, default=5, help="how long each rate is measured")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="with at most 65,536 tokens")
    options = parser.parse_args()
    text, tokenizer = options.corpus.read_text(encoding="utf-8"), AutoTokenizer.from_pretrained(options.tokenizer)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])

    print(f"Batches of {BATCH} x {SEQ_LEN}, documents isolated")
    with tempfile.TemporaryDirectory() as folder:
        documents = cycle(text[at : at + DOCUMENT_CHARACTERS] for at in range(0, len(text), DOCUMENT_CHARACTERS))
        with open(corpus := Path(folder, "corpus.jsonl"), "wb") as file:
            while file.tell() < options.megabytes * 1e6:
                file.write(json.dumps({"text": next(documents)}).encode() + b"\n")
        with open(sparse := Path(folder, "sparse.bin"), "wb") as file:
            file.truncate(2 * HUGE)
        store = prepared(corpus, tokenizer)
        start = time.perf_counter()
        huge = prepared(sparse, tokenizer)
        print(f"preparing {HUGE:,} tokens in place: {time.perf_counter() - start:.2f} s")

        for step in (1, 1000, 10**6, 10**9):
            start = time.perf_counter()
            stream = opened(huge, tokenizer)
            ready = time.perf_counter()
            stream.batch((step - 1) * BATCH, step * BATCH)
            print(
                f"  step {step:>13,}: {ready - start:.3f} s to open, {time.perf_counter() - ready:.3f} s to its batch"
            )
        for name, data in {"token store": store, "sparse file": huge}.items():
            tracemalloc.start()
            (stream := opened(data, tokenizer)).batch(0, BATCH)
            held = tracemalloc.get_traced_memory()[0]
            tracemalloc.stop()
            fast = tokens_per_second(stream, options.seconds)
            with patch("os.pread", slow_read):
                slow = tokens_per_second(stream, options.seconds)
            print(
                f"{name}: {fast / 1e6:.1f}M tokens/s; {slow / 1e6:.2f}M with {DELAY * 1000:g} ms added to every read "
                f"({slow / fast:.2f}x); {held / 1e6:.1f} MB held, the tokenizer's vocabulary included"
            )
        complete_tokenizer(tokenizer, Config(data={"fim": {}}))
        for rate in (0.5, 1.0):
            stream = opened(prepared(corpus, tokenizer, fim={"rate": rate}), tokenizer)
            print(f"infilling at a rate of {rate}: {tokens_per_second(stream, options.seconds) / 1e6:.2f}M tokens/s")


if __name__ == "__main__":
    main()
