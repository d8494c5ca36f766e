"""What a checkpoint costs to index and to read does not grow with the ranks that wrote it."""

import json
import pathlib

import pytest
import torch
from runs import train

from framework.checkpoint import reader
from framework.checkpoint.manifest import Checkpoint, CorruptCheckpointError, Manifest, write_manifest
from framework.checkpoint.reader import CheckpointReader
from framework.checkpoint.tensors import BLOCK_BYTES, in_file_order, index_of_rank, merge_indexes, write_slices
from framework.distributed.regions import Region
from framework.engine import TensorShard


def shards_of(tensors, rank, ranks):
    for name, whole in tensors.items():
        region = Region.flat(rank * whole.numel() // ranks, whole.numel() // ranks)
        yield TensorShard("weight", name, tuple(whole.shape), region.of(whole), region)


def save(folder, tensors, ranks):
    folder.mkdir()
    files, indexes = [], []
    for rank in range(ranks):
        shards = in_file_order(shards_of(tensors, rank, ranks))
        values = {shard.key: shard.values for shard in shards}
        files.append(write_slices(folder / f"rank-{rank}.safetensors", values))
        indexes.append(index_of_rank(shards, values))
    write_manifest(folder, Manifest(files=files, **merge_indexes(shards, indexes)))
    return Checkpoint.open(folder)


def test_layers_that_are_split_alike_share_one_list_of_slices(tmp_path):
    tensors = {f"{layer}.{rows}": torch.randn(rows, 2) for layer in range(40) for rows in (64, 128)}
    assert [len(layout) for layout in save(tmp_path / "saved", tensors, 64).manifest.layouts] == [64, 64]


def test_reading_all_weights_or_verifying_opens_each_file_once(tmp_path, monkeypatch):
    tensors = {f"{layer}": torch.randn(100, 3) for layer in range(20)}
    checkpoint, opened, original = save(tmp_path / "saved", tensors, 100), [], pathlib.Path.open
    monkeypatch.setattr(pathlib.Path, "open", lambda path, *mode: (opened.append(path), original(path, *mode))[1])
    found = CheckpointReader(checkpoint).load_weights({name: torch.empty(100, 3) for name in tensors})
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)
    CheckpointReader(checkpoint).verify()
    assert len(opened) == 2 * len(set(opened)) == 200


def test_a_rank_hashes_little_more_than_it_loads_and_still_finds_damage_there(tmp_path, monkeypatch):
    """As from ZeRO-2, where a file has whole tensors, into ZeRO-3, where a rank wants a part of each."""
    tensors = {f"{layer}": torch.randn(12 * BLOCK_BYTES + 6) for layer in range(3)}
    checkpoint, hashed, digest = save(tmp_path / "saved", tensors, 1), [], reader.xxhash.xxh3_64_digest
    monkeypatch.setattr(reader.xxhash, "xxh3_64_digest", lambda part: (hashed.append(len(part)), digest(part))[1])
    wanted = list(shards_of({name: torch.empty_like(whole) for name, whole in tensors.items()}, 2, 6))
    CheckpointReader(checkpoint).load(wanted)
    assert all(torch.equal(shard.values, shard.region.of(tensors[shard.name])) for shard in wanted)
    assert 1 <= sum(hashed) / sum(shard.values.nbytes for shard in wanted) < 1.2
    with (checkpoint.path / "rank-0.safetensors").open("r+b") as file:
        file.seek(20 * BLOCK_BYTES)
        file.write(b"flaw")
    with pytest.raises(CorruptCheckpointError, match="does not match its checksum"):
        CheckpointReader(checkpoint).load(wanted)


def test_a_ranks_file_is_one_that_the_safetensors_library_reads(tmp_path):
    from safetensors.torch import load_file

    tensors = {"flags": torch.rand(7) > 0.5, "half": torch.randn(BLOCK_BYTES).bfloat16(), "counts": torch.arange(3)}
    checkpoint = save(tmp_path / "saved", tensors, 1)
    stored = load_file(checkpoint.path / "rank-0.safetensors")
    for name, values in tensors.items():
        assert torch.equal(stored[f"weight/{name}"], values)
        assert torch.equal(CheckpointReader(checkpoint).weight(name), values)


def test_a_start_reads_few_manifests_however_many_are_kept(tiny, monkeypatch):
    settings = ["checkpoint={every: 1, keep: null, background: false, export_every: 5}", "train.duration=21"]
    train(tiny("run", *settings, "run.stop_after_step=20"))
    opened, original = set(), Checkpoint.open.__func__
    monkeypatch.setattr(Checkpoint, "open", classmethod(lambda cls, path: (opened.add(path), original(cls, path))[1]))
    train(config := tiny("run", *settings))
    known = json.loads((config.run.dir / "checkpoints/step-00000020/manifest.json").read_text())["exported_through"]
    assert known > 0 and min(int(path.name[5:]) for path in opened) == known + 1
    assert len(list((config.run.dir / "exports").iterdir())) == 4
