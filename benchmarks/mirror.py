"""What a mirror adds to the stall of a save, and to the steps: python benchmarks/mirror.py

One run saves three times in each round, and mirrors only the first of those saves. The second falls in that upload, and
the third follows it. moto's S3 server runs on loopback, in a process of its own.
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import fsspec
import torch

from framework import Callback, Run, Trainer, load_config
from framework.run.mirroring import Mirroring
from framework.system.run_folder import RunFolder

MODEL = {"model_type": "llama", "vocab_size": 8192, "hidden_size": 384, "intermediate_size": 1024}
MODEL |= {"num_hidden_layers": 8, "num_attention_heads": 6}
PHASES = ("with no upload", "during an upload", "after an upload")
STEPS = 5
"""The steps that are timed before each save."""


class Rounds(Callback):
    def __init__(self, rounds: int) -> None:
        self.rounds, self.steps = rounds, defaultdict[str, list[float]](list)
        self.mirroring: Any = None
        self.script: Iterator[None] | None = None
        self.is_saving = self.is_mirrored = False

    def on_step(self, run: Run) -> None:
        self.script = self.script or self.play(run)
        next(self.script, None)

    def on_save(self, run: Run) -> None:
        self.is_saving = False

    def play(self, run: Run) -> Iterator[None]:
        """It yields to let the run take a step."""
        for phase in PHASES * (1 + self.rounds):
            while phase == PHASES[2] and self.mirroring._served < self.mirroring._requests:
                yield
            seconds = 0.0
            for _ in range(STEPS):
                yield
                seconds += run.metrics["perf/step_seconds"]
            assert phase != PHASES[1] or self.mirroring._served < self.mirroring._requests, "The upload was too quick"
            self.steps[phase].append(seconds / STEPS)
            self.is_saving, self.is_mirrored = True, phase == PHASES[0]
            run.request_save()
            while self.is_saving:
                yield
        self.is_mirrored = True
        run.request_stop()


def measure(count: int, folder: str) -> None:
    rounds, request = Rounds(count), Mirroring.request

    def request_some(mirroring: Mirroring, newest: Path) -> None:
        rounds.mirroring = mirroring
        if rounds.is_mirrored:
            request(mirroring, newest)

    tree = {"run": {"dir": folder}, "model": {"config": MODEL, "compile": False}, "data": {"seq_len": 64}}
    tree |= {"train": {"global_batch_size": 1, "duration": 10**6}, "log": {"every": None}}
    tree["checkpoint"] = {"every": None, "keep": 1, "mirror": "s3://bucket/run"}
    with patch.object(Mirroring, "request", request_some):
        Trainer(load_config(tree), train_data=[{"input_ids": list(range(65))}], callbacks=[rounds]).train()
    saves = [event for event in RunFolder(Path(folder)).events if event["event"] == "checkpoint"]
    stalls = {phase: [save["stall_seconds"] for save in saves[at::3][: 1 + count]] for at, phase in enumerate(PHASES)}
    for name, times in {"stall": stalls, "step": rounds.steps}.items():
        for phase in PHASES:
            ratios = [own / plain for own, plain in zip(times[phase], times[PHASES[0]], strict=True)][1:]
            low, ratio, high = statistics.quantiles(ratios)
            median = 1000 * statistics.median(times[phase][1:])
            print(f"The {name} {phase}: {median:.1f} ms, a ratio of {ratio:.3f} (quartiles {low:.2f} and {high:.2f})")
    print(f"A checkpoint has {saves[0]['bytes'] / 1e6:,.0f} MB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40, help="one more comes first, and is left out")
    parser.add_argument("--threads", type=int, default=1, help="torch's threads; leave a core for the upload")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    os.environ |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_EC2_METADATA_DISABLED": "true"}
    os.environ |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "made-up")
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            time.sleep(5)
            fsspec.filesystem("s3").mkdir("bucket")
            with tempfile.TemporaryDirectory() as folder:
                measure(arguments.rounds, folder)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
