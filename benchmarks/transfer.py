"""The best learning rate at each width, with and without `model.base_width`. python benchmarks/transfer.py TEXT.txt

The learning rate is doubled or halved until the best has a worse one on each side. A parabola through those three then
gives the best rate.
"""

import argparse
import logging
import statistics
import tempfile
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

from framework import Callback, Run, Trainer, load_config
from framework.system.run_folder import RunFolder

WIDTHS = (64, 128, 256, 512)
OPTIMIZERS = {"adamw": "optimizer={name: adamw}", "muon": "optimizer={name: muon, muon_momentum: 0.9}"}
SETTINGS = ("train={duration: 120, global_batch_size: 8}", "eval={every: null, max_tokens: 20k}", "model.compile=false")
FIRST_RATE = 8e-3


class Logits(Callback):
    """The logits of the text's last rows, which are held out, at the start and after each step."""

    def __init__(self, text: Path) -> None:
        self._text = text.read_text(encoding="utf-8")[-512:]
        self.found: list[torch.Tensor] = []

    @torch.no_grad()
    def on_step(self, run: Run) -> None:
        ids = torch.tensor(run.tokenizer(self._text)["input_ids"]).view(-1, 64)
        self.found.append(run.model(input_ids=ids).logits)

    on_start = on_step


def train(overrides: Sequence[str], *callbacks: Callback) -> float:
    with tempfile.TemporaryDirectory() as folder:
        config = load_config("shakespeare-char", [*SETTINGS, *overrides, f"run.dir={folder}"])
        Trainer(config, callbacks=callbacks).train()
        *_, last = RunFolder(Path(folder)).metrics
    return last["eval/loss"]


def best_rate(overrides: Sequence[str], rate: float) -> tuple[float, float]:
    """The best learning rate, and the least loss that was seen. The search starts at `rate`."""
    loss = cache(lambda doublings: train([*overrides, f"optimizer.lr={rate * 2**doublings}"]))
    best = 0
    for direction in (-1, 1):
        while loss(best + direction) < loss(best):
            best += direction
    square, linear, _ = np.polyfit(around := [best - 1, best, best + 1], list(map(loss, around)), 2)
    return rate * 2 ** (-linear / (2 * square)), loss(best)


def movement(overrides: Sequence[str], text: Path) -> float:
    """The root mean square of the change that a step makes in the logits, averaged over the first three steps."""
    short = ["optimizer.lr=1e-3", "schedule={name: constant, warmup: 0}", "train.duration=3"]
    train([*overrides, *short], logits := Logits(text))
    return statistics.mean(float((after - before).square().mean().sqrt()) for before, after in pairwise(logits.found))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    print("optimizer  base_width  width  best rate    loss  movement")
    for optimizer in arguments.optimizers:
        for base_width in (WIDTHS[0], "null"):
            rate = FIRST_RATE
            for width in WIDTHS:
                model = [f"model.width={width}", f"model.base_width={base_width}"]
                overrides = [f"data.sources.0.path={arguments.text}", OPTIMIZERS[optimizer], *model]
                rate, loss = best_rate(overrides, rate)
                moved = movement(overrides, arguments.text)
                print(f"{optimizer:10} {base_width:>10} {width:6} {rate:10.2e} {loss:7.4f} {moved:9.4f}", flush=True)


if __name__ == "__main__":
    main()
