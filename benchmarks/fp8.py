"""The loss in fp8 beside that in bf16, for Llama-3.2-1B's shape on one GPU: python benchmarks/fp8.py [key=value ...]

Both runs train at once on the source of Python's standard library, so their speeds say nothing.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from speed import LLAMA_1B

from framework.system.run_folder import RunFolder

STEPS, WINDOW = 200, 20
CONFIG = {
    "model": {"config": LLAMA_1B, "compile": True},
    "tokenizer": {"train": {"kind": "bpe", "vocab_size": 8192}},
    "data": {"seq_len": 2048, "sources": [{"path": "stdlib://*.py"}], "validation": None},
    "train": {"duration": STEPS + 1, "global_batch_size": 4, "precision": "bf16"},
    "optimizer": {"lr": 2e-4},
    "schedule": {"warmup": 40},
    "checkpoint": {"every": None},
    "log": {"every": 1},
}
# Leaving before the last step spares a checkpoint of 15 GB.
TRAIN = f"""
import os, sys
from framework import Callback, Trainer, load_config
class Leave(Callback):
    def on_step(self, run):
        if run.step > {STEPS}:
            os._exit(0)
Trainer(load_config(sys.argv[1], sys.argv[2:]), callbacks=[Leave()]).train()
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (config := Path(scratch, "run.json")).write_text(json.dumps(CONFIG))
        folders = {fp8: Path(scratch, fp8) for fp8 in ("false", "true")}
        command = ["timeout", "540", sys.executable, "-c", TRAIN, str(config), *sys.argv[1:]]
        jobs = [subprocess.Popen([*command, f"model.fp8={fp8}", f"run.dir={at}"]) for fp8, at in folders.items()]
        if any([job.wait() for job in jobs]):  # noqa: C419 - Both must be waited for.
            sys.exit("A run has failed")
        bf16, fp8 = ([row["train/loss"] for row in RunFolder(folder).metrics] for folder in folders.values())
    print("steps       bf16     fp8   difference")
    for start in range(0, STEPS, WINDOW):
        one, other = (statistics.fmean(losses[start : start + WINDOW]) for losses in (bf16, fp8))
        print(f"{start + 1:3}-{start + WINDOW:3} {one:8.4f} {other:7.4f} {other / one - 1:+9.2%}")


if __name__ == "__main__":
    main()
