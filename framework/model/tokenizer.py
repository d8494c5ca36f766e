"""A run's tokenizer: loaded or trained, and then given the tokens that the config adds."""

import json
import logging
import math
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sentencepiece import SentencePieceProcessor
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.utils import cached_file

from framework.config import Config
from framework.config.data import DataConfig, TokenizerTraining
from framework.data.encoder import BARE_IDS, digest
from framework.data.fim import sentinels
from framework.data.parts import holds_tokens, source_files
from framework.data.sample import Sample
from framework.data.store_files import cache_root, write_folder
from framework.model.added_tokens import with_tokens
from framework.model.building.architecture import check_source, has_tokenizer, stated_value
from framework.system import files, hub, limits
from framework.system.errors import HUB_ADVICE, Failure, RunError, UserError, first_line
from framework.system.remote import Location, local_copy
from framework.system.retry import cause_of, io_failure, retry, retry_loading

log = logging.getLogger(__name__)


END_OF_TEXT, UNKNOWN = "<|endoftext|>", "<|unknown|>"
_PLACEHOLDER_TOKENS = 32
_SENTENCEPIECE = "tokenizer.model"
_KEYS = "tokenizer.pretrained or tokenizer.train"
_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_ADDED_END = "<|end_of_document|>"
"""A spelling of our own, so that a pretrained model's end token is never taken for a new one."""


def build_tokenizer(config: Config, saved: Path | None = None, *, may_train: bool = True) -> PreTrainedTokenizerBase:
    """The run's tokenizer. `saved` holds that of its first start, which a trained one remains if the sources change."""
    if config.tokenizer.train is None:
        tokenizer = _pretrained(config, saved)
    elif saved and _is_intact(saved / "tokenizer.json", saved / "tokenizer_config.json"):
        tokenizer = open_tokenizer(str(saved), "The run's tokenizer")
    else:
        tokenizer = _trained(config.tokenizer.train, config.data, may_train)
    return complete_tokenizer(tokenizer, config, saved)


def complete_tokenizer(
    tokenizer: PreTrainedTokenizerBase, config: Config, saved: Path | None = None
) -> PreTrainedTokenizerBase:
    """Give the tokenizer an end-of-text token and what the config adds. A second call changes nothing."""
    vocabulary = tokenizer.get_vocab()
    if tokenizer.eos_token_id is None:
        end = next((name for name in _USUAL_ENDS if name in vocabulary), _ADDED_END)
        tokenizer.add_special_tokens({"eos_token": end})
        log.info(f"The tokenizer names no end-of-text token, so {end} ends each document.")
    had, names = _saved_rules(saved).get("added_tokens", []), [*sentinels(vocabulary).values()] * bool(config.data.fim)
    # The tokens that a branch adds come after its parent's sentinels, whose ids must stay.
    ids = {each["content"]: each["id"] for each in had}
    last = max((ids.get(name, math.inf) for name in names), default=math.inf)
    before = [name for name in config.tokenizer.add_tokens if ids.get(name, math.inf) <= last]
    for wanted in (before, config.tokenizer.add_tokens):
        added = tokenizer.get_added_vocab()
        if new := [name for name in wanted if name not in added]:
            tokenizer = with_tokens(tokenizer, new, had)
        tokenizer.add_tokens([AddedToken(name, special=True, normalized=False) for name in names], special_tokens=True)
    if config.tokenizer.chat_template is not None:
        tokenizer.chat_template = config.tokenizer.chat_template
    return tokenizer


def stand_in_tokenizer(config: Config) -> PreTrainedTokenizerBase | None:
    """A placeholder as large as the tokenizer that the run will train, if it trains one, to size the model by."""
    if config.tokenizer.train is None:
        return None
    vocabulary = {END_OF_TEXT: 0} | {f"<{id}>": id for id in range(1, config.tokenizer.train.vocab_size)}
    backend = Tokenizer(models.WordLevel(vocabulary, END_OF_TEXT))
    return complete_tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END_OF_TEXT), config)


def vocabulary_size(tokenizer: PreTrainedTokenizerBase | None) -> int:
    """One more than the highest id, which is more than `len` where ids have gaps."""
    return 0 if tokenizer is None else max(tokenizer.get_vocab().values()) + 1


def added_tokens(config: Config) -> list[str]:
    """The spellings that `complete_tokenizer` may add."""
    return [_ADDED_END, *config.tokenizer.add_tokens, *(sentinels(()).values() if config.data.fim else ())]


def _saved_rules(saved: Path | None) -> dict[str, Any]:
    if not (saved and files.exists(file := saved / "tokenizer.json")):
        return {}
    try:
        return _rules_in(files.read_bytes(file))
    except ValueError:  # The job writes it again.
        return {}


