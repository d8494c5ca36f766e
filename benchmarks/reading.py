"""How long `verify` and `export` take for one checkpoint of 20 layers, when more ranks have written it.

    python benchmarks/reading.py [--width 512] [--files 1,32,128,512]

The same tensors are split as ZeRO-3 and FSDP2 split them, in the current format and in version 1. The files are in the
page cache, and the commands run in this process, so the figures leave out the disk and the imports.
"""

import argparse
import io
import json
import logging
import shutil
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import torch
import xxhash

from framework import Trainer, cli, load_config
from framework.checkpoint.manifest import Checkpoint, write_manifest
from framework.checkpoint.reader import CheckpointReader
from framework.checkpoint.tensors import (
    bytes_of,
    in_file_order,
    index_of_rank,
    merge_indexes,
    write_slices,
    write_tensors,
)
from framework.distributed.region import Region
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


def rewrite(checkpoint: Checkpoint, run: Path, ranks: int, version: int) -> None:
    shutil.copytree(checkpoint.run.model, run / "model")
    (folder := run / "checkpoints" / checkpoint.path.name).mkdir(parents=True)
    reader, files, indexes = CheckpointReader(checkpoint), [], []
    listed = {key: {**entry, "slices": []} for key, entry in checkpoint.manifest.tensors.items()}
    for rank in range(ranks):
        reader.load(shards := shards_of(checkpoint, rank, ranks))
        path, values = folder / f"rank-{rank:05d}.safetensors", {shard.key: shard.values for shard in shards}
        if version == 2:
            files.append(write_slices(path, values))
            indexes.append(index_of_rank(shards, values))
            continue
        write_tensors(path, values)
        files.append(path.name)
        for shard in shards:
            checksum = xxhash.xxh3_64_hexdigest(bytes_of(shard.values))
            listed[shard.key].pop("layouts", None)
            listed[shard.key]["slices"].append([rank, *shard.region.start, *shard.region.size, checksum])
    index = merge_indexes(shards, indexes) if version == 2 else {"tensors": listed, "format_version": 1}
    write_manifest(folder, json.loads(json.dumps(checkpoint.manifest)) | {"files": files} | index)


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
        for version in (2, 1):
            times: dict[str, dict[int, list[float]]] = {"verify": {}, "export": {}}
            for count in counts:
                rewrite(checkpoint, Path(name, str(count)), count, version)
            for count in counts * REPEATS:
                times["verify"].setdefault(count, []).append(seconds_for("verify", Path(name, str(count))))
                times["export"].setdefault(count, []).append(
                    seconds_for("export", Path(name, str(count)), "--out", out)
                )
                if (out / "model.safetensors").read_bytes() != expected:
                    raise SystemExit(f"The export from {count} files differs")
                shutil.rmtree(out)
            for command, by_count in times.items():
                first, *_ = best = [min(by_count[count]) for count in counts]
                parts = (f"{t:.2f} s ({t / first:.2f}) for {count}" for count, t in zip(counts, best, strict=True))
                print(f"version {version}, {command}: {', '.join(parts)}", flush=True)
            for count in counts:
                shutil.rmtree(Path(name, str(count)))


if __name__ == "__main__":
    main()
