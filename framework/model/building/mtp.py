"""Whether a run trains layers for multi-token prediction, and where their first weights come from."""

import logging
from collections.abc import Collection
from typing import Any

import torch

from framework.config import Config
from framework.model import mtp
from framework.model.building.architecture import stated_value
from framework.model.building.placement import drawn
from framework.model.building.pretrained import SourceTensors, stored_keys
from framework.model.structure import fill, parts_of, settings_named
from framework.system.errors import UserError, first_line

log = logging.getLogger(__name__)


def add_if_trained(meta_model: Any, config: Config, saved: Collection[str] | None, *, is_given: bool) -> None:
    """Add the layers if the run trains them. One that has a checkpoint, with the `saved` tensors, goes on as it began.

    `auto` adds nothing to a model that the user has built, or for the mere default of a config class. Nor does it draw
    layers for weights that lack them.
    """
    weight, settings = config.train.mtp_weight, config.model
    if saved is not None:
        if weight != "auto" and bool(weight) != mtp.is_among(saved):
            raise UserError(
                f"train.mtp_weight is {weight:g}, but the checkpoint has {'no ' * bool(weight)}layers for multi-token "
                "prediction. Set it to auto, or begin a new run with an export in model.pretrained."
            )
        if mtp.is_among(saved):
            mtp.add_mtp(meta_model)
        return
    stated = next((key for key in mtp.DEPTH_KEYS if stated_value(settings, key)), None)
    is_unasked = is_given or settings.lora or (isinstance(settings.config, dict) and not stated)
    if weight == 0 or (weight == "auto" and is_unasked):
        return
    if not (reason := "model.lora trains only adapters" if settings.lora else _try_adding(meta_model)):
        if weight != "auto" or not settings.pretrained or _has_stored_layers(meta_model, settings.pretrained):
            return
        del meta_model.mtp
        reason = "model.pretrained has no such layers for this model. To train fresh ones, set train.mtp_weight"
    elif weight != "auto":
        raise UserError(f"train.mtp_weight is {weight:g}, but {reason}. Set it to auto.")
    elif stated:
        raise UserError(f"model: {stated} has no effect, since {reason}. Set it to 0.")
    if settings_named(meta_model, mtp.DEPTH_KEYS):
        log.info("Multi-token prediction is not trained, since %s.", reason)


def _try_adding(model: Any) -> str | None:
    """Why the model cannot have the layers, if it cannot."""
    if not settings_named(model, mtp.DEPTH_KEYS):
        return "the model's config has no layers for multi-token prediction"
    try:
        mtp.add_mtp(model)
    except (ValueError, AttributeError, TypeError) as error:
        return f"transformers builds no such layers for {type(model).__name__} ({first_line(error)})"
    return None


def _has_stored_layers(model: Any, name: str) -> bool:
    return "mtp.layers.0.enorm.weight" in mtp.StoredMtp(model).among(stored_keys(name)).values()


def give_weights(
    model: Any, source: SourceTensors | None, unread: Collection[str], dtype: torch.dtype, seed: int
) -> None:
    """Fill the layers of a model whose other weights are there: from its files if they have any, or else afresh."""
    stored = mtp.StoredMtp(model)
    keys = stored.among(source.carried) if source else {}
    if source and keys:
        stored.load([key for key, name in keys.items() if name not in unread], source.read, dtype)
    draw = drawn(model, seed)
    for part, names in parts_of(model).items():
        own = (name for name in names if name.startswith(mtp.PREFIX) and name not in unread)
        if not (lacking := [name for name in own if model.get_parameter(name).is_meta]):
            continue
        if keys:
            raise UserError(f"model.pretrained lacks {lacking[0]}. Complete its files, or set train.mtp_weight=0.")
        for name, values in zip(lacking, draw(part, lacking), strict=True):
            fill(model.get_parameter(name), values)
