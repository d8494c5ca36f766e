"""The `tokenizer` and `data` sections."""

from typing import Literal

from framework.config.values import Count, Fraction, Positive, Section, Switch


class TokenizerTraining(Section):
    kind: Literal["bpe", "char"] = "bpe"
    vocab_size: Count = 8192


class TokenizerConfig(Section):
    pretrained: str | None = None
    train: TokenizerTraining | None = None


class Source(Section):
    path: str
    name: str | None = None
    column: str = "text"
    weight: Positive | None = None


class Validation(Section):
    fraction: Fraction | None = None
    sources: tuple[Source, ...] | None = None


class DataConfig(Section):
    seq_len: Count = 1024
    sources: tuple[Source, ...] = ()
    validation: Validation | None = Validation(fraction=0.01)
    isolate_documents: Switch = "auto"
