"""Checkpoints' manifests of versions 1 and 2, rewritten as they are read. The files stay as they are."""

from typing import Any

Tree = dict[str, Any]


def migrate_manifest(tree: Tree) -> Tree:
    if tree["format_version"] < 3:
        tree = _to_version_3(tree)
    return tree


def _to_version_3(tree: Tree) -> Tree:
    identity = {part.replace(" ", "_"): facts for part, facts in tree["identity"].items()}
    plan = {"ranks": tree["world_size"], "zero_stage": tree["zero_stage"], "precision": tree["precision"]}
    return tree | {"identity": identity, "plan": plan | {"isolated": tree["state"]["isolated"]}}
