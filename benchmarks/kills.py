"""Kill a 2-rank run at random moments, and compare its end with an unbroken one: python benchmarks/kills.py"""

import argparse
import gc
import json
import math
import multiprocessing
import os
import random
import socket
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

TIMEOUT_SECONDS = 600
OVERRIDES = [
    "model.config={model_type: gpt2, n_embd: 66, n_layer: 2, n_head: 3, n_positions: 32}",  # With dropout.
    *("data.seq_len=32", "data.sources.0.limit=20", "tokenizer.train.vocab_size=301", "train.deepspeed=zero2"),
    *("train.global_batch_size=4", "train.micro_batch_size=1", "log.every=2"),
    *("checkpoint={every: 3, keep: 2, export_every: 20}", "eval={every: 10, max_tokens: 100}"),
]


def rank_main(rank: int, port: int, overrides: list[str], steps: Any) -> None:
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The run's own logs have it all.
    gc.freeze()  # DeepSpeed collects often, and each collection would walk all that was imported.
    from framework import Callback, Trainer, load_config

    class Count(Callback):
        def on_step(self, run: object) -> None:
            steps.value += 1

    Trainer(load_config("demo", overrides), callbacks=[Count()] if rank == 0 else []).train()


class Job:
    """Two ranks, forked from a process that has imported everything."""

    def __init__(self, overrides: list[str]) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(
            ["framework.training.trainer", "framework.engine.zero", "transformers.models.gpt2.modeling_gpt2"]
        )
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.steps = context.RawValue("i", 0)
        self.ranks = [context.Process(target=rank_main, args=(rank, port, overrides, self.steps)) for rank in range(2)]
        for rank in self.ranks:
            rank.start()
        self.began = time.monotonic()

    def wait(self, steps: float) -> float:
        """Until it has taken that many steps or has ended. Returns its age."""
        while self.steps.value < steps and any(rank.is_alive() for rank in self.ranks):
            if time.monotonic() > self.began + TIMEOUT_SECONDS or any(rank.exitcode for rank in self.ranks):
                self.kill()
                raise SystemExit("A job hangs or has failed by itself")
            time.sleep(0.001)
        return time.monotonic() - self.began

    def kill(self, first: int = 0, delay: float = 0.0) -> None:
        """The other rank lives on for a moment, as under a real launcher."""
        for rank in (self.ranks[first], self.ranks[1 - first]):
            rank.kill()
            rank.join()
            time.sleep(delay)


def outcome(folder: Path) -> dict[str, object]:
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    curve = [{key: value for key, value in row.items() if not key.startswith(("perf/", "checkpoint/"))} for row in rows]
    last = json.loads((max(folder.glob("checkpoints/step-*")) / "manifest.json").read_text())
    exports = {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob("**/model.safetensors")}
    return {"metrics": curve, "weights and moments": last["files"], "exports": exports}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    rng, steps = random.Random(arguments.seed), 20 + 4 * arguments.kills
    with tempfile.TemporaryDirectory() as temporary:
        unbroken, broken = Path(temporary, "unbroken"), Path(temporary, "broken")
        common = [*OVERRIDES, f"train.duration={steps}", f"data.cache_dir={temporary}"]
        job = Job([*common, f"run.dir={unbroken}"])
        start_up = job.wait(1)
        step_seconds = (job.wait(steps) - start_up) / steps
        job.wait(math.inf)
        moments: Counter[str] = Counter()
        for _ in range(arguments.kills):
            job = Job([*common, f"run.dir={broken}"])
            if rng.random() < 0.15:
                deadline = time.monotonic() + rng.uniform(0, start_up)
                while time.monotonic() < deadline and not job.steps.value:
                    time.sleep(0.001)
            else:
                job.wait(rng.randint(1, 7))
                time.sleep(rng.uniform(0, step_seconds))
            job.kill(rng.randrange(2), rng.uniform(0, step_seconds))
            if (broken / "final").exists():
                raise SystemExit(f"The run ended after only {moments.total()} kills")
            writing = job.steps.value and any(broken.glob("*/.*.tmp"))
            moments["in a save or an export" if writing else "in a step" if job.steps.value else "while starting"] += 1
        reached = max((int(path.name[5:]) for path in broken.glob("checkpoints/step-*")), default=0)
        Job([*common, f"run.dir={broken}"]).wait(math.inf)
        expected, found = outcome(unbroken), outcome(broken)
    print(f"{arguments.kills} kills in steps 1 to {reached} of {steps}: {dict(moments)}")
    if different := [name for name in expected if expected[name] != found[name]]:
        raise SystemExit(f"Not bit-equal: {', '.join(different)}")
    print(f"Bit-equal to the unbroken run: {', '.join(expected)}")


if __name__ == "__main__":
    main()
