"""The differences between two configs, each as a dotted key and a clause for a message."""

from collections.abc import Iterator
from typing import Any

from framework.config import Config

# These change how a run computes or what it writes. Its result stays the same, but for rounding.
_INCIDENTAL = (
    *("run.dir", "run.stop_after_step", "run.time_limit", "run.step_timeout", "run.io_timeout"),
    *("model.attention", "model.compile", "model.cuda_graphs", "model.chunked_loss", "model.gradient_checkpointing"),
    *("train.micro_batch_size", "train.deepspeed", "train.deterministic", "train.tf32", "optimizer.implementation"),
    *("eval.every", "eval.at_start", "eval.prompts", "eval.generation"),
    *("data.cache_dir", "parallel", "checkpoint", "log"),
)


def result_changes(old: Config, new: Config, free_keys: tuple[str, ...] = ()) -> list[str]:
    """The differences between two configs that may change a run's final metrics."""
    changes = config_changes(old, new)
    harmless = changes_under(changes, _INCIDENTAL + free_keys)
    return [text for text in changes.values() if text not in harmless]


def config_changes(old: Config, new: Config) -> dict[str, str]:
    return dict(differences(old.model_dump(mode="json"), new.model_dump(mode="json")))


def changes_under(changes: dict[str, str], keys: tuple[str, ...]) -> list[str]:
    return [text for key, text in changes.items() if f"{key}.".startswith(tuple(f"{k}." for k in keys))]


def differences(old: Any, new: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(old, list) and isinstance(new, list) and any(isinstance(item, dict) for item in old + new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key), new.get(key), f"{prefix}{key}.")
    elif old != new:
        yield prefix[:-1], f"{prefix[:-1]} was {_shown(old)}, and is {_shown(new)}"


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return str(value.get("path") or {key: item for key, item in value.items() if item not in (None, {})})
    return "not set" if value is None else str(value)
