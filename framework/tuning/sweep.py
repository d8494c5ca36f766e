"""`pretrain sweep`: a trial for each point of a grid, beside those of earlier commands, and their ranking."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, product
from pathlib import Path
from typing import Any, Self

from framework.config import Config, dump_config
from framework.config.loading import split_list
from framework.config.values import NUMBER, parse_number
from framework.report.charts import COLORS, Curve, Figure, plot
from framework.report.page import ComparisonReport, Table
from framework.system import limits
from framework.system.errors import RunError, UserError
from framework.system.files import entries, exists, read_bytes, write_folder
from framework.system.run_folder import RunFolder
from framework.tuning.launchers import Launcher
from framework.tuning.trials import BaseConfig, Trial, TrialResult, as_override, choose_metric, troubles

FORMAT_VERSION = 1
RECORD = "trial.json"
_PLACES = ("run.dir", "log.dir", "run", "log")
_NAME_LENGTH = 80
_WITHOUT_A_BEST_VALUE = ("run.seed",)
_FAR_WORSE = 1.25
"""A loss of this many times the best is drawn at the chart's top edge, so that the others stay apart."""

Values = dict[str, Any]


def run_sweep(base: BaseConfig, varied: Sequence[str], launch: Launcher) -> "Ranking":
    grid = Grid.of(base, varied)
    trials = [*grid.wanted, *grid.earlier]
    for trial in trials:
        trial.refuse_changes()
    launch(grid.wanted, grid.create)
    for trial in trials:  # The config's file may have been edited meanwhile.
        trial.refuse_changes()
    return Ranking.of(grid, [TrialResult.of(trial) for trial in trials])


@dataclass(frozen=True)
class Grid:
    folder: Path
    keys: list[str]
    """Every key that this command or an earlier one varies."""
    wanted: list[Trial]
    earlier: list[Trial]
    """Trials that earlier commands began. They are ranked too, but not trained further."""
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
                values = {key: _value_at(config, key) for key in axes}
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
    changed = (key for key in keys if key not in record and _value_at(trained, key) != _value_at(trial.config, key))
    return [*(as_override(key, _value_at(trained, key)) for key in changed), *overrides]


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


def _value_at(config: Config, key: str) -> Any:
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


def _label(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _unused_name(values: Values, taken: set[str]) -> str:
    """A folder's name, such as `lr-0.003_weight_decay-0.1`. Case is ignored, as some file systems ignore it."""
    parts = (f"{key.rpartition('.')[2]}-{_label(value).replace('e+', 'e')}" for key, value in values.items())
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


@dataclass(frozen=True)
class Ranking:
    report: Path
    metric: str
    results: list[TrialResult]
    """The best is first, and those without a loss are last."""
    values: dict[str, list[Any]]
    """For each varied key, its value in each of the results."""
    notes: list[str]

    @classmethod
    def of(cls, grid: Grid, results: list[TrialResult]) -> Self:
        metric, notes = choose_metric(results)
        results = sorted(results, key=lambda each: math.inf if (loss := each.loss(metric)) is None else loss)
        values = {key: [_value_at(each.trial.config, key) for each in results] for key in grid.keys}
        return cls(grid.folder / "sweep.html", metric, results, values, notes)

    @property
    def warnings(self) -> list[str]:
        return [*troubles(self.results), *self.notes, *self._edges()]

    def _edges(self) -> Iterator[str]:
        """Warn of each best value at an edge of the grid. A value that diverged counts as tried."""
        if self.results[0].loss(self.metric) is None or any(each.is_active for each in self.results):
            return
        for key, values in self.values.items():
            numbers = _as_numbers([value for value, each in zip(values, self.results, strict=True) if each.is_over])
            if not numbers or len(set(numbers)) < 2 or key in _WITHOUT_A_BEST_VALUE:
                continue
            if side := {min(numbers): "lowest", max(numbers): "highest", 0: ""}.get(numbers[0]):
                yield (
                    f"The best {key}, {_label(values[0])}, is the {side} that was tried, so a better one may lie "
                    "beyond it. Add values to --vary, and run the command again."
                )

    def to_json(self) -> dict[str, Any]:
        trials = [
            {"overrides": {key: values[index] for key, values in self.values.items()}} | result.to_json()
            for index, result in enumerate(self.results)
        ]
        return {"trials": trials, "metric": self.metric, "warnings": self.warnings, "report": str(self.report)}

    def tables(self) -> list[Table]:
        rows = []
        for index, result in enumerate(self.results):
            loss = result.loss(self.metric)
            rank, shown = ("", "") if loss is None else (str(index + 1), f"{loss:.4f}")
            values = [_label(values[index]) for values in self.values.values()]
            rows.append([rank, *values, shown, result.shown_state, result.trial.name])
        header = ["rank", *self.values, self.metric, "state", "folder"]
        return [Table("Trials", header, rows, left={len(header) - 2, len(header) - 1})]

    def comparison(self) -> ComparisonReport:
        figures = [self._figure(key) for key in self.values] if self.results[0].loss(self.metric) is not None else []
        folders = [result.trial.folder for result in self.results]
        return ComparisonReport(self.report, self.tables(), self.warnings, figures, folders)

    def _figure(self, key: str) -> Figure:
        labels = [_label(value) for value in self.values[key]]
        numbers, categories = _as_numbers(self.values[key]), sorted(set(labels))
        places = numbers or [categories.index(text) for text in labels]
        losses = [
            (x, math.inf if r.diverged else r.loss(self.metric)) for x, r in zip(places, self.results, strict=True)
        ]
        points = [(x, loss) for x, loss in losses if loss is not None]
        limit = _FAR_WORSE * points[0][1]
        shown = [(x, loss) for x, loss in points if loss <= limit]
        curves = [
            Curve(shown, COLORS[-1], "dots"),
            Curve(sorted(dict(reversed(shown)).items()), COLORS[0], "both" if numbers else "dots"),
            Curve([(x, loss) for x, loss in points if loss > limit], COLORS[1], "above"),
        ]
        names = ("a trial", "the best at each value", "far worse, or diverged")
        legend = [(name, curve.color) for name, curve in zip(names, curves, strict=True) if curve.points]
        return Figure(f"{self.metric} against {key}", plot(curves, dict(zip(places, labels, strict=True))), legend)


def _as_numbers(values: list[Any]) -> list[float] | None:
    """The values as numbers, if they all are numbers, or spans in one unit."""
    found = [re.fullmatch(rf"(?P<number>{NUMBER}) ?(?P<unit>[a-z%]*)", _label(value)) for value in values]
    if not all(found) or len({match["unit"] for match in found if match}) > 1:
        return None
    return [parse_number(match["number"]) for match in found if match]
