"""How long `verify` and `export` take for one checkpoint of 20 layers, when more ranks have written it.

    python benchmarks/reading.py [--width 512] [--files 1,32,128,512]

The same tensors are split as ZeRO-3 and FSDP2 split them. The files are in the page cache, and the commands run in this
process, so the figures leave out the disk and the imports.
"""

import argparse
import io
import logging
import shutil
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import torch

from framework import Trainer, cli, load_config
from framework.checkpoint.manifest import Checkpoint, rank_file_name, write_manifest
from framework.checkpoint.reader import CheckpointReader
from framework.checkpoint.tensors import (
    in_file_order,
    index_of_rank,
    merge_indexes,
    write_slices,
)
from framework.distributed.regions import Region
from framework.engine import TensorShard

REPEATS = 5


def train(folder: Path, width: int) -> Checkpoint:
    model = {"model_type": "llama", "vocab_size": 8192, "hidden_size": width, "intermediate_size": 7 * width // 2}
    model |= {"num_hidden_layers": 20, "num_attention_heads": 8, "num_key_value_heads": 2}
    settings = {"run": {"dir": folder}, "model": {"config": model}, "train": {"duration": 1, "global_batch_size": 1}}
    Trainer(load_config(settings), train_data=[{"input_ids": torch.arange(9)}]).train()
    return Checkpoint.find(folder)


def shards_of(checkpoint: Checkpoint, rank: int, ranks: int) -> list[TensorShard]:
    shards = []
    for key, entry in checkpoint.manifest.tensors.items():
        length = torch.Size(entry["shape"]).numel() // ranks
        region = Region.flat(rank * length, length)
        shards.append(TensorShard(*key.split("/"), tuple(entry["shape"]), torch.empty(length), region))
    return in_file_order(shards)


def rewrite(checkpoint: Checkpoint, run: Path, ranks: int) -> None:
    shutil.copytree(checkpoint.run.model, run / "model")
    (folder := run / "checkpoints" / checkpoint.path.name).mkdir(parents=True)
    reader, files, indexes = CheckpointReader(checkpoint), [], []
    for rank in range(ranks):
        reader.load(shards := shards_of(checkpoint, rank, ranks))
        values = {shard.key: shard.values for shard in shards}
        files.append(write_slices(folder / rank_file_name(rank), values))
        indexes.append(index_of_rank(shards, values))
    write_manifest(folder, replace(checkpoint.manifest, files=files, **merge_indexes(shards, indexes)))


def seconds_for(*arguments: object) -> float:
    start = time.perf_counter()
    with redirect_stdout(io.StringIO()):
        try:
            cli.main([str(argument) for argument in arguments])
        except SystemExit as leaving:
            if leaving.code:
                raise
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--files", default="1,32,128,512")
    arguments = parser.parse_args()
    counts = [int(count) for count in arguments.files.split(",")]
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name:
        checkpoint, out = train(Path(name, "run"), arguments.width), Path(name, "out")
        expected = (checkpoint.run.final / "model.safetensors").read_bytes()
        print(f"{checkpoint.manifest.files[0]['bytes'] / 1e6:,.0f} MB")
        times: dict[str, dict[int, list[float]]] = {"verify": {}, "export": {}}
        for count in counts:
            rewrite(checkpoint, Path(name, str(count)), count)
        for count in counts * REPEATS:
            run = Path(name, str(count))
            times["verify"].setdefault(count, []).append(seconds_for("verify", run))
            times["export"].setdefault(count, []).append(seconds_for("export", run, "--out", out))
            if (out / "model.safetensors").read_bytes() != expected:
                raise SystemExit(f"The export from {count} files differs")
            shutil.rmtree(out)
    for command, by_count in times.items():
        first, *_ = best = [min(by_count[count]) for count in counts]
        parts = (f"{t:.2f} s ({t / first:.2f}) for {count}" for count, t in zip(counts, best, strict=True))
        print(f"{command}: {', '.join(parts)}")


if __name__ == "__main__":
    main()
