"""A sweep's trials: one for each point of the grid, beside those that earlier commands left in its folder."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, product
from pathlib import Path
from typing import Any, Self

from framework.config import Config, dump_config
from framework.config.loading import split_list
from framework.system import limits
from framework.system.errors import RunError, UserError
from framework.system.files import entries, exists, read_bytes, write_folder
from framework.system.run_folder import RunFolder
from framework.tuning.trials import BaseConfig, Trial, as_override

FORMAT_VERSION = 1
RECORD = "trial.json"
_PLACES = ("run.dir", "log.dir", "run", "log")
_NAME_LENGTH = 80

Values = dict[str, Any]


@dataclass(frozen=True)
class Grid:
    folder: Path
    keys: list[str]
    """Every key that this command or an earlier one varies."""
    wanted: list[Trial]
    earlier: list[Trial]
    """These have begun. They are ranked too, but not trained further."""
    new: dict[Path, Values]
    """The folders that `create` makes, and what each records."""

    @classmethod
    def of(cls, base: BaseConfig, varied: Sequence[str]) -> Self:
        axes = _axes(varied)
        points = [(base.load(*point), point) for point in product(*axes.values())]
        folder = points[0][0].run.dir
        records = {path.name: _read_record(path / RECORD) for path in entries(folder) if _is_trial(path)}
        keys = list(dict.fromkeys([*axes, *(key for values in records.values() for key in values)]))
        stored = {name: _overrides(base, name, values, keys) for name, values in sorted(records.items())}
        # A point is known by its config, however its values are written and whichever keys were varied then.
        names = {dump_config(base.load(*overrides)): name for name, overrides in stored.items()}
        taken, wanted, new = {path.name.lower() for path in entries(folder)}, {}, {}
        for config, point in points:
            if (identity := dump_config(config)) not in names:
                values = {key: value_at(config, key) for key in axes}
                names[identity] = _unused_name(values, taken)
                taken.add(names[identity].lower())
                new[folder / names[identity]] = values
            wanted[names[identity]] = base.trial(names[identity], point)
        earlier = [base.trial(name, overrides) for name, overrides in stored.items() if name not in wanted]
        return cls(folder, keys, list(wanted.values()), [trial for trial in earlier if trial.has_begun], new)

    def create(self) -> None:
        RunFolder(self.folder).create()
        for path, values in self.new.items():
            text = json.dumps({"format_version": FORMAT_VERSION, "overrides": values}, indent=1) + "\n"
            write_folder(path, lambda draft, text=text: (draft / RECORD).write_text(text))  # type: ignore[misc]


def _overrides(base: BaseConfig, name: str, record: Values, keys: Sequence[str]) -> list[str]:
    """An earlier trial's overrides. It keeps the values that it trained with for the keys that other trials vary."""
    overrides = [as_override(*item) for item in record.items()]
    if not (trained := (trial := base.trial(name, overrides)).stored_config()):
        return overrides
    changed = (key for key in keys if key not in record and value_at(trained, key) != value_at(trial.config, key))
    return [*(as_override(key, value_at(trained, key)) for key in changed), *overrides]


def _axes(varied: Sequence[str]) -> dict[str, list[str]]:
    """The overrides that each key takes in turn."""
    axes: dict[str, list[str]] = {}
    for text in varied:
        key, _, values = text.partition("=")
        if key in axes:
            raise UserError(f"--vary names {key} twice. Put its values in one list.")
        if key in _PLACES:
            raise UserError(f"--vary cannot set {key}, since each trial gets a folder under the config's own")
        if not (items := split_list(key, values)):
            raise UserError(f"--vary is '{text}': write a key and a list in quotes, as in 'optimizer.lr=[1e-3, 3e-3]'")
        axes[key] = [f"{key}={item}" for item in items]
    if (size := math.prod(map(len, axes.values()))) > limits.TRIALS:
        raise UserError(f"--vary gives {size:,} trials, which is past the limit of {limits.TRIALS:,}")
    return axes


def value_at(config: Config, key: str) -> Any:
    """The value of a dotted key, as JSON and without secrets. A section has only what differs from its defaults."""

    def find(node: Any) -> Any:
        for part in key.split("."):
            node = {str(index): item for index, item in enumerate(node)} if isinstance(node, list) else node
            node = node.get(part) if isinstance(node, dict) else None
        return node

    value = find(config.model_dump(mode="json"))
    if isinstance(value, dict | list):
        stated = find(config.model_dump(mode="json", exclude_defaults=True))
        return stated or ({} if isinstance(value, dict) else value)
    return value


def label(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _unused_name(values: Values, taken: set[str]) -> str:
    """Such as `lr-0.003_weight_decay-0.1`. Names are compared in lower case, as some file systems do."""
    parts = (f"{key.rpartition('.')[2]}-{label(value).replace('e+', 'e')}" for key, value in values.items())
    name = "_".join(re.sub(r"[^\w.]+", "-", part, flags=re.ASCII).strip("-.") for part in parts)[:_NAME_LENGTH]
    names = (name if number == 1 else f"{name}_{number}" for number in count(1))
    return next(each for each in names if each.lower() not in taken)


def _is_trial(path: Path) -> bool:
    return not path.name.startswith(".") and path.is_dir() and exists(path / RECORD)


def _read_record(path: Path) -> Values:
    try:
        record = json.loads(read_bytes(path))
        version, values = record["format_version"], dict(record["overrides"])
    except (ValueError, KeyError, TypeError) as error:
        raise RunError(f"{path} is damaged ({error}). Restore it, or move that trial out of the sweep.") from None
    if version != FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}, which is newer than this release. Upgrade.")
    return values
