"""The config's value types, such as numbers with a suffix and spans with a unit, and the base of its sections."""

import math
import os
import re
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    model_validator,
)

from framework.system import limits
from framework.system.errors import UserError
from framework.system.files import is_url, local_path
from framework.system.redaction import redact, without_secrets
from framework.system.remote import remote_path

# pydantic has no type for these: its ByteSize reads `2.5B` as two bytes.
NUMBER = r"(?P<digits>[-+]?(?:\d[\d_]{0,99}(?:\.[\d_]{0,99})?|\.\d{1,99})(?:[eE][-+]?\d{1,3})?)(?P<scale>[kKMBT]?)"
SCALES = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}

Unit = Literal["steps", "tokens", "words", "epochs", "s", "min", "h", "%"]
SECONDS = {"s": 1, "min": 60, "h": 3600}
UNIT_SPELLINGS = {
    **{unit: unit for unit in get_args(Unit)},
    **{unit: f"{unit}s" for unit in ("step", "token", "word", "epoch")},
    **dict.fromkeys(("second", "seconds"), "s"),
    **dict.fromkeys(("minute", "minutes"), "min"),
    **dict.fromkeys(("hour", "hours"), "h"),
}


class Numeral(str):
    """An unquoted scalar that looks like a number. It stays a string if its key takes one, as in `run.dir: 1e3`."""


def parse_number(value: Any) -> Any:
    """Parse numbers such as `3e-4`, `10_000` and `2.5B`. Return anything else unchanged, for pydantic to validate."""
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    if not isinstance(value, str) or not (match := re.fullmatch(NUMBER, value.strip())):
        return value
    number = Decimal(match["digits"].replace("_", "")) * SCALES[match["scale"]]
    if math.isinf(float(number)):
        raise ValueError(f"{value} is too large for a number")
    written_as_int = match["scale"] or not set(match["digits"]) & set(".eE")
    return int(number) if written_as_int and number == int(number) else float(number)


def resolve_numerals(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): resolve_numerals(item) for key, item in value.items()}
    if isinstance(value, list):
        return [resolve_numerals(item) for item in value]
    return parse_number(value) if isinstance(value, Numeral) else value


@dataclass(frozen=True)
class Span:
    """A duration or an interval, such as 500 steps, 2.5B tokens or 30 min."""

    amount: float
    unit: Unit = "steps"

    def __str__(self) -> str:
        return f"{int(self.amount) if self.amount == int(self.amount) else self.amount} {self.unit}"

    @property
    def is_time(self) -> bool:
        return self.unit in SECONDS

    @property
    def seconds(self) -> float:
        return self.amount * SECONDS[self.unit]


def _parse_span(value: Any, units: tuple[Unit, ...], may_be_zero: bool) -> Span:
    match = re.fullmatch(rf"(?P<number>{NUMBER})\s*(?P<unit>[A-Za-z%]*)", str(value).strip())
    unit: Any = match and UNIT_SPELLINGS.get(match["unit"].lower() or "steps")
    if not match or unit not in units:
        bare = "a number of steps, or " if "steps" in units else ""
        named = ", ".join(unit for unit in units if unit != "steps")
        raise ValueError(f"expected {bare}a number with a unit ({named}), not '{value}'")
    amount = parse_number(match["number"])
    if amount < 0 or (amount == 0 and not may_be_zero):
        raise ValueError(f"must be more than 0, not '{value}'")
    if amount > (limit := limits.STEPS if unit == "steps" else limits.SPAN) or 0 < amount < 1 / limits.SPAN:
        raise ValueError(f"'{value}' is past the limits of {1 / limits.SPAN:.0e} and {limit:.0e}")
    if unit == "steps" and amount != int(amount):
        example = f", such as {100 * amount:g}%" if "%" in units and amount < 1 else ""
        raise ValueError(f"a number of steps must be an integer: give '{value}' a unit{example}")
    if unit == "%" and amount > 100:
        raise ValueError(f"cannot be more than 100%, not '{value}'")
    return Span(amount, unit)


def _span(*units: Unit, may_be_zero: bool = False) -> PlainValidator:
    return PlainValidator(partial(_parse_span, units=units, may_be_zero=may_be_zero))


def _local_path(value: Any) -> Any:
    try:
        return local_path(value, "it") if isinstance(value, str | Path) else value
    except UserError as error:
        raise ValueError(str(error)) from None


