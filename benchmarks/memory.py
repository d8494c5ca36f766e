"""The memory that `pretrain plan` estimates, against the peak of a real run of 135M parameters.

    python benchmarks/memory.py [--ranks N] [CASE ...] [key=value ...]

On CPU the peak is a rank's resident memory, and on CUDA what torch has allocated. Nothing is downloaded.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from framework import Trainer, load_config
from framework.distributed.spawn import spawn

VOCABULARY = 49152
SMOLLM2 = {
    "model_type": "llama",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
CASES = {
    "plain": [],
    "plain-bf16": ["train.precision=bf16"],
    "plain-recompute": ["model.gradient_checkpointing=true"],
    "zero1": ["train.deepspeed=zero1"],
    "zero2": ["train.deepspeed=zero2"],
    "zero3": ["train.deepspeed=zero3"],
    "zero3-bf16": ["train.deepspeed=zero3", "train.precision=bf16"],
}


def write_config(folder: Path, ranks: int) -> Path:
    """Two steps of two micro-batches, with a save after each, so that every buffer meets every other."""
    words = ["<|endoftext|>", *(f"w{id}" for id in range(1, VOCABULARY))]
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "corpus.txt").write_text(" ".join(random.Random(0).choices(words[1:], k=100_000)))
    config = {
        "run": {"dir": str(folder / "run")},
        "model": {"config": SMOLLM2, "compile": False},
        "tokenizer": {"pretrained": str(folder / "tokenizer.json")},
        "data": {"sources": [{"path": str(folder / "corpus.txt")}], "validation": None, "cache_dir": str(folder)},
        "train": {"duration": 2, "global_batch_size": 2 * ranks, "micro_batch_size": 1},
        "schedule": {"warmup": 1},
        "checkpoint": {"every": 1, "keep": 1},
    }
    (folder / "run.json").write_text(json.dumps(config))
    return folder / "run.json"


def train_and_note_peak(path: str, *overrides: str) -> None:
    Trainer(load_config(path, overrides)).train()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    with Path(path).with_name("peaks").open("a") as peaks:
        print(torch.cuda.max_memory_allocated() if torch.cuda.is_available() else resident, file=peaks)


def compare(ranks: int, overrides: list[str]) -> tuple[int, int]:
    """The estimate, and the highest peak of any rank."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = [str(write_config(Path(folder), ranks)), *overrides]
        command = [sys.executable, "-m", "framework", "plan", *arguments, "--gpus", str(ranks), "--json"]
        estimate = json.loads(subprocess.check_output(command))["configured"]["total"]
        if status := spawn([sys.executable, __file__, "--as-rank", *arguments], ranks):
            sys.exit(status)
        return estimate, max(map(int, Path(folder, "peaks").read_text().split()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("words", nargs="*", help=f"overrides, and cases among: {', '.join(CASES)}")
    arguments = parser.parse_args()
    if arguments.as_rank:
        train_and_note_peak(*arguments.words)
        return
    overrides = [word for word in arguments.words if "=" in word]
    cases = [word for word in arguments.words if "=" not in word] or list(CASES)
    if unknown := set(cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    for case in cases:
        estimate, peak = compare(arguments.ranks, CASES[case] + overrides)
        sizes = f"estimate {estimate / 2**30:.2f} GiB, peak {peak / 2**30:.2f} GiB"
        print(f"{case} x {arguments.ranks}: {sizes}, {estimate / peak - 1:+.0%}", flush=True)


if __name__ == "__main__":
    main()
