"""From what the user names, a run, a checkpoint or a Hugging Face model, to the config that describes it."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from framework.checkpoint.manifest import Checkpoint, checkpoints_in, name_of
from framework.config import Config
from framework.config.loading import parse_config, read_mapping
from framework.export.folder import ADAPTER_CONFIG, base_of_adapter
from framework.export.provenance import data_of, provenance_of
from framework.migration.round_robin import refuse_if_scrambled
from framework.system import hub
from framework.system.errors import Failure, UserError
from framework.system.files import is_url
from framework.system.remote import locate
from framework.system.run_folder import RunFolder, read_optional_json

BUILDING_KEYS = ("model.factory", "model.factory_args", "model.trust_remote_code", "train.deepspeed")
RUNNING_KEYS = (*BUILDING_KEYS, "model.pretrained", "model.attention", "tokenizer.pretrained", "train.precision")


@dataclass(frozen=True)
class ModelSource:
    files: str
    """The folder or hub id that has the model's config and tokenizer, and without a checkpoint its weights."""
    checkpoint: Checkpoint | None
    config: Config
    """That of its run, or the defaults, with the user's overrides."""
    trained: Config | None
    """That of its run as it was, if it has one."""
    data: dict[str, Any]
    """What `data_of` says of that run. It is empty if nothing is left to tell."""
    overridden: frozenset[str]

    @property
    def has_run(self) -> bool:
        return self.trained is not None

    @classmethod
    def find(cls, name: str, overrides: Sequence[str], allowed: Sequence[str]) -> Self:
        """`allowed` are the keys that make a difference to the caller."""
        keys = frozenset(override.partition("=")[0] for override in overrides)
        for key in sorted(keys):
            if not any(f"{key}.".startswith(f"{prefix}.") for prefix in allowed):
                raise UserError(f"'{key}' has no effect on this command, which takes: {', '.join(allowed)}")
        path = Path(name).expanduser()
        if (run := RunFolder(path)).final.is_dir() and not checkpoints_in(run.checkpoints):
            path = run.final
        checkpoint, origin, tree, data = None, None, {}, {}
        if is_url(name) or _is_ours(name, path):
            checkpoint = origin = Checkpoint.find(locate(name) if is_url(name) else path)
            path, tree, data = (
                model_folder(checkpoint),
                copy.deepcopy(checkpoint.manifest.config),
                data_of(checkpoint),
            )
            hub.pin(checkpoint.manifest.hub)
        elif parent := _run_around(path):
            tree, data = read_mapping(parent.config), provenance_of(path).get("data", {})
            with suppress(Failure):  # The newest knows every source that the run has had.
                data = data_of(Checkpoint.find(parent.path)) | {key: data[key] for key in data.keys() & {"isolated"}}
                own = Checkpoint.find(parent.checkpoints / name_of(provenance_of(path)["step"]))
                origin = own if own.manifest.checksum in provenance_of(path)["checkpoints"] else None
            hub.pin(read_optional_json(parent.hub_commits))
        trained = parse_config(tree) if tree else None
        if data:
            tree["data"]["isolate_documents"] = data["isolated"]
        tree = _for_inference(tree or {"data": {"isolate_documents": False}}, path, checkpoint)
        config = parse_config(tree, overrides)
        if origin:
            refuse_if_scrambled(origin, config)
        return cls(str(path) if path.exists() else name, checkpoint, config, trained, data, keys)


def model_folder(checkpoint: Checkpoint) -> Path:
    folder = checkpoint.run.model
    if not folder.is_dir():
        raise UserError(
            f"{checkpoint.path} needs {folder}, which describes its model. Keep a checkpoint in RUN_DIR/checkpoints/, "
            "and copy RUN_DIR/model/ along with it."
        )
    return folder


def _is_ours(name: str, path: Path) -> bool:
    """Whether to look for a checkpoint. What does not exist is taken for a hub id if it may be one."""
    if not path.exists():
        return name.startswith((".", "/", "~")) or name.count("/") > 1 or ("/" in name and path.parent.is_dir())
    if path.is_file():
        raise UserError(f"{path} is a file. Name the folder of a run, a checkpoint or a model.")
    if (path / "config.json").exists() or (path / ADAPTER_CONFIG).exists():
        return False
    if provenance_of(path):
        raise UserError(f"{path} holds the weights of your own module, but not how to build it. Name the run instead.")
    return True


def _run_around(export: Path) -> RunFolder | None:
    runs = (RunFolder(parent) for parent in export.resolve().parents[:2] if provenance_of(export))
    return next((run for run in runs if run.config.is_file()), None)


def _for_inference(tree: dict[str, Any], folder: Path, checkpoint: Checkpoint | None) -> dict[str, Any]:
    """The run's config, less what belonged to its training or its machine. Only an adapter has `model.pretrained`."""
    trained = tree.get("model", {})
    model = {key: trained[key] for key in ("trust_remote_code", "pad_vocab_to") if key in trained}
    if (folder / ADAPTER_CONFIG).exists():
        model["pretrained"] = base_of_adapter(folder)
        model |= {"overrides": trained.get("overrides", {}), "lora": trained.get("lora") if checkpoint else None}
    elif checkpoint:
        model |= {key: trained[key] for key in ("factory", "factory_args")}
    seed, added = tree.get("run", {}).get("seed", 0), tree.get("tokenizer", {}).get("add_tokens", [])
    stage = checkpoint.stage_index if checkpoint else provenance_of(folder).get("stage")
    stages = tree.get("train", {}).get("stages", [])[: stage or 0]
    for seq_len in filter(None, (each["seq_len"] for each in stages)):
        tree["data"]["seq_len"] = seq_len
    # An export of all weights has its stage's settings in its own config.
    train = {"stages": stages if checkpoint or "pretrained" in model else []}
    kept = {section: tree[section] for section in ("data", "eval") if section in tree}
    return kept | {"model": model, "train": train, "run": {"seed": seed}, "tokenizer": {"add_tokens": added}}
