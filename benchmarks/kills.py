"""Kill a 2-rank run at random moments, and compare its end with an unbroken one: python benchmarks/kills.py"""

import argparse
import json
import multiprocessing
import os
import random
import socket
import tempfile
import time
from collections import Counter
from pathlib import Path

TIMEOUT_SECONDS = 600
OVERRIDES = [
    "model.config={model_type: gpt2, n_embd: 66, n_layer: 2, n_head: 3, n_positions: 32}",  # With dropout.
    *("data.seq_len=32", "data.sources.0.limit=20", "tokenizer.train.vocab_size=301", "train.deepspeed=zero2"),
    *("train.global_batch_size=4", "train.micro_batch_size=1", "log.every=2"),
    *("checkpoint={every: 3, keep: 2, export_every: 20}", "eval={every: 10, max_tokens: 100}"),
]


def rank_main(rank: int, port: int, overrides: list[str], training: object) -> None:
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The run's own logs have it all.
    from framework import Callback, Trainer, load_config

    class Tell(Callback):
        def on_start(self, run: object) -> None:
            training.set()  # type: ignore[attr-defined]

    Trainer(load_config("demo", overrides), callbacks=[Tell()]).train()


def job(
    overrides: list[str], rng: random.Random | None = None, start_up: float = 0, lifetime: float = 0
) -> tuple[float, float, bool]:
    """Run one job, and return its seconds until training and in all, and whether it was killed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["framework.trainer", "framework.engine.zero", "transformers.models.gpt2.modeling_gpt2"]
    )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    training = context.Event()
    ranks = [context.Process(target=rank_main, args=(rank, port, overrides, training)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    began, killed = time.monotonic(), False
    try:
        early = rng is not None and rng.random() < 0.15
        while not (early or training.wait(0.01)) and all(rank.is_alive() for rank in ranks):
            if time.monotonic() > began + TIMEOUT_SECONDS:
                raise SystemExit("A job hangs")
        ready = time.monotonic() - began
        if rng:
            time.sleep(rng.uniform(0, start_up if early else lifetime))
            victim = rng.choice(ranks)
            killed = victim.is_alive()
            victim.kill()
            time.sleep(rng.uniform(0, 0.05))  # The other rank lives on for a moment, as under a real launcher.
        else:
            for rank in ranks:
                rank.join(TIMEOUT_SECONDS)
            if any(rank.exitcode != 0 for rank in ranks):
                raise SystemExit(f"A job failed: {overrides}")
        return ready, time.monotonic() - began, killed
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()


def outcome(folder: Path) -> dict[str, object]:
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    curve = [{key: value for key, value in row.items() if not key.startswith(("perf/", "checkpoint/"))} for row in rows]
    last = json.loads((max(folder.glob("checkpoints/step-*")) / "manifest.json").read_text())
    exports = {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob("**/model.safetensors")}
    return {"metrics": curve, "weights and moments": last["tensors"], "exports": exports}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    rng, steps = random.Random(arguments.seed), 20 + 6 * arguments.kills
    with tempfile.TemporaryDirectory() as temporary:
        unbroken, broken = Path(temporary, "unbroken"), Path(temporary, "broken")
        common = [*OVERRIDES, f"train.duration={steps}", f"data.cache_dir={temporary}"]
        start_up, seconds, _ = job([*common, f"run.dir={unbroken}"])
        moments: Counter[str] = Counter()
        while moments.total() < arguments.kills:
            # A job lives for up to 10 steps, so that the run outlasts the kills.
            if (
                not job([*common, f"run.dir={broken}"], rng, start_up, 10 * (seconds - start_up) / steps)[2]
                or (broken / "final").exists()
            ):
                raise SystemExit(
                    f"The run ended after {moments.total()} kills:\n{(broken / 'train.log').read_text()[-2000:]}"
                )
            moments["while saving or exporting" if any(broken.glob("*/.*.tmp")) else "at other moments"] += 1
        reached = max((int(path.name[5:]) for path in broken.glob("checkpoints/step-*")), default=0)
        job([*common, f"run.dir={broken}"])
        expected, found = outcome(unbroken), outcome(broken)
    print(f"{arguments.kills} kills in steps 1 to {reached} of {steps}: {dict(moments)}")
    if different := [name for name in expected if expected[name] != found[name]]:
        raise SystemExit(f"Not bit-equal: {', '.join(different)}")
    print(f"Bit-equal to the unbroken run: {', '.join(expected)}")


if __name__ == "__main__":
    main()
