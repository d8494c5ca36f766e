"""Comparing a config with what another trainer's checkpoint tells of its run."""

import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoConfig, PreTrainedModel

from framework.config import Config
from framework.config.changes import differences
from framework.importing.foreign import ForeignCheckpoint, number
from framework.model.building.architecture import has_tokenizer, stated_value
from framework.model.building.builder import INCIDENTAL_KEYS
from framework.model.building.overrides import ROPE_KEYS
from framework.model.building.pretrained import moved_tokens
from framework.model.tokenizer import open_tokenizer
from framework.system.errors import UserError, first_line
from framework.system.files import exists
from framework.system.logs import counted
from framework.training.planner import Planner

log = logging.getLogger(__name__)

_LR_TOLERANCE = 0.01
_NOT_COMPARED = {*INCIDENTAL_KEYS, "bos_token_id", "eos_token_id", "pad_token_id"}


class Difference(NamedTuple):
    text: str
    keys: tuple[str, ...]
    """A config that states all of these has asked for it."""


def accept(config: Config, differences: Sequence[Difference]) -> None:
    """A default never changes the old run. What the config states does."""
    if unasked := [each for each in differences if not all(_is_stated(config, key) for key in each.keys)]:
        keys = dict.fromkeys(key for each in unasked for key in each.keys if not _is_stated(config, key))
        raise UserError(
            "\n  ".join(
                ["The config differs from the old run in what it does not state:", *(each.text for each in unasked)]
            )
            + f"\nState the old values, or the new ones that you want, in: {', '.join(keys)}"
        )
    for each in differences:
        log.warning("As the config asks, this differs from the old run: %s", each.text)


def _is_stated(config: Config, key: str) -> bool:
    section, _, name = key.partition(".")
    if section != "model":
        return name in getattr(config, section).model_fields_set
    name = name.removeprefix("overrides.")
    return any(stated_value(config.model, each) is not None for each in (ROPE_KEYS if name in ROPE_KEYS else [name]))


def check_tokenizer(folder: Path, planner: Planner) -> None:
    if planner.tokenizer is None or not has_tokenizer(folder):
        if planner.config.tokenizer.train and not planner.config.tokenizer.replace:
            raise UserError(
                "tokenizer.train makes new ids. Name the checkpoint's own tokenizer in tokenizer.pretrained."
            )
        return
    theirs = open_tokenizer(str(folder), "CHECKPOINT_DIR", planner.config.model.trust_remote_code)
    if changed := moved_tokens(theirs, planner.tokenizer):
        raise UserError(
            f"The config's tokenizer gives other ids to {changed:,} of the checkpoint's {len(theirs):,} tokens. "
            f"Set tokenizer.pretrained={folder}"
        )


def model_differences(folder: Path, planner: Planner) -> Iterator[Difference]:
    """Settings such as RoPE's change what the weights compute, and no shape shows that."""
    model = planner.builder.meta_model
    if not (isinstance(model, PreTrainedModel) and exists(folder / "config.json")):
        return
    try:
        theirs = AutoConfig.from_pretrained(folder, trust_remote_code=planner.config.model.trust_remote_code).to_dict()
    except (OSError, ValueError) as error:
        log.warning("%s is not compared with the config's model: %s", folder / "config.json", first_line(error))
        return
    ours = model.config.to_dict()
    shared = sorted((theirs.keys() & ours.keys()) - _NOT_COMPARED)
    for key, text in differences({key: theirs[key] for key in shared}, {key: ours[key] for key in shared}):
        name = key.removeprefix("text_config.").partition(".")[0]
        stated = (
            alias
            for alias, own in model.config.attribute_map.items()
            if own == name and stated_value(planner.config.model, alias)
        )
        yield Difference(f"the model's {text}", (f"model.overrides.{next(stated, name)}",))


def optimizer_differences(
    foreign: ForeignCheckpoint, planner: Planner, total_steps: int | None
) -> Iterator[Difference]:
    config = planner.config
    ours: dict[str, Any] = {
        "optimizer.betas": list(config.optimizer.betas),
        "optimizer.eps": config.optimizer.eps,
        "optimizer.max_grad_norm": config.optimizer.max_grad_norm or 0,
        "train.global_batch_size": config.train.global_batch_size,
        "train.duration": total_steps,
    }
    stated: list[tuple[str, Any]] = [*foreign.settings.items()]
    for _, group in foreign.groups:
        stated += [("optimizer.betas", [number(beta) for beta in group["betas"]]), ("optimizer.eps", group["eps"])]
    yield from dict.fromkeys(
        Difference(f"{key} was {was}, and is {ours[key]}", (key,))
        for key, was in stated
        if ours[key] not in (was, None)
    )
    decay = ("optimizer.weight_decay",)
    for (was, now), names in _pairs(foreign, planner, "weight_decay", "weight_decay").items():
        if not math.isclose(was, now):
            yield Difference(f"the weight decay of {_some(names)} was {was:g}, and is {now:g}", decay)
    if any(group.get("weight_decay") and group.get("decoupled_weight_decay") is False for _, group in foreign.groups):
        yield Difference("the weight decay was added to the gradient, as in Adam, and is decoupled, as in AdamW", decay)


def rate_differences(foreign: ForeignCheckpoint, planner: Planner, before: float, lr: float) -> Iterator[Difference]:
    """Ours are `before` at the saved step and `lr` at the next, for which their scheduler has set theirs already."""
    pairs = _pairs(foreign, planner, "lr", "lr_ratio")
    for (was, ratio), names in pairs.items():
        whose = f" of {_some(names)}" if len(pairs) > 1 else ""
        rates = (
            f"The learning rate{whose} at step {foreign.step + 1:,} would have been {was:.3e}, and is {lr * ratio:.3e}"
        )
        if math.isclose(was, lr * ratio, rel_tol=_LR_TOLERANCE):
            log.info("%s", rates)
        elif math.isclose(was, before * ratio, rel_tol=_LR_TOLERANCE):
            log.info("%s. That is the same curve: transformers counts its steps from 0, and so is one behind.", rates)
        else:
            advice = "To stay on the old curve, adjust optimizer.lr, schedule and train.duration"
            yield Difference(f"{rates}. {advice}", ("optimizer.lr", "schedule.name"))


def _pairs(
    foreign: ForeignCheckpoint, planner: Planner, theirs: str, ours: str
) -> dict[tuple[float, float], list[str]]:
    """The parameters that have each pair of values, one in their group and one in ours."""
    model = planner.builder.meta_model
    own = {parameter: group[ours] for group in planner.builder.parameter_groups(model) for parameter in group["params"]}
    parameters, pairs = dict(model.named_parameters(remove_duplicate=False)), dict[tuple[float, float], list[str]]()
    for names, group in foreign.groups:
        for name in names:
            if parameters.get(name) in own:
                pairs.setdefault((number(group.get(theirs, 0)), own[parameters[name]]), []).append(name)
    return pairs


def _some(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{counted(len(names), 'weight')}, such as {names[0]},"
