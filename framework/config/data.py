"""The `tokenizer` and `data` sections."""

import codecs
import re
from string import Formatter
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from framework import limits
from framework.config.values import (
    CorrectedSection,
    Count,
    Fraction,
    LocalPath,
    NameOrPath,
    NonNegative,
    Point,
    Section,
    Switch,
    Url,
    Whole,
    at_most,
)
from framework.errors import UserError, suggest
from framework.redaction import has_user

Format = Literal[
    "text",
    "jsonl",
    "json",
    "csv",
    "tsv",
    "parquet",
    "arrow",
    "lance",
    "hub",
    "megatron",
    "nanogpt",
    "llmc",
    "datatrove",
]
# Every query is redacted when it is stored. These are refused as well, since a signed URL expires during a run.
_SIGNED = re.compile(r"(?i)://.*[?&][\w-]*(sig|token|key|secret|auth|pass)[\w-]*=")


class TokenizerTraining(Section):
    kind: Literal["bpe", "char"] = "bpe"
    """Byte-level BPE, or one token a character."""
    vocab_size: Annotated[Count, at_most(limits.VOCABULARY)] = 8192
    """The most tokens that it may have, the end-of-text token included."""
    sample_size: Count = 100_000_000
    """The most characters that it learns from, spread over the training sources and their files."""

    @model_validator(mode="after")
    def _holds_the_alphabet(self) -> Self:
        least = 257 if self.kind == "bpe" else 3
        if self.vocab_size < least:
            raise ValueError(f"vocab_size is {self.vocab_size}, but a {self.kind} tokenizer needs at least {least}")
        return self


class TokenizerConfig(Section):
    pretrained: NameOrPath | None = None
    """A hub id, a folder or a `tokenizer.json`. By default the model's own."""
    train: TokenizerTraining | None = None
    """Train a tokenizer on the training sources. `{}` takes the defaults."""
    add_tokens: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """New tokens. Each is matched wherever a document spells it."""
    chat_template: str | None = None
    """A Jinja chat template to use in place of the tokenizer's own."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        self.at_most_one_of("pretrained", "train")
        return self


class Source(CorrectedSection):
    path: Annotated[Url, Field(min_length=1)]
    """A file, folder, glob or fsspec URL, a hub dataset's name, or `stdlib://*.py` for Python's own source."""
    name: Annotated[Url, Field(min_length=1)] | None = None
    """Names the source in stages, metrics and checkpoints. By default its place in the list: `source0`, `source1`."""
    weight: NonNegative | None = None
    """Its share of the samples, relative to the other weights. By default the number of samples that it holds."""
    format: Format | None = None
    """By default each file's suffix decides, and an unknown suffix means plain text."""
    column: str | None = None
    """The column that holds the text, by default `text`. For tokens in Lance, by default `input_ids` or `value`."""
    prompt: str | None = None
    """The column that holds the prompt, which the model reads but does not learn."""
    completion: str | None = None
    """The column that holds the completion. It and its end-of-text token are the targets."""
    template: str | None = None
    """Joins the columns, and ends with `{completion}`. It may name any other column. By default a line break does."""
    messages: str | None = None
    """The column that holds a chat, as a list of `role` and `content`. The assistant's turns are the targets. A column
    named `tools` is given to the template too."""
    truncate_prompt: Literal["start", "middle", "end"] = "middle"
    """Which part of the prompt goes when an example is longer than `seq_len`."""
    document: Literal["file", "line", "paragraph"] = "file"
    """What makes one document in a plain text file. Blank lines separate paragraphs."""
    encoding: str = "utf-8"
    """The encoding of files that have no byte-order mark."""
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """What separates the columns of CSV or TSV. By default the header shows it."""
    quoted: bool = True
    """Whether double quotes enclose fields in CSV or TSV. If not, they are text."""
    config: str | None = None
    """The configuration of a hub dataset."""
    split: str | None = None
    """The split of a hub dataset or a `save_to_disk` folder. By default `train`."""
    revision: str | None = None
    """The branch, tag or commit of a hub dataset."""
    limit: Count | None = None
    """Take only the first N documents."""
    special_tokens: bool = False
    """Read a special token's spelling in the text, such as `<|endoftext|>`, as that token."""
    dtype: Literal["uint16", "uint32", "int64"] | None = None
    """The type of the ids in a `.bin` that has no header or index. By default nanoGPT's `uint16`."""
    end_token: Whole | None = None
    """The id that separates documents in token files. By default the tokenizer's end-of-text token."""
    on_error: Literal["fail", "skip"] = "fail"
    """`skip` leaves out broken records and files, and counts and reports them."""

    @property
    def has_examples(self) -> bool:
        """Whether only a part of each document is learnt."""
        return self.prompt is not None or self.messages is not None

    @property
    def template_parts(self) -> list[tuple[str, str]]:
        """The template as pairs of literal text and the column that follows it."""
        roles = {"prompt": self.prompt, "completion": self.completion}
        parts, pending = [], ""
        for literal, field, _, _ in Formatter().parse(self.template or "{prompt}\n{completion}"):
            pending += literal
            if field is not None:
                parts.append((pending, roles.get(field) or field))
                pending = ""
        return [*parts, (pending, "")] if pending else parts

    @property
    def columns(self) -> list[str]:
        if self.prompt is not None:
            return [column for _, column in self.template_parts]
        return [self.messages or self.column or "text"]

    @property
    def optional_columns(self) -> list[str]:
        """These are read where a file has them."""
        return ["tools"] if self.messages and self.messages != "tools" and not self.legacy else []

    @field_validator("path")
    @classmethod
    def _holds_no_credential(cls, path: str) -> str:
        if has_user(path) or _SIGNED.search(path):
            raise ValueError(
                "the URL holds a credential, which would be saved with the run. Give it to fsspec through "
                "the environment or ~/.config/fsspec instead"
            )
        return path

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, encoding: str) -> str:
        try:
            "".encode(encoding)
        except LookupError:
            raise ValueError(f"'{encoding}' is not an encoding. Try utf-8, utf-16, cp1252 or latin-1") from None
        return codecs.lookup(encoding).name

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        self.at_most_one_of("column", "prompt", "messages")
        if (self.prompt is None) != (self.completion is None):
            raise ValueError("prompt and completion go together: name both columns")
        if self.template is not None and self.prompt is None:
            raise ValueError("template joins a prompt and a completion: name both columns")
        if self.prompt is not None and (self.prompt not in self.columns[:-1] or self.columns[-1] != self.completion):
            raise ValueError("template must hold {prompt} and end with {completion}")
        if self.truncate_prompt != "middle" and not self.has_examples:
            raise ValueError("truncate_prompt needs prompt and completion, or messages")
        return self


