"""Render a chat with its template, and locate the assistant's answers in the rendered text."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from framework.config.data import Source
from framework.data.encoder import Encoder, any_of
from framework.data.readers import TOO_DEEP, is_too_deep
from framework.data.reading import BadRecordError, Record, as_text
from framework.system.errors import UserError, first_line

# Some chat templates print the date, which would make the tokens depend on the day of the run.
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = datetime(2024, 7, 26)
_MARK = "\ufdd1"
"""A Unicode noncharacter. To locate a turn, insert this into it and see where the rendered text first changes."""
_ANSWER_NOT_FOUND = "the chat template rewrites earlier turns, so the assistant's cannot be found"
_SHAREGPT_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "prompter", "user"), "user"),
    **dict.fromkeys(
        ("gpt", "chatgpt", "bard", "bing", "ai", "bot", "assistant", "model", "function_call"), "assistant"
    ),
    **dict.fromkeys(("tool", "observation"), "tool"),
}

_WINDOW = 8
"""A long chat is searched for answers this many exchanges at a time."""
_FLAGS = ("weight", "train", "training")
"""OpenAI's and Axolotl's keys, with which a turn says that it is no target. Others have `loss` or `masked`."""
Render = Callable[..., str]


class _Answer(NamedTuple):
    span: tuple[int, int] | None
    omissions: list[str]
    """What the template leaves out of the answer, under the names that the report counts."""


class ChatTemplate:
    def __init__(self, source: Source, encoder: Encoder) -> None:
        self._tokenizer = encoder.tokenizer
        if not self._tokenizer.chat_template:
            raise UserError(
                f"{source.path} holds chats, and the tokenizer has no template: set tokenizer.chat_template."
            )
        self._quoted = set(re.findall(r"""(?<=['"])\w+(?=\\?['"])""", str(self._tokenizer.chat_template)))
        self._special = encoder.special_pattern
        self._added = any_of(token for token in self._tokenizer.get_added_vocab() if not token.isspace())
        self._templates: dict[bool, str] = {}

    def render(self, turns: list[Record], tools: list[Any] | None, notes: Counter[str]) -> tuple[str, list[int]]:
        """The text, and the start and stop offset of each answer. An answer includes its terminator."""
        render = partial(self._render, tools=tools)
        turns = [turn | {"role": self._meant_by(turn["role"])} for turn in turns]
        text, edges = render(turns), list[int]()
        if tools and text == self._render(turns):
            notes["chats whose tools the template leaves out"] += 1
        _check_context(text, turns, render, notes)
        by_window = self._answers_by_window(text, turns, render) if len(turns) > 2 * _WINDOW else None
        answers = by_window or self._answers(text, turns, range(len(turns)), render)
        for index, answer in answers.items():
            notes.update(answer.omissions)
            if answer.span is None:
                continue
            start, stop, earliest = *answer.span, max(edges, default=0)
            if not start or stop < earliest:
                raise BadRecordError(_ANSWER_NOT_FOUND)
            if _is_target(turns[index]):
                edges += [max(start, earliest), stop]
        return text, edges

    def _meant_by(self, role: Any) -> Any:
        """The usual spelling of a role. One that the template itself tests for stays, unless it is the assistant's."""
        usual = _SHAREGPT_ROLES.get(str(role).strip().lower(), role)
        return role if usual not in (role, "assistant") and role in self._quoted else usual

    def _answers(self, text: str, turns: list[Record], among: range, render: Render) -> dict[int, _Answer]:
        """Locate the answers among these turns. Each costs a rendering of the chat up to it."""
        answers = {}
        for index in (index for index in among if index and turns[index]["role"] == "assistant"):
            turn, omissions = turns[index], []
            if turn.get("tool_calls") and text == render(_without_calls(turns, index)):
                omissions.append("tool calls that the template leaves out")
            if omissions and not turn["content"].strip():  # The model would learn to say nothing.
                answers[index] = _Answer(None, omissions)
                continue
            span = self._answer_span(text, turns, index, render)
            answers[index] = _Answer(span, omissions if span else [*omissions, "answers that the template leaves out"])
        return answers

    def _answers_by_window(self, text: str, turns: list[Record], render: Render) -> dict[int, _Answer] | None:
        """Find a long chat's answers in short ones: its first exchange, a few from the middle, and its last.

        Each window's text must continue the chat's where the window before it ended. If not, as with a template that
        numbers the turns, this gives None.
        """
        questions = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
        answers: dict[int, _Answer] = {}
        for first in range(0, len(questions), _WINDOW):
            start = questions[first] if first else 0
            stop = [*questions, len(turns)][min(first + _WINDOW, len(questions))]
            head, overlap = (questions[1], questions[first - 1]) if first else (0, 0)
            short = [*turns[:head], *turns[overlap:stop], *turns[max(stop, questions[-1]) :]]
            local, shift = render(short), overlap - head
            try:
                found = self._answers(local, short, range(head, stop - shift), render)
            except BadRecordError:
                return None
            spans = {index + shift: answer.span for index, answer in found.items() if answer.span}
            anchor = max((index for index in spans if index < start), default=None)
            known = answers[anchor].span if anchor is not None else None
            if first and not (anchor is not None and known):
                return None
            ours, theirs = (spans[anchor][1], known[1]) if anchor is not None and known else (0, 0)
            if not text.startswith(local[ours : max((end for _, end in spans.values()), default=0)], theirs):
                return None
            for index, (span, omissions) in found.items():
                if index + shift >= start:
                    answers[index + shift] = _Answer(
                        span and (span[0] + theirs - ours, span[1] + theirs - ours), omissions
                    )
        return answers

    def _answer_span(self, text: str, turns: list[Record], index: int, render: Render) -> tuple[int, int] | None:
        prompt, so_far = render(turns[:index], add_generation_prompt=True), render(turns[: index + 1])
        content = turns[index]["content"].strip()
        unterminated = so_far == prompt or (content and so_far.rstrip().endswith(content))  # The next turn ends it.
        if text.startswith(so_far) and so_far.startswith(prompt) and not unterminated:
            return len(prompt), self._trimmed_end(so_far, len(prompt))
        return self._aligned_span(text, turns, index, render)

    def _aligned_span(self, text: str, turns: list[Record], index: int, render: Render) -> tuple[int, int] | None:
        """Locate an answer by comparing only nearby text, for templates that change a turn once others follow it."""
        end = _content_offset(text, turns, index, render)
        if end is None and not turns[index].get("tool_calls"):
            return None
        render_prompt = partial(render, add_generation_prompt=True)
        prompt, so_far = render_prompt(turns[:index]), render(turns[: index + 1])
        # Where the previous turn's content ends, in the full text and in the prompt.
        previous = _content_offset(text, turns, index - 1, render)
        previous_in_prompt = _content_offset(prompt, turns[:index], index - 1, render_prompt)
        if previous is None or previous_in_prompt is None or (end is not None and previous > end):
            previous = previous_in_prompt = 0
        start = previous + _common_prefix(text[previous:], prompt[previous_in_prompt:])
        if start - previous < len(prompt) - previous_in_prompt:  # The answer may start like the rest of the prompt.
            content_start = _content_offset(text, turns, index, render, at_start=True)
            start = min(start, start if content_start is None or content_start < previous else content_start)

        end_so_far = _content_offset(so_far, turns[: index + 1], index, render)
        if end is None or end_so_far is None:  # The turn only calls tools, and the template omits its content.
            end, end_so_far = start, _common_prefix(so_far, prompt)
        following = _content_offset(text, turns, index + 1, render, at_start=True) if index + 1 < len(turns) else None
        between = text[end : following if following is not None and following >= end else len(text)]
        return min(start, end), end + self._terminator_length(between, so_far[end_so_far:], turns[index], render)

    def _terminator_length(self, between: str, if_last: str, turn: Record, render: Render) -> int:
        """How much of the text `between` an answer and the next turn's content belongs to the answer."""
        if between == if_last or (if_last.strip() and between.startswith(if_last)):
            return self._trimmed_end(if_last, 0)
        shared, tokens = _common_prefix(between, if_last), list(self._added.finditer(between))
        user_header = render([{"role": "user", "content": _MARK}]).partition(_MARK)[0]
        terminator_follows = tokens and tokens[0].start() == shared and tokens[0][0] not in user_header
        if if_last and shared == len(if_last) and not terminator_follows:
            return shared  # Whitespace ends the answer.
        if turn.get("tool_calls"):  # Calls may contain added tokens, so search from where the two texts diverge.
            usual = self._added.search(self._text_after_answer(render))
            inside = [token for token in tokens if token.end() <= shared]
            ends_as_usual = inside and usual and inside[-1][0] == usual[0]
            is_terminated = ends_as_usual and not between[inside[-1].end() : shared].strip("<|[ \n")
            tokens = inside[-1:] if is_terminated else tokens[len(inside) :]
        if tokens:
            return tokens[0].end()
        # Without an added token, the answer ends where the header of the next user turn starts.
        return len(between) - _common_prefix(between[::-1], user_header[::-1])

    def _text_after_answer(self, render: Render) -> str:
        question = {"role": "user", "content": "a"}
        return render([question, {"role": "assistant", "content": _MARK}, question]).partition(_MARK)[2]

    def _trimmed_end(self, text: str, start: int) -> int:
        """The length of `text`, without any whitespace that follows a final special token."""
        end = len(text.rstrip())
        return end if any(token.end() == end for token in self._special.finditer(text, start)) else len(text)

    def _render(self, turns: list[Record], tools: list[Any] | None = None, **options: Any) -> str:
        from jinja2 import TemplateError

        if (template := self._templates.get(bool(tools))) is None:  # A tokenizer may have a template for tools.
            original = self._tokenizer.get_chat_template(tools=tools)
            template = _NOW.sub(lambda call: repr(_FIXED_DAY.strftime(call[2])), original)
            self._templates[bool(tools)] = template
        try:
            return self._tokenizer.apply_chat_template(turns, tools, tokenize=False, chat_template=template, **options)
        except (TemplateError, TypeError, ValueError) as error:
            raise BadRecordError(f"the chat template refuses this chat ({first_line(error)})") from None


