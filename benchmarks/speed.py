"""Training speed beside the peers, on CPU or CUDA: python benchmarks/speed.py [RACE ...]

Each contestant lives in processes of its own, and they take turns, so that a machine that drifts slows all alike.
"""

import argparse
import multiprocessing
import os
import re
import resource
import shutil
import socket
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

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
    accumulation: int = 1
    needs_gpu: bool = False
    one_at_a_time: bool = False
    """The contestants do not fit on one GPU together, so each takes all of its turns and then leaves."""


PEERS = ("bare loop, compiled, no mask", "Trainer, compiled", "Trainer")
SMALL, SMOLLM2 = llama(4, 256, 768, 4, 4, 50257), llama(30, 576, 1536, 9, 3, 49152)
LLAMA_1B = llama(16, 2048, 8192, 32, 8, 128256)
RACES = {
    "small": Race(SMALL, 4, 512, ("ours", *PEERS)),
    "135m": Race(SMOLLM2, 2, 512, ("ours", *PEERS)),
    "135m-gpu": Race(SMOLLM2, 8, 2048, ("ours", *PEERS), steps_a_turn=10, needs_gpu=True),
    "1b": Race(
        LLAMA_1B,
        8,
        2048,
        ("ours", *PEERS),
        accumulation=4,
        needs_gpu=True,
        one_at_a_time=True,
    ),
    "1b-options": Race(
        LLAMA_1B, 8, 2048, ("ours", "ours, isolated", "ours, fp8"), accumulation=4, needs_gpu=True, one_at_a_time=True
    ),
    "zero2": Race(SMALL, 4, 512, ("ours, ZeRO-2", "Accelerate, ZeRO-2"), ranks=2),
    "overhead": Race(llama(4, 128, 344, 4, 4, 67), 12, 64, ("ours", "our step, bare loop"), steps_a_turn=40),
}


def compete(name: str, work: Work, steps_a_turn: int, env: dict[str, str], pipe: Connection) -> None:
    """One rank of a contestant. After each turn it reports, and waits to be told whether to trace the next."""
    os.environ.update(env)
    torch.set_num_threads(int(env["OMP_NUM_THREADS"]))
    with (work.folder / f"{name}.log").open("a") as log:
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
    pipe.recv()
    steps, start, profiler = 0, time.perf_counter(), None

    def turn(planned: int = 0) -> None:
        nonlocal steps, start, profiler
        steps += 1
        if (steps - 1) % steps_a_turn:
            return
        report = {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, "planned": planned}
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            report["peak"] = torch.cuda.max_memory_allocated()
        report["seconds"] = (time.perf_counter() - start) / steps_a_turn
        if profiler:
            profiler.stop()
            report |= read_trace(profiler, steps_a_turn, work.folder / f"{name}.kernels.txt")
        if steps == 1:
            torch.cuda.empty_cache()  # What compiling took would otherwise stay reserved.
        pipe.send(report)
        if profiler := pipe.recv() and torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]):
            profiler.start()
        start = time.perf_counter()

    CONTESTANTS[name](work, turn)


def read_trace(profiler: Any, steps: int, listing: Path) -> dict[str, float]:
    """A step's launches by the host, and the time for which it keeps the GPU busy. `listing` gets each kernel's."""
    events = profiler.key_averages()
    kernels = sorted((e for e in events if e.device_type.name == "CUDA"), key=lambda e: -e.device_time_total)
    lines = (f"{e.device_time_total / steps / 1e3:8.3f} ms {e.count / steps:6.0f} x {e.key[:200]}\n" for e in kernels)
    listing.write_text("".join(lines))
    launches = (e.count for e in events if re.match("cu(da)?(Launch|GraphLaunch|Memcpy|Memset)", e.key))
    return {"launches": sum(launches) / steps, "busy": sum(e.device_time_total for e in kernels) / steps / 1e6}


@dataclass
class Contestant:
    name: str
    log: Path
    steps_a_turn: int
    processes: list[Any] = field(default_factory=list)
    pipes: list[Connection] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)

    def spawn(self, race: Race, work: Work, caches: Path) -> None:
        """Its processes import the libraries, and then wait."""
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        context, cache = multiprocessing.get_context("spawn"), str(caches / re.sub(r"\W+", "-", self.name))
        env = {"CONTESTANT": str(port), "PRETRAIN_CACHE": f"{work.folder}/{port}", "TORCHINDUCTOR_CACHE_DIR": cache}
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

    def start(self) -> None:
        self.figures["start-up"] = self._ask()["seconds"] * self.steps_a_turn

    def take_turn(self) -> None:
        report = self._ask()
        self.seconds.append(report.pop("seconds"))
        self.figures |= report

    def trace(self) -> None:
        self.figures = self._ask(trace=True) | self.figures

    def leave(self) -> None:
        for process in self.processes:
            process.kill()
            process.join()

    def _ask(self, trace: bool = False) -> dict[str, float]:
        """The highest of each figure among the ranks."""
        try:
            for pipe in self.pipes:
                pipe.send(trace)
            reports = [pipe.recv() for pipe in self.pipes if pipe.poll(TIMEOUT_SECONDS)]
        except (EOFError, ConnectionError):
            reports = []
        if len(reports) < len(self.pipes):
            raise SystemExit(f"{self.name} failed or hangs:\n{self.log.read_text()[-3000:]}")
        return {key: max(report[key] for report in reports) for key in reports[0]}


