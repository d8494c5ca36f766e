"""An export's `training.json`: the checkpoints and the settings that it came from, and the checksums of its files.

Its list of files also tells which are ours to delete.
"""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import xxhash

from framework.checkpoint.manifest import Checkpoint
from framework.data.chat import map_texts
from framework.system import hub
from framework.system.errors import RunError
from framework.system.files import exists, remove_folder, spare_others
from framework.system.remote import Location
from framework.system.retry import retry
from framework.system.run_folder import read_optional_json

log = logging.getLogger(__name__)

PROVENANCE = "training.json"
_SETTINGS: dict[str, Any] = {
    "run": {"seed"},
    "model": {"pretrained", "config", "factory", "overrides", "width", "base_width", "zero_init", "lora", "freeze"},
    "tokenizer": {"pretrained", "train"},
    "data": {"seq_len", "stages", "packing", "isolate_documents", "fim"},
    "train": {"duration", "global_batch_size", "precision", "z_loss", "stages", "loss"},
    "optimizer": True,
    "schedule": True,
}


class CorruptExportError(RunError):
    """An export is not as it was written."""


def provenance_of(folder: Location) -> dict[str, Any]:
    """The folder's training.json, which is empty if that is no export of ours."""
    return read_optional_json(folder / PROVENANCE)


def provenance_for(checkpoints: Sequence[Checkpoint]) -> dict[str, Any]:
    """The training.json of an export of these checkpoints, without the checksums of its files."""
    last = checkpoints[-1].manifest
    facts = asdict(last.state.progress) | {"checkpoints": [each.manifest.checksum for each in checkpoints]}
    facts |= {"stage": last.stage.index, "seq_len": last.stage.seq_len} if last.stage else {}
    return facts | public_config(checkpoints[-1]) | {"data": data_of(checkpoints[-1])}


def data_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """The hashes of the training text and of any separate validation text, and whether documents were isolated."""
    identity, isolated = checkpoint.manifest.identity, bool(checkpoint.manifest.plan.isolated)
    hashes = {"corpus": [*identity.corpus.values()], "validation": [*identity.validation.values()]}
    return {"isolated": isolated, "order": checkpoint.order, **hashes}


def public_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """The `settings` that decide the result, and the `sources`. Of a path or a URL, only the last part is left."""
    config = checkpoint.config
    on_hub = {key.partition("/")[2].partition("@")[0] for key in checkpoint.manifest.hub}

    def public(text: str) -> str:
        return text if text in on_hub else last_part(text)

    tree = config.model_dump(mode="json", include=_SETTINGS, exclude_none=True)
    settings = {name: {k: v for k, v in keys.items() if v not in ([], {})} for name, keys in tree.items()}
    sources = [
        {"name": name, "path": each.path, "weight": each.weight}
        | {"on_hub": hub.dataset_key(each.path, each.revision) in checkpoint.manifest.hub}
        for name, each in config.data.training_sources.items()
    ]
    return map_texts(public, {"settings": settings, "sources": sources})


def last_part(place: str) -> str:
    return place.partition("?")[0].rstrip("/").rpartition("/")[2] if "/" in place else place


def write_provenance(folder: Path, facts: Mapping[str, Any], known: Mapping[str, str]) -> None:
    """Write training.json, once all other files are there. `known` has the checksums of some of them already."""
    names = sorted({str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()} - {PROVENANCE})
    files = {name: known.get(name) or checksum_of(folder / name) for name in names}
    (folder / PROVENANCE).write_text(json.dumps({**facts, "files": files}, indent=2) + "\n")


def checksum_of(path: Location) -> str:
    piece = 2**18 if isinstance(path, Path) else 2**25  # The first fits the CPU's cache, and the second is a request.

    def read() -> str:
        digest = xxhash.xxh3_64()
        with path.open("rb") as file:
            while content := file.read(piece):
                digest.update(content)
        return digest.hexdigest()

    return retry(read, f"read {path}")


def verify_export(folder: Location) -> bool:
    """Compare every file with its checksum. It returns False if the export lists none."""
    if not (provenance := provenance_of(folder)):
        raise CorruptExportError(f"{folder} is damaged: its {PROVENANCE} is missing or unreadable")
    for name, checksum in provenance.get("files", {}).items():
        verify_exported_file(folder, name, checksum)
    return "files" in provenance


def verify_exported_file(folder: Location, name: str, checksum: str) -> None:
    if not exists(folder / name):
        raise CorruptExportError(f"{folder} is damaged: {name} is missing")
    if checksum_of(folder / name) != checksum:
        raise CorruptExportError(f"{folder} is damaged, or was edited: {name} does not match its checksum")


def is_of_export(provenance: Mapping[str, Any], name: str) -> bool:
    """Whether an export with this training.json has a file or a folder of that name."""
    return name == PROVENANCE or any(name == each.partition("/")[0] for each in provenance.get("files", ()))


def spare_users_files(export: Path) -> None:
    """Move the user's files out of an export that is about to go. Where no list says which are ours, all are moved."""
    provenance = provenance_of(export)
    spare_others(export, lambda name: "files" in provenance and is_of_export(provenance, name))


def delete_export(path: Path, reason: str) -> None:
    spare_users_files(path)
    log.info("Deleting %s, because %s", path, reason)
    remove_folder(path)
