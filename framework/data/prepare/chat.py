"""Writing a chat out through its template, and finding each answer in the text."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any

from framework.config.data import Source
from framework.data.encoder import Encoder, any_of
from framework.data.readers import Broken, as_text
from framework.data.readers.json_records import TOO_DEEP, is_too_deep
from framework.data.readers.reading import Record
from framework.errors import UserError, first_line

# Some chat templates print the date, which would make the tokens depend on the day of the run.
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = datetime(2024, 7, 26)
_MARK = "\ufdd1"
"""A Unicode noncharacter. Where a text first changes when a turn gains it, that turn is."""
_LOST = "the chat template rewrites earlier turns, so the assistant's cannot be found"

Render = Callable[..., str]


class ChatTemplate:
    def __init__(self, source: Source, encoder: Encoder) -> None:
        self._tokenizer, self._legacy = encoder.tokenizer, source.legacy
        if not self._tokenizer.chat_template:
            raise UserError(
                f"{source.path} holds chats, and the tokenizer has no template: set tokenizer.chat_template."
            )
        self._special = encoder.special_pattern
        self._added = any_of(token for token in self._tokenizer.get_added_vocab() if not token.isspace())
        self._templates: dict[bool, str] = {}

    def write(self, turns: list[Record], tools: list[Any] | None, notes: Counter[str]) -> tuple[str, list[int]]:
        """The text, and where in it each answer starts and stops. An answer includes whatever ends it."""
        render = partial(self._render, tools=tools)
        text, edges = render(turns), list[int]()
        if tools and text == self._render(turns):
            notes["chats whose tools the template leaves out"] += 1
        for index, turn in enumerate(turns):
            if turn["role"] != "assistant" or not index:
                continue
            if turn.get("tool_calls") and not self._legacy and text == render(_without_calls(turns, index)):
                notes["tool calls that the template leaves out"] += 1
                if not turn["content"].strip():  # The model would learn to say nothing.
                    continue
            span = self._answer(text, turns, index, render)
            if span is None:
                notes["answers that the template leaves out"] += 1
                continue
            start, stop, earliest = *span, max(edges, default=0)
            if not start or (start if self._legacy else stop) < earliest:
                raise Broken(_LOST)
            edges += [max(start, earliest), stop]
        return text, edges

    def _answer(self, text: str, turns: list[Record], index: int, render: Render) -> tuple[int, int] | None:
        asking, so_far = render(turns[:index], add_generation_prompt=True), render(turns[: index + 1])
        if self._legacy:
            return self._as_in_release_1(text, asking, so_far)
        content = turns[index]["content"].strip()
        is_open = so_far == asking or (content and so_far.rstrip().endswith(content))  # Only what follows can end it.
        if text.startswith(so_far) and so_far.startswith(asking) and not is_open:
            return len(asking), self._closed(so_far, len(asking))
        return self._aligned(text, turns, index, render)

    def _aligned(self, text: str, turns: list[Record], index: int, render: Render) -> tuple[int, int] | None:
        """For a template that writes a turn differently once others follow. It compares only what is near."""
        said = _place(text, turns, index, render)
        if said is None and not turns[index].get("tool_calls"):
            return None
        ask = partial(render, add_generation_prompt=True)
        asking, so_far = ask(turns[:index]), render(turns[: index + 1])
        heard, heard_there = _place(text, turns, index - 1, render), _place(asking, turns[:index], index - 1, ask)
        if heard is None or heard_there is None or (said is not None and heard > said):
            heard = heard_there = 0
        start = heard + _shared(text[heard:], asking[heard_there:])
        if start - heard < len(asking) - heard_there:  # The answer may begin as the rest of the prompt does.
            begins = _place(text, turns, index, render, at_start=True)
            start = min(start, start if begins is None or begins < heard else begins)

        said_there = _place(so_far, turns[: index + 1], index, render)
        if said is None or said_there is None:  # It only calls tools, and the template passes over its content.
            said, said_there = start, _shared(so_far, asking)
        following = _place(text, turns, index + 1, render, at_start=True) if index + 1 < len(turns) else None
        between = text[said : following if following is not None and following >= said else len(text)]
        return min(start, said), said + self._closer(between, so_far[said_there:], turns[index], render)

    def _closer(self, between: str, if_last: str, turn: Record, render: Render) -> int:
        """How much of the text `between` an answer and the next turn's content belongs to the answer."""
        if between == if_last or (if_last.strip() and between.startswith(if_last)):
            return self._closed(if_last, 0)
        shared, tokens = _shared(between, if_last), list(self._added.finditer(between))
        opening = render([{"role": "user", "content": _MARK}]).partition(_MARK)[0]
        if (
            if_last
            and shared == len(if_last)
            and not (tokens and tokens[0].start() == shared and tokens[0][0] not in opening)
        ):
            return shared  # White space ends it.
        if turn.get("tool_calls"):  # The calls may hold tokens of their own, so look from where the two texts part.
            usual = self._added.search(self._after_an_answer(render))
            inside = [token for token in tokens if token.end() <= shared]
            is_closed = (
                inside
                and usual
                and inside[-1][0] == usual[0]
                and not between[inside[-1].end() : shared].strip("<|[ \n")
            )
            tokens = inside[-1:] if is_closed else tokens[len(inside) :]
        if tokens:
            return tokens[0].end()
        # With no token to go by, the next turn's opening is the text that also stands before the first question.
        return len(between) - _shared(between[::-1], opening[::-1])

    def _after_an_answer(self, render: Render) -> str:
        turns = [
            {"role": role, "content": _MARK if role == "assistant" else "a"} for role in ("user", "assistant", "user")
        ]
        return render(turns).partition(_MARK)[2]

    def _closed(self, text: str, start: int) -> int:
        """The end of `text`, less the white space after a special token."""
        end = len(text.rstrip())
        return end if any(token.end() == end for token in self._special.finditer(text, start)) else len(text)

    def _as_in_release_1(self, text: str, asking: str, so_far: str) -> tuple[int, int]:
        start = _shared(text, asking)
        if text.startswith(so_far):
            return start, self._closed(so_far, start)
        if closer := self._special.search(text, start):
            return start, closer.end()
        raise Broken(_LOST)

    def _render(self, turns: list[Record], tools: list[Any] | None = None, **options: Any) -> str:
        from jinja2 import TemplateError

        if (template := self._templates.get(bool(tools))) is None:  # A tokenizer may have another one for tools.
            template = self._tokenizer.get_chat_template(tools=tools)
            template = self._templates[bool(tools)] = _NOW.sub(
                lambda call: repr(_FIXED_DAY.strftime(call[2])), template
            )
        try:
            return self._tokenizer.apply_chat_template(turns, tools, tokenize=False, chat_template=template, **options)
        except (TemplateError, TypeError, ValueError) as error:
            raise Broken(f"the chat template refuses this chat ({first_line(error)})") from None


