"""The `tokenizer` and `data` sections."""

import codecs
from string import Formatter
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from framework.config.values import (
    Change,
    Count,
    Fraction,
    NameOrPath,
    NonNegative,
    NonNegativeInt,
    PathOrUrl,
    Point,
    Section,
    Switch,
    Url,
    null_is_empty,
    resolve_numerals,
)
from framework.system import limits
from framework.system.errors import UserError, suggest
from framework.system.redaction import holds_credential, redact

TextFormat = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "lance", "hub"]
TokenFormat = Literal["megatron", "nanogpt", "llmc", "datatrove"]
Scalar = bool | int | float | str
Condition = tuple[str, str, Scalar | tuple[Scalar, ...]]
_COMPARISONS, _MEMBERSHIPS = ("=", "==", "!=", "<", "<=", ">", ">="), ("in", "not in")


def _as_alternatives(filters: Any) -> Any:
    """Filters as a list of alternatives, each a list of conditions that must all hold."""
    if not (filters := resolve_numerals(filters)):
        return ()
    is_nested = _is_list(filters) and all(_is_list(each) and _is_list(each[0]) for each in filters)
    alternatives = filters if is_nested else [filters if _is_list(filters) else [filters]]
    for condition in (each for conditions in alternatives for each in conditions):
        if not (_is_list(condition) and len(condition) == 3 and isinstance(condition[0], str)):
            raise ValueError(f'expected a list of conditions, such as [[int_score, ">=", 3]], and found {condition!r}')
        column, operator, value = condition
        if operator not in _COMPARISONS + _MEMBERSHIPS:
            raise ValueError(f"{operator!r} is not one of the operators {', '.join(_COMPARISONS + _MEMBERSHIPS)}")
        values = value if _is_list(value) else [value]
        if _is_list(value) != (operator in _MEMBERSHIPS) or not all(isinstance(each, Scalar) for each in values):
            kind = "a list of texts or numbers" if operator in _MEMBERSHIPS else "a text, a number, true or false"
            raise ValueError(f"'{column} {operator}' needs {kind}, not {value!r}")
    return alternatives


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value)


class TokenizerTraining(Section):
    kind: Literal["bpe", "char"] = "bpe"
    """Byte-level BPE, or one token per character."""
    vocab_size: Annotated[Count, Field(le=limits.VOCABULARY)] = 8192
    """The maximum vocabulary size, including the end-of-text token."""
    sample_size: Count = 100_000_000
    """The maximum number of characters to train on, spread over the training sources and their files."""

    @model_validator(mode="after")
    def _check_vocab_size(self) -> Self:
        minimum = 257 if self.kind == "bpe" else 3
        if self.vocab_size < minimum:
            raise ValueError(f"vocab_size is {self.vocab_size}, but a {self.kind} tokenizer needs at least {minimum}")
        return self


class TokenizerConfig(Section):
    exclusive_keys = ("pretrained", "train")
    pretrained: NameOrPath | None = None
    """A hub id, a folder or a `tokenizer.json`. The default is the model's own tokenizer."""
    train: TokenizerTraining | None = None
    """Train a tokenizer on the training sources. `{}` takes the defaults."""
    add_tokens: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Tokens to add to the vocabulary. Each is matched wherever it occurs, except inside a word that is a token."""
    replace: bool = False
    """Allow a tokenizer that is not the one of `model.pretrained` or `run.init_from`. Their rows are learnt anew."""
    chat_template: str | None = None
    """A Jinja chat template to use in place of the tokenizer's own."""


