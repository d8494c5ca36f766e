"""What new rows in each epoch are worth: python benchmarks/epochs.py TEXT.txt [--characters 60000] [--epochs 4]

The speedrun's model trains on the start of the text, with the rows cut anew in each epoch, and with the same rows.
"""

import argparse
import logging
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

from framework import Trainer, load_config
from framework.data.rows import Address
from framework.system.run_folder import RunFolder


def loss_of(text: str, epochs: int, seed: int, *, has_new_rows: bool) -> float:
    same_rows = patch("framework.data.stream.Address", lambda layout, row, shift: Address(layout, row, 0))
    with tempfile.TemporaryDirectory() as folder, nullcontext() if has_new_rows else same_rows:
        (path := Path(folder, "text.txt")).write_text(text, encoding="utf-8")
        overrides = [f"run.dir={folder}/run", f"run.seed={seed}", f"data.cache_dir={folder}/cache", "eval.prompts=[]"]
        overrides += [f"data.sources.0.path={path}", f"train.duration={epochs} epochs", "train.global_batch_size=16"]
        Trainer(load_config("shakespeare-speedrun", overrides)).train()
        return [*RunFolder(Path(folder, "run")).metrics][-1]["eval/loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--characters", type=int, default=60_000)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()
    logging.disable(logging.INFO)
    text = options.text.read_text(encoding="utf-8")[: options.characters]
    print("seed  same rows  new rows")
    for seed in options.seeds:
        same, new = (loss_of(text, options.epochs, seed, has_new_rows=each) for each in (False, True))
        print(f"{seed:4} {same:10.4f} {new:9.4f}", flush=True)


if __name__ == "__main__":
    main()
