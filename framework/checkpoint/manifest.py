"""A checkpoint's manifest, and finding the checkpoints of a run. docs/resuming.md describes the format."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import xxhash
from pydantic import SkipValidation, TypeAdapter

from framework.checkpoint.state import State
from framework.config import Config
from framework.config.loading import parse_config, read_mapping
from framework.data.stock import Stock
from framework.migration.formats import migrate_manifest
from framework.plan import Plan
from framework.system.errors import RunError, UserError, first_line
from framework.system.files import L, entries, exists, read_bytes, write_text
from framework.system.remote import Location, RemotePath
from framework.system.retry import retry
from framework.system.run_folder import RunFolder

FORMAT_VERSION = 3
MANIFEST = "manifest.json"


class CorruptCheckpointError(RunError):
    """A checkpoint is not as it was written."""


def damage(path: Location, cause: str) -> CorruptCheckpointError:
    others = checkpoints_in(path.parent) if is_step_folder(path) else []
    older = [other for other in others if step_of(other) < step_of(path)]
    hint = f" (the checkpoint before it is {older[-1]})" if older else ""
    return CorruptCheckpointError(f"{path} is damaged: {cause}{hint}")


@dataclass(frozen=True)
class Identity:
    """What a run trains, and on what. A resume must find the same."""

    tokenizer: dict[str, Any] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)
    data_order: dict[str, Any] = field(default_factory=dict)
    corpus: dict[str, str] = field(default_factory=dict)
    """A hash of each training source, by name. It covers only samples of a large token file."""
    token_files: dict[str, str] = field(default_factory=dict)
    """A hash of all of a source's large token files, by the source's hash in `corpus`."""
    validation: dict[str, str] = field(default_factory=dict)
    """A hash of each separate validation source, by name."""
    stocks: dict[str, Stock] = field(default_factory=dict)
    """The text that the run has taken from each training source."""
    outdated: list[str] = field(default_factory=list)
    """The sources that may no longer give the tokens that they gave. Each may go on under another name."""


@dataclass(frozen=True)
class LaterStage:
    """The stage that a checkpoint's step belongs to, where that is not the first, which `model/` describes."""

    index: int
    seq_len: int
    model: list[tuple[tuple[str, ...], Any]]
    """The changes to the model's config, each as the keys that lead to a value, and the new value."""


@dataclass(frozen=True)
class Manifest:
    """The content of manifest.json."""

    step: int = 0
    config: dict[str, Any] = field(default_factory=dict)
    plan: Plan = field(default_factory=Plan)
    state: State = field(default_factory=State)
    identity: Identity = field(default_factory=Identity)
    stage: LaterStage | None = None
    hub: dict[str, str] = field(default_factory=dict)
    """The commit of each hub repository that the run uses."""
    exports: list[str] = field(default_factory=list)
    """The names of the milestones that are exported from this checkpoint."""
    exported_through: int = -1
    """The step up to which the milestones of earlier checkpoints had been exported."""
    user_state: dict[str, Any] = field(default_factory=dict)
    imported: bool = False
    may_be_scrambled: bool = False
    """Whether the tensors may lie in DeepSpeed's round-robin order, as `migration/round_robin.py` explains."""
    files: SkipValidation[list[Any]] = field(default_factory=list)
    tensors: SkipValidation[dict[str, Any]] = field(default_factory=dict)
    layouts: SkipValidation[Any] = field(default_factory=list)
    """This and the two fields before it are the tensors' index, which `checkpoint/tensors.py` writes and reads."""
    format_version: int = FORMAT_VERSION
    checksum: str = ""


_SCHEMA = TypeAdapter(Manifest)
_INDEX = {"files", "tensors", "layouts"}


