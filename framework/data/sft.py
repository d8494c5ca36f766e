"""Supervised fine-tuning examples, in which only some tokens are targets: prompt-completion pairs and chats."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import Self

import numpy as np

from framework.config.data import Source
from framework.data.chat import ChatTemplate, map_texts, parse_messages, parse_tools
from framework.data.encoder import SPLIT_MARK, Encoder, code_points
from framework.data.reading import BadRecordError, Record, as_text
from framework.data.token_store import EncodedBatch
from framework.data.tokenizing import encode_in_threads
from framework.system import limits

LONG_PROMPTS = "prompts longer than the context"


@dataclass(frozen=True)
class Example:
    parts: list[str]
    """The text before the prompt, the prompt, and the text after it. Then target and context text alternate."""
    words: int


class ExampleEncoder:
    def __init__(self, source: Source, encoder: Encoder, seq_len: int) -> None:
        self._source, self._encoder, self._length = source, encoder, seq_len + 1
        self._template = ChatTemplate(source, encoder) if source.messages else None

    @classmethod
    def of(cls, source: Source, encoder: Encoder, seq_len: int) -> Self | None:
        """None for a source of plain documents."""
        return cls(source, encoder, seq_len) if source.has_examples else None

    def parse(self, record: Record, notes: Counter[str]) -> Example | None:
        """Return None if the record has no targets. Examples have a lower limit, as each is tokenized in one piece."""
        length = sum(len(value if isinstance(value, str) else repr(value)) for value in record.values())
        if length > limits.EXAMPLE_CHARACTERS:
            raise BadRecordError(f"an example is longer than the limit of {limits.EXAMPLE_CHARACTERS:,} characters")
        example = self._chat(record, self._template, notes) if self._template else self._pair(record)
        if example is None:
            notes["examples with nothing to learn left out"] += 1
        return example

    def encode(self, examples: Iterable[Example]) -> Iterator[EncodedBatch]:
        return encode_in_threads(self._encode, examples, lambda example: sum(map(len, example.parts)))

    def _escape(self, text: str) -> str:
        return text if self._source.special_tokens else self._encoder.escape(text)

    def _pair(self, record: Record) -> Example | None:
        source, texts = self._source, template_values(record, self._source)
        pairs = ((literal, self._escape(texts[name])) for literal, name in source.template_parts)
        *context, completion = chain.from_iterable(pairs)
        at = 2 * source.columns.index(source.prompt or "") + 1
        parts = ["".join(context[:at]), context[at], "".join(context[at + 1 :]), completion]
        return Example(parts, sum(len(text.split()) for text in texts.values())) if completion.strip() else None

    def _chat(self, record: Record, template: ChatTemplate, notes: Counter[str]) -> Example | None:
        parsed = parse_messages(record, str(self._source.messages))
        messages = [{key: map_texts(self._escape, item) for key, item in turn.items()} for turn in parsed]
        tools = parse_tools(record.get("tools"), notes) if self._source.optional_columns else None
        text, edges = template.render(messages, map_texts(self._escape, tools), notes)
        if not edges:
            return None
        prompt, *turns = (text[start:stop] for start, stop in pairwise([0, *edges]))
        question = next((turn["content"].strip() for turn in messages if turn["role"] == "user"), "")
        context = prompt.rpartition(question) if question and question in prompt else ("", prompt, "")
        return Example([*context, *turns], sum(len(turn["content"].split()) for turn in messages))

    def _encode(self, examples: list[Example]) -> EncodedBatch:
        notes: Counter[str] = Counter()
        fitted = [self._fit(example, notes) for example in examples]
        parts = [part for example, _ in fitted for part in example]
        is_target = [index % 2 == 1 and index > 1 for example, _ in fitted for index in range(len(example))]
        ids = np.fromiter(chain.from_iterable(parts), np.int64)
        lengths = [sum(map(len, example)) for example, _ in fitted]
        size = sum(len(part.replace(SPLIT_MARK, "").encode()) for example in examples for part in example.parts)
        notes += self._encoder.losses(code_points(part for example in examples for part in example.parts), ids)
        targets = np.repeat(is_target, [len(part) for part in parts])
        return EncodedBatch(ids, lengths, [True] * len(fitted), [words for _, words in fitted], size, targets, notes)

    def _fit(self, example: Example, notes: Counter[str]) -> tuple[list[list[int]], float]:
        """The ids of each part, truncated to the context length, and the number of words that remain."""
        encoder, is_chat = self._encoder, bool(self._source.messages)
        before, prompt, after, *turns = encoder.encode_parts(example.parts)
        opening = [] if is_chat else encoder.opening  # A chat template adds its own BOS token.
        if before[: len(opening)] != opening:
            before = opening + before
        if not (before or prompt or after):
            before = [encoder.eos]  # The first token cannot be a target.
        if not turns[-1] or turns[-1][-1] not in (encoder.special.values() if is_chat else [encoder.eos]):
            turns[-1].append(encoder.eos)
        context = len(before) + len(prompt) + len(after)
        total = context + sum(map(len, turns))
        notes[LONG_PROMPTS] += context >= self._length

        if total > self._length and len(turns) > 1:
            fits = sum(context + size <= self._length for size in accumulate(map(len, turns)))
            turns = turns[: max(1, fits - 1 + fits % 2)]
            notes["chats that lost their last turns"] += 1
        if (excess := context + sum(map(len, turns)) - self._length) > 0:
            notes["prompts cut to fit"] += 1
            prompt = self._shorten(prompt, max(len(prompt) - excess, 0 if before or after else 1))
            if (room := self._length - len(prompt) - len(turns[0])) < len(before) + len(after):
                # Drop the template's own text next, except for the last token before the completion.
                before, prompt, after = [], [], (before + prompt + after)[-max(room, 1) :]
                notes["completions cut to fit"] += len(turns[0]) >= self._length
                turns = [turns[0][: self._length - 1]]
        parts = [before, prompt, after, *turns]
        return parts, example.words * sum(map(len, parts)) / total

    def _shorten(self, ids: list[int], size: int) -> list[int]:
        head = {"start": 0, "middle": size // 2, "end": size}[self._source.truncate_prompt]
        return ids[:head] + ids[len(ids) - (size - head) :]


def template_values(record: Record, source: Source) -> dict[str, str]:
    """Each column that the template names as text. Columns other than prompt and completion may be numbers."""
    others = record.keys() - {source.prompt, source.completion}
    return {
        name: str(value) if name in others and isinstance(value, int | float) else as_text(value, name)
        for name, value in record.items()
    }
