"""What layer metrics cost, and finding a late step of a run with stages: python benchmarks/layers.py

Steps with and without the metrics take turns in one run of the demo. The extra time is then spread over 50 steps.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from transformers import AutoTokenizer

from framework import load_config
from framework.data.loader import CorpusLoader, open_corpora

ENGINES = {
    "One process": [],
    "DDP on 2 ranks": ["--nproc=2"],
    "ZeRO-3 on 2 ranks": ["train.deepspeed=zero3", "--nproc=2"],
    "FSDP2 on 2 ranks": ["parallel.fsdp=true", "--nproc=2"],
}
INTERVAL, WARM_STEPS = 50, 6
STAGES = "train.stages=[{start: 10, global_batch_size: 24}, {start: 20, seq_len: 256},"
STAGES += " {start: 30, global_batch_size: 12, seq_len: 128}]"


def extra_steps(folder: Path, arguments: list[str]) -> float:
    """The extra time of a step with layer metrics, in plain steps."""
    keys = ["train.duration=66", "log.every=1", "log.layers=2", "eval={every: null, max_tokens: 1}"]
    command = [sys.executable, "-m", "framework", "run", "demo", f"run.dir={folder}", *keys, *arguments]
    subprocess.run(command, check=True, capture_output=True, timeout=900)
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    seconds = [row["perf/step_seconds"] for row in rows[WARM_STEPS:]]
    return statistics.median(on / off for off, on in zip(seconds[::2], seconds[1::2], strict=True)) - 1


def late_step_ratio(run: Path) -> float:
    """The time to find and read step 100 million's batch, over that of step 1's. Both have the same shape."""
    config = load_config("demo", [STAGES, "train.duration=200M"])
    loader = CorpusLoader(config, open_corpora(config, config.data, AutoTokenizer.from_pretrained(run / "model"), True))

    def seconds(step: int) -> float:
        start = time.perf_counter()
        loader.seek(step - 1, loader.state())
        loader.read(step)
        return time.perf_counter() - start

    return statistics.median(seconds(10**8) / seconds(1) for _ in range(500))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for number, (engine, arguments) in enumerate(ENGINES.items()):
            extra = extra_steps(Path(scratch, str(number)), arguments)
            print(
                f"{engine}: {extra:.2f} of a step, or {extra / INTERVAL:.2%} at an interval of {INTERVAL}", flush=True
            )
        print(f"Step 100 million takes {late_step_ratio(Path(scratch, '0')):.2f} times as long to find as step 1")


if __name__ == "__main__":
    main()