def _fsspec_url(value: str) -> str:
    try:
        remote_path(value, "it")
    except UserError as error:
        raise ValueError(str(error)) from None
    return value.rstrip("/") or value


def _path_or_url(value: Any) -> Path | str:
    if not isinstance(value, str | Path):
        raise ValueError("expected a path or a URL")
    return _fsspec_url(str(value)) if is_url(value) else _local_path(value)


_dump_span = PlainSerializer(lambda span: int(span.amount) if span.unit == "steps" else str(span))
_number = BeforeValidator(parse_number)

Duration = Annotated[Span, _span("steps", "tokens", "words", "epochs"), _dump_span]
Point = Annotated[Span, _span("steps", "tokens", "words", "epochs", "%", may_be_zero=True), _dump_span]
Period = Annotated[Span, _span("steps", "tokens", "words", "epochs", "%"), _dump_span]
Interval = Annotated[Span, _span("steps", "tokens", "words", "epochs", "%", "s", "min", "h"), _dump_span]
Time = Annotated[Span, _span("s", "min", "h"), _dump_span]

Count = Annotated[int, Field(gt=0), _number]
NonNegativeInt = Annotated[int, Field(ge=0), _number]
Positive = Annotated[float, Field(gt=0), _number]
NonNegative = Annotated[float, Field(ge=0), _number]
Fraction = Annotated[float, Field(ge=0, le=1), _number]
Beta = Annotated[Fraction, Field(lt=1)]
Glob = Annotated[str, Field(min_length=1)]
null_is_empty = BeforeValidator(lambda items: () if items is None else items)
Switch = Literal["auto"] | bool
LocalPath = Annotated[Path, BeforeValidator(_local_path)]
FsspecUrl = Annotated[str, Field(min_length=1), AfterValidator(_fsspec_url)]
PathOrUrl = Annotated[Path | str, PlainValidator(_path_or_url), PlainSerializer(str, when_used="json")]
# A config is stored and printed only in JSON mode, so these serializers keep its credentials out of every file.
Url = Annotated[str, PlainSerializer(redact, when_used="json")]
NameOrPath = Annotated[Url, AfterValidator(os.path.expanduser)]
Settings = Annotated[
    dict[str, Any], BeforeValidator(resolve_numerals), PlainSerializer(without_secrets, when_used="json")
]
"""A mapping that is passed to a library, which validates its keys."""
Arguments = Annotated[
    dict[str, Any],
    BeforeValidator(resolve_numerals),
    PlainSerializer(lambda arguments: without_secrets(arguments, marked=True), when_used="json"),
]
"""A mapping for the user's own code. Secrets are stored as a placeholder: a dropped key would silently default."""


class Change(Enum):
    """What it means for a run if a key changes at a resume. A field is annotated with one, or takes its section's."""

    FREE = auto()
    """The result stays the same, but for rounding."""
    EXPORT = auto()
    """Only the exports change."""
    COMPARED = auto()
    """The key is free as long as the model, the tokenizer and the tokens stay the same."""
    NOTED = auto()
    """The change is logged. A rollback may take the steps before it again."""
    LEARNT = auto()
    """The change is logged, and no rollback goes back past it."""
    LOSS = auto()
    """As `LEARNT`, and the loss has a new level, which is no spike."""
    STAGE = auto()
    """The key is fixed, but a stage can change it."""
    BRANCH = auto()
    """The key is fixed, but a branch can change it."""
    WEIGHTS = auto()
    """The key is fixed. Another run can take only the weights."""


class UnknownKeyError(ValueError):
    """A key that a section lacks. The arguments are that key and the keys that the section has."""


class Section(BaseModel):
    """A frozen part of the config. A field's docstring is its entry in docs/configuration.md."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, protected_namespaces=()
    )
    exclusive_keys: ClassVar[tuple[str, ...]] = ()
    """At most one of these keys may be set."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, dict):
            for key in values:
                if key not in cls.model_fields:
                    raise UnknownKeyError(str(key), list(cls.model_fields))
        return values

    @model_validator(mode="after")
    def _check_exclusive_keys(self) -> Self:
        given = [key for key in self.exclusive_keys if getattr(self, key) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} exclude each other: keep one")
        return self
