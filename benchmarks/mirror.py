"""What a mirror adds to the stall of a save, and to the steps: python benchmarks/mirror.py

Runs with and without a mirror take turns. moto's S3 server runs on loopback, in a process of its own.
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fsspec
import torch

from framework import Callback, Run, Trainer, load_config
from framework.storage.run_folder import RunFolder

MODEL = {"model_type": "llama", "vocab_size": 8192, "hidden_size": 384, "intermediate_size": 1024}
MODEL |= {"num_hidden_layers": 8, "num_attention_heads": 6}
SAVES = 6


class StopAfterSaves(Callback):
    def __init__(self) -> None:
        self.saves = 0

    def on_save(self, run: Run) -> None:
        self.saves += 1
        if self.saves == SAVES:
            run.request_stop()


def measure(mirror: str | None, every: int) -> tuple[list[float], float, int]:
    """The stalls, the mean time of a step, and the size of a checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        tree = {"run": {"dir": folder}, "model": {"config": MODEL, "compile": False}, "data": {"seq_len": 64}}
        tree |= {"train": {"global_batch_size": 1, "duration": 10**6}, "log": {"every": 1}}
        tree["checkpoint"] = {"every": every, "keep": 1, "mirror": mirror}
        Trainer(load_config(tree), train_data=[{"input_ids": list(range(65))}], callbacks=[StopAfterSaves()]).train()
        run = RunFolder(Path(folder))
        saves = [event for event in run.events if event["event"] == "checkpoint"][1:SAVES]
        steps = [row["perf/step_seconds"] for row in run.metrics if row["step"] > every]
        return [save["stall_seconds"] for save in saves], statistics.mean(steps), saves[0]["bytes"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--every", type=int, default=60, help="the steps between two saves")
    parser.add_argument("--threads", type=int, default=1, help="torch's threads; leave a core for the upload")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    os.environ |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_EC2_METADATA_DISABLED": "true"}
    os.environ |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "made-up")
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    stalls, steps = ({False: [], True: []} for _ in range(2))
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            time.sleep(5)
            (s3 := fsspec.filesystem("s3")).mkdir("bucket")
            for number in range(2 * arguments.rounds):
                mirrored = number % 4 in (1, 2)
                own, step, size = measure(f"s3://bucket/run-{number}" if mirrored else None, arguments.every)
                stalls[mirrored] += own
                steps[mirrored].append(step)
                if mirrored:
                    s3.rm(f"bucket/run-{number}", recursive=True)
        finally:
            server.terminate()
    for name, times in {"stall": stalls, "step": steps}.items():
        without, mirrored = (1000 * statistics.median(times[kind]) for kind in (False, True))
        print(f"The median {name} is {without:.1f} ms, and {mirrored:.1f} ms with a mirror: {mirrored / without:.3f}")
    print(f"A checkpoint has {size / 1e6:,.0f} MB.")


if __name__ == "__main__":
    main()