def _pretrained(config: Config, saved: Path | None) -> PreTrainedTokenizerBase:
    model = config.model
    names = {
        "tokenizer.pretrained": config.tokenizer.pretrained,
        "model.pretrained": model.pretrained,
        "model.config": model.config,
    }
    for key, name in names.items():
        if isinstance(name, str):
            is_model_file = key == "model.config" and Path(name).is_file()
            return open_tokenizer(
                str(Path(name).parent) if is_model_file else name, key, model.trust_remote_code, saved
            )
    return _of_bare_ids(config)


def _of_bare_ids(config: Config) -> PreTrainedTokenizerBase:
    """A tokenizer for token files that come without one. Its text is the ids, as numbers with spaces between."""
    sources = [source for name, source in config.data.training_sources.items() if not config.data.is_retired(name)]
    if not (sources and holds_tokens(source_files(sources[0]))):
        raise UserError("The model brings no tokenizer. Set tokenizer.pretrained, or tokenizer.train={} to train one.")
    size = stated_value(config.model, "vocab_size") or config.model.factory_args.get("vocab_size")
    if not (type(size) is int and 0 < size <= limits.VOCABULARY):
        key = "model.factory_args" if config.model.factory else "model.config"
        raise UserError(f"{sources[0].path} holds token ids. Set tokenizer.pretrained, or state {key}.vocab_size.")
    ends = [source.end_token for source in sources if source.end_token is not None]
    end = AddedToken(str(min([*ends[:1], size - 1])), single_word=True, special=True)
    backend = Tokenizer(models.WordLevel({str(id): id for id in range(size)}, end.content))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    log.info(f"There is no tokenizer, so the run's text is its {size:,} ids, written as numbers")
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end, **{BARE_IDS: True})


def open_tokenizer(
    name: str, key: str, trust_remote_code: bool = False, saved: Path | None = None
) -> PreTrainedTokenizerBase:
    """Load a file, a folder or a hub id that the user has named under `key`."""
    path = Path(name)
    check_source(name, key)
    if not any(file.match("*config.json") for file in files.entries(path)):
        path = next(filter(files.exists, (path / "tokenizer.json", path / _SENTENCEPIECE)), path)
    advice = "" if not key.startswith("model") else f" If it has no tokenizer, set {_KEYS}."
    try:
        if path.is_file():
            return _from_sentencepiece(path) if path.suffix == ".model" else _from_file(path)
        tokenizer = load_tokenizer(name, trust_remote_code, saved)
    except Failure:
        raise
    except Exception as error:  # noqa: BLE001  The tokenizers library raises nothing more specific.
        if failure := io_failure(error):
            raise failure from None
        if path.is_dir() and not has_tokenizer(path):
            raise UserError(f"{key}: '{name}' holds no tokenizer files. Set {_KEYS}.") from None
        problem = f"{key}: cannot load a tokenizer from '{name}'."
        problem += "" if path.exists() else f" {HUB_ADVICE}"
        raise UserError(f"{problem}{advice} ({first_line(error)})") from None
    if is_placeholder(tokenizer, name):
        raise UserError(f"{key}: '{name}' holds no tokenizer files. Set {_KEYS}.")
    return tokenizer


def _from_file(path: Path, **tokens: str) -> PreTrainedTokenizerBase:
    return retry_loading(lambda: PreTrainedTokenizerFast(tokenizer_file=str(path), **tokens), str(path))


def _from_sentencepiece(path: Path) -> PreTrainedTokenizerBase:
    """Convert a SentencePiece model, with the same ids. transformers does that only from a folder."""
    content = files.read_bytes(path)
    try:
        SentencePieceProcessor(model_proto=content)
    except RuntimeError:
        raise ValueError("it is not a SentencePiece model. Name the folder that has its tokenizer.json") from None
    with TemporaryDirectory() as folder:
        Path(folder, _SENTENCEPIECE).write_bytes(content)
        return PreTrainedTokenizerFast.from_pretrained(folder)


def load_tokenizer(name: str, trust_remote_code: bool = False, saved: Path | None = None) -> PreTrainedTokenizerBase:
    """Load a tokenizer from a folder, or from the hub at the run's commit. `saved` has that of a run that has begun.

    A family's class in transformers builds rules of its own. Where those differ, the file's count.
    """
    options: dict[str, Any] = {"revision": hub.model_commit(name)}
    loaded = retry_loading(
        lambda: AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, **options), name
    )
    if type(loaded) is PreTrainedTokenizerFast or not type(loaded).__module__.startswith("transformers.models."):
        return loaded
    file = retry_loading(
        lambda: cached_file(name, "tokenizer.json", _raise_exceptions_for_missing_entries=False, **options), name
    )
    if not (file and isinstance(loaded, PreTrainedTokenizerFast)):
        return loaded
    own = _splitting_of(_rules_in(loaded.backend_tokenizer.to_str().encode()))
    if own == _splitting_of(_rules_in(files.read_bytes(Path(file)))) or own == _splitting_of(_saved_rules(saved)):
        return loaded
    special = loaded.special_tokens_map  # The class may have these as defaults.
    return retry_loading(lambda: PreTrainedTokenizerFast.from_pretrained(Path(file).parent, **special), name)