def _is_target(turn: Record) -> bool:
    for key in _FLAGS:
        if turn.get(key, 1) not in (0, 1):
            raise BadRecordError(f"a turn's {key} is {turn[key]!r:.40}, and only 0 and 1 can be trained on")
    return all(turn.get(key, 1) for key in _FLAGS) and turn.get("loss") is not False and not turn.get("masked")


def _check_context(text: str, turns: list[Record], render: Render, notes: Counter[str]) -> None:
    """Refuse a chat of which the template drops a question, as it may for an unknown role. Count other omissions."""
    at, omitted = 0, dict[str, bool]()
    for index, turn in enumerate(turns):
        role, content = turn["role"], turn["content"].strip()
        if role == "assistant" or not content:
            continue
        if role not in omitted and (found := text.find(content, at)) >= 0 and role in ("user", "system"):
            at = found + len(content)
            continue
        if role not in omitted:  # The template may have quoted it, or moved it. One rendering tells for the whole role.
            omitted[role] = _content_offset(text, turns, index, render) is None
        if omitted[role] and role not in ("system", "tool"):
            raise BadRecordError(f"the chat template leaves out the turns of the role {role!r:.40}")
        notes[f"{role} turns that the template leaves out"] += omitted[role]


def _common_prefix(one: str, other: str) -> int:
    return len(other if one.startswith(other) else os.path.commonprefix([one, other]))  # noqa: RUF071


