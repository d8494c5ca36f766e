"""The differences between two configs, and what each means for a run."""

from collections.abc import Iterator
from typing import Any, get_args

from framework.config.schema import Config
from framework.config.values import Change, Section

LOGGED = Change.NOTED, Change.LEARNT, Change.LOSS, Change.BRANCH
"""The changes that a job which may start records, since they alter what is learnt."""


def meaning_of(key: str) -> Change:
    """The annotation of the innermost field on the way to a dotted key. `COMPARED` covers all that lies within it."""
    if key.endswith(".output_router_logits"):  # It turns the balancing of experts on and off.
        return Change.LOSS
    section: type[Section] | None = Config
    meaning = None
    for name in (part for part in key.split(".") if not part.isdigit()):
        if section is None or meaning is Change.COMPARED or not (field := section.model_fields.get(name)):
            break
        meaning = next((each for each in field.metadata if isinstance(each, Change)), meaning)
        section = _section_in(field.annotation)
    return meaning or Change.COMPARED


def _section_in(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def config_changes(old: Config, new: Config, *meanings: Change) -> dict[str, str]:
    """A clause for each dotted key that differs. With `meanings`, only for the keys that have one of those."""
    changes = differences(old.model_dump(mode="json"), new.model_dump(mode="json"))
    return {key: text for key, text in changes if not meanings or meaning_of(key) in meanings}


def result_changes(old: Config, new: Config, free_keys: tuple[str, ...] = ()) -> list[str]:
    """The differences that may change a run's final metrics, apart from those at or under `free_keys`."""
    changes = config_changes(old, new, *set(Change) - {Change.FREE, Change.EXPORT})
    return [text for key, text in changes.items() if not f"{key}.".startswith(tuple(f"{k}." for k in free_keys))]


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