def _shared(one: str, other: str) -> int:
    return len(other if one.startswith(other) else os.path.commonprefix([one, other]))  # noqa: RUF071


def _place(text: str, turns: list[Record], index: int, render: Render, *, at_start: bool = False) -> int | None:
    """Where a turn's content ends, or starts, in `text`. None if the template leaves it out."""
    content = turns[index]["content"]
    at = len(content) - len(content.lstrip()) if at_start else len(content.rstrip())
    marked = render(
        [*turns[:index], {**turns[index], "content": content[:at] + _MARK + content[at:]}, *turns[index + 1 :]]
    )
    return None if marked == text else _shared(text, marked)


def _without_calls(turns: list[Record], index: int) -> list[Record]:
    bare = {key: value for key, value in turns[index].items() if key != "tool_calls"}
    return [*turns[:index], bare, *turns[index + 1 :]]


def messages_of(value: Any, column: str, *, legacy: bool = False) -> list[Record]:
    """A chat's turns."""
    turns = _parsed(value)
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) and "role" in turn for turn in turns)):
        raise Broken(f"'{column}' is {value!r:.60}, where a list of turns with a role and a content is expected")
    turns = [{key: item for key, item in turn.items() if item is not None} for turn in turns]
    if not legacy:  # A turn that calls nothing may have an empty list, in which some templates see a call.
        turns = [
            {key: item for key, item in turn.items() if (key, item) != ("tool_calls", [])}
            for turn in _without_nulls(turns)
        ]
    # A turn that only calls a tool has no content.
    return [
        {**turn, "content": as_text(turn.get("content", "" if "tool_calls" in turn else None), "content")}
        for turn in turns
    ]


def tools_of(value: Any, notes: Counter[str]) -> list[Any] | None:
    """The definitions of a chat's tools. Datasets often hold them, or each of them, as JSON text."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    tools = _parsed(value)
    tools = [_parsed(tool) for tool in tools] if isinstance(tools, list) else tools
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        notes["chats whose 'tools' is no list of definitions, and is not used"] += 1
        return None
    return _without_nulls(tools) or None


def map_texts(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {change(key) if isinstance(key, str) else key: map_texts(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def _parsed(value: Any) -> Any:
    """CSV can hold a list only as JSON text. Text that is no JSON stays as it is, for the caller to refuse."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
    if is_too_deep(parsed):
        raise Broken(TOO_DEEP)
    return parsed


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object every key that any in its column has, and so does JSON that was written from it."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
