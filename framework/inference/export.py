"""A Hugging Face folder from any checkpoints of a run, after the fact."""

import logging
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from torch import nn
from transformers import AutoConfig

from framework.checkpoint.manifest import Checkpoint, checkpoints_in, name_of
from framework.engine.hardware import DTYPES
from framework.export.folder import ADAPTER_CONFIG, export
from framework.inference.load import BUILDING_KEYS, ModelSource, builder_of, tokenizer_of
from framework.migration.round_robin import refuse_if_scrambled
from framework.model.building.lora import beyond_an_adapter
from framework.model.structure import without_weights
from framework.run.compatibility import identity_changes
from framework.system.errors import RunError, UserError
from framework.system.remote import Location

log = logging.getLogger(__name__)


def choose_checkpoints(paths: Sequence[Location], newest: int | None) -> list[Checkpoint]:
    """The checkpoints at `paths`, or the `newest` of the one run there, oldest first."""
    if newest:
        found = checkpoints_in(paths[0] / "checkpoints")
        if len(paths) > 1 or not found:
            raise UserError("--average takes the newest checkpoints of one run: name its folder, and nothing else")
        if len(found) < newest:
            raise UserError(f"--average is {newest}, but {paths[0]} has only {len(found)} (see checkpoint.keep)")
        paths = found[-newest:]
    checkpoints = sorted(map(Checkpoint.find, paths), key=lambda checkpoint: checkpoint.step)
    last = checkpoints[-1]
    for checkpoint, part in product(checkpoints[:-1], ("tokenizer", "model")):
        if changes := identity_changes(checkpoint, part, getattr(last.manifest.identity, part)):
            raise UserError(f"Cannot average {checkpoint.path} and {last.path}: {changes[0]}")
    return checkpoints


def export_checkpoints(
    checkpoints: Sequence[Checkpoint],
    overrides: Sequence[str],
    destination: Path | None,
    *,
    precision: str | None,
    shard_bytes: int,
    merge: bool,
) -> Path:
    last = checkpoints[-1]
    source = ModelSource.find(str(last.path), overrides, BUILDING_KEYS)
    is_adapter = (Path(source.files) / ADAPTER_CONFIG).exists()
    if merge and not is_adapter:
        raise UserError("--merge folds an adapter into its base model, but this run has no model.lora")
    if is_adapter and not merge:
        described = AutoConfig.from_pretrained(source.files, trust_remote_code=source.config.model.trust_remote_code)
        if key := beyond_an_adapter(last.config, described):
            raise UserError(f"An adapter has no place for {key}. Add --merge.")
    if is_adapter and not merge and len(checkpoints) > 1:
        raise UserError(
            "The mean of adapters is no adapter of their rank. Add --merge, for the mean of the merged models."
        )
    for checkpoint in checkpoints:
        refuse_if_scrambled(checkpoint, source.config)
    words = [merge and "merged", len(checkpoints) > 1 and f"mean-of-{len(checkpoints)}", name_of(last.step), precision]
    exports = last.run.exports if isinstance(last.path, Path) else Path()
    destination = destination or exports / "-".join(word for word in words if isinstance(word, str))
    if destination.is_symlink() or (destination.exists() and (destination.is_file() or any(destination.iterdir()))):
        raise UserError(f"{destination} exists, and is left as it is. Remove it, or name another folder with --out.")
    precision = precision or last.config.checkpoint.export_precision or last.manifest.plan.precision
    meta_model = None if is_adapter else _meta_model(source)
    try:
        export(checkpoints, destination.resolve(), meta_model, DTYPES[precision], merge=merge, shard_bytes=shard_bytes)
    except OSError as error:
        raise RunError(f"Cannot export to {destination}: {error}") from None
    steps = ", ".join(str(checkpoint.step) for checkpoint in checkpoints)
    log.info("Exported %s %s in %s", "the mean of steps" if len(checkpoints) > 1 else "step", steps, precision)
    return destination


def _meta_model(source: ModelSource) -> nn.Module | None:
    if not source.config.model.factory and not (Path(source.files) / "config.json").exists():
        log.info("The run's module was passed in Python, so the export is its state dict, without a config")
        return None
    tokenizer = tokenizer_of(source, required=False) if source.config.model.factory else None
    with without_weights():
        return builder_of(source, tokenizer).meta_model
