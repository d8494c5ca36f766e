"""Sorting parameters into the optimizer's groups by the roles that `model.structure.parameter_roles` gives them."""

from typing import Any, Literal

from torch import nn

from framework.config.schema import OptimizerConfig

Role = Literal["matrix", "conv", "embedding", "head", "no_decay"]


def parameter_groups(roles: dict[nn.Parameter, Role], config: OptimizerConfig) -> list[dict[str, Any]]:
    """Each group's learning rate is the schedule's, times its `lr_ratio`."""
    decaying = {"matrix", "conv", "head"} | ({"embedding"} if config.decay_embeddings else set())
    members: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    for parameter, role in roles.items():
        members.setdefault((role in decaying, role == "matrix" and config.name == "muon"), []).append(parameter)
    return [
        {
            "params": parameters,
            "weight_decay": config.weight_decay if decays else 0.0,
            "orthogonalize": orthogonalize,
            "lr_ratio": config.muon_lr_ratio if orthogonalize else 1.0,
        }
        for (decays, orthogonalize), parameters in members.items()
    ]
