"""Checkpoints, exports and token stores of earlier releases, rewritten as they are read. The files stay as they are.

An old run goes on with today's behaviour. Where that would give it another model or other tokens, the new manifest
says what the run really trained with, so that a resume is refused with the override that continues it.
"""

import json
import logging
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, Generic, TypeVar

from framework.system.errors import Failure
from framework.system.files import read_bytes
from framework.system.redaction import is_secret, is_secret_name
from framework.system.retry import cause_of

log = logging.getLogger(__name__)

Tree = dict[str, Any]


def migrate_manifest(tree: Tree, path: Any) -> Tree:
    """`path` is the checkpoint's folder."""
    if tree["format_version"] >= 3:
        return tree
    tree = tree | {"identity": {part.replace(" ", "_"): facts for part, facts in tree["identity"].items()}}
    tree["files"] = [{"name": each} if isinstance(each, str) else each for each in tree["files"]]
    tree["plan"] = _plan_of(tree, path)
    if tree["state"].get("rules", 1) == 1:
        _mark_corrections_to_release_1(tree)
    _name_adapted_layers(tree)
    return tree


def _plan_of(tree: Tree, path: Any) -> Tree:
    """Version 3 has a plan, whose parts were spread over the manifest and its state."""
    state, config = tree["state"], tree["config"]
    plan = {"ranks": tree["world_size"], "zero_stage": tree["zero_stage"], "precision": tree["precision"]}
    plan |= {
        key: state[key] for key in ("isolated", "compiled", "total_steps", "inherited_starts", "rates") if key in state
    }
    shape = {"global_batch_size": config["train"]["global_batch_size"], "seq_len": config["data"]["seq_len"]}
    plan["stages"] = [shape | {"micro_batch": state["micro_batch"]}]
    for index, stage in enumerate(config["train"].get("stages", ()), 1):
        shape = {key: stage.get(key) or size for key, size in shape.items()}
        key, sizes = f"{shape['global_batch_size']} x {shape['seq_len']}", state.get("stage_micro_batches", {})
        plan["stages"].append(shape | {"micro_batch": sizes.get(f"{index}: {key}", sizes.get(key))})
    if "stage_starts" in state:
        return plan | {"starts": state["stage_starts"]}
    # Release 1 recorded no starts. Those in % follow from the run's length.
    total = config["train"]["duration"] if isinstance(config["train"]["duration"], int) else _total_steps(path)
    starts = [start for stage in config["data"]["stages"] if total and str(start := stage["start"]).endswith("%")]
    steps = {f"data {start}": math.ceil(round(float(start[:-1]) * (total or 0) / 100, 9)) for start in starts}
    return plan | {"total_steps": total, "starts": steps}


def _total_steps(path: Any) -> int | None:
    with suppress(FileNotFoundError, ValueError):
        return json.loads(read_bytes(path.parent.parent / "status.json")).get("total_steps")
    return None


def _mark_corrections_to_release_1(tree: Tree) -> None:
    identity, model = tree["identity"], tree["identity"]["model"]
    # It stored credentials with the model's config. Weights that text does not reach trained then, and are frozen now.
    dropped = {"parameter shapes", *(key for key in model if is_secret_name(key) and is_secret(key, model[key]))}
    identity["model"] = {key: value for key, value in model.items() if key not in dropped}
    # It lost the earlier answers and the tools of chats, and let a URL's query hide its suffix.
    sources = enumerate(tree["config"]["data"]["sources"])
    identity["outdated"] = [
        each["name"] or f"source{at}" for at, each in sources if each["messages"] or "?" in each["path"]
    ]
    tree["may_be_scrambled"] = tree["format_version"] == 1 and tree["zero_stage"] in (1, 2) and tree["world_size"] > 1


