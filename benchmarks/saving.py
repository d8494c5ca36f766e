"""How long a save holds training up, beside `accelerator.save_state` in the same run: python benchmarks/saving.py"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from accelerate import Accelerator
from speed import RACES
from torch.optim.optimizer import register_optimizer_step_post_hook

from framework import Callback, Run, Trainer, load_config
from framework.system.run_folder import RunFolder

FIRST_SAVE = 10


class TakeTurns(Callback):
    """Each round is a save of ours, the steps during which it is written, and then a save of Accelerate's."""

    def __init__(self, folder: Path, rounds: int) -> None:
        self.folder, self.rounds, self.optimizer = folder, rounds, None
        self.theirs: list[float] = []
        self.writing = False

    def on_step(self, run: Run) -> None:
        if not self.writing and run.step >= FIRST_SAVE:
            self.writing = True
            run.request_save()
            if len(self.theirs) + 1 == self.rounds:
                run.request_stop()

    def on_save(self, run: Run) -> None:
        accelerator = Accelerator()
        accelerator.prepare(run.model, self.optimizer)
        start = time.perf_counter()
        accelerator.save_state(str(self.folder))
        self.theirs.append(time.perf_counter() - start)
        shutil.rmtree(self.folder)
        os.sync()
        self.writing = False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dir", type=Path, help="where to write; by default the temporary folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
        tree = {
            "run": {"dir": f"{folder}/run"},
            "model": {"config": RACES["135m"].model, "compile": False},
            "data": {"seq_len": 64},
            "train": {"global_batch_size": 1, "precision": "fp32"},
            "checkpoint": {"keep": 1},
        }
        turns = TakeTurns(Path(folder, "theirs"), arguments.rounds)
        register_optimizer_step_post_hook(lambda optimizer, *_: setattr(turns, "optimizer", optimizer))
        Trainer(load_config(tree), train_data=[{"input_ids": list(range(65))}], callbacks=[turns]).train()
        saves = [event for event in RunFolder(Path(folder, "run")).events if event["event"] == "checkpoint"]
    print("round   our stall   our write   save_state   ratio")
    ratios = [save["stall_seconds"] / theirs for save, theirs in zip(saves, turns.theirs, strict=True)]
    for number, (save, theirs, ratio) in enumerate(zip(saves, turns.theirs, ratios, strict=True), 1):
        stall, write = save["stall_seconds"], save["write_seconds"]
        print(f"{number:5} {stall:9.2f} s {write:9.2f} s {theirs:10.2f} s {ratio:7.2f}")
    print(f"Median ratio {statistics.median(ratios):.2f}. A checkpoint has {saves[0]['bytes'] / 1e6:,.0f} MB.")


if __name__ == "__main__":
    main()