def run_race(name: str, race: Race, turns: int, precision: str, folder: Path, caches: Path) -> Iterator[Table]:
    """It yields the table whenever more contestants have finished."""
    on_gpu = torch.cuda.is_available()
    work = Work(race.model, race.rows, race.seq_len, precision, folder, race.accumulation)
    work.write_tokens()
    field_of = [Contestant(name, folder / f"{name}.log", race.steps_a_turn) for name in race.contestants]
    try:
        for contestant in field_of:
            contestant.spawn(race, work, caches)
        for heat in [[contestant] for contestant in field_of] if race.one_at_a_time else [field_of]:
            # A GPU's host has the cores for all to compile at once.
            with ThreadPoolExecutor(len(heat) if on_gpu else 1) as pool:
                list(pool.map(Contestant.start, heat))
            for turn in range(WARM_UP_TURNS + turns):
                for contestant in heat[:: 1 if turn % 2 else -1]:
                    contestant.take_turn()
            for contestant in heat:
                if on_gpu:
                    contestant.trace()
                contestant.leave()
            yield tabulate(name, race, work, [contestant for contestant in field_of if contestant.seconds])
    finally:
        for contestant in field_of:
            contestant.leave()


def tabulate(name: str, race: Race, work: Work, contestants: list[Contestant]) -> Table:
    from framework.engine.hardware import DTYPES, matmul_flops, peak_flops
    from framework.model.cost import Cost

    on_gpu, dtype = work.device.type == "cuda", DTYPES[work.precision]
    tokens = race.accumulation * race.rows * race.seq_len
    flops = Cost.of(work.build(torch.device("meta")), race.seq_len).flops_per_token * tokens
    # CPU ranks share the one device.
    peak = peak_flops(work.device, dtype) if on_gpu else matmul_flops(work.device, dtype, seconds=2) / race.ranks
    title = f"{name}: {race.ranks} x {race.accumulation} x {race.rows} x {race.seq_len} tokens, {work.precision}, "
    title += (
        f"torch {torch.__version__}, {torch.cuda.get_device_name() if on_gpu else 'CPU'}, {peak / 1e9:,.0f} GFLOP/s"
    )
    columns = ["", "step ms (range)", "our lead (range)", "tokens/s", "MFU", "start-up s", "peak MB"]
    table = Table(*columns, *(["planned MB", "launches", "GPU busy"] if on_gpu else []), title=title)
    ours = contestants[0].seconds[WARM_UP_TURNS:]
    for contestant in contestants:
        seconds, figures = contestant.seconds[WARM_UP_TURNS:], contestant.figures
        leads, step = [theirs / mine for theirs, mine in zip(seconds, ours, strict=True)], statistics.median(seconds)
        row = [
            contestant.name,
            f"{step * 1e3:,.1f} ({min(seconds) * 1e3:,.0f}-{max(seconds) * 1e3:,.0f})",
            f"{statistics.median(leads):.3f} ({min(leads):.2f}-{max(leads):.2f})",
            f"{tokens / step:,.0f}",
            f"{flops / step / peak:.1%}",
            f"{figures['start-up']:.0f}",
            f"{figures['peak'] / 1e6:,.0f}",
        ]
        if on_gpu:
            planned = f"{figures['planned'] / 1e6:,.0f}" if figures["planned"] else ""
            row += [planned, f"{figures['launches']:,.0f}", f"{figures['busy'] / step:.0%}"]
        table.add_row(*row)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="*", default=list(RACES), help=", ".join(RACES))
    parser.add_argument("--turns", type=int, default=12)
    parser.add_argument(
        "--precision", choices=["fp32", "bf16"], default="bf16" if torch.cuda.is_available() else "fp32"
    )
    parser.add_argument("--only", action="append", choices=CONTESTANTS, help="a contestant to race; by default all")
    parser.add_argument("--out", type=Path, help="a folder in which to keep the logs and the lists of kernels")
    parser.add_argument(
        "--cache", type=Path, help="a folder in which to keep compiled code; by default it starts empty"
    )
    arguments = parser.parse_args()
    for name in arguments.races:
        race = replace(RACES[name], contestants=tuple(arguments.only or RACES[name].contestants))
        if race.ranks > torch.cuda.device_count() > 0 or (race.needs_gpu and not torch.cuda.is_available()):
            print(f"{name} is left out: it needs more GPUs")
            continue
        with tempfile.TemporaryDirectory() as scratch:
            folder, caches = Path(scratch), (arguments.cache or Path(scratch)).resolve()
            for table in run_race(name, race, arguments.turns, arguments.precision, folder, caches):
                Console(width=160).print(table)
                for path in [*folder.glob("*.log"), *folder.glob("*.txt")] if arguments.out else []:
                    (arguments.out / name).mkdir(parents=True, exist_ok=True)
                    shutil.copy(path, arguments.out / name)


if __name__ == "__main__":
    main()
