"""Uploading an export to the Hugging Face Hub, with a run's milestones as branches and without local paths."""

import json
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalTokenNotFoundError, OfflineModeIsEnabled
from huggingface_hub.utils import validate_repo_id

from framework.checkpoint.manifest import Checkpoint
from framework.export.description import GENERATION_CONFIG, PROCESSOR_FILES
from framework.export.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, REST_OF_SOURCE
from framework.export.provenance import PROVENANCE, last_part, provenance_of, verify_export, write_provenance
from framework.inference.model_card import model_card
from framework.run.mirror import ForeignMirrorError, Mirror
from framework.run.retention import milestones_in
from framework.system.errors import Failure, UserError
from framework.system.files import entries, write_text
from framework.system.jsonl import Row
from framework.system.remote import Location, RemotePath
from framework.system.retry import retry
from framework.system.run_folder import RunFolder

log = logging.getLogger(__name__)


T = TypeVar("T")

_MAIN = "main"
_STAGING = "push-in-progress"
_REPLACED = [
    *("model*.safetensors*", f"{REST_OF_SOURCE}/*", ADAPTER_CONFIG, ADAPTER_WEIGHTS, "config.json", GENERATION_CONFIG),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tokenizer.model"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "additional_chat_templates/*", *PROCESSOR_FILES),
]
"""Files of an earlier push that would otherwise be loaded beside this one's, or in their place."""


class Repository:
    def __init__(self, name: str, *, public: bool) -> None:
        """Make the repository if it does not exist. That precedes the export, so that a wrong token shows at once."""
        self._api, self._name = HfApi(), name
        try:
            validate_repo_id(name)
        except HFValidationError as error:
            raise UserError(f"--push takes ORG/NAME. {error}") from None
        self._name, is_private = self._ask(lambda: self._create(private=not public))
        if is_private == public:
            state, flag = ("private", "leave out") if is_private else ("public", "add")
            raise UserError(
                f"{name} exists, and is {state}. To push to it, {flag} --public, or change that on the hub."
            )

    def _create(self, *, private: bool) -> tuple[str, bool]:
        try:
            return self._api.create_repo(self._name, private=private).repo_id, private
        except HfHubHTTPError as error:
            # A member who may write to a repository need not be allowed to make one.
            status = error.response.status_code
            if not (status == 409 or (status == 403 and self._api.repo_exists(self._name))):
                raise
        name = self._name if "/" in self._name else self._api.get_full_repo_name(self._name)
        return name, bool(self._api.repo_info(name).private)

    def push(self, export: Path, checkpoint: Checkpoint, revision: str | None, *, with_milestones: bool) -> str:
        """Upload an export, and the milestones as branches. It returns the model's URL."""
        remote = checkpoint.path.parent.parent if isinstance(checkpoint.path, RemotePath) else None
        run = RunFolder.copy_of(remote, with_history=True) if remote else checkpoint.run
        milestones = _milestones(checkpoint, remote) if with_milestones else {}
        provenances = {name: provenance_of(folder) for name, folder in milestones.items()}
        uploads: dict[str, Location] = {revision or _MAIN: export, **milestones}
        for folder in milestones.values():
            if isinstance(folder, Path):
                verify_export(folder)
        for branch, folder in uploads.items():
            with TemporaryDirectory(prefix=".push.", suffix=".tmp", dir=export.parent) as scratch:
                _gather(folder, files := Path(scratch))
                if isinstance(folder, RemotePath):
                    verify_export(files)
                provenance, is_adapter = _without_local_paths(files), (files / ADAPTER_CONFIG).exists()
                card = model_card(self._name, checkpoint, provenance, run, provenances, is_adapter=is_adapter)
                (files / "README.md").write_text(card, encoding="utf-8")
                self._publish(files, branch, f"Step {provenance['step']:,}, after {provenance['tokens']:,} tokens")
            log.info("Pushed step %d to the branch %s", provenance["step"], branch)
        return f"{self._api.endpoint}/{self._name}" + (f"/tree/{revision}" if revision else "")

    def _publish(self, folder: Path, branch: str, message: str) -> None:
        """Upload to a branch. A new one starts as a copy of another, so it is made last, from a staging branch."""
        if branch == _MAIN or self._ask(lambda: self._has_branch(branch)):
            self._upload(folder, branch, message)
            return
        self._ask(lambda: self._api.create_branch(self._name, branch=_STAGING, exist_ok=True))
        try:
            self._upload(folder, _STAGING, message)
            self._ask(lambda: self._api.create_branch(self._name, branch=branch, revision=_STAGING, exist_ok=True))
        finally:
            with suppress(Failure):  # The next push uses it again.
                self._ask(lambda: self._api.delete_branch(self._name, branch=_STAGING))

    def _has_branch(self, branch: str) -> bool:
        try:
            self._api.list_repo_files(self._name, revision=branch)
        except HfHubHTTPError as error:
            if error.response.status_code == 404:
                return False
            raise
        return True

    def _upload(self, folder: Path, branch: str, message: str) -> None:
        options = {"revision": branch, "commit_message": message, "delete_patterns": _REPLACED}
        self._ask(lambda: self._api.upload_folder(repo_id=self._name, folder_path=folder, **options))  # type: ignore[call-overload]

    def _ask(self, request: Callable[[], T]) -> T:
        try:
            return retry(request, f"push to {self._name}")
        except (LocalTokenNotFoundError, OfflineModeIsEnabled) as error:
            raise UserError(f"Cannot push to {self._name}: {error}") from None
        except HfHubHTTPError as error:
            status = error.response.status_code
            problem = f"Cannot push to {self._name}: {error.server_message or 'refused'} (status {status})."
            if status in (401, 403):
                problem += " Set HF_TOKEN to a token that may write there, or run `hf auth login`."
            raise UserError(problem) from None


def push_export(
    write: Callable[[Path], Path],
    out: Path | None,
    last: Checkpoint,
    repository: Repository,
    revision: str | None,
    *,
    is_run: bool,
) -> str:
    """Export and push. Without `out` the export is temporary, and lies beside the run since /tmp may be too small."""
    beside = last.run.path if isinstance(last.path, Path) else Path()
    with TemporaryDirectory(prefix=".export.", suffix=".tmp", dir=None if out else beside) as scratch:
        export = write(out or Path(scratch, "export"))
        return repository.push(export, last, revision, with_milestones=is_run and not revision)


def _milestones(checkpoint: Checkpoint, remote: RemotePath | None) -> dict[str, Location]:
    """The milestones up to the checkpoint, in order. Those of a disk that the run has lost are only in its mirror."""
    remote = remote or _own_mirror(checkpoint)
    mirrored = milestones_in(remote / "exports") if remote else []
    folders: list[Location] = [*mirrored, *milestones_in(checkpoint.run.exports)]
    steps = {folder: step for folder in folders if (step := provenance_of(folder).get("step")) is not None}
    return {folder.name: folder for folder in sorted(steps, key=steps.__getitem__) if steps[folder] <= checkpoint.step}


def _own_mirror(checkpoint: Checkpoint) -> RemotePath | None:
    config = checkpoint.config
    if not config.checkpoint.mirror:
        return None
    mirror = Mirror(config.changed(run={"dir": checkpoint.run.path}))
    try:
        retry(mirror.owner, f"reach {mirror.url}, which may have milestones that the disk lacks")
    except ForeignMirrorError as error:  # A copy of a run has the original's config.
        log.info("Only the disk's milestones are pushed. %s", error)
        return None
    return mirror.url


def _without_local_paths(folder: Path) -> Row:
    """Replace each config that names a path of this machine, and return the export's training.json."""

    def public(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: public(item, name) for name, item in value.items() if name.lstrip("_") != "name_or_path"}
        is_path = isinstance(value, str) and value[:1] == "/" and re.search("path|file|dir", key)
        return last_part(value) if is_path else value

    provenance = provenance_of(folder)
    checksums = dict(provenance.get("files", {}))
    for file in folder.glob("*config.json"):
        if (cleaned := public(settings := json.loads(file.read_bytes()))) != settings:
            write_text(file, json.dumps(cleaned, indent=2) + "\n")  # This replaces the link, and not its target.
            checksums.pop(file.name, None)
    if checksums != provenance.get("files", {}):
        (folder / PROVENANCE).unlink()
        write_provenance(folder, provenance, checksums)
    return provenance


def _gather(export: Location, folder: Path) -> None:
    """Link or download an export's files into a folder, where the card can join them while the export stays as is."""
    for entry in entries(export):
        if entry.name == "README.md":
            continue
        if isinstance(entry, RemotePath):
            entry.download(folder / entry.name)
        elif entry.is_dir():
            (folder / entry.name).mkdir()
            _gather(entry, folder / entry.name)
        else:
            (folder / entry.name).symlink_to(entry.absolute())
