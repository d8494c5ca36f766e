"""What the checks cost at a start and in a step: python benchmarks/checks.py EARLIER_CHECKOUT CORPUS.txt

This checkout and an earlier one take turns at the demo, at a compiled ZeRO-2 run of its model on the corpus, and at
two layers of SmolLM2 with its tokenizer.
A start lasts from the command until training begins. The first is from an empty cache, and the second is a resume.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from framework.system.files import cache_dir

STEPS, WARM_STEPS = 40, 5
MEASURES = ("first start", "resume", "step")


def start_seconds(checkout: Path, folder: Path, arguments: list[str]) -> float:
    command = ["timeout", "900", sys.executable, "-m", "framework", "run", "demo", f"run.dir={folder}/run", *arguments]
    environment = os.environ | {"PYTHONPATH": str(checkout), "PRETRAIN_CACHE": f"{folder}/cache"}
    began = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True) as job:
        lines = [(line, time.perf_counter()) for line in job.stderr or ()]
    _, stopped, last_words = (output := "".join(line for line, _ in lines)).partition("Stopped after step")
    assert stopped, output
    if job.returncode:
        print(f"{checkout} ended with status {job.returncode} after its work: {stopped}{last_words}", flush=True)
    return next(at for line, at in lines if line.startswith("Training for")) - began


def turn(checkout: Path, arguments: list[str]) -> list[float]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        starts = [
            start_seconds(checkout, folder, [*arguments, f"run.stop_after_step={stop}"]) for stop in (1, 1 + STEPS)
        ]
        rows = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
        return [*starts, statistics.median(row["perf/step_seconds"] for row in rows if row["step"] > WARM_STEPS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("earlier", type=Path)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--race", choices=("demo", "zero2", "smol"), help="only this one")
    options = parser.parse_args()
    ours, earlier = Path(__file__).resolve().parents[1], options.earlier.resolve()
    zero = [
        f"data.sources.0.path={options.corpus.resolve()}",
        "train.deepspeed=zero2",
        "model.compile=true",
        "--nproc=2",
    ]
    smol = ["model={config: HuggingFaceTB/SmolLM2-135M, overrides: {num_hidden_layers: 2}, compile: false}", zero[0]]
    races = {"demo": [], "zero2": zero, "smol": [*smol, "tokenizer={}", "train.global_batch_size=2", "eval.prompts=[]"]}
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_dir() / "benchmarks/checks")  # Compilation is no part of a start.
    for race in [options.race] if options.race else races:
        times: dict[Path, list[list[float]]] = {ours: [], earlier: []}
        for number in range(options.turns):
            for checkout in (ours, earlier) if number % 2 else (earlier, ours):
                times[checkout].append(turn(checkout, ["log.every=1", *races[race]]))
        for index, measure in enumerate(MEASURES):
            now, before = ([seconds[index] for seconds in times[checkout]] for checkout in (ours, earlier))
            ratios = [one / other for one, other in zip(now, before, strict=True)]
            print(
                f"{race}, {measure}: {statistics.median(now):.3f} s against {statistics.median(before):.3f} s, "
                f"ratio {statistics.median(ratios):.3f} ({min(ratios):.3f}-{max(ratios):.3f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