def _name_adapted_layers(tree: Tree) -> None:
    """LoRA's targets reach a mixture's experts now. A run that left them out gets a pattern for what it adapted."""
    model = tree["identity"]["model"]
    names = [key.removeprefix("weight/") for key in tree["tensors"] if key.startswith("weight/")]
    has_experts = any(
        "experts" in key and isinstance(value, int) and value > 1
        for key, value in (model.get("text_config") or model).items()
    )
    if not (model.get("lora") and has_experts) or any(
        re.search(r"\.experts\.(base_layer|lora_)", name) for name in names
    ):
        return
    targets = model["lora"]["targets"]
    if targets == "all-linear" or re.search(r"gate|up_proj|down_proj|w[123]", str(targets)):
        layers = {re.sub(r"\.\d+\.", ".[0-9]+.", name.partition(".lora_A")[0]) for name in names if ".lora_A" in name}
        model["lora"]["targets"] = tree["config"]["model"]["lora"]["targets"] = "|".join(sorted(layers))


def without_outdated_moments(shards: Iterable[Any], tensors: Tree) -> list[Any]:
    """The shards to load. NorMuon once took a fused matrix whole, and its projections' running sizes start anew."""
    sizes = {key: tuple(entry["shape"]) for key, entry in tensors.items() if key.startswith("second_moment/")}
    return [shard for shard in shards if sizes.get(shard.key, shard.shape) == shard.shape]


# In version 1 a tensor's entry has `slices`, each as [file, offset, length, checksum]. A file has no table of
# checksums, and only its header, which no checksum covers, says where each slice lies.
def migrate_index(
    names: list[str], files: list[Any], tensors: Tree, layouts: list[Any]
) -> tuple[list[Tree], Tree, list[Any]]:
    """A manifest's `files`, `tensors` and `layouts`, as a reader takes them. `names` are those of the files.

    A migrated file's entry lists its slices, for `locate_slices`.
    """
    if "slices" not in next(iter(tensors.values()), {}):
        return files, tensors, layouts
    files = [{"name": name, "slices": []} for name in names]
    numbers: dict[tuple[tuple[int, ...], ...], int] = {}
    migrated = {}
    for tensor, (key, entry) in enumerate(tensors.items()):
        for file, _, length, checksum in entry["slices"]:
            files[file]["slices"].append((tensor, key, entry["dtype"], length, checksum))
        layout = numbers.setdefault(tuple(tuple(each[:3]) for each in entry["slices"]), len(numbers))
        migrated[key] = {"shape": entry["shape"], "dtype": entry["dtype"], "layouts": [layout]}
    return files, migrated, list(numbers)


def locate_slices(file: Tree, header: bytes) -> tuple[list[int], bytes, dict[int, int]] | None:
    """The bounds of a migrated file's slices, their checksums, and where each tensor's starts, by its number.

    It is None for any other file. A header that disagrees with the manifest raises ValueError.
    """
    if "slices" not in file:
        return None
    starts, spans = {}, []
    try:
        listed = json.loads(header[8:])
        found = [(listed[key]["dtype"], *map(int, listed[key]["data_offsets"])) for _, key, *_ in file["slices"]]
    except (ValueError, KeyError, TypeError):
        raise ValueError("its header does not list the manifest's tensors") from None
    for (tensor, _, dtype, length, checksum), (found_dtype, start, stop) in zip(file["slices"], found, strict=True):
        if (found_dtype, stop - start) != (dtype, length * _item_bytes(dtype)):
            raise ValueError("its header does not agree with the manifest")
        starts[tensor] = start
        if length:
            spans.append((start, stop - start, checksum))
    spans.sort()
    edges = [0, *accumulate(size for _, size, _ in spans)]
    if [start for start, _, _ in spans] != edges[:-1]:
        raise ValueError("its header does not agree with the manifest")
    return edges, bytes.fromhex("".join(checksum for _, _, checksum in spans)), starts


def _item_bytes(dtype: str) -> int:
    """safetensors names each type but BOOL for its bits."""
    return 1 if dtype == "BOOL" else int(dtype.lstrip("BFIU")) // 8


