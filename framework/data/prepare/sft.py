"""Examples of which only a part is learnt: a prompt with its completion, or a chat."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise

import numpy as np

from framework import limits
from framework.config.data import Source
from framework.data.chat import ChatTemplate, map_texts, messages_of, tools_of
from framework.data.encoder import SEAM, Encoder
from framework.data.readers import Broken, Reading, as_text
from framework.data.readers.reading import Record
from framework.data.store import Encoded
from framework.data.tokenizing import in_threads

LONG_PROMPTS = "prompts longer than the context"


@dataclass(frozen=True)
class Example:
    parts: list[str]
    """The text before the prompt, the prompt and the text after it. Then, by turns, text to learn and text to read."""
    words: int


class Examples:
    def __init__(self, source: Source, encoder: Encoder, seq_len: int) -> None:
        self._source, self._encoder, self._length = source, encoder, seq_len + 1
        self._template = ChatTemplate(source, encoder) if source.messages else None

    def read(self, records: Iterable[Record], reading: Reading) -> Iterator[Example]:
        for record in records:
            try:
                _check_length(record)
                example = self._chat(record, self._template, reading.notes) if self._template else self._pair(record)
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

    def _chat(self, record: Record, template: ChatTemplate, notes: Counter[str]) -> Example | None:
        column, legacy = str(self._source.messages), self._source.legacy
        messages = messages_of(record[column], column, legacy=legacy)
        if legacy:
            messages = [{**turn, "content": self._quote(turn["content"])} for turn in messages]
        else:
            messages = [{key: map_texts(self._quote, item) for key, item in turn.items()} for turn in messages]
        tools = tools_of(record.get("tools"), notes) if self._source.optional_columns else None
        text, edges = template.write(messages, map_texts(self._quote, tools), notes)
        if not edges:
            return None
        prompt, *turns = (text[start:stop] for start, stop in pairwise([0, *edges]))
        asked = next((turn["content"].strip() for turn in messages if turn["role"] == "user"), "")
        opening = prompt.rpartition(asked) if asked and asked in prompt else ("", prompt, "")
        return Example([*opening, *turns], sum(len(turn["content"].split()) for turn in messages))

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


def _check_length(record: Record) -> None:
    """The limit of a record would let one example take more memory than a machine has."""
    if (
        sum(len(value if isinstance(value, str) else repr(value)) for value in record.values())
        > limits.EXAMPLE_CHARACTERS
    ):
        raise Broken(f"an example is longer than the limit of {limits.EXAMPLE_CHARACTERS:,} characters")
