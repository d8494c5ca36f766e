"""How fast `prepare` is beside the bare tokenizer, `datasets.map` and datatrove, and how it scales.

    python benchmarks/prepare.py CORPUS.txt QUESTIONS.jsonl [--megabytes 20] [--turns 3]

The corpus is cut into documents, and repeated to size as JSON Lines. Each case runs in a process of its own, on the
same cores, and is timed from after its imports. The cases take turns, and each one's best time counts. The sifted case
has a filter that keeps every row, and decontaminates against the column `question` of the second file.
"""

import argparse
import json
import multiprocessing
import os
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain, cycle
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from framework.config.data import DataConfig
from framework.data.pipeline import prepare

SEQ_LEN = 1024
DOCUMENT_CHARACTERS = 3000
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

Case = Callable[[Path, Path, Any], Callable[[], object]]
"""Sets up, and returns the work to time."""


class Result(NamedTuple):
    seconds: float
    peak: float
    """The most memory that the process held, in MB."""
    loaded: float
    """The same before the work began."""
    stored: float


def bare(corpus: Path, cache: Path, tokenizer: Any) -> Callable[[], object]:
    """Text in memory to ids in memory, by the fastest call that the library has."""
    texts = [json.loads(line)["text"] for line in corpus.read_bytes().splitlines()]

    def work() -> None:
        for start in range(0, len(texts), 1000):
            encodings = tokenizer.backend_tokenizer.encode_batch_fast(texts[start : start + 1000])
            [encoding.ids for encoding in encodings]

    return work


def mapped(corpus: Path, cache: Path, tokenizer: Any) -> Callable[[], object]:
    """The two passes of transformers' `run_clm.py`."""
    import datasets

    datasets.disable_progress_bars()
    multiprocessing.set_start_method("fork", force=True)

    def group(batch: dict[str, list[list[int]]]) -> dict[str, list[list[int]]]:
        joined = {name: list(chain.from_iterable(rows)) for name, rows in batch.items()}
        starts = range(0, len(joined["input_ids"]) - SEQ_LEN + 1, SEQ_LEN)
        return {name: [ids[start : start + SEQ_LEN] for start in starts] for name, ids in joined.items()}

    def work() -> None:
        options = {"batched": True, "num_proc": CORES if CORES > 1 else None}
        text = datasets.Dataset.from_json(str(corpus), cache_dir=str(cache))
        tokens = text.map(
            lambda batch: tokenizer(batch["text"], verbose=False), remove_columns=text.column_names, **options
        )
        tokens.map(group, **options)
        for source in text.cache_files + tokens.cache_files:  # Only the final store counts towards its size.
            os.remove(source["filename"])

    return work


def datatroved(corpus: Path, cache: Path, tokenizer: Any) -> Callable[[], object]:
    """One task, whose tokenizer uses every core. It does not shuffle, which would take a second pass."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    tokenizer.backend_tokenizer.save(file := str(corpus.with_name("tokenizer.json")))
    steps = [
        JsonlReader(str(corpus.parent), glob_pattern=corpus.name),
        DocumentTokenizer(str(cache), file, eos_token=tokenizer.eos_token, shuffle_documents=False),
    ]
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Its log.
    return LocalPipelineExecutor(steps, logging_dir=tempfile.mkdtemp(dir=corpus.parent)).run


def prepared(corpus: Path, cache: Path, tokenizer: Any, filters: Any = (), **keys: Any) -> Callable[[], object]:
    keys |= {"seq_len": SEQ_LEN, "sources": [{"path": str(corpus), "filters": filters}], "cache_dir": cache}
    return partial(prepare, DataConfig.model_validate(keys), tokenizer)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def measure(case: Case, corpus: Path, tokenizer: str) -> Result:
    (cache := corpus.with_name("cache")).mkdir()
    work = case(corpus, cache, AutoTokenizer.from_pretrained(tokenizer))
    loaded, start = peak_megabytes(), time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    stored = sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())
    shutil.rmtree(cache)
    return Result(seconds, peak_megabytes(), loaded, stored / 1e6)


def write_corpus(path: Path, text: str, megabytes: float) -> Path:
    documents = cycle(text[start : start + DOCUMENT_CHARACTERS] for start in range(0, len(text), DOCUMENT_CHARACTERS))
    with open(path, "wb") as file:
        while file.tell() < megabytes * 1e6:
            file.write(json.dumps({"text": f"{file.tell()} {next(documents)}", "int_score": 3}).encode() + b"\n")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a UTF-8 text file")
    parser.add_argument("questions", type=Path, help="a benchmark, such as GSM8K's test set")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--megabytes", type=float, default=20, help="the smaller corpus; the larger is ten times it")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    options = parser.parse_args()
    text = options.corpus.read_text(encoding="utf-8")

    print(f"{options.megabytes:g} MB of JSON Lines, {options.tokenizer}, {CORES} cores")
    print(f"{'':<16}{'seconds':>9}{'of bare':>9}{'peak MB':>9}{'at start':>9}{'store MB':>10}")
    sifting = {
        "filters": [["int_score", ">=", 3]],
        "decontaminate": [{"path": str(options.questions), "column": "question"}],
    }
    results: dict[str, Result] = {}
    with tempfile.TemporaryDirectory() as folder:
        small, large = (write_corpus(Path(folder, f"{n}.jsonl"), text, n * options.megabytes) for n in (1, 10))
        cases = {
            "bare tokenizer": (bare, small),
            "datasets.map": (mapped, small),
            "datatrove": (datatroved, small),
            "prepare": (prepared, small),
            "prepare, sifted": (partial(prepared, **sifting), small),
        }
        for name, (case, corpus) in [*cases.items()] * options.turns + [("prepare, 10x", (prepared, large))]:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                result = process.submit(measure, case, corpus, options.tokenizer).result()
            results[name] = min(result, results.get(name, result))
    for name, result in results.items():
        rate = results["bare tokenizer"].seconds / result.seconds * (10 if name.endswith("10x") else 1)
        print(
            f"{name:<16}{result.seconds:>9.2f}{rate:>9.0%}{result.peak:>9.0f}{result.loaded:>9.0f}{result.stored:>10.1f}"
        )


if __name__ == "__main__":
    main()
