"""Sorting parameters into the optimizer's groups by their roles in the model and by `optimizer.groups`."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal

from torch import nn

from framework.config.optimizer import OptimizerConfig, ParameterGroup
from framework.system.errors import UserError

Role = Literal["matrix", "conv", "embedding", "head", "no_decay"]
Names = Mapping[nn.Parameter, Sequence[str]]
_RATIO_KEYS: dict[Role, str] = {"embedding": "embedding_lr_ratio", "head": "head_lr_ratio", "no_decay": "norm_lr_ratio"}


def parameter_groups(
    roles: dict[nn.Parameter, Role],
    names: Names,
    config: OptimizerConfig,
    width_ratio: Callable[[nn.Parameter, bool], float] = lambda parameter, orthogonalized: 1.0,
) -> list[dict[str, Any]]:
    """Each group's learning rate is the schedule's, times its `lr_ratio`.

    `width_ratio` is the factor that `model.base_width` puts on a learning rate. The weight decay is divided by it, so
    that a step shrinks a weight by the same share at every width.
    """
    decaying = {"matrix", "conv", "head"} | ({"embedding"} if config.decay_embeddings else set())
    rules, ratios = _rules({parameter: names[parameter] for parameter in roles}, config), _role_ratios(roles, config)
    members: dict[object, dict[str, Any]] = {}
    for parameter, role in roles.items():
        rule, orthogonalize = rules.get(parameter), role == "matrix" and config.name == "muon"
        decay = config.weight_decay if role in decaying else 0.0
        ratio = config.muon_lr_ratio if orthogonalize else ratios.get(role, 1.0)
        if rule:
            decay, ratio = decay if rule.weight_decay is None else rule.weight_decay, ratio * rule.lr_ratio
        by_width = round(width_ratio(parameter, orthogonalize), 12)  # The last bit must not split a group.
        settings = {"weight_decay": decay / by_width, "orthogonalize": orthogonalize, "lr_ratio": ratio * by_width}
        group = members.setdefault((role in decaying, *settings.values()), {"params": [], **settings})
        group["params"].append(parameter)
    return list(members.values())


def _role_ratios(roles: dict[nn.Parameter, Role], config: OptimizerConfig) -> dict[Role, float]:
    ratios = {role: getattr(config, key) for role, key in _RATIO_KEYS.items()}
    for role, key in _RATIO_KEYS.items():
        if ratios[role] != 1 and role not in roles.values():
            tied = " A tied head counts as an embedding." if role == "head" else ""
            raise UserError(f"optimizer.{key} has no effect, since no such weight trains.{tied} Set it to 1.")
    return ratios


def _rules(trained: Names, config: OptimizerConfig) -> dict[nn.Parameter, ParameterGroup]:
    rules: dict[nn.Parameter, ParameterGroup] = {}
    for index, group in enumerate(config.groups):
        key = f"optimizer.groups.{index}"
        if not (own := [each for each in matching(group.match, trained, key, "that trains") if each not in rules]):
            raise UserError(f"{key} has no effect, since the groups above it take all that it matches. Move it up.")
        rules |= dict.fromkeys(own, group)
    return rules


def matching(glob: str, names: Names, key: str, kind: str = "of the model") -> list[nn.Parameter]:
    """The parameters that the glob under `key` matches by any of their names. There must be one."""
    if found := [each for each, aliases in names.items() if any(fnmatchcase(name, glob) for name in aliases)]:
        return found
    known = [name for aliases in names.values() for name in aliases]
    nearest = difflib.get_close_matches(glob.strip("*"), known, 3, cutoff=0)
    raise UserError(
        f"{key}: '{glob}' matches no parameter {kind}. It must match a whole name, such as {', '.join(nearest)}."
    )
