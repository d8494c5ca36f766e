"""From raw text in a bucket to step 1, and loading from a token store there, against moto with a delay.

    python benchmarks/bucket.py sample CORPUS.txt [--files 2000 20000] [--kilobytes 100]
    python benchmarks/bucket.py loading [--millions 200] [--all]

`sample` starts a run that reads 1% of the first number of Parquet files, on a corpus of each size, and stops it after
step 1. `loading` times a lone rank and single ranks of 512, and counts the bytes that they fetch.
"""

import argparse
import io
import json
import logging
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

BUCKET, DELAY, FOLDERS, TOKENIZER = "bucket", 0.03, 10, "openai-community/gpt2"
DOCUMENT_CHARACTERS, SEQ_LEN, RANKS = 2500, 2048, 512
MODEL = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
DATA = {"seq_len": SEQ_LEN, "validation": None, "cache_dir": f"s3://{BUCKET}/tokens"}


def serve(pipe: Any, sent: Any) -> None:
    """moto, in a process of its own. Objects come through the pipe, which is faster than a request for each."""
    import threading

    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.moto_server.werkzeug_app import create_backend_app
    from moto.s3.models import s3_backends
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto, backend = create_backend_app("s3"), s3_backends[DEFAULT_ACCOUNT_ID]["aws"]

    def answer(environ: dict[str, Any], start_response: Any) -> list[bytes]:
        time.sleep(DELAY)
        body = b"".join(moto(environ, start_response))
        with sent.get_lock():
            sent[0], sent[1] = sent[0] + len(body), sent[1] + 1
        return [body]

    backend.create_bucket(BUCKET, "us-east-1")
    server = make_server("127.0.0.1", 0, answer, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    pipe.send(server.server_port)
    while True:
        for key, content in pipe.recv():
            backend.put_object(BUCKET, key, content)
        pipe.send(None)


@contextmanager
def bucket() -> Iterator[tuple[Any, Any]]:
    """A pipe that takes lists of objects, and the counts of the bytes and of the answers that were sent."""
    context = multiprocessing.get_context("spawn")
    (pipe, theirs), sent = context.Pipe(), context.Array("q", 2)
    (server := context.Process(target=serve, args=(theirs, sent), daemon=True)).start()
    os.environ |= {
        "AWS_ACCESS_KEY_ID": "made-up",
        "AWS_SECRET_ACCESS_KEY": "made-up",
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    os.environ |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{pipe.recv()}", "AWS_EC2_METADATA_DISABLED": "true"}
    try:
        yield pipe, sent
    finally:
        server.kill()


def parquet_files(text: str, count: int, kilobytes: int) -> Iterator[tuple[str, bytes]]:
    import pyarrow
    from pyarrow import parquet

    pieces = cycle(text[at : at + DOCUMENT_CHARACTERS] for at in range(0, len(text), DOCUMENT_CHARACTERS))
    for number in range(count):
        texts = [f"{number} {piece}" for piece in islice(pieces, 1000 * kilobytes // DOCUMENT_CHARACTERS)]
        parquet.write_table(pyarrow.table({"text": texts}), content := io.BytesIO(), row_group_size=10)
        yield f"web/crawl-{number % FOLDERS}/{number:06}.parquet", content.getvalue()


def sample(options: argparse.Namespace) -> None:
    from transformers import AutoTokenizer

    text = options.corpus.read_text(encoding="utf-8")
    per_character = len(AutoTokenizer.from_pretrained(TOKENIZER).encode(text, verbose=False)) / len(text)
    steps, seconds = round(options.files[0] * options.kilobytes * 10 * per_character / (4 * 256)), []
    for count in options.files:
        with bucket() as (pipe, sent), tempfile.TemporaryDirectory() as folder:
            files, size = parquet_files(text, count, options.kilobytes), 0
            while some := list(islice(files, 500)):
                size += sum(len(content) for _, content in some)
                pipe.send(some)
                pipe.recv()
            data = {"seq_len": 256, "cache_dir": f"{folder}/tokens"}
            data["sources"] = [{"path": f"s3://{BUCKET}/web/", "max_tokens": "auto"}]
            config = {"run": {"dir": f"{folder}/run", "stop_after_step": 1}, "model": {"config": MODEL}, "data": data}
            config |= {"tokenizer": {"pretrained": TOKENIZER}, "train": {"duration": steps, "global_batch_size": 4}}
            Path(folder, "run.json").write_text(json.dumps(config))
            start = time.time()
            subprocess.run(
                [sys.executable, "-m", "framework", "run", f"{folder}/run.json"],
                check=True,
                capture_output=not options.verbose,
                timeout=900,
            )
            (manifest,) = Path(folder).glob("run/checkpoints/*/manifest.json")
            seconds.append(manifest.stat().st_mtime - start)
            (lot,) = json.loads(manifest.read_text())["identity"]["stocks"]["source0"]["lots"]
        folders = sorted(Counter(file["url"].split("/")[-2] for file in lot["files"]).values())
        print(
            f"{count:,} files, {size / 1e6:,.0f} MB: step 1 is saved after {seconds[-1]:.1f} s "
            f"({seconds[-1] / seconds[0]:.2f}x). {sent[1]} requests fetched {sent[0] / size:.2%} of the bytes, "
            f"listings included. {len(folders)} of {FOLDERS} folders gave {folders[0]} to {folders[-1]} files each."
        )


def prepare_made_up(folder: Path, millions: int) -> tuple[list[dict[str, Any]], Any]:
    """Three sources in the store, and a tokenizer. Each line of their files stands for a million tokens."""
    import numpy as np
    from transformers import AutoTokenizer

    from framework.config.data import DataConfig
    from framework.data import building, parts
    from framework.data.pipeline import prepare
    from framework.data.token_store import EncodedBatch

    def made_up(texts: Iterator[str], *_: Any, **__: Any) -> Iterator[EncodedBatch]:
        for seed in texts:
            ids = np.random.default_rng(int(seed)).integers(49_000, 50_257, 10**6)
            yield EncodedBatch(ids, [len(ids)], [True], [len(ids)], len(ids))

    sources, tokenizer = [], AutoTokenizer.from_pretrained(TOKENIZER)
    for number, weight in enumerate([0.7, 0.2, 0.1]):
        lines = (f"{number}{line:06}\n" for line in range(round(weight * millions)))
        (path := folder / f"{number}.txt").write_text("".join(lines))
        sources.append({"path": str(path), "document": "line", "weight": weight})
    with patch.object(building, "encode_texts", made_up), patch.object(parts, "PART_BYTES", 16 * 8):
        prepare(DataConfig.model_validate(DATA | {"sources": sources}), tokenizer)
    return sources, tokenizer


def loading(options: argparse.Namespace) -> None:
    import psutil

    from framework import load_config
    from framework.data.loader import CorpusLoader, open_corpora
    from framework.distributed.parallel_dims import ParallelDims

    def read(sources: list[Any], rows: int, ranks: int, rank: int, tokens: int) -> tuple[float, float, float]:
        """A rank's tokens a second, its bytes fetched over those trained on, and its growth in MB."""
        steps = tokens // (rows * SEQ_LEN)
        train = {"global_batch_size": rows * ranks, "duration": steps}
        config = load_config({"data": DATA | {"sources": sources}, "train": train})
        corpora = open_corpora(config, config.data, tokenizer, True)
        before, start, memory = sent[0], time.perf_counter(), [psutil.Process().memory_info().rss]
        loader = CorpusLoader(config, corpora, dims=ParallelDims.of(config.parallel, ranks, rank))
        for step in range(1, steps + 1):
            loader.batch(step)
            memory += [psutil.Process().memory_info().rss] if step % 64 == 0 else []
        return (
            tokens / (time.perf_counter() - start),
            (sent[0] - before) / (2 * tokens),
            (max(memory) - memory[0]) / 1e6,
        )

    with bucket() as (_, sent), tempfile.TemporaryDirectory() as folder:
        mixture, tokenizer = prepare_made_up(Path(folder), options.millions)
        cases = {
            "one rank, 32 rows a step": (mixture[:1], 32, 1, [0], 2**28),
            "512 ranks, 8 rows each": (mixture[:1], 8, RANKS, [0, 300], 2**24),
            "512 ranks, 8 rows each, 3 sources": (mixture, 8, RANKS, [0, 300], 2**24),
            "512 ranks, 2 rows each, 3 sources": (mixture, 2, RANKS, [300], 2**23),
            "512 ranks, all of them, for 8 steps": (mixture, 2, RANKS, range(RANKS if options.all else 0), 2**15),
        }
        print(f"{'':<38}{'M tokens/s':>11}{'fetched':>9}{'MB more':>9}")
        for name, (sources, rows, ranks, simulated, tokens) in cases.items():
            if found := [read(sources, rows, ranks, rank, tokens) for rank in simulated]:
                rates, shares, memory = zip(*found, strict=True)
                print(
                    f"{name:<38}{min(rates) / 1e6:>11.2f}{sum(shares) / len(found):>8.2f}x{max(memory):>9.0f}",
                    flush=True,
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    (sampling := commands.add_parser("sample")).set_defaults(work=sample)
    sampling.add_argument("corpus", type=Path, help="a UTF-8 text file")
    sampling.add_argument("--files", type=int, nargs="+", default=[2000, 20_000])
    sampling.add_argument("--kilobytes", type=int, default=100, help="the text in each file")
    sampling.add_argument("--verbose", action="store_true", help="show the runs' logs")
    (reading := commands.add_parser("loading")).set_defaults(work=loading)
    reading.add_argument("--millions", type=int, default=200, help="the tokens in the store")
    reading.add_argument("--all", action="store_true", help="also count the bytes of all 512 ranks, in 5 minutes")
    (options := parser.parse_args()).work(options)


if __name__ == "__main__":
    main()