def _named(sources: tuple[Source, ...], stem: str) -> dict[str, Source]:
    if len(sources) > limits.SOURCES:
        raise ValueError(f"the sources are past the limit of {limits.SOURCES:,}. Name many files with one glob")
    named: dict[str, Source] = {}
    for index, source in enumerate(sources):
        name = source.name or f"{stem}{index}"
        if name in named:
            raise ValueError(f"two sources are named '{name}'")
        named[name] = source
    return named


class Validation(Section):
    fraction: Annotated[Fraction, Field(gt=0, lt=1)] | None = None
    """Hold out this share of each training source: whole documents where they can give it, and else the tail."""
    sources: tuple[Source, ...] | None = None
    """Separate sources, written as those for training are."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        self.at_most_one_of("fraction", "sources")
        if self.fraction is None and not self.sources:
            raise ValueError("give fraction or sources, or write validation: null for none")
        if any(source.weight is not None for source in self.sources or ()):
            raise ValueError("a validation source takes no weight")
        _named(self.sources or (), "validation")
        return self


class Stage(Section):
    start: Point
    """When these weights take over, such as `80%` or `2B tokens`."""
    weights: dict[str, NonNegative]
    """The weight of each source, by name. A source that is left out gets no samples."""


class Infilling(Section):
    rate: Fraction = 0.5
    """The share of documents that are rearranged to fill in the middle."""
    spm_rate: Fraction = 0.5
    """The share of those that put the suffix before the prefix."""
    evaluate: Literal["plain", "middles"] = "plain"
    """Validate on the text as it is, or on infilled text with only the middles as targets."""


class DataConfig(Section):
    seq_len: Annotated[Count, at_most(limits.SEQ_LEN)] = 1024
    """Tokens in a row."""
    sources: tuple[Source, ...] = ()
    """What to train on."""
    stages: tuple[Stage, ...] = ()
    """Later changes to the sources' weights, in order."""
    validation: Validation | None = Validation(fraction=0.01)
    """What to evaluate on."""
    packing: bool = True
    """Fill each row with documents. If false, a row holds one document, padded or truncated."""
    isolate_documents: Switch = "auto"
    """Keep attention inside each packed document. `auto` does so where the model honours it."""
    fim: Infilling | None = None
    """Train to fill in the middle. `{}` takes the defaults."""
    cache_dir: LocalPath | None = None
    """Where token stores are kept. Every node must see it. By default `tokens/` in `$PRETRAIN_CACHE` or your cache."""

    @property
    def training_sources(self) -> dict[str, Source]:
        return _named(self.sources, "source")

    @property
    def validation_sources(self) -> dict[str, Source]:
        return _named((self.validation and self.validation.sources) or (), "validation")

    def require_sources(self) -> None:
        """A config alone may have none, since the Trainer also takes `train_data`."""
        if not self.sources:
            raise UserError("The config names no data. Set data.sources, such as data.sources.0.path=corpus.txt")

    @field_validator("stages", mode="before")
    @classmethod
    def _null_is_none(cls, stages: Any) -> Any:
        return () if stages is None else stages

    @model_validator(mode="after")
    def _weights_fit_the_sources(self) -> Self:
        names = self.training_sources
        if self.sources and all(source.weight == 0 for source in self.sources):
            raise ValueError("every source has weight 0")
        for index, stage in enumerate(self.stages):
            for name in stage.weights.keys() - names:
                raise ValueError(f"stages.{index} names no source with '{name}'. {suggest(name, names)}")
            if not any(stage.weights.values()):
                raise ValueError(f"stages.{index} needs a weight above 0")
        if self.fim and self.sources and all(source.has_examples for source in self.sources):
            raise ValueError("fim applies to plain documents, and every source holds prompts or chats")
        return self