def migrate_model_config(config: Tree) -> Tree:
    """The config.json in a run's `model/` once kept its source's quantization, and any hub token."""
    return {
        key: migrate_model_config(value) if key == "text_config" and value else value
        for key, value in config.items()
        if key != "quantization_config" and not is_secret(key, value)
    }


def with_settings(provenance: Tree, latest: Tree, events: Iterable[Mapping[str, Any]]) -> Tree:
    """A training.json once had no `settings` and `sources`. The run's `latest` serve, unless they changed since."""
    if "settings" in provenance:
        return provenance
    has_changed = any(event.get("changes") and event["step"] >= provenance["step"] for event in events)
    return provenance | ({"settings": {}, "sources": []} if has_changed else latest)


def predates_file_lists(provenance: Mapping[str, Any]) -> bool:
    """A training.json once had no `files`. In a mirror, everything beside such a one counts as the export's."""
    return bool(provenance) and "files" not in provenance


def migrate_mirror_record(record: Tree) -> Tree:
    """A mirror.json once had no `folders`. Its config names the run's folder, unless that path is relative."""
    if record.get("folders"):
        return record
    folder = Path(record["config"]["run"]["dir"])
    return record | {"folders": [str(folder.resolve())] if folder.is_absolute() else []}


Lines = TypeVar("Lines")

_REREAD_BYTES = 2**31
"""Lines are sought in at most this much of each source."""


def add_checksums(folder: Path, label: str, write: Callable[[], None]) -> None:
    """Store the checksums of a folder whose content has been confirmed, if the folder can be written."""
    cause = "it is read-only"
    try:
        if os.access(folder, os.W_OK):
            write()
            return
    except OSError as error:
        cause = cause_of(error)
    advice = "Prepare it where it can be written."
    log.warning("%s has no checksums, and cannot get them: %s. Each start reads all of it. %s", label, cause, advice)


def counts_up_to(chunks: Iterable[Any], total: float | None) -> bool:
    """Confirm a shard's running count of words, which its overall checksum leaves out. The chunks overlap by one."""
    last = None
    for counts in chunks:
        if not (counts[1:] - counts[:-1] > -1e-3).all():
            return False
        last = counts[-1]
    return bool(last == total)


def is_reproduced(folder: Any, names: Sequence[str], write: Callable[[Path], object]) -> bool:
    """Confirm packed rows, which have no overall checksum: packing the documents again must give the same files."""
    with tempfile.TemporaryDirectory() as temp:
        write(Path(temp))
        return all(
            read_bytes(folder / name) == Path(temp, name).read_bytes() for name in names if name.endswith(".bin")
        )


class LineFinder(Generic[Lines]):
    """Finds the lines of a source's documents by reading its files again.

    `list_parts` gives the part of the files that each shard was made from, or nothing if the files have changed.
    """

    def __init__(self, name: str, list_parts: Callable[[], Sequence[Any]], read: Callable[[Any], Lines]) -> None:
        self._name, self._list_parts, self._read, self._bytes_read = name, list_parts, read, 0

    def lines_of(self, shard: int) -> Lines | None:
        size = sum(each.size for each in self._parts[shard]) if self._parts else 0
        if not self._parts or (self._bytes_read and self._bytes_read + size > _REREAD_BYTES):
            return None
        self._bytes_read += size or _REREAD_BYTES // 8  # A hub dataset does not tell its sizes.
        return self._read(self._parts[shard])

    def only_file_of(self, shard: int) -> str | None:
        return self._parts[shard][0].file.url if self._parts and len(self._parts[shard]) == 1 else None

    @cached_property
    def _parts(self) -> Sequence[Any]:
        try:
            if parts := self._list_parts():
                log.info("The store of %s has no line numbers, so its files are read again", self._name)
                return parts
            cause = "its files have changed"
        except Failure as error:
            cause = str(error)
        log.warning("The store of %s has no line numbers, and they cannot be found again: %s", self._name, cause)
        return []
