"""Loading a config from files and overrides, with a clear message for each mistake."""

import json
import logging
import math
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from framework.config.data import TokenizerConfig, Validation
from framework.config.presets import find_preset
from framework.config.schema import Config, ModelConfig
from framework.config.values import NUMBER, Numeral, Section, UnknownKeyError
from framework.system import limits
from framework.system.errors import UserError, suggest
from framework.system.redaction import without_secrets
from framework.system.retry import io_failure

log = logging.getLogger(__name__)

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


# In these sections, an override or an extending file that sets one of the `exclusive_keys` removes the others.
_SECTIONS: dict[str, Any] = {"model": ModelConfig, "tokenizer": TokenizerConfig, "data.validation": Validation}
_TAG = "tag:yaml.org,2002:"
_TOO_DEEP = f"is nested deeper than the limit of {limits.CONFIG_DEPTH} levels, or has an alias that contains itself"
_TOO_LARGE = f"is past the limit of {limits.CONFIG_VALUES:,} values or {limits.CONFIG_BYTES:,} characters"


def load_config(source: str | Path | Mapping[str, Any] | None = None, overrides: Iterable[str] = ()) -> Config:
    """Read a YAML or JSON file, a recipe by name (by default `demo`) or a mapping, and apply `key=value` overrides."""
    if isinstance(overrides, str | Mapping):
        raise TypeError('overrides must be a list of strings, such as ["optimizer.lr=1e-3"]')
    if isinstance(source, Mapping):
        _check_limits(source := dict(source), "The config")
        return parse_config(_extended(json.loads(json.dumps(source, default=os.fspath)), ()), overrides)
    return parse_config(read_config(find_preset(source or "demo", "recipes", ".yaml")), overrides)


def read_config(path: Path) -> dict[str, Any]:
    """A file's keys, on top of those of the files that it extends."""
    return _extended(read_mapping(path), (path,))


def self_contained(path: Path) -> tuple[bytes, str]:
    """The content and the suffix of a copy of the file that needs none of the files that it extends."""
    if "extends" not in read_mapping(path):
        return path.read_bytes(), ".json" if path.suffix.lower() == ".json" else ".yaml"
    return yaml.dump(read_config(path), Dumper=_Dumper, sort_keys=False, allow_unicode=True).encode(), ".yaml"


def _extended(tree: dict[str, Any], chain: tuple[Path, ...]) -> dict[str, Any]:
    """Lay `tree` over what it extends. `chain` has the files that led here, of which the last holds `tree`."""
    if (name := tree.pop("extends", None)) is None:
        return tree
    place = f"{chain[-1]}: extends" if chain else "extends"
    if not isinstance(name, str) or not name:
        raise UserError(f"{place} takes the name of one file or recipe")
    beside = (chain[-1].parent if chain else Path()) / Path(name).expanduser()
    try:
        base = find_preset(beside if beside.is_file() else name, "recipes", ".yaml")
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
    if any(base.samefile(path) for path in chain):
        raise UserError(f"{place} leads in a circle, back to {base}")
    if len(chain) >= limits.CONFIG_BASES:
        raise UserError(f"{place} is past the limit of {limits.CONFIG_BASES} files in a chain")
    return _merged(_extended(read_mapping(base), (*chain, base)), tree, ())


def _merged(base: Any, own: Any, keys: tuple[str, ...]) -> Any:
    """Mappings are merged key by key, unless they are of two model families. Any other value replaces the base's."""
    if not (isinstance(base, dict) and isinstance(own, dict)):
        return own
    if "model_type" in own and base.get("model_type", own["model_type"]) != own["model_type"]:
        return own
    for name, value in own.items():
        base = _without_rivals(base, ".".join(keys), name, value)
    return base | {name: _merged(base.get(name), value, (*keys, str(name))) for name, value in own.items()}


def _without_rivals(node: dict[str, Any], section: str, name: str, value: Any) -> dict[str, Any]:
    """A copy of a section, without the keys that `name` excludes once it has `value`."""
    alternatives = _SECTIONS.get(section, Section).exclusive_keys
    cleared = set(alternatives) - {name} if name in alternatives and value is not None else set()
    return {key: item for key, item in node.items() if key not in cleared}


def parse_config(tree: Mapping[str, Any], overrides: Iterable[str] = ()) -> Config:
    tree = dict(tree)
    for override in overrides:
        _override(tree, override)
    _check_limits(tree, "The config")
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        raise UserError(format_errors(error.errors(), tree)) from None