class Source(Section):
    exclusive_keys = ("column", "prompt", "messages")
    path: Annotated[Url, Field(min_length=1), Change.NOTED]
    """A file, folder, glob, fsspec URL or hub dataset, or `stdlib://*.py` for Python's standard library."""
    name: Annotated[Annotated[Url, Field(min_length=1)] | None, Change.NOTED] = None
    """The source's name in stages, metrics and checkpoints. The default is `source0`, `source1` and so on."""
    weight: NonNegative | None = None
    """The sampling weight, relative to the other sources. Give it to all, or to none to weigh them by size."""
    format: Literal[TextFormat, TokenFormat] | None = None
    """The file format. By default each file's suffix decides, and an unknown suffix means plain text."""
    column: str | None = None
    """The column that holds the text. The default is `text`, or `input_ids` or `value` for tokens in Lance."""
    prompt: str | None = None
    """The column that holds the prompt. Its tokens are masked out of the loss."""
    completion: str | None = None
    """The column that holds the completion. It and its end-of-text token are the targets."""
    template: str | None = None
    """A format string that joins the columns. It must end with `{completion}`, and may name any other column. By
    default a line break separates the prompt from the completion."""
    messages: str | None = None
    """The column that holds a chat, as a list of `role` and `content`. The assistant's turns are the targets. A column
    named `tools` is also passed to the chat template."""
    truncate_prompt: Literal["start", "middle", "end"] = "middle"
    """Which part of the prompt is removed when an example is longer than `seq_len`."""
    document: Literal["file", "line", "paragraph"] = "file"
    """What counts as one document in a plain text file. Blank lines separate paragraphs."""
    encoding: str = "utf-8"
    """The encoding of files that have no byte-order mark."""
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """The column separator of CSV or TSV. By default it is detected from the header."""
    quoted: bool = True
    """Whether double quotes enclose fields in CSV or TSV. If false, they are part of the text."""
    config: str | None = None
    """The configuration of a hub dataset."""
    split: str | None = None
    """The split of a hub dataset or a `save_to_disk` folder. The default is `train`."""
    revision: str | None = None
    """The branch, tag or commit of a hub dataset."""
    limit: Count | None = None
    """Use only the first N documents."""
    max_tokens: Literal["auto"] | Count | None = None
    """Use a sample of this many tokens from across the files, which `run.seed` picks. Only that is read and tokenized.
    `auto` is what the run will draw. A resume may raise it."""
    filters: Annotated[tuple[tuple[Condition, ...], ...], BeforeValidator(_as_alternatives)] = ()
    """Keep only the rows that meet these conditions, as in `[[int_score, ">=", 3], [language, in, [en, de]]]`. A list
    of such lists keeps the rows that meet any of them."""
    special_tokens: bool = False
    """Encode text such as `<|endoftext|>` as the special token that it spells. By default it is ordinary text."""
    dtype: Literal["uint16", "uint32", "int64"] | None = None
    """The type of the ids in a `.bin` file that has no header or index. The default is nanoGPT's `uint16`."""
    end_token: NonNegativeInt | None = None
    """The id that separates documents in token files. The default is the tokenizer's end-of-text token."""
    on_error: Literal["fail", "skip"] = "fail"
    """What to do with a broken record or file. `skip` leaves it out, and reports the count. It also allows a
    tokenizer that loses much of the text."""

    @property
    def has_examples(self) -> bool:
        """Whether the source holds prompts or chats, in which only some tokens are targets."""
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
    def filter_columns(self) -> list[str]:
        return list(dict.fromkeys(column for conditions in self.filters for column, _, _ in conditions))

    @property
    def optional_columns(self) -> list[str]:
        """Columns that are read if a file has them."""
        return ["tools"] if self.messages and self.messages != "tools" else []

    @field_validator("path")
    @classmethod
    def _refuse_credentials(cls, path: str) -> str:
        if holds_credential(path):
            raise ValueError(
                "the URL holds a credential, which would be saved with the run. Give it to fsspec through "
                "the environment or ~/.config/fsspec instead"
            )
        return path

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, encoding: str) -> str:
        try:
            "".encode(encoding)
        except LookupError:
            raise ValueError(f"'{encoding}' is not an encoding. Try utf-8, utf-16, cp1252 or latin-1") from None
        return codecs.lookup(encoding).name

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        if (self.prompt is None) != (self.completion is None):
            raise ValueError("prompt and completion go together: name both columns")
        if self.template is not None and self.prompt is None:
            raise ValueError("template joins a prompt and a completion: name both columns")
        if self.prompt is not None and (self.prompt not in self.columns[:-1] or self.columns[-1] != self.completion):
            raise ValueError("template must hold {prompt} and end with {completion}")
        if self.truncate_prompt != "middle" and not self.has_examples:
            raise ValueError("truncate_prompt needs prompt and completion, or messages")
        if self.limit and self.max_tokens:
            raise ValueError("limit and max_tokens exclude each other: keep one")
        return self


def _by_name(sources: tuple[Source, ...], prefix: str) -> dict[str, Source]:
    if len(sources) > limits.SOURCES:
        raise ValueError(f"the sources are past the limit of {limits.SOURCES:,}. Name many files with one glob")
    named: dict[str, Source] = {}
    for index, source in enumerate(sources):
        name = source.name or f"{prefix}{index}"
        if name in named:
            raise ValueError(f"two sources are named '{name}'")
        named[name] = source
    return named


class Validation(Section):
    exclusive_keys = ("fraction", "sources")
    fraction: Annotated[Fraction, Field(gt=0, lt=1)] | None = None
    """Hold out about this fraction of each training source's documents, by a hash of their content."""
    sources: tuple[Source, ...] | None = None
    """Separate validation sources, with the same keys as `data.sources`. Copies of their documents are not trained
    on."""

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if self.fraction is None and not self.sources:
            raise ValueError("give fraction or sources, or write validation: null for none")
        if any(source.weight is not None for source in self.sources or ()):
            raise ValueError("a validation source takes no weight")
        if any(source.max_tokens == "auto" for source in self.sources or ()):
            raise ValueError("a validation source takes a number as its max_tokens, and not auto")
        _by_name(self.sources or (), "validation")
        return self


