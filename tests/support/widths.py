"""Whether `model.base_width` makes a family's steps move its logits alike at two widths.

`python tests/support/widths.py` goes through all families, and prints the lists in docs/families.md.
"""

import logging
import resource
import sys

import environment  # noqa: F401
import families
import torch
import torch.nn.functional as F
from optimizers import standalone_muon
from ranks import Ranks
from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from framework import UserError, load_config
from framework.model.building.builder import ModelBuilder
from framework.model.building.placement import Placement

IDS = torch.randint(10, 64, (4, 17), generator=torch.Generator().manual_seed(0))
NARROW, WIDE = 128, 512
ALIKE = (0.5, 1.6)
"""The bounds on the wide model's movement, as a multiple of the narrow one's."""
_SIZES = {"gemma3n_text": {"intermediate_size": 48}, "kimi_linear": {"linear_num_heads": 2, "linear_head_dim": 16}}


def descend(model, optimizer, steps=3, logit_multiplier=1):
    """The logits before each step, and after the last."""
    found = []
    for _ in range(steps + 1):
        logits = logit_multiplier * model(input_ids=IDS[:, :-1], use_cache=False).logits
        found.append(logits.detach())
        if len(found) <= steps:
            optimizer.zero_grad()
            F.cross_entropy(logits.flatten(0, 1), IDS[:, 1:].flatten()).backward()
            optimizer.step()
    return found


def logits_of(config):
    builder, settings = ModelBuilder(config, None), config.optimizer
    model = builder.build(Placement()).eval()
    groups = [group | {"lr": settings.lr * group["lr_ratio"]} for group in builder.parameter_groups(model)]
    return descend(model, standalone_muon(groups, settings))


def movement(config):
    first, *_, last = logits_of(config)
    return float((last - first).square().mean().sqrt())


def verdict(name):
    logging.disable(logging.CRITICAL)
    resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))

    def moved(width=None, base=None):
        sizes = families.small(CONFIG_MAPPING[name]) | _SIZES.get(name, {})
        model = {"config": {"model_type": name, **sizes}, "width": width}
        return movement(load_config({"model": model | {"base_width": base}, "optimizer": {"lr": 1e-4}}))

    try:
        moved()
    except Exception as error:  # noqa: BLE001 - The cause is reported.
        return "untested", repr(error)[:100]
    try:
        narrow = moved(NARROW, NARROW)
        ratio = moved(WIDE, NARROW) / narrow
    except UserError as error:
        return "refused", str(error)
    return "alike" if ALIKE[0] < ratio < ALIKE[1] else "unlike", f"{ratio:.2f}"


def main(names):
    verdicts = {}
    for name in names:
        with Ranks(1, lambda name=name: __import__("widths").verdict(name)) as ranks:
            outcome = ranks.outcome(0, 300)
        verdicts[name], cause = ("WRONG", repr(outcome)[:300]) if isinstance(outcome, BaseException) else outcome
        print(name, verdicts[name], cause, file=sys.stderr, flush=True)
    for kind in ("alike", "unlike", "refused", "untested", "WRONG"):
        found = [name for name in names if verdicts[name] == kind]
        print(f"{kind} ({len(found)}): {', '.join(found)}\n")
    return "WRONG" in verdicts.values()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)))
