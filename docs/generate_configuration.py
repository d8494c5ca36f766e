"""Writes docs/configuration.md from the schema: python docs/generate_configuration.py"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from framework.config import Config
from framework.config.values import Section, Span

PAGE = Path(__file__).with_name("configuration.md")
INTRODUCTION = """\
<!-- Generated from framework/config by `python docs/generate_configuration.py`. Edit those, not this page. -->

# Configuration

A config is a YAML or JSON file, or the name of a [recipe](recipes.md). Overrides follow it on the command line:

```sh
pretrain run demo optimizer.lr=1e-3 data.sources.0.path=corpus.txt 'eval.prompts=[Once, Twice]'
```

- An override names a key with dots, and a list's item by its index from 0. The next free index appends. A list or a
  mapping as the value takes the place of the whole. Of keys that exclude each other, such as `model.pretrained` and
  `model.config`, an override of one removes the file's other.
- `3e-4`, `10_000`, `30k` and `2.5B` are numbers. `null` switches a thing off, such as clipping, validation, an
  interval or `checkpoint.keep`.
- A span is a bare number of steps, or a number with a unit: `tokens`, `words`, `epochs`, and where they make sense
  `%` of the run, `s`, `min` and `h`. A mixture's epoch is as many samples as its sources hold together.
- A step is an optimizer step, counted from 1. The last step is always logged, evaluated and saved.
- Relative paths start at the working directory, and `~` is your home. An unknown or doubled key is an error.
"""


def parts_of(annotation: Any) -> Iterator[Any]:
    yield annotation
    if get_origin(annotation) is not Literal:
        for argument in get_args(annotation):
            yield from parts_of(argument)


def default_of(field: FieldInfo) -> str:
    value = field.default
    if field.is_required():
        return "required"
    if isinstance(value, Section):
        value = value.model_dump(mode="json", exclude_unset=True)
    if isinstance(value, Span | Path):
        value = str(value).removesuffix(" steps")
    return f"`{value if isinstance(value, str) else json.dumps(value).replace(chr(34), '')}`"


def rows_of(section: type[Section], prefix: str, shown: set[type]) -> Iterator[str]:
    for name, field in section.model_fields.items():
        parts = list(parts_of(field.annotation))
        choices = [f"`{choice}`" for part in parts if get_origin(part) is Literal for choice in get_args(part)]
        choices += ["`true`", "`false`"] * (bool(choices) and bool in parts)
        text = " ".join(str(field.description).split()) + f" One of {', '.join(choices)}." * (len(choices) > 1)
        text = text.replace("|", "\\|")
        yield f"| `{prefix}{name}` | {default_of(field)} | {text} |"
        for part in parts:
            if isinstance(part, type) and get_origin(part) is None and issubclass(part, Section) and part not in shown:
                shown.add(part)
                index = "N." * any(get_origin(other) is tuple for other in parts)
                yield from rows_of(part, f"{prefix}{name}.{index}", shown)


def page() -> str:
    lines = [INTRODUCTION]
    for name, field in Config.model_fields.items():
        rows = rows_of(type(field.default), "", set())
        lines += [f"## {name}", "", "| Key | Default | Meaning |", "|---|---|---|", *rows, ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
