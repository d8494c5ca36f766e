"""The kinds of value that a config holds: numbers as people write them, and spans with a unit."""

import math
import os
import re
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
    model_validator,
)

from framework import limits
from framework.errors import UserError
from framework.files import local_path
from framework.redaction import redact, without_secrets

NUMBER = r"(?P<digits>[-+]?(?:\d[\d_]{0,99}(?:\.[\d_]{0,99})?|\.\d{1,99})(?:[eE][-+]?\d{1,3})?)(?P<scale>[kKMBT]?)"
SCALES = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}

Unit = Literal["steps", "tokens", "words", "epochs", "s", "min", "h", "%"]
SECONDS = {"s": 1, "min": 60, "h": 3600}
UNIT_SPELLINGS = {
    **{unit: unit for unit in get_args(Unit)},
    "step": "steps",
    "token": "tokens",
    "word": "words",
    "epoch": "epochs",
    "second": "s",
    "seconds": "s",
    "minute": "min",
    "minutes": "min",
    "hour": "h",
    "hours": "h",
}


class Numeral(str):
    """An unquoted scalar that looks like a number. It stays text where the key takes text, such as `run.dir: 1e3`."""


def parse_number(value: Any) -> Any:
    """Read `3e-4`, `10_000` and `2.5B`. Anything else is left for the field's type to judge."""
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    if not isinstance(value, str) or not (match := re.fullmatch(NUMBER, value.strip())):
        return value
    number = Decimal(match["digits"].replace("_", "")) * SCALES[match["scale"]]
    if math.isinf(float(number)):
        raise ValueError(f"{value} is too large for a number")
    written_whole = match["scale"] or not set(match["digits"]) & set(".eE")
    return int(number) if written_whole and number == int(number) else float(number)


def _resolve_numerals(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _resolve_numerals(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_resolve_numerals(item) for item in value]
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
        raise ValueError(
            f"steps are whole: give '{value}' a unit" + f", such as {100 * amount:g}%" * ("%" in units and amount < 1)
        )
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


def at_most(limit: int) -> AfterValidator:
    def check(number: int) -> int:
        if number > limit:
            raise ValueError(f"it is past the limit of {limit:,}")
        return number

    return AfterValidator(check)


_written = PlainSerializer(lambda span: int(span.amount) if span.unit == "steps" else str(span))
_number = BeforeValidator(parse_number)

Duration = Annotated[Span, _span("steps", "tokens", "words", "epochs"), _written]
Point = Annotated[Span, _span("steps", "tokens", "words", "epochs", "%", may_be_zero=True), _written]
Period = Annotated[Span, _span("steps", "tokens", "words", "epochs", "%"), _written]
Interval = Annotated[Span, _span("steps", "tokens", "words", "epochs", "%", "s", "min", "h"), _written]
Time = Annotated[Span, _span("s", "min", "h"), _written]

Count = Annotated[int, Field(gt=0), _number]
Whole = Annotated[int, Field(ge=0), _number]
Positive = Annotated[float, Field(gt=0), _number]
NonNegative = Annotated[float, Field(ge=0), _number]
Fraction = Annotated[float, Field(ge=0, le=1), _number]
Switch = Literal["auto"] | bool
LocalPath = Annotated[Path, BeforeValidator(_local_path)]
# A config is stored and printed in JSON mode alone, so these serializers keep its credentials out of every file.
Url = Annotated[str, PlainSerializer(redact, when_used="json")]
NameOrPath = Annotated[Url, AfterValidator(os.path.expanduser)]
Settings = Annotated[
    dict[str, Any], BeforeValidator(_resolve_numerals), PlainSerializer(without_secrets, when_used="json")
]
"""A mapping that is handed on to a library, which judges its keys."""
Arguments = Annotated[
    dict[str, Any],
    BeforeValidator(_resolve_numerals),
    PlainSerializer(lambda arguments: without_secrets(arguments, marked=True), when_used="json"),
]
"""A mapping for the user's own code, in which a key that went missing would take its default without a word."""


class UnknownKey(ValueError):
    """Its arguments are the key, and those that its section has."""


class Section(BaseModel):
    """A frozen part of the config. A field's docstring is its entry in docs/configuration.md."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, protected_namespaces=()
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, dict):
            for key in values:
                if key not in cls.model_fields:
                    raise UnknownKey(str(key), list(cls.model_fields))
        return values

    def at_most_one_of(self, *keys: str) -> None:
        given = [key for key in keys if getattr(self, key) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} exclude each other: keep one")


class CorrectedSection(Section):
    """A section that release 1 understood wrongly in some cases. checkpoint/legacy.py lists them."""

    _legacy: bool = PrivateAttr(False)

    @property
    def legacy(self) -> bool:
        """Whether it belongs to a run that release 1 began, and so keeps the meaning that it had then."""
        return self._legacy

    def as_legacy(self) -> Self:
        section = self.model_copy()
        section._legacy = True
        return section
