"""What a run asks of its sources, beyond the `data` section."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from framework.config import Config
from framework.config.data import DataConfig, Source
from framework.data.order import ORDER_VERSION, Mixture
from framework.data.schedule import BatchSchedule, Past, start_key
from framework.data.stock import Stock
from framework.progress import StepRates, UncountedUnitError
from framework.system.errors import UserError
from framework.system.redaction import redact


@dataclass(frozen=True)
class Demand:
    seed: int = 0
    order: int = ORDER_VERSION
    known: Collection[str] = ()
    """The paths of the sources that the run has read before. Only those may be out of reach, since a checkpoint can
    tell whether their last store is the right one."""
    stocks: Mapping[str, Stock] = field(default_factory=dict)
    """What the run has so far, by `stock_key`."""
    rows: Mapping[str, Mapping[int, int]] = field(default_factory=dict)
    """The rows that it draws at each context from the sources with `max_tokens: auto`, by name. Without them,
    `auto` is all of a source."""
    rows_ahead: Mapping[str, Mapping[int, int]] = field(default_factory=dict)
    """Those of the `rows` that it has yet to draw."""
    may_grow: bool = True


def stock_key(name: str, source: Source, seq_len: int) -> str:
    """Prompts and chats are cut to fit, and so have a stock for each context."""
    return f"{name}@{seq_len}" if source.has_examples else name


def todays_names(old: DataConfig, new: DataConfig) -> dict[str, str]:
    """For each source of an earlier config that is still there, its name now. Its name or its path may have changed."""
    names: dict[str, str] = {}
    for needs_name, needs_path in (True, True), (False, True), (True, False):
        for (was, before), (name, source) in product(old.training_sources.items(), new.training_sources.items()):
            is_alike = (was == name or not needs_name) and (before.path == redact(source.path) or not needs_path)
            if is_alike and was not in names and name not in names.values():
                names[was] = name
    return names


def renamed_stocks(stocks: Mapping[str, Stock], names: Mapping[str, str]) -> dict[str, Stock]:
    def renamed(key: str) -> str | None:
        name, _, seq_len = key.rpartition("@")
        return names.get(key) or (f"{names[name]}@{seq_len}" if name in names else None)

    return {name: stock for key, stock in stocks.items() if (name := renamed(key))}


def renamed_phases(state: Any, names: Mapping[str, str]) -> list[dict[str, Any]]:
    """The phases in a loader's `state`, with today's name as the name and the identity of each source's latest text."""
    phases = [each for each in (state if isinstance(state, list) else ()) if "shares" in each]
    latest = {(share["name"], each.get("seq_len")): share["identity"] for each in phases for share in each["shares"]}

    def renamed(share: dict[str, Any], context: int | None) -> dict[str, Any]:
        name = names.get(share["name"], "") if share["identity"] == latest[share["name"], context] else ""
        return share | {"name": name, "identity": name}

    return [each | {"shares": [renamed(share, each.get("seq_len")) for share in each["shares"]]} for each in phases]


def drawn_rows(
    config: Config, past: Past, history: Sequence[Mapping[str, Any]] = (), step: int = 0, *, ahead: bool = False
) -> dict[str, dict[int, int]]:
    """A demand's `rows`, or those `ahead`. `history` has the mixture's phases up to `step`, under today's names."""
    data = config.data
    if not (names := [name for name, source in data.training_sources.items() if source.max_tokens == "auto"]):
        return {}
    is_padded = not data.packing or any(source.has_examples for source in data.sources)
    try:
        schedule = BatchSchedule.of(config, lambda rows, seq_len, _: StepRates(rows * seq_len, None, None), past)
    except UncountedUnitError:
        schedule = None
    if schedule is None or (is_padded and config.train.duration.unit != "steps"):
        raise UserError(
            f"{names[0]} has max_tokens: auto, but the run's length depends on its data. Give train.duration and the "
            f"stages' starts in steps{'' if is_padded else ' or tokens'}, or give max_tokens as a number."
        )
    weights = {name: 1 if source.weight is None else source.weight for name, source in data.training_sources.items()}
    rows: dict[str, dict[int, int]] = {name: {} for name in names}
    for seq_len in config.contexts:
        starts = (schedule.consumed(schedule.starts[start_key("data", each.start)], seq_len) for each in data.stages)
        stages = [(0, weights), *zip(starts, (each.weights for each in data.stages), strict=True)]
        phases = [phase for phase in history if phase.get("seq_len", data.seq_len) == seq_len]
        mixture = Mixture({name: name for name in weights}, stages, phases, schedule.consumed(step, seq_len))
        before, after = (mixture.consumed(schedule.consumed(at, seq_len)) for at in (step, schedule.total_steps))
        for name in names:
            rows[name][seq_len] = max(0, after[name] - ahead * before[name])
    return rows