class Stage(Section):
    start: Point
    """When these weights take effect, such as `80%` or `2B tokens`."""
    weights: dict[str, NonNegative]
    """The weight of each source, by name. A source that is not listed gets no samples."""


class Infilling(Section):
    rate: Fraction = 0.5
    """The fraction of documents that are rearranged for fill-in-the-middle."""
    spm_rate: Fraction = 0.5
    """The fraction of the rearranged documents that put the suffix before the prefix (SPM)."""
    evaluate: Literal["plain", "middles"] = "plain"
    """Validate on unchanged text, or on rearranged text with only the middles as targets."""


class DataConfig(Section):
    seq_len: Annotated[Count, Field(le=limits.SEQ_LEN), Change.STAGE] = 1024
    """The sequence length: the number of tokens in each row of a batch."""
    sources: Annotated[tuple[Source, ...], Change.LOSS] = ()
    """The training data."""
    stages: Annotated[tuple[Stage, ...], null_is_empty, Change.LOSS] = ()
    """Changes to the sources' weights during the run, in order."""
    validation: Annotated[Validation | None, Change.COMPARED] = Validation(fraction=0.01)
    """The validation data."""
    decontaminate: Annotated[
        tuple[Source | Annotated[str, Field(min_length=1)], ...], null_is_empty, Change.COMPARED
    ] = ()
    """Leave out the training documents that share a long passage with one of these. Each is a source, or the name or
    the YAML file of a task of lm-evaluation-harness."""
    packing: Annotated[bool, Change.WEIGHTS] = True
    """Pack documents into full rows. If false, each row holds one document, padded or truncated."""
    isolate_documents: Annotated[Switch, Change.LOSS] = "auto"
    """Prevent attention across the documents in a packed row. `auto` does so if the model supports it."""
    fim: Annotated[Infilling | None, Change.BRANCH] = None
    """Train with fill-in-the-middle. `{}` takes the defaults."""
    cache_dir: Annotated[PathOrUrl | None, Change.FREE] = None
    """The folder for tokenized data, which all nodes must share, or the URL of one in a bucket. The default is
    `tokens/` in `$PRETRAIN_CACHE`, or else in your user cache folder."""

    @property
    def training_sources(self) -> dict[str, Source]:
        return _by_name(self.sources, "source")

    @property
    def validation_sources(self) -> dict[str, Source]:
        return _by_name((self.validation and self.validation.sources) or (), "validation")

    @property
    def benchmark_sources(self) -> list[Source]:
        return [each for each in self.decontaminate if isinstance(each, Source)]

    @property
    def paths(self) -> set[str]:
        """The paths of all sources, as a stored config spells them."""
        return {redact(source.path) for source in (*self.sources, *self.validation_sources.values())}

    def is_retired(self, name: str) -> bool:
        """Whether it is a training source from which nothing more is drawn, so that its files may be gone."""
        source = self.training_sources.get(name)
        return source is not None and source.weight == 0 and not any(stage.weights.get(name) for stage in self.stages)

    def at_context(self, seq_len: int) -> Self:
        return self.model_copy(update={"seq_len": seq_len})

    def require_sources(self) -> None:
        """The schema allows a config without sources, because the Trainer also accepts `train_data`."""
        if not self.sources:
            raise UserError("The config names no data. Set data.sources, such as data.sources.0.path=corpus.txt")

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        names = self.training_sources
        if self.sources and all(source.weight == 0 for source in self.sources):
            raise ValueError("every source has weight 0")
        is_sized = any(source.max_tokens == "auto" for source in self.sources)
        if is_sized and len(self.sources) > 1 and any(source.weight is None for source in self.sources):
            raise ValueError("max_tokens: auto follows from the sources' weights: give every source a weight")
        if any(each.weight is not None or each.max_tokens for each in self.benchmark_sources):
            raise ValueError("a source under decontaminate takes neither a weight nor max_tokens")
        for index, stage in enumerate(self.stages):
            for name in stage.weights.keys() - names:
                raise ValueError(f"stages.{index} names the unknown source '{name}'. {suggest(name, names)}")
            if not any(stage.weights.values()):
                raise ValueError(f"stages.{index} needs a weight above 0")
        if self.fim and self.sources and all(source.has_examples for source in self.sources):
            raise ValueError("fim applies to plain documents, and every source holds prompts or chats")
        return self