def _content_offset(
    text: str, turns: list[Record], index: int, render: Render, *, at_start: bool = False
) -> int | None:
    """Where a turn's content ends (or starts) in `text`, or None if the template omits it."""
    content = turns[index]["content"]
    at = len(content) - len(content.lstrip()) if at_start else len(content.rstrip())
    marked_turn = {**turns[index], "content": content[:at] + _MARK + content[at:]}
    marked = render([*turns[:index], marked_turn, *turns[index + 1 :]])
    return None if marked == text else _common_prefix(text, marked)


def _without_calls(turns: list[Record], index: int) -> list[Record]:
    bare = {key: value for key, value in turns[index].items() if key != "tool_calls"}
    return [*turns[:index], bare, *turns[index + 1 :]]


def parse_messages(record: Record, column: str) -> list[Record]:
    """Parse and validate a chat's turns."""
    turns = _parse_json(value := record[column])
    if isinstance(turns, list):
        turns = [_with_role_and_text(turn) if isinstance(turn, dict) else turn for turn in _without_nulls(turns)]
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) and "role" in turn for turn in turns)):
        expected = "a list of turns with a role and a content"
        raise BadRecordError(f"'{column}' is {value!r:.60}, where {expected} is expected")
    # Some templates take an empty `tool_calls` list for a call.
    turns = [dict(pair for pair in turn.items() if pair != ("tool_calls", [])) for turn in turns]
    # A turn that only calls a tool has no content.
    return [
        {**turn, "content": as_text(turn.get("content", "" if "tool_calls" in turn else None), "content")}
        for turn in turns
    ]


def _with_role_and_text(turn: Record) -> Record:
    """Convert a turn of ShareGPT, which has `from` and `value`, or of OpenAI's API, whose content is in parts."""
    if "role" not in turn and "from" in turn:
        if not (role := _SHAREGPT_ROLES.get(str(turn["from"]).lower())):
            raise BadRecordError(f"a turn is from {turn['from']!r:.40}, and not from {', '.join(_SHAREGPT_ROLES)}")
        others = {key: item for key, item in turn.items() if key not in ("from", "value")}
        turn = others | {"role": role} | ({"content": turn["value"]} if "value" in turn else {})
    if not isinstance(parts := turn.get("content"), list):
        return turn
    return turn | {"content": "".join(map(_text_of_part, parts))}


def _text_of_part(part: Any) -> str:
    if not isinstance(part, dict):
        return as_text(part, "content")
    if part.get("type", "text") not in ("text", "input_text", "output_text"):
        raise BadRecordError(f"a turn has a part of the type {part['type']!r:.40}, and only text is trained on")
    return as_text(part.get("text"), "text")


def parse_tools(value: Any, notes: Counter[str]) -> list[Any] | None:
    """Parse a chat's tool definitions. Datasets often store the list, or each definition, as a JSON string."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    tools = _parse_json(value)
    tools = [_parse_json(tool) for tool in tools] if isinstance(tools, list) else tools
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


def _parse_json(value: Any) -> Any:
    """Parse a JSON string, which is how CSV stores a list. Invalid JSON is returned as is, for the caller to refuse."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
    if is_too_deep(parsed):
        raise BadRecordError(TOO_DEEP)
    return parsed


def _without_nulls(value: Any) -> Any:
    """Drop null values. Arrow adds them for every key that any object in the column has, also in its JSON exports."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
