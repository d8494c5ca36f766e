"""Training speed beside the peers, on CPU or CUDA: python benchmarks/speed.py [RACE ...]

Each contestant lives in processes of its own, and they take turns, so that a machine that drifts slows all alike.
"""

import argparse
import multiprocessing
import os
import resource
import socket
import statistics
import tempfile
import time
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from contestants import CONTESTANTS, Work
from rich.console import Console
from rich.table import Table

WARM_UP_TURNS = 2
TIMEOUT_SECONDS = 1800


def llama(layers: int, width: int, mlp: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp, "vocab_size": vocabulary}
    heads_of = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"model_type": "llama", "tie_word_embeddings": True, **sizes, **heads_of}


@dataclass(frozen=True)
class Race:
    model: dict[str, Any]
    rows: int
    seq_len: int
    contestants: tuple[str, ...]
    ranks: int = 1
    steps_a_turn: int = 1


PEERS = ("ours", "Trainer", "Trainer, compiled", "bare loop, compiled")
RACES = {
    "small": Race(llama(4, 256, 768, 4, 4, 50257), 4, 512, PEERS),
    "135m": Race(llama(30, 576, 1536, 9, 3, 49152), 2, 512, PEERS),
    "135m-gpu": Race(llama(30, 576, 1536, 9, 3, 49152), 8, 2048, PEERS),
    "zero2": Race(llama(4, 256, 768, 4, 4, 50257), 4, 512, ("ours, ZeRO-2", "Accelerate, ZeRO-2"), ranks=2),
    "overhead": Race(llama(4, 128, 344, 4, 4, 67), 12, 64, ("ours", "our step, bare loop"), steps_a_turn=40),
}


def compete(name: str, work: Work, steps_a_turn: int, env: dict[str, str], pipe: Connection) -> None:
    """One rank of a contestant. After each turn it reports, and waits for its next."""
    os.environ.update(env)
    torch.set_num_threads(int(env["OMP_NUM_THREADS"]))
    with (work.folder / f"{name}.log").open("a") as log:
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
    steps, start = 0, time.perf_counter()

    def turn() -> None:
        nonlocal steps, start
        steps += 1
        if (steps - 1) % steps_a_turn == 0:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            if torch.cuda.is_available():
                torch.cuda.synchronize()
                peak = torch.cuda.max_memory_allocated()
            pipe.send(((time.perf_counter() - start) / steps_a_turn, peak))
            pipe.recv()
            start = time.perf_counter()

    CONTESTANTS[name](work, turn)


@dataclass
class Contestant:
    name: str
    log: Path
    processes: list[Any] = field(default_factory=list)
    pipes: list[Connection] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    start_up: float = 0.0
    peak: int = 0

    def start(self, race: Race, work: Work) -> None:
        context, began = multiprocessing.get_context("spawn"), time.perf_counter()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        # Each starts with an empty compile cache, and gets the same threads.
        cache = work.folder / f"cache-{port}"
        env = {"CONTESTANT": str(port), "PRETRAIN_CACHE": str(cache), "TORCHINDUCTOR_CACHE_DIR": str(cache)}
        env["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // race.ranks))
        for rank in range(race.ranks):
            if race.ranks > 1:
                env |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(race.ranks)}
                env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
            ours, theirs = context.Pipe()
            self.processes.append(
                context.Process(target=compete, args=(self.name, work, race.steps_a_turn, env, theirs))
            )
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)
        self._report()
        self.start_up = time.perf_counter() - began

    def take_turn(self) -> None:
        for pipe in self.pipes:
            pipe.send(None)
        self.seconds.append(self._report())

    def _report(self) -> float:
        try:
            reports = [pipe.recv() for pipe in self.pipes if pipe.poll(TIMEOUT_SECONDS)]
        except EOFError:
            reports = []
        if len(reports) < len(self.pipes):
            raise SystemExit(f"{self.name} failed or hangs:\n{self.log.read_text()[-3000:]}")
        seconds, self.peak = map(max, zip(*reports, strict=True))
        return seconds


def run_race(name: str, race: Race, turns: int, precision: str, folder: Path) -> Table:
    if torch.cuda.is_available():  # A turn ends in a wait for the device, which must not count for every step.
        race = replace(race, steps_a_turn=max(race.steps_a_turn, 10))
    work = Work(race.model, race.rows, race.seq_len, precision, folder)
    np.random.default_rng(0).integers(1, race.model["vocab_size"], 2**20).astype(np.uint16).tofile(work.tokens)
    field_of = [Contestant(name, folder / f"{name}.log") for name in race.contestants]
    try:
        for contestant in field_of:
            contestant.start(race, work)
        for turn in range(WARM_UP_TURNS + turns):
            for contestant in field_of[:: 1 if turn % 2 else -1]:
                contestant.take_turn()
    finally:
        for process in (process for contestant in field_of for process in contestant.processes):
            process.kill()
            process.join()
    return tabulate(name, race, work, field_of)


def tabulate(name: str, race: Race, work: Work, contestants: list[Contestant]) -> Table:
    from framework.engine.devices import DTYPES, matmul_flops
    from framework.model.cost import Cost

    with torch.device("meta"):
        flops = Cost.of(work.build(), race.seq_len).flops_per_token * race.rows * race.seq_len
    rate = matmul_flops(work.device, DTYPES[work.precision], seconds=2)
    flops *= race.ranks if work.device.type == "cpu" else 1  # CPU ranks share the one device.
    title = f"{name}: {race.ranks} x {race.rows} x {race.seq_len} tokens, {work.precision}"
    title += f"; products reach {rate / 1e9:,.0f} GFLOP/s"
    table = Table("", "step ms (range)", "our lead (range)", "start-up s", "peak MB", "of product rate", title=title)
    ours = contestants[0].seconds[WARM_UP_TURNS:]
    for contestant in contestants:
        seconds = contestant.seconds[WARM_UP_TURNS:]
        leads, step = [theirs / mine for theirs, mine in zip(seconds, ours, strict=True)], statistics.median(seconds)
        table.add_row(
            contestant.name,
            f"{step * 1e3:,.1f} ({min(seconds) * 1e3:,.0f}-{max(seconds) * 1e3:,.0f})",
            f"{statistics.median(leads):.3f} ({min(leads):.2f}-{max(leads):.2f})",
            f"{contestant.start_up:.0f}",
            f"{contestant.peak / 1e6:,.0f}",
            f"{flops / step / rate:.0%}",
        )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="*", default=list(RACES), help=", ".join(RACES))
    parser.add_argument("--turns", type=int, default=12)
    parser.add_argument(
        "--precision", choices=["fp32", "bf16"], default="bf16" if torch.cuda.is_available() else "fp32"
    )
    arguments = parser.parse_args()
    for name in arguments.races:
        if RACES[name].ranks > torch.cuda.device_count() > 0:
            print(f"{name} is left out: it needs {RACES[name].ranks} GPUs")
            continue
        if name.endswith("gpu") and not torch.cuda.is_available():
            print(f"{name} is left out: it needs a GPU")
            continue
        with tempfile.TemporaryDirectory() as folder:
            Console(width=120).print(run_race(name, RACES[name], arguments.turns, arguments.precision, Path(folder)))


if __name__ == "__main__":
    main()
