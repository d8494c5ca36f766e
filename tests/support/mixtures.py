"""Every mixture of experts beside a plain loop that balances it by the papers' formulas.

`python tests/support/mixtures.py` goes through all of them, and prints the table in docs/families.md.
"""

import inspect
import logging
import re
import sys
import tempfile
from pathlib import Path

import environment  # noqa: F401
import families
import torch
import torch.nn.functional as F
from runs import assert_close, train, weights
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from framework import UserError, load_config
from framework.model.building.builder import ModelBuilder
from framework.model.loss.balancing import Balancing

EXPERTS, WEIGHT, RATE = 4, 0.1, 0.02
IDS = torch.randint(10, 80, (4, 13), generator=torch.Generator().manual_seed(0))
LENGTHS, PROMPTS = (13, 6, 13, 9), (1, 1, 5, 3)
ITEMS = [
    {"input_ids": ids[:length], "labels": ids[:length].masked_fill(torch.arange(length) < prompt, -100)}
    for ids, length, prompt in zip(IDS, LENGTHS, PROMPTS, strict=True)
]
# The settings that give a tiny model experts, where the family's default has none.
WITH_EXPERTS = {
    "gemma4_text": {"enable_moe_block": True, "moe_intermediate_size": 8, "top_k_experts": 2, "global_head_dim": 8},
    "doge": {"is_moe": True},
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"]},
    "hunyuan_v1_moe": {"moe_topk": 2},
}


def keys_of(name, **more):
    return families.small(CONFIG_MAPPING[name]) | WITH_EXPERTS.get(name, {}) | more


def routers_in(model):
    is_router = re.compile(r"Router$|TopKGating$|MoEV1Gate$").search
    return {name: module for name, module in model.named_modules() if is_router(type(module).__name__)}


def bias_of(model, router):
    tensors, mixture = model.state_dict(keep_vars=True), router.rpartition(".")[0]
    names = re.compile(rf"{mixture}\..*(e_score_correction_bias|expert_bias|balancing_biases)")
    return next((each for name, each in tensors.items() if names.fullmatch(name)), None)


def routing(router, output):
    """Each token's probabilities, and its experts."""
    kind, source = type(router).__name__, inspect.getsource(type(router).forward)
    logits = output if kind == "DbrxRouter" else output[{"Llama4Router": 1, "JetMoeTopKGating": 4}.get(kind, 0)]
    logits = logits[:, :EXPERTS]
    is_sigmoid = "sigmoid" in source or "sigmoid" in repr(getattr(router, "score_fn", "")).lower()
    if getattr(router, "expert_selection_fn", None) == "softmax":
        is_sigmoid = False
    scores = logits if kind.startswith("Gemma4") else logits.sigmoid() if is_sigmoid else logits.exp()
    gives_choices = kind not in ("DbrxRouter", "Llama4Router", "JetMoeTopKGating")
    return scores / scores.sum(1, keepdim=True), output[2] if gives_choices else logits.topk(2).indices


def plain_loop(model, steps):
    """Each row goes through the model alone, so there is no padding. It returns the rows of metrics."""
    routers, seen, rows = routers_in(model), {}, []
    for name, router in routers.items():
        router.register_forward_hook(lambda router, _, output, name=name: seen[name].append(routing(router, output)))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 3e-3, (0.9, 0.95), eps=1e-6, weight_decay=0)
    shares = {name: torch.full((EXPERTS,), 1 / EXPERTS) for name in routers}
    for step in range(1, steps + 1):
        seen.update({name: [] for name in routers})
        logits = torch.cat([model(input_ids=item["input_ids"][None, :-1], use_cache=False).logits[0] for item in ITEMS])
        loss, router_loss, loads = F.cross_entropy(logits, torch.cat([item["labels"][1:] for item in ITEMS])), 0, {}
        for name in routers:
            probabilities, choices = map(torch.cat, zip(*seen[name], strict=True))
            router_loss += EXPERTS * (shares[name] * probabilities.sum(0) / len(logits)).sum()
            loads[name] = choices.flatten().bincount(minlength=EXPERTS)[:EXPERTS].float()
        (total := loss + WEIGHT * router_loss).backward()
        row = {"step": step, "train/loss": total.item(), "train/router_loss": router_loss.item()}
        row["train/grad_norm"] = torch.nn.utils.clip_grad_norm_(trained, 1.0).item()
        rows.append(row | {"train/expert_imbalance": max((each.max() / each.mean()).item() for each in loads.values())})
        optimizer.step()
        optimizer.zero_grad()
        for name, load in loads.items():
            shares[name] = load / load.sum()
            if (bias := bias_of(model, name)) is not None:
                bias.data.view(-1)[:EXPERTS] += RATE * (load.mean() - load).sign()
    return rows


