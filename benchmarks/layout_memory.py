"""The memory that `pretrain plan` estimates for each parallel layout, against what real ranks on CPU have allocated.

    python benchmarks/layout_memory.py [CASE ...] [key=value ...]

A thread asks glibc for the bytes in use every millisecond. Unlike resident memory, that leaves out what the allocator
keeps for later. Activations are what a forward pass adds. Nothing is downloaded.
"""

import argparse
import ctypes
import gc
import json
import random
import sys
import tempfile
import threading
import time
from pathlib import Path

from framework import Callback, Trainer, load_config
from framework.distributed.parallel_dims import ParallelDims
from framework.distributed.spawn import spawn
from framework.engine.hardware import Hardware
from framework.planning.forecast import forecast

SIZES = {"hidden_size": 512, "num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 4}
DENSE = {"model_type": "llama", "intermediate_size": 1408, "vocab_size": 8192, **SIZES}
MIXTURE = {**DENSE, "model_type": "mixtral", "intermediate_size": 512, "num_local_experts": 8}
MAMBA2 = {"mamba_d_state": 64, "mamba_n_heads": 16, "mamba_d_head": 64, "mamba_chunk_size": 64}
HYBRIDS = {
    "qwen3_next": {"num_experts": 8, "num_experts_per_tok": 2, "head_dim": 64}
    | {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 64, "linear_value_head_dim": 64},
    "nemotron_h": {"layers_block_type": ["mamba", "mlp", "mamba", "attention"] * 2, "head_dim": 64}
    | {"ssm_state_size": 64, "mamba_num_heads": 16, "mamba_head_dim": 64, "chunk_size": 64, "n_groups": 4},
    "granitemoehybrid": {"layer_types": ["mamba", "mamba", "mamba", "attention"] * 2, "num_local_experts": 0, **MAMBA2},
    "lfm2": {"layer_types": ["conv", "conv", "conv", "full_attention"] * 2},
}
CASES = {
    "ddp": (2, DENSE, []),
    "sequence": (2, DENSE, ["parallel.sequence=2"]),
    "sequence-zero3": (2, DENSE, ["parallel.sequence=2", "train.deepspeed=zero3"]),
    "fsdp": (2, DENSE, ["parallel.fsdp=true"]),
    "fsdp-recompute": (2, DENSE, ["parallel.fsdp=true", "model.gradient_checkpointing=true"]),
    "fsdp-bf16": (2, DENSE, ["parallel.fsdp=true", "train.precision=bf16"]),
    "replicate": (4, DENSE, ["parallel.replicate=2"]),
    "tensor": (2, DENSE, ["parallel.tensor=2"]),
    "tensor-sequence": (4, DENSE, ["parallel.tensor=2", "parallel.sequence=2"]),
    "expert": (2, MIXTURE, ["parallel.expert=2"]),
    "expert-tensor": (4, MIXTURE, ["parallel.expert=2", "parallel.tensor=2"]),
    "pipeline": (2, DENSE, ["parallel.pipeline=2", "parallel.interleave=1"]),
    "interleaved": (2, DENSE, ["parallel.pipeline=2", "parallel.interleave=2"]),
    **{
        f"{family}{suffix}": (2, DENSE | {"model_type": family} | keys, layout)
        for family, keys in HYBRIDS.items()
        for suffix, layout in (("", []), ("-sequence", ["parallel.sequence=2"]))
    },
}


class Heap(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t) for name in ("arena", "_1", "_2", "_3", "mapped", "_5", "_6", "used", "_8", "_9")
    ]


GLIBC = ctypes.CDLL("libc.so.6")
GLIBC.mallinfo2.restype = Heap


def allocated() -> int:
    heap = GLIBC.mallinfo2()
    return heap.used + heap.mapped


class Tracker(Callback):
    """It watches the second step, by which the optimizer has its state."""

    def __init__(self) -> None:
        self.before, self.peak, self.activations, self._watching = allocated(), 0, 0, False

    def on_step(self, run) -> None:
        self._watching = run.step == 1
        if self._watching:
            decoder = run.model.base_model
            decoder.register_forward_pre_hook(lambda *_: setattr(self, "_entered", allocated()))
            decoder.register_forward_hook(lambda *_: setattr(self, "activations", allocated() - self._entered))
            threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while self._watching:
            self.peak = max(self.peak, allocated() - self.before)
            time.sleep(0.001)


def write_config(folder: Path, model: dict, batch: int) -> Path:
    rng = random.Random(0)
    texts = ("".join(rng.choices("abcdefgh ", k=rng.randint(100, 900))) for _ in range(100))
    (folder / "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    config = {
        "run": {"dir": str(folder / "run")},
        "model": {"config": model, "compile": False},
        "tokenizer": {"train": {"kind": "char"}},
        "data": {"sources": [{"path": str(folder / "corpus.jsonl")}], "validation": None, "cache_dir": str(folder)},
        "train": {"duration": 2, "global_batch_size": batch, "micro_batch_size": 1},
        "schedule": {"warmup": 1},
        "checkpoint": {"every": None},
    }
    (folder / "run.json").write_text(json.dumps(config))
    return folder / "run.json"


def track(path: str, *overrides: str) -> None:
    small = [f"run.dir={path}.warm", "data.seq_len=16", "train.duration=1"]
    Trainer(load_config(path, [*overrides, *small])).train()  # The libraries' imports and caches must not count.
    gc.collect()
    Trainer(load_config(path, overrides), callbacks=[tracker := Tracker()]).train()
    with Path(path).with_name("tracked").open("a") as file:
        print(tracker.peak, tracker.activations, file=file)


def compare(ranks: int, model: dict, overrides: list[str]) -> tuple[int, int, int]:
    """The estimate, and the highest peak and the most activations of any rank."""
    with tempfile.TemporaryDirectory() as folder:
        dims = ParallelDims.of(load_config({}, overrides).parallel, ranks)
        path = write_config(Path(folder), model, batch=2 * dims.dp_size)
        if status := spawn([sys.executable, __file__, "--as-rank", str(path), *overrides], ranks):
            sys.exit(status)
        plan = forecast(load_config(path, overrides), Hardware.of_this_machine(ranks), 0.4)
        numbers = list(map(int, Path(folder, "tracked").read_text().split()))
        return plan.configured.memory.total, max(numbers[::2]), max(numbers[1::2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("words", nargs="*", help=f"overrides, and cases among: {', '.join(CASES)}")
    arguments = parser.parse_args()
    if arguments.as_rank:
        track(*arguments.words)
        return
    overrides = [word for word in arguments.words if "=" in word]
    cases = [word for word in arguments.words if "=" not in word] or list(CASES)
    if unknown := set(cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    for case in cases:
        ranks, model, layout = CASES[case]
        estimate, peak, activations = (size / 2**20 for size in compare(ranks, model, layout + overrides))
        sizes = f"activations {activations:.0f} MiB, estimate {estimate:.0f} MiB, peak {peak:.0f} MiB"
        print(f"{case} x {ranks}: {sizes}, {estimate / peak - 1:+.0%}", flush=True)


if __name__ == "__main__":
    main()
