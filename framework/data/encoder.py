"""A tokenizer as the data layer uses it: many threads at once, and deaf to later changes of the original."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Any

import xxhash
from tokenizers import Tokenizer

from framework.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SEAM = "\ufdd0"
"""A Unicode noncharacter. Put inside a special token's spelling, it marks where to tokenize the halves apart."""


def digest(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())


def tokenizer_fingerprint(tokenizer: "PreTrainedTokenizerBase") -> str:
    """A hash of what decides token ids."""
    if backend := _backend(tokenizer):
        head, _, model = backend.to_str().partition(',"model":{')  # It comes last, and is slow to parse.
        state = json.loads(head + "}")
        rules = [xxhash.xxh3_128_hexdigest(model.encode())]
        rules += [state[part] for part in ("normalizer", "pre_tokenizer", "added_tokens")]
    else:
        rules = [type(tokenizer).__name__, tokenizer.get_vocab(), tokenizer.encode("A façade,  2024\n\tof Text")]
    return digest(rules, _opening(tokenizer), tokenizer.eos_token_id)


def _backend(tokenizer: "PreTrainedTokenizerBase") -> Tokenizer | None:
    return getattr(tokenizer, "backend_tokenizer", None)


def _opening(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """What the tokenizer puts before a text, such as Llama's beginning-of-text token."""
    bare, full = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    return next((full[:at] for at in range(len(full)) if full[at : at + len(bare)] == bare), [])


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


class Encoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        if tokenizer.eos_token_id is None:
            raise UserError("The tokenizer has no end-of-text token: set its eos_token.")
        self.tokenizer = tokenizer
        self.fingerprint = tokenizer_fingerprint(tokenizer)
        self.eos: int = tokenizer.eos_token_id
        self.unknown = (
            -1 if tokenizer.unk_token_id in (None, self.eos, tokenizer.bos_token_id) else tokenizer.unk_token_id
        )
        self.opening = _opening(tokenizer)
        self.vocabulary: dict[str, int] = tokenizer.get_vocab()
        self.size = max(self.vocabulary.values()) + 1
        self.special = {token.content: id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.special_pattern = any_of(self.special)

    def encode(self, texts: Sequence[str], *, special: bool = False) -> list[list[int]]:
        """The ids of each text, with nothing added. Without `special`, a special token's spelling is plain text."""
        encoded = self._encode(texts, special)
        if not special and self._in_the_model:
            for index, text in enumerate(texts):
                if self._in_the_model.search(text):
                    encoded[index] = [id for ids in self._encode(self.defuse(text).split(SEAM), False) for id in ids]
        return encoded

    def encode_parts(self, parts: Sequence[str]) -> list[list[int]]:
        """The ids of the parts as one text whose special tokens count. A token belongs to the part that it ends in."""
        if not self.has_offsets:
            return [list(chain.from_iterable(self._encode(part.split(SEAM), True))) for part in parts]
        edges = list(accumulate(map(len, parts)))
        divided: list[list[int]] = [[] for _ in parts]
        offset = 0
        halves = "".join(parts).split(SEAM)
        for half, encoding in zip(halves, self._parsing.encode_batch(halves, add_special_tokens=False), strict=True):
            for id, (_, end) in zip(encoding.ids, encoding.offsets, strict=True):
                divided[bisect_left(edges, offset + end)].append(id)
            offset += len(half) + 1
        return divided

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        if backend := _backend(self.tokenizer):
            return backend.decode(ids, skip_special_tokens=not special)
        return self.tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def defuse(self, text: str) -> str:
        """The text with a seam in each special token's spelling."""
        return self.special_pattern.sub(lambda match: match[0][0] + SEAM + match[0][1:], text)

    @property
    def has_offsets(self) -> bool:
        return _backend(self.tokenizer) is not None

    def _encode(self, texts: Sequence[str], special: bool) -> list[list[int]]:
        if not self.has_offsets:
            options = {"add_special_tokens": False, "split_special_tokens": not special, "verbose": False}
            return [self.tokenizer.encode(text, **options) for text in texts]
        backend = self._parsing if special else self._literal
        return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]

    @cached_property
    def _in_the_model(self) -> re.Pattern[str] | None:
        """Spellings that give their special token even as plain text, as `</s>` does in a Unigram vocabulary."""
        spellings = [spelling for spelling, id in self.special.items() if id != self.unknown]
        encoded = zip(spellings, self._encode(spellings, False), strict=True)
        found = [spelling for spelling, ids in encoded if self.special[spelling] in ids]
        return any_of(found) if found else None

    @cached_property
    def _parsing(self) -> Tokenizer:
        backend = self._copy()
        backend.encode_special_tokens = False
        return backend

    @cached_property
    def _literal(self) -> Tokenizer:
        backend = self._copy()
        backend.encode_special_tokens = True
        return backend

    def _copy(self) -> Tokenizer:
        backend = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        backend.no_padding()
        backend.no_truncation()
        backend.post_processor = None  # It may trim spaces from the offsets.
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None  # BPE dropout draws from a generator that has no seed.
        return backend
