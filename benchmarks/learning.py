"""Loss for tokens and time: our Shakespeare recipes beside nanoGPT's. python benchmarks/learning.py TEXT.txt

All go through our Trainer. Each export is then scored with plain transformers on all of the text's last tenth.
"""

import argparse
import logging
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from framework import Trainer, load_config
from framework.system.run_folder import RunFolder

CONTEXT = 64


@torch.no_grad()
def score(export: Path, text: str) -> tuple[float, int]:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(export), AutoTokenizer.from_pretrained(export)
    ids = torch.tensor(tokenizer(text[len(text) * 9 // 10 - 1 :])["input_ids"])
    windows = zip(ids[:-1].split(CONTEXT), ids[1:].split(CONTEXT), strict=True)
    total = sum(
        F.cross_entropy(model(inputs[None]).logits[0], targets, reduction="sum").item() for inputs, targets in windows
    )
    return total / (len(ids) - 1), model.num_parameters()


def measure(recipe: str | Path, text: Path, seed: int, changes: list[str]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        overrides = [f"run.dir={folder}", f"run.seed={seed}", f"data.cache_dir={folder}/cache", "eval.prompts=[]"]
        start = time.perf_counter()
        Trainer(load_config(recipe, [*overrides, f"data.sources.0.path={text}", *changes])).train()
        seconds = time.perf_counter() - start
        *_, last = RunFolder(Path(folder)).metrics
        loss, parameters = score(Path(folder, "final"), text.read_text(encoding="utf-8"))
    return (
        f"{Path(recipe).stem:20} {seed:4} {parameters:10,} {last['train/tokens']:10,} {seconds:8.1f} "
        f"{last['eval/loss']:9.4f} {loss:13.4f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--recipes", nargs="+", help="Run these recipes or files, in place of the three.")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="Override these keys in each run.")
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    recipes = arguments.recipes or ["shakespeare-char", "shakespeare-speedrun"]
    runs = [(recipe, seed) for recipe in recipes for seed in arguments.seeds]
    if not arguments.recipes:
        runs.insert(1, (str(Path(__file__).with_name("nanogpt-cpu.yaml")), arguments.seeds[0]))
    print("recipe               seed parameters     tokens  seconds  our loss  transformers")
    for recipe, seed in runs:
        print(measure(recipe, arguments.text, seed, arguments.set), flush=True)


if __name__ == "__main__":
    main()