def dump_config(config: Config) -> str:
    """Return YAML that loads as the same config."""
    return yaml.dump(config.model_dump(mode="json"), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(limits.CONFIG_BYTES + 1)
        if len(content) > limits.CONFIG_BYTES:
            raise UserError(f"{path} is larger than the limit of {limits.CONFIG_BYTES:,} bytes for a config")
        if path.suffix.lower() == ".json":
            tree = json.loads(content, object_pairs_hook=_refuse_duplicates)
        else:
            tree = yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise UserError(f"{path}{line}: {problem}{_lookalike(content)}") from None
    except json.JSONDecodeError as error:
        raise UserError(f"{path}: {error}{_lookalike(content)}") from None
    except (yaml.reader.ReaderError, UnicodeError):
        raise UserError(f"{path} is not text in a known encoding: save it as UTF-8") from None
    except RecursionError:
        raise UserError(f"{path} {_TOO_DEEP}") from None
    except (OSError, ValueError) as error:
        raise io_failure(error) or UserError(f"{path}: {error}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold a mapping of keys to values{_lookalike(content)}")
    _check_limits(tree, str(path))
    if found := _lookalike(content):
        log.warning("%s may not say what it seems to%s", path, found)
    return tree


def _lookalike(content: bytes) -> str:
    found = lookalike_in(content.decode(json.detect_encoding(content), "replace"))
    return found and f".{found}"


def _check_limits(root: Any, name: str) -> None:
    """Check the size and depth of a tree of values or YAML nodes with aliases expanded, stopping at the limits."""
    level, count, characters = [root], 0, 0
    for _ in range(limits.CONFIG_DEPTH + 1):
        below: list[Any] = []
        for node in level:
            content = node.value if isinstance(node, yaml.Node) else node
            if isinstance(node, yaml.MappingNode):
                below += [part for pair in content for part in pair]
            elif isinstance(content, dict | list | tuple):
                below += [*content, *content.values()] if isinstance(content, dict) else content
            elif isinstance(content, str):
                characters += len(content)
            if count + len(below) > limits.CONFIG_VALUES or characters > limits.CONFIG_BYTES:
                raise UserError(f"{name} {_TOO_LARGE}, with its aliases expanded")
        if not below:
            return
        level, count = below, count + len(below)
    raise UserError(f"{name} {_TOO_DEEP}")


def _refuse_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key '{key}' is given twice")
        mapping[key] = value
    return mapping


# OmegaConf and ruamel.yaml are not used: both turn `007` and `1.10` into numbers before the key's type is known.
class _Loader(yaml.SafeLoader):
    """Reads YAML without implicit typing: `no` and `12:30` are strings, and the schema decides what is a number."""

    yaml_implicit_resolvers = {}  # noqa: RUF012

    def fetch_flow_collection_start(self, kind: Any) -> None:
        if self.flow_level >= limits.CONFIG_DEPTH:  # The scanner's time grows with the square of the depth.
            raise RecursionError
        super().fetch_flow_collection_start(kind)

    def construct_document(self, node: yaml.Node) -> Any:
        try:
            _check_limits(node, "it")  # Check first, because constructing the values expands merge keys.
        except UserError as error:
            raise yaml.MarkedYAMLError(problem=str(error)) from None
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes strings that `_Loader` would read as numbers."""


for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver("!numeral", re.compile(f"{NUMBER}$"), None)
_Dumper.add_representer(Numeral, lambda dumper, text: dumper.represent_scalar("!numeral", str(text)))
_Loader.add_constructor("!numeral", lambda _, node: Numeral(node.value))
_Loader.add_implicit_resolver(f"{_TAG}bool", re.compile("(true|false)$", re.IGNORECASE), None)
_Loader.add_implicit_resolver(f"{_TAG}null", re.compile("(null|~|)$", re.IGNORECASE), None)
_Loader.add_implicit_resolver(f"{_TAG}merge", re.compile("<<$"), None)


def _parse_value(key: str, text: str) -> Any:
    """Parse lists, mappings, quoted strings and keywords as YAML. Keep other text as typed, even `#` and `: `."""
    if re.fullmatch(NUMBER, text):
        return Numeral(text)
    if not text.startswith(("[", "{", '"', "'")) and text.lower() not in ("true", "false", "null", "~", ""):
        return text
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        raise UserError(
            f"{key}: cannot read its value ({error.problem}). To pass it, or a part such as >=, as text, quote that."
        ) from None
    except yaml.reader.ReaderError:
        raise UserError(f"{key}: its value holds a control character. Write that as an escape, such as \\e.") from None
    except RecursionError:
        raise UserError(f"{key} {_TOO_DEEP}") from None


def split_list(key: str, text: str) -> list[str]:
    """The items of a value in [brackets], each written as the value of an override. Any other value has none."""
    items = value if isinstance(value := _parse_value(key, text), list) else []
    _check_limits(items, key)
    style: Any = {"default_flow_style": True, "allow_unicode": True, "sort_keys": False, "width": math.inf}
    return [
        str(item) if isinstance(item, Numeral) else yaml.dump([item], Dumper=_Dumper, **style).strip()[1:-1]
        for item in items
    ]


def _override(tree: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    parts = key.split(".")
    if not equals or not all(parts):
        raise UserError(
            f"'{override}' is not an override: write key=value, such as optimizer.lr=1e-3, and quote one with spaces"
        )
    if parts[0] == "extends":
        raise UserError("extends is a key of a config file, and no override. Name the file itself as the config.")
    if len(parts) > limits.CONFIG_DEPTH:
        raise UserError(f"{key:.60} {_TOO_DEEP}")
    if "[" in key:
        raise UserError(f"{key}: write an index after a dot, as in {key.replace('[', '.').replace(']', '')}")
    _assign(tree, parts, 0, _parse_value(key, text))


def _assign(node: Any, parts: list[str], depth: int, value: Any) -> Any:
    """Return `node` with `value` set at the rest of the path. Inner nodes are copied: YAML aliases share them."""
    if depth == len(parts):
        return value
    key, part, parent = ".".join(parts), parts[depth], ".".join(parts[:depth])
    if node is None:
        node = [] if part.isdecimal() else {}
    if isinstance(node, list):
        if not part.isdecimal() or int(part) > len(node):
            raise UserError(f"{key}: {parent} is a list of {len(node)}, so use an index from 0 to {len(node)}")
        index = int(part)
        item = _assign(node[index] if index < len(node) else None, parts, depth + 1, value)
        return [*node[:index], item, *node[index + 1 :]]
    if not isinstance(node, dict):
        advice = f". To change it, set model.overrides.{'.'.join(parts[depth:])}" if parent == "model.config" else ""
        raise UserError(f"{key}: {parent} is '{node}', which has no keys{advice}")
    if depth:
        node = _without_rivals(node, parent, part, value)
    node[part] = _assign(node.get(part), parts, depth + 1, value)
    return node
