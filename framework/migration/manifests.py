"""Manifests of checkpoint versions 1 and 2, rewritten as they are read. The files stay as they are.

An old run goes on with today's behaviour. Where that would give it another model or other tokens, the new manifest
says what the run really trained with, so that a resume is refused with the override that continues it.
"""

import json
import math
import re
from contextlib import suppress
from typing import Any

from framework.system.files import read_bytes
from framework.system.redaction import is_secret, is_secret_name

Tree = dict[str, Any]


def migrate_manifest(tree: Tree, path: Any) -> Tree:
    """`path` is the checkpoint's folder."""
    if tree["format_version"] >= 3:
        return tree
    tree = tree | {"identity": {part.replace(" ", "_"): facts for part, facts in tree["identity"].items()}}
    tree["files"] = [{"name": each} if isinstance(each, str) else each for each in tree["files"]]
    tree["plan"] = _plan_of(tree, path)
    if tree["state"].get("rules", 1) == 1:
        _mark_corrections_to_release_1(tree)
    _name_adapted_layers(tree)
    return tree


def _plan_of(tree: Tree, path: Any) -> Tree:
    """Version 3 has a plan, whose parts were spread over the manifest and its state."""
    state, config = tree["state"], tree["config"]
    plan = {"ranks": tree["world_size"], "zero_stage": tree["zero_stage"], "precision": tree["precision"]}
    plan |= {
        key: state[key] for key in ("isolated", "compiled", "total_steps", "inherited_starts", "rates") if key in state
    }
    shape = {"global_batch_size": config["train"]["global_batch_size"], "seq_len": config["data"]["seq_len"]}
    plan["stages"] = [shape | {"micro_batch": state["micro_batch"]}]
    for index, stage in enumerate(config["train"].get("stages", ()), 1):
        shape = {key: stage.get(key) or size for key, size in shape.items()}
        key = f"{index}: {shape['global_batch_size']} x {shape['seq_len']}"
        plan["stages"].append(shape | {"micro_batch": state.get("stage_micro_batches", {}).get(key)})
    if "stage_starts" in state:
        return plan | {"starts": state["stage_starts"]}
    # Release 1 recorded no starts. Those in % follow from the run's length.
    total = config["train"]["duration"] if isinstance(config["train"]["duration"], int) else _total_steps(path)
    starts = [start for stage in config["data"]["stages"] if total and str(start := stage["start"]).endswith("%")]
    steps = {f"data {start}": math.ceil(round(float(start[:-1]) * (total or 0) / 100, 9)) for start in starts}
    return plan | {"total_steps": total, "starts": steps}


def _total_steps(path: Any) -> int | None:
    with suppress(FileNotFoundError, ValueError):
        return json.loads(read_bytes(path.parent.parent / "status.json")).get("total_steps")
    return None


def _mark_corrections_to_release_1(tree: Tree) -> None:
    identity, model = tree["identity"], tree["identity"]["model"]
    # It stored credentials with the model's config. Weights that text does not reach trained then, and are frozen now.
    dropped = {"parameter shapes", *(key for key in model if is_secret_name(key) and is_secret(key, model[key]))}
    identity["model"] = {key: value for key, value in model.items() if key not in dropped}
    # It lost the earlier answers and the tools of chats, and let a URL's query hide its suffix.
    sources = enumerate(tree["config"]["data"]["sources"])
    identity["outdated"] = [
        each["name"] or f"source{at}" for at, each in sources if each["messages"] or "?" in each["path"]
    ]
    tree["may_be_scrambled"] = tree["format_version"] == 1 and tree["zero_stage"] in (1, 2) and tree["world_size"] > 1


def _name_adapted_layers(tree: Tree) -> None:
    """LoRA's targets reach a mixture's experts now. A run that left them out gets a pattern for what it adapted."""
    model, names = (
        tree["identity"]["model"],
        [key.removeprefix("weight/") for key in tree["tensors"] if key.startswith("weight/")],
    )
    has_experts = any(
        "experts" in key and isinstance(value, int) and value > 1
        for key, value in (model.get("text_config") or model).items()
    )
    if not (model.get("lora") and has_experts) or any(
        re.search(r"\.experts\.(base_layer|lora_)", name) for name in names
    ):
        return
    targets = model["lora"]["targets"]
    if targets == "all-linear" or re.search(r"gate|up_proj|down_proj|w[123]", str(targets)):
        layers = {re.sub(r"\.\d+\.", ".[0-9]+.", name.partition(".lora_A")[0]) for name in names if ".lora_A" in name}
        model["lora"]["targets"] = tree["config"]["model"]["lora"]["targets"] = "|".join(sorted(layers))
