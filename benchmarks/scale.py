"""What a job's size costs one rank, apart from its own share of the tensors.

    python benchmarks/scale.py [LAYOUT ...] [--ranks 8,64,512]

One process plays rank 0, which has the most to do, on torch's fake process group. The model has the 80 layers and the
723 tensors of Llama 70B, and is so narrow that a rank's share of it weighs next to nothing. What the other ranks would
send to rank 0 is made up at its true size. No byte crosses a network, so the collectives' own time is not in here.
"""

import argparse
import gc
import json
import logging
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from framework import Callback, Trainer, load_config
from framework.distributed import parallel_dims, world
from framework.distributed.regions import Region
from framework.engine import split_check, watching

MODEL = {"model_type": "llama", "vocab_size": 1024, "hidden_size": 64, "intermediate_size": 224}
MODEL |= {"num_hidden_layers": 80, "num_attention_heads": 16, "num_key_value_heads": 8}
LAYOUTS = {"fsdp": "parallel.fsdp=true", "fsdp-tensor": "parallel.tensor=2", "zero3": "train.deepspeed=zero3"}
REPEATS = 5
OTHERS_SECONDS: list[float] = []
"""What it took to make up the other ranks' part of each save, which they would do themselves."""


def play_rank_0(ranks: int) -> None:
    """Every other rank answers as this one does, but holds the next slice of each tensor."""
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1"}
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)

    def from_each(value: object) -> list:
        sent = pickle.dumps(value)
        return [pickle.loads(sent) for _ in range(ranks)]

    def written_by(rank: int, file: dict, size: int, index: list) -> tuple:
        moved = [(numbers, Region((start[0] + rank * size[0], *start[1:]), size)) for numbers, (start, size) in index]
        return file | {"name": f"rank-{rank:05d}.safetensors"}, size, moved

    def all_gather(_: object, value: object) -> list:
        is_host = isinstance(value, str) and value == world.socket.gethostname()
        return [f"node-{rank // 8}" for rank in range(ranks)] if is_host else from_each(value)

    def all_gather_tensor(output: torch.Tensor, sent: torch.Tensor, *_: object, **__: object) -> None:
        output.view(-1, sent.numel()).copy_(sent.flatten().clone())

    def gather_to_rank0(_: object, own: tuple) -> list:
        start = time.perf_counter()
        sent = [pickle.dumps(written_by(rank, *own)) for rank in range(ranks)]
        OTHERS_SECONDS.append(time.perf_counter() - start)
        return [pickle.loads(each) for each in sent]

    world._group = lambda _: None
    world.World.all_gather = all_gather
    world.World.gather_to_rank0 = gather_to_rank0
    dist.broadcast = lambda tensor, src=0, *_, **__: tensor.zero_() if src else None
    # The fake group's own all-gather makes a call of torch for each rank.
    dist.all_gather_single = all_gather_tensor
    # These checks run, and take their time, but the fake group's sums cannot pass them.
    fault = split_check._fault
    split_check._fault = lambda *arguments: fault(*arguments) and None
    watching.WeightOrder.check = lambda *_: None  # Nor can they pass this one, which takes no time.


class Started(Callback):
    def on_start(self, run) -> None:
        self.at = time.perf_counter()


def memory(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def one_job(folder: str, layout: str, ranks: int, step: int) -> None:
    """It starts or resumes, takes a step, saves and stops."""
    play_rank_0(ranks)
    if layout == "zero3":
        from framework.engine.zero import ZeroEngine

        check = ZeroEngine._is_in_place
        ZeroEngine._check_slices = lambda engine: [check(engine, p) for p in engine.model.parameters()]
    logging.disable(logging.CRITICAL)
    settings = {
        "model": {"config": MODEL, "compile": False},
        "data": {"seq_len": 8},
        "train": {"global_batch_size": 512, "micro_batch_size": 1},
        "checkpoint": {"background": False},
    }
    rows = [{"input_ids": torch.arange(9)}] * 512
    batch = f"train.global_batch_size={ranks // 2 if 'tensor' in layout else ranks}"
    common = [LAYOUTS[layout], batch, f"run.stop_after_step={step}"]
    warm = [f"run.dir={folder}/warm", "model.config.num_hidden_layers=1"]
    Trainer(load_config(settings, common + warm), train_data=rows).train()  # Imports must not pad the figures.
    parallel_dims._mesh.cache_clear()
    gc.freeze()  # As `pretrain run` does.
    Path("/proc/self/clear_refs").write_text("5")
    before, start = memory("VmRSS"), time.perf_counter()
    config = load_config(settings, [*common, f"run.dir={folder}/run"])
    Trainer(config, train_data=rows, callbacks=[started := Started()]).train()
    events = map(json.loads, (config.run.dir / "events.jsonl").read_text().splitlines())
    save = [event["write_seconds"] for event in events if event["event"] == "checkpoint"][-1] - OTHERS_SECONDS[-1]
    manifest = max(config.run.dir.glob("checkpoints/step-*/manifest.json")).stat().st_size
    print(json.dumps([started.at - start, save, memory("VmHWM") - before, manifest]))


def two_jobs(layout: str, ranks: int, **environment: str) -> list[list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        commands = ([sys.executable, __file__, "--job", folder, layout, str(ranks), str(step)] for step in (1, 2))
        outputs = (subprocess.check_output(command, env=os.environ | environment) for command in commands)
        return [json.loads(output.splitlines()[-1]) for output in outputs]


def times(layout: str, ranks: int) -> dict[str, float]:
    first, second = two_jobs(layout, ranks)
    return {"start s": first[0], "save s": min(first[1], second[1]), "resume s": second[0]}


def sizes_of(layout: str, ranks: int) -> dict[str, float]:
    """Gathered weights pass through the heap, as on a GPU they would not. glibc is told to give their pages back."""
    first, second = two_jobs(layout, ranks, MALLOC_MMAP_THRESHOLD_="65536")
    return {"memory MB": max(first[2], second[2]) / 1e6, "manifest MB": second[3] / 1e6}


def main() -> None:
    if sys.argv[1:2] == ["--job"]:
        one_job(*sys.argv[2:4], *map(int, sys.argv[4:]))
        return
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("layouts", nargs="*", metavar="LAYOUT", help=f"among: {', '.join(LAYOUTS)}")
    parser.add_argument("--ranks", default="8,64,512")
    parser.add_argument("--repeats", type=int, default=REPEATS)
    arguments = parser.parse_args()
    sizes = [int(size) for size in arguments.ranks.split(",")]
    for layout in arguments.layouts or LAYOUTS:
        turns = [{ranks: times(layout, ranks) for ranks in sizes} for _ in range(arguments.repeats)]
        once = {ranks: sizes_of(layout, ranks) for ranks in sizes}
        turns = [{ranks: turn[ranks] | once[ranks] for ranks in sizes} for turn in turns]
        for name in turns[0][sizes[0]]:
            best = [min(turn[ranks][name] for turn in turns) for ranks in sizes]
            shown = ", ".join(f"{value:.3g} at {ranks}" for ranks, value in zip(sizes, best, strict=True))
            print(f"{layout}, {name}: {shown}, {best[-1] / best[0] - 1:+.0%}", flush=True)


if __name__ == "__main__":
    main()
