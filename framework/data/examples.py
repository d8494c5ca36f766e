"""Examples of which only a part is learnt: a prompt with its completion, or a chat."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from framework.config.data import Source
from framework.data.encoder import SEAM, Encoder
from framework.data.readers import Broken, Reading, as_text
from framework.data.readers.reading import Record
from framework.data.store import Encoded
from framework.data.tokenizing import in_threads
from framework.errors import UserError, first_line

LONG_PROMPTS = "prompts longer than the context"
# Some chat templates print the date, which would make the tokens depend on the day of the run.
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = datetime(2024, 7, 26)


@dataclass(frozen=True)
class Example:
    parts: list[str]
    """The text before the prompt, the prompt and the text after it. Then, by turns, text to learn and text to read."""
    words: int


class Examples:
    def __init__(self, source: Source, encoder: Encoder, seq_len: int) -> None:
        self._source, self._encoder, self._length = source, encoder, seq_len + 1
        if source.messages and not encoder.tokenizer.chat_template:
            raise UserError(
                f"{source.path} holds chats, and the tokenizer has no template: set tokenizer.chat_template."
            )
        template = encoder.tokenizer.get_chat_template() if source.messages else ""
        self._template = _NOW.sub(lambda call: repr(_FIXED_DAY.strftime(call[2])), template)

    def read(self, records: Iterable[Record], reading: Reading) -> Iterator[Example]:
        for record in records:
            try:
                example = self._chat(record) if self._source.messages else self._pair(record)
            except Broken as cause:
                reading.problem(cause)
                continue
            if example:
                yield example
            else:
                reading.notes["examples with nothing to learn left out"] += 1

    def encode(self, examples: Iterable[Example]) -> Iterator[Encoded]:
        return in_threads(self._encode, examples, lambda example: sum(map(len, example.parts)))

    def _quote(self, text: str) -> str:
        return text if self._source.special_tokens else self._encoder.defuse(text)

    def _pair(self, record: Record) -> Example | None:
        source, texts = self._source, columns_of(record, self._source)
        *context, completion = (
            text for literal, name in source.template_parts for text in (literal, self._quote(texts[name]))
        )
        at = 2 * source.columns.index(source.prompt or "") + 1
        parts = ["".join(context[:at]), context[at], "".join(context[at + 1 :]), completion]
        return Example(parts, sum(len(text.split()) for text in texts.values())) if completion.strip() else None

    def _chat(self, record: Record) -> Example | None:
        ((column, value),) = record.items()
        messages = [{**turn, "content": self._quote(turn["content"])} for turn in messages_of(value, column)]
        text = self._render(messages)
        edges = [0]
        for index, turn in enumerate(messages):
            if turn["role"] == "assistant" and index:
                asking = self._render(messages[:index], add_generation_prompt=True)
                start = len(asking if text.startswith(asking) else os.path.commonprefix([text, asking]))  # noqa: RUF071
                if start < edges[-1] or not start:
                    raise Broken("the chat template rewrites earlier turns, so the assistant's cannot be found")
                edges += [start, self._turn_end(text, start, self._render(messages[: index + 1]))]
        if len(edges) == 1:
            return None
        prompt, *turns = (text[start:stop] for start, stop in pairwise(edges))
        asked = next((turn["content"].strip() for turn in messages if turn["role"] == "user"), "")
        opening = prompt.rpartition(asked) if asked and asked in prompt else ("", prompt, "")
        return Example([*opening, *turns], sum(len(turn["content"].split()) for turn in messages))

    def _turn_end(self, text: str, start: int, so_far: str) -> int:
        """After the token that closes the turn. Some templates write the last turn unlike the others."""
        closers = self._encoder.special_pattern
        if not text.startswith(so_far):
            if closer := closers.search(text, start):
                return closer.end()
            raise Broken("the chat template rewrites earlier turns, so the assistant's cannot be found")
        end = len(so_far.rstrip())
        return end if any(closer.end() == end for closer in closers.finditer(so_far, start)) else len(so_far)

    def _render(self, messages: list[Record], **options: Any) -> str:
        from jinja2 import TemplateError

        try:
            render = self._encoder.tokenizer.apply_chat_template
            return render(messages, tokenize=False, chat_template=self._template, **options)
        except (TemplateError, TypeError) as error:
            raise Broken(f"the chat template refuses this chat ({first_line(error)})") from None

    def _encode(self, examples: list[Example]) -> Encoded:
        notes: Counter[str] = Counter()
        fitted = [self._fit(example, notes) for example in examples]
        parts = [part for example, _ in fitted for part in example]
        learnt = [index % 2 == 1 and index > 1 for example, _ in fitted for index in range(len(example))]
        ids = np.fromiter(chain.from_iterable(parts), np.int64)
        lengths = [sum(map(len, example)) for example, _ in fitted]
        size = sum(len(part.replace(SEAM, "").encode()) for example in examples for part in example.parts)
        targets = np.repeat(learnt, [len(part) for part in parts])
        return Encoded(ids, lengths, [True] * len(fitted), [words for _, words in fitted], size, targets, notes)

    def _fit(self, example: Example, notes: Counter[str]) -> tuple[list[list[int]], float]:
        """The ids of each part, within the context, and the words that they stand for."""
        encoder, is_chat = self._encoder, bool(self._source.messages)
        before, prompt, after, *turns = encoder.encode_parts(example.parts)
        opening = [] if is_chat else encoder.opening  # A chat template writes its own.
        if before[: len(opening)] != opening:
            before = opening + before
        if not (before or prompt or after):
            before = [encoder.eos]  # The first token cannot be a target.
        if not turns[-1] or turns[-1][-1] not in (encoder.special.values() if is_chat else [encoder.eos]):
            turns[-1].append(encoder.eos)
        context = len(before) + len(prompt) + len(after)
        whole = context + sum(map(len, turns))
        notes[LONG_PROMPTS] += context >= self._length

        if whole > self._length and len(turns) > 1:
            fits = sum(context + size <= self._length for size in accumulate(map(len, turns)))
            turns = turns[: max(1, fits - 1 + fits % 2)]
            notes["chats that lost their last turns"] += 1
        if (excess := context + sum(map(len, turns)) - self._length) > 0:
            notes["prompts cut to fit"] += 1
            prompt = self._shorten(prompt, max(len(prompt) - excess, 0 if before or after else 1))
            if (room := self._length - len(prompt) - len(turns[0])) < len(before) + len(after):
                # The template's own text goes next, but for the token that the completion follows.
                before, prompt, after = [], [], (before + prompt + after)[-max(room, 1) :]
                notes["completions cut to fit"] += len(turns[0]) >= self._length
                turns = [turns[0][: self._length - 1]]
        parts = [before, prompt, after, *turns]
        return parts, example.words * sum(map(len, parts)) / whole

    def _shorten(self, ids: list[int], size: int) -> list[int]:
        head = {"start": 0, "middle": size // 2, "end": size}[self._source.truncate_prompt]
        return ids[:head] + ids[len(ids) - (size - head) :]


def columns_of(record: Record, source: Source) -> dict[str, str]:
    """The text of each column that the template names. Those beside the prompt and completion may be numbers."""
    others = record.keys() - {source.prompt, source.completion}
    return {
        name: str(value) if name in others and isinstance(value, int | float) else as_text(value, name)
        for name, value in record.items()
    }


def messages_of(value: Any, column: str) -> list[Record]:
    """A chat's turns. CSV can only hold them as JSON text."""
    try:
        turns = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        turns = None
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) and "role" in turn for turn in turns)):
        raise Broken(f"'{column}' is {value!r:.60}, where a list of turns with a role and a content is expected")
    # Arrow gives every turn each key that any has, and a turn that only calls a tool has no content.
    turns = [{key: item for key, item in turn.items() if item is not None} for turn in turns]
    return [
        {**turn, "content": as_text(turn.get("content", "" if "tool_calls" in turn else None), "content")}
        for turn in turns
    ]