@dataclass(frozen=True)
class Checkpoint:
    path: Location
    manifest: Manifest

    @classmethod
    def open(cls, path: Location) -> Self:
        try:
            manifest = json.loads(read_bytes(path / MANIFEST))
            version = manifest["format_version"]
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, KeyError, TypeError) as error:
            raise damage(path, f"cannot read {MANIFEST} ({first_line(error)})") from None
        if version not in range(1, FORMAT_VERSION + 1):
            raise UserError(
                f"{path} has format version {version}, and this release reads up to version {FORMAT_VERSION}. "
                "Upgrade pretrain-framework."
            )
        if manifest.get("checksum") != _checksum(manifest):
            raise damage(path, f"{MANIFEST} does not match its checksum")
        return cls(path, _SCHEMA.validate_python(migrate_manifest(manifest, path)))

    @classmethod
    def find(cls, path: Location) -> Self:
        """The checkpoint at `path`, or the newest of the run there."""
        if not _is_dir(path):
            kept = ", ".join(other.name for other in checkpoints_in(path.parent)[-5:])
            hint = f". The newest there are {kept} (see checkpoint.keep)." if kept else ""
            raise UserError(f"{path} does not exist{hint}")
        newest = next(filter(_counts, step_folders(path / "checkpoints")[::-1]), None)
        return cls.open(newest or checkpoints_at(path)[-1])

    @property
    def step(self) -> int:
        return self.manifest.step

    @property
    def stage_index(self) -> int:
        return self.manifest.stage.index if self.manifest.stage else 0

    @property
    def order(self) -> int:
        """The version of the run's order of samples."""
        return self.manifest.identity.data_order.get("version", 1)

    @property
    def is_imported(self) -> bool:
        return self.manifest.imported

    @property
    def is_kept(self) -> bool:
        """Whether the job that wrote it was told never to delete it."""
        return self.config.checkpoint.protects(self.step)

    @cached_property
    def files(self) -> list[str]:
        """The names of the files that hold its tensors."""
        return [entry["name"] for entry in self.manifest.files]

    @property
    def config(self) -> Config:
        """The config of the job that wrote it. A key that the schema has gained since then has its default."""
        try:
            return parse_config(self.manifest.config)
        except UserError as error:
            raise UserError(f"{self.path} may be from a later release. Upgrade pretrain-framework. ({error})") from None

    @cached_property
    def run(self) -> RunFolder:
        """The folder that has it in `checkpoints/`, which may be a link to another disk, or a copy of its mirror's."""
        if isinstance(self.path, RemotePath):
            return RunFolder.copy_of(self.path.parent.parent)
        real = self.path.resolve()
        candidates = [self.path.absolute().parent.parent, real.parents[1], Path(self.manifest.config["run"]["dir"])]
        runs = (RunFolder(path.resolve()) for path in candidates)
        holders = (run for run in runs if (run.checkpoints / real.name).resolve() == real)
        return next(holders, RunFolder(real.parents[1]))


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """The checksum is of what a reader will parse, in which all keys are strings. Those of the long index are."""
    header = json.loads(json.dumps(_SCHEMA.dump_python(manifest, exclude=_INDEX)))
    tree = header | {key: getattr(manifest, key) for key in sorted(_INDEX)}
    write_text(folder / MANIFEST, json.dumps(tree | {"checksum": _checksum(tree)}))


def _checksum(manifest: dict[str, Any]) -> str:
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


def name_of(step: int) -> str:
    return f"step-{step:08d}"


def rank_file_name(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def is_step_folder(path: Location) -> bool:
    return bool(re.fullmatch(r"step-\d{8,}", path.name))


def step_of(path: Location) -> int:
    return int(path.name.removeprefix("step-"))


def step_folders(folder: L) -> list[L]:
    return sorted(filter(is_step_folder, entries(folder)), key=step_of)


def checkpoints_in(folder: L) -> list[L]:
    """The checkpoints in `folder`, oldest first."""
    return list(filter(_counts, step_folders(folder)))


def _counts(step_folder: Location) -> bool:
    """A mirror cannot rename a folder, so there the manifest comes last. On a disk, a folder with only other files is
    the user's.
    """
    if exists(step_folder / MANIFEST):
        return True
    if not isinstance(step_folder, Path):
        return False
    return not (found := entries(step_folder)) or any(path.match("rank-*.safetensors") for path in found)


def checkpoints_at(path: Location) -> list[Location]:
    """The checkpoint at `path`, or those of the run there, oldest first."""
    if exists(path / MANIFEST) or (is_step_folder(path) and _is_dir(path)):
        return [path]
    if not (found := checkpoints_in(path / "checkpoints")):
        raise UserError(f"{path} is neither a checkpoint nor a run that has one{_what_else(path)}")
    return found


def _what_else(path: Location) -> str:
    if exists(path / "config.json"):
        return ". It holds a model, which model.pretrained takes. For a checkpoint, name the run that it came from."
    config = RunFolder(path).config if isinstance(path, Path) else None
    mirror = config and exists(config) and (read_mapping(config).get("checkpoint") or {}).get("mirror")
    return f". Name its mirror instead, {mirror}" if mirror else ""


def _is_dir(path: Location) -> bool:
    return retry(path.is_dir, f"look for {path}")