def _rules_in(content: bytes) -> dict[str, Any]:
    """A tokenizer.json without its vocabulary, which usually comes last, and is slow to parse."""
    head, *rest = re.split(rb',\s*"vocab"\s*:', content, maxsplit=1)
    return json.loads(head + b"}}" if rest and b'"pre_tokenizer"' in head else content)


def _splitting_of(rules: dict[str, Any]) -> tuple[Any, ...] | None:
    """What in a tokenizer.json decides the ids beside the vocabulary, however it is written."""

    def steps(rule: dict[str, Any] | None) -> list[dict[str, Any]]:
        if rule and rule["type"] == "Sequence":
            return [step for part in rule.get("normalizers", rule.get("pretokenizers", [])) for step in steps(part)]
        return [{"use_regex": True, **rule, "trim_offsets": None}] if rule else []

    if not rules:
        return None
    return steps(rules.get("normalizer")), steps(rules.get("pre_tokenizer")), bool(rules["model"].get("ignore_merges"))


def trial_text(tokenizer: PreTrainedTokenizerBase) -> str:
    """Text on which two tokenizers differ if their rules do. It has the tokenizer's own pieces, alone and joined."""
    ids = sorted(set(range(0, len(tokenizer), max(1, len(tokenizer) // 1000))) - tokenizer.added_tokens_decoder.keys())
    pieces = [str(tokenizer.decode([id])).strip("\ufffd") for id in ids]
    prose = "It's 2024, and we'll pay $1,234.50!  Cafe\u0301, 東京 OK?\n\n\tdef f_x():\r\n\n1. a  2"
    return f"{prose} {' '.join(pieces)}.{''.join(pieces)}"


def is_placeholder(tokenizer: PreTrainedTokenizerBase, name: str) -> bool:
    """Whether transformers made the tokenizer up, from a few special tokens, for a model without tokenizer files."""
    ordinary = len(tokenizer) - len(tokenizer.added_tokens_decoder)
    names = ("tokenizer.json", *tokenizer.vocab_files_names.values())
    has_files = any(files.exists(Path(name, file)) for file in names)
    return ordinary <= (0 if has_files else _PLACEHOLDER_TOKENS)


def _is_intact(tokenizer: Location, *others: Path) -> bool:
    return files.exists(tokenizer) and all(map(files.is_valid_json, filter(files.exists, (tokenizer, *others))))


def _trained(training: TokenizerTraining, data: DataConfig, may_train: bool) -> PreTrainedTokenizerBase:
    sample, root = Sample(data, training.sample_size), cache_root(data)
    folder = root / "tokenizers" / digest(training.model_dump(), sample.key)
    if not _is_intact(file := folder / "tokenizer.json"):
        if not may_train:
            raise UserError("The tokenizer is not trained yet")
        log.info(f"Training a {training.kind} tokenizer of up to {training.vocab_size:,} tokens")
        learn = _byte_pairs if training.kind == "bpe" else _characters
        text = retry(lambda: learn(sample, training.vocab_size), "read the sources").to_str(pretty=True)
        is_damaged = files.exists(folder)
        try:
            write_folder(
                folder, lambda draft: (draft / file.name).write_text(text, "utf-8"), file.name, replace=is_damaged
            )
        except OSError as error:
            raise RunError(f"Cannot write the tokenizer in {root} (data.cache_dir): {cause_of(error)}") from None
    unknown = {"unk_token": UNKNOWN} if training.kind == "char" else {}
    file = file if isinstance(file, Path) else local_copy(file.parent, [file.name]) / file.name
    return _from_file(file, eos_token=END_OF_TEXT, **unknown)


def _byte_pairs(texts: Iterable[str], size: int) -> Tokenizer:
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(iter(texts), trainer)
    return backend


def _characters(texts: Iterable[str], size: int) -> Tokenizer:
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text)
    commonest = sorted(counts, key=lambda character: (-counts[character], character))[: size - 2]
    vocabulary = {token: id for id, token in enumerate([END_OF_TEXT, UNKNOWN, *sorted(commonest)])}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token=UNKNOWN))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens([END_OF_TEXT, UNKNOWN])
    return backend
