"""Exports, model descriptions and mirrors that earlier releases wrote."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from framework.system.redaction import is_secret

Tree = dict[str, Any]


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