def reference(name, folder):
    """Save a tiny model, and return it after the plain loop, with that loop's rows."""
    # Gemma's many norms blow rounding up, until its plain loop is 1e-4 from the same loop in fp64.
    config = CONFIG_MAPPING[name](**keys_of(name, **{"rms_norm_eps": 0.01} if name == "gemma4_text" else {}))
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(config).num_parameters() < 30e6, "it is not small"
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():  # Some fresh routers have nothing but ties.
        for parameter in (each for router in routers_in(model).values() for each in router.parameters()):
            parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder / "base")
    return model, plain_loop(model.train(), 3) if routers_in(model) else None


def compare(model, expected, folder, *overrides, ranks=1):
    has_bias = any(bias_of(model, name) is not None for name in routers_in(model))
    settings = {
        "run": {"dir": folder / "run"},
        "model": {"pretrained": folder / "base", "compile": False},
        "train": {"duration": len(expected), "global_batch_size": 4, "router_loss_weight": WEIGHT},
        "optimizer": {"lr": 3e-3, "eps": 1e-6, "weight_decay": 0},
        "schedule": {"name": "constant", "warmup": 0},
        "log": {"every": 1},
    }
    config = load_config(settings, [f"train.router_bias_rate={RATE * has_bias}", *overrides])
    assert_close(train(config, ranks, train_data=ITEMS, tokenizer=families.tokenizer()), expected)
    saved, exported = weights(config), AutoModelForCausalLM.from_pretrained(folder / "run/final")
    torch.testing.assert_close(saved, {name: model.state_dict()[name] for name in saved}, atol=2e-4, rtol=0)
    for name in routers_in(model) if has_bias else ():
        torch.testing.assert_close(bias_of(exported, name), bias_of(model, name))


def default_of(name):
    """How fresh weights are balanced, in the words of the manual's table."""
    config = load_config({"model": {"config": {"model_type": name, **keys_of(name)}}})
    try:
        chosen = Balancing.choose(ModelBuilder(config, None).meta_model, config)
    except UserError as error:
        assert "cannot be balanced" in str(error), error
        return "Refused"
    ways = [f"loss of weight {chosen.loss_weight:g}"] * bool(chosen.loss_weight) + ["bias"] * bool(chosen.bias_rate)
    return ", and ".join(ways).capitalize() or "WRONG"


def is_mixture(name):
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(CONFIG_MAPPING[name](**keys_of(name)))
    except Exception:  # noqa: BLE001 - The sweep over families lists it as untested.
        return False
    return any(re.search(r"experts\.|router_gate", key) for key in model.state_dict())


def verdict(name, folder):
    try:
        model, expected = reference(name, folder)
    except Exception as error:  # noqa: BLE001 - The cause is reported.
        return "Not tested", repr(error)
    try:
        if (default := default_of(name)) != "Refused":
            compare(model, expected, folder)
    except Exception as error:  # noqa: BLE001 - The cause is reported.
        return "WRONG", repr(error)
    return default, ""


def main(names):
    logging.disable(logging.CRITICAL)
    table = {}
    for name in filter(is_mixture, names):
        with tempfile.TemporaryDirectory() as folder:
            result, cause = verdict(name, Path(folder))
        print(f"\n{name}: {result}", " ".join(cause.split())[:300], file=sys.stderr, flush=True)
        table.setdefault(result, []).append(f"`{name}`")
    for result, members in sorted(table.items()):
        print(f"| {result} ({len(members)}) | {', '.join(members)} |")
    return "WRONG" in table


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)))
