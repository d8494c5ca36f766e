"""A thread-safe snapshot of a tokenizer for the data pipeline. Later changes to the original do not affect it."""

import json
import re
import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import xxhash
from tokenizers import Tokenizer, models

from framework.system.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

HFTokenizer: TypeAlias = "PreTrainedTokenizerBase"

SPLIT_MARK = "\ufdd0"
"""A Unicode noncharacter. Inserted into a special token's text, it makes the two halves be tokenized separately."""
BARE_IDS = "bare_ids"
"""This setting marks the tokenizer of a run that has only token files. It knows no text, and no end of a document."""


UNKNOWN_TOKENS = "unknown tokens"
DROPPED_CHARACTERS = "characters that the tokenizer drops"
_CHANGED_CHARACTERS = "characters that the tokenizer changes"


def digest(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())


def tokenizer_fingerprint(tokenizer: HFTokenizer) -> str:
    """Hash everything about a tokenizer that decides token ids."""
    if backend := _backend(tokenizer):
        head, _, model = backend.to_str().partition(',"model":{')  # The model comes last, and is slow to parse.
        state = json.loads(head + "}")
        rules = [xxhash.xxh3_128_hexdigest(model.encode())]
        rules += [state[part] for part in ("normalizer", "pre_tokenizer", "added_tokens")]
    else:
        rules = [type(tokenizer).__name__, tokenizer.get_vocab(), tokenizer.encode("A façade,  2024\n\tof Text")]
    return digest(rules, _opening(tokenizer), tokenizer.eos_token_id)


def _backend(tokenizer: HFTokenizer) -> Tokenizer | None:
    return getattr(tokenizer, "backend_tokenizer", None)


def _opening(tokenizer: HFTokenizer) -> list[int]:
    """The ids that the tokenizer puts before a text, such as Llama's BOS token."""
    bare, full = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    return next((full[:at] for at in range(len(full)) if full[at : at + len(bare)] == bare), [])


def code_points(texts: Iterable[str]) -> np.ndarray:
    return np.frombuffer("".join(texts).encode("utf-32-le"), "<u4")


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


class Encoder:
    def __init__(self, tokenizer: HFTokenizer) -> None:
        if tokenizer.eos_token_id is None:
            raise UserError("The tokenizer has no end-of-text token: set its eos_token.")
        self.tokenizer, self._backend = tokenizer, _backend(tokenizer)
        self._copies: dict[bool, Tokenizer] = {}
        self._fates: dict[str, str | None] = {SPLIT_MARK: None}
        self._copying = threading.Lock()
        self.fingerprint = tokenizer_fingerprint(tokenizer)
        self.eos: int = tokenizer.eos_token_id
        has_unknown = tokenizer.unk_token_id not in (None, self.eos, tokenizer.bos_token_id)
        self.unknown = tokenizer.unk_token_id if has_unknown else -1
        self.opening = _opening(tokenizer)
        self.has_bare_ids = bool(tokenizer.init_kwargs.get(BARE_IDS))
        self.vocabulary: dict[str, int] = tokenizer.get_vocab()
        self.size = max(self.vocabulary.values()) + 1
        self.special = {token.content: id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.special_pattern = any_of(self.special)

    def encode(self, texts: Sequence[str], *, special: bool = False) -> list[list[int]]:
        """Encode each text without BOS or EOS. Unless `special` is set, special tokens in it are ordinary text."""
        encoded = self._encode(texts, special)
        if not special and self._unsplittable_special:
            for index, text in enumerate(texts):
                if self._unsplittable_special.search(text):
                    encoded[index] = list(chain.from_iterable(self._encode(self.escape(text).split(SPLIT_MARK), False)))
        return encoded

    def encode_parts(self, parts: Sequence[str]) -> list[list[int]]:
        """Encode the parts as one text, with special tokens. Each token is assigned to the part in which it ends."""
        if self._backend is None:
            return [list(chain.from_iterable(self._encode(part.split(SPLIT_MARK), True))) for part in parts]
        edges = list(accumulate(map(len, parts)))
        divided: list[list[int]] = [[] for _ in parts]
        offset = 0
        halves = "".join(parts).split(SPLIT_MARK)
        encodings = self._backend_copy(special=True).encode_batch(halves, add_special_tokens=False)
        for half, encoding in zip(halves, encodings, strict=True):
            for id, (_, end) in zip(encoding.ids, encoding.offsets, strict=True):
                divided[bisect_left(edges, offset + end)].append(id)
            offset += len(half) + 1
        return divided

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        if self._backend:
            return self._backend.decode(ids, skip_special_tokens=not special)
        return self.tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def losses(self, characters: np.ndarray, ids: np.ndarray) -> Counter[str]:
        """Counts of what these code points have lost in becoming `ids`."""
        notes = Counter({UNKNOWN_TOKENS: int((ids == self.unknown).sum())})
        if self._backend and isinstance(self._backend.model, models.WordLevel):  # It knows words, and no characters.
            return notes
        counts = np.bincount(characters)
        for character in map(chr, counts.nonzero()[0]):
            if character not in self._fates:
                self._fates[character] = self._fate_of(character)
            if fate := self._fates[character]:
                notes[fate] += int(counts[ord(character)])
        return notes

    def _fate_of(self, character: str) -> str | None:
        """Many tokenizers strip the white space at a text's ends, so that is tried between letters."""
        (ids,) = self._encode([f"a{character}a" if character.isspace() else character], False)
        if self.unknown in ids or character in (decoded := self.decode(ids)):
            return None
        return _CHANGED_CHARACTERS if decoded.strip() or character.isspace() else DROPPED_CHARACTERS

    def escape(self, text: str) -> str:
        """Insert `SPLIT_MARK` into each special token in the text, so that it is encoded as ordinary text."""
        return self.special_pattern.sub(lambda match: match[0][0] + SPLIT_MARK + match[0][1:], text)

    def is_unsplittable(self, special: str) -> bool:
        return bool(self._unsplittable_special and self._unsplittable_special.search(special))

    def _encode(self, texts: Sequence[str], special: bool) -> list[list[int]]:
        if self._backend is None:
            options = {"add_special_tokens": False, "split_special_tokens": not special, "verbose": False}
            return [self.tokenizer.encode(text, **options) for text in texts]
        backend = self._backend_copy(special=special)
        return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]

    @cached_property
    def _unsplittable_special(self) -> re.Pattern[str] | None:
        """Matches special tokens that even ordinary text encodes to, as `</s>` does in a Unigram vocabulary."""
        spellings = [spelling for spelling, id in self.special.items() if id != self.unknown]
        encoded = zip(spellings, self._encode(spellings, False), strict=True)
        found = [spelling for spelling, ids in encoded if self.special[spelling] in ids]
        return any_of(found) if found else None

    def _backend_copy(self, *, special: bool) -> Tokenizer:
        with self._copying:  # A copy takes tens of megabytes, and the tokenizing threads all start at once.
            if special not in self._copies:
                self._copies[special] = self._copy_backend(special=special)
        return self._copies[special]

    def _copy_backend(self, *, special: bool) -> Tokenizer:
        backend = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        backend.encode_special_tokens = not special
        backend.no_padding()
        backend.no_truncation()
        backend.post_processor = None  # It may trim spaces from the offsets.
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None  # BPE dropout uses an unseeded random generator.
        return backend
