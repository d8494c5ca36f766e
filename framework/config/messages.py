"""Turn pydantic's validation errors into messages that name the config key and the likely fix."""

import json
import re
import unicodedata
from typing import Any

from pydantic_core import ErrorDetails

from framework.config.schema import Config
from framework.config.values import UnknownKeyError
from framework.system.errors import suggest
from framework.system.redaction import without_secrets

_MAX_LINES, _MAX_CHARACTERS = 20, 500

_ODD = "([\u00a0\u2000-\u200f\u202f\u205f\u2060\u3000\ufeff\uff1a])"
_LOOKALIKE = re.compile(rf'(?ma)(?:^|[{{,])[ -]*(?:"?[\w.]+"? *: *)?{_ODD}|(?:^|[{{,]) *"?[\w.]+"? *{_ODD}')

# Other trainers' names for our keys. For these, suggesting the closest spelling would point at the wrong key.
_OTHER_NAMES = {
    "train.duration": ("max_steps", "steps", "num_steps", "max_iters", "epochs", "num_epochs", "num_train_epochs"),
    "train.global_batch_size": ("batch_size", "train_batch_size"),
    "train.micro_batch_size": ("per_device_train_batch_size", "gradient_accumulation_steps"),
    "optimizer.lr": ("learning_rate",),
    "schedule.warmup": ("warmup_steps", "warmup_ratio", "warmup_iters"),
    "schedule.name": ("lr_scheduler_type",),
    "schedule.min_lr_ratio": ("min_lr",),
    "optimizer.betas": ("adam_beta1", "adam_beta2", "beta1", "beta2"),
    "optimizer.max_grad_norm": ("grad_clip",),
    "checkpoint.keep": ("save_total_limit",),
    "data.seq_len": ("block_size", "max_length", "max_seq_len", "context_length"),
    "run.dir": ("output_dir", "out_dir"),
    "checkpoint.every": ("save_steps",),
    "eval.every": ("eval_steps", "eval_interval"),
    "log.every": ("logging_steps", "log_interval"),
}
# The correct form of mappings and lists for which people often write a single value.
_FORMS = {
    r"model|tokenizer": "{pretrained: NAME}",
    r"data\.(validation\.)?sources\.\d+": "{path: FILE}",
    r"data\.(validation\.)?sources": "[{path: FILE}]",
    r"data\.validation": "{fraction: 0.05}",
    r"model\.lora|tokenizer\.train|data\.fim|stability\.rollback|log\.wandb": "{} for its defaults",
    r"callbacks(\.\d+)?": "[{factory: FILE.py:NAME}]",
    r"optimizer\.groups(\.\d+)?": "[{match: GLOB, lr_ratio: 2}]",
    r"train\.stages(\.\d+)?": "[{start: 100, global_batch_size: 512}]",
    r"train\.skip_steps.*": "[[FIRST, LAST]]",
}


def lookalike_in(text: str) -> str:
    """A sentence on the first character that only looks like YAML's spaces or its colon, as copied pages have them."""
    if not (found := _LOOKALIKE.search(text)):
        return ""
    character, line = found[found.lastindex or 0], text.count("\n", 0, found.end()) + 1
    place = f"Line {line} has" if "\n" in text else "It has"
    plain = "colon" if character == "\N{FULLWIDTH COLON}" else "space, or remove it"
    return (
        f" {place} a {unicodedata.name(character).lower()} (U+{ord(character):04X}). Replace it with a plain {plain}."
    )


def format_errors(errors: list[ErrorDetails], tree: Any) -> str:
    """One line per invalid key. A union yields one error for each of its members, so those are joined."""
    problems: dict[str, list[str]] = {}
    for error in errors[: 10 * _MAX_LINES]:
        parts, node = [], tree
        for part in error["loc"]:
            if (isinstance(node, dict) and part in node) or (isinstance(node, list) and part in range(len(node))):
                parts.append(str(part))
                node = node[part]  # type: ignore[index]
        key = ".".join(parts) or "config"
        problems.setdefault(key, []).append(_problem(error, key, node))
    lines = [
        f"{key}: " + re.sub(r"; got .*?, but input should be", ", or", "; ".join(dict.fromkeys(found)))
        for key, found in problems.items()
    ]
    more = ["There are more errors."] if len(lines) > _MAX_LINES else []
    return "\n".join([_shortened(line, _MAX_CHARACTERS) for line in lines[:_MAX_LINES]] + more)


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}..."


def _problem(error: ErrorDetails, key: str, value: Any) -> str:
    if error["type"] == "value_error":
        cause = error["ctx"]["error"]
        return _unknown(key, *cause.args) if isinstance(cause, UnknownKeyError) else str(cause)
    if error["type"] == "missing":
        return f"'{error['loc'][-1]}' is missing" if isinstance(value, dict) else "has too few items"
    if error["type"] == "less_than_equal" and (limit := error["ctx"]["le"]) > 1:  # A bound of 1 is a fraction's.
        return f"it is past the limit of {limit:,}"
    expected = re.sub(r"dictionary( or instance of \w+)?", "mapping", error["msg"])
    expected = expected.replace("valid tuple", "list in [brackets]").replace("tuple", "list")
    shown = _shortened(json.dumps(without_secrets(value), default=str), 100)
    problem = f"got {shown}, but {expected[0].lower()}{expected[1:]}"
    if error["type"] in ("model_type", "tuple_type"):
        problem += next((f". Write {form}" for pattern, form in _FORMS.items() if re.fullmatch(pattern, key)), "")
    return problem + (f".{found}" if isinstance(value, str) and (found := lookalike_in(value)) else "")


def _unknown(section: str, name: str, known: list[str]) -> str:
    if found := lookalike_in(name):
        return f"unknown key '{name}'.{found}"
    meant = []
    if "." not in section:
        meant = [key for key, others in _OTHER_NAMES.items() if name in others]
        meant += [f"{other}.{name}" for other, values in Config() if name in getattr(type(values), "model_fields", ())]
    return f"unknown key '{name}'. " + (f"Did you mean {' or '.join(meant)}?" if meant else suggest(name, known))
