"""Large numbers as people read them."""


def count(number: float) -> str:
    """As a config writes it: 2.5B."""
    return _scaled(number, 1000, ["", "k", "M", "B", "T"])


def size(number: float) -> str:
    return _scaled(number, 1024, [" B", " KiB", " MiB", " GiB", " TiB"])


def duration(seconds: float) -> str:
    unit, length = next(pair for pair in (("h", 3600), ("min", 60), ("s", 1)) if seconds >= pair[1] or pair[1] == 1)
    return f"{three_digits(seconds / length)} {unit}"


def three_digits(number: float) -> str:
    """Or more, where the alternative is an exponent."""
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"


def _scaled(number: float, base: int, units: list[str]) -> str:
    while abs(number) >= 999.5 and len(units) > 1:
        number, units = number / base, units[1:]
    return three_digits(number) + units[0]
