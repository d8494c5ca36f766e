"""Growing a trained model's vocabulary."""

import logging

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from framework.config import Config
from framework.model import compat
from framework.model.structure import token_tables
from framework.model.tokenizer import added_tokens, is_placeholder, load_tokenizer, vocabulary_size
from framework.system.errors import first_line
from framework.system.seeds import derive_seed

log = logging.getLogger(__name__)

COVARIANCE_SHARE = 1e-5
"""The share of the trained rows' covariance that new rows get. With transformers' 1e-9 they coincide in bf16."""
_ROWS_AT_ONCE = 256


def trained_rows(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, config: Config, *, given: bool
) -> tuple[int, int]:
    """How many rows stand for tokens that the model knows, and how many of those tokens `tokenizer` has moved."""
    rows, vocabulary = model.config.get_text_config().vocab_size, tokenizer.get_vocab()
    # Only at the end: a tokenizer that has sentinels of its own may keep them anywhere.
    added, known = {vocabulary.get(token) for token in added_tokens(config)}, vocabulary_size(tokenizer)
    while known - 1 in added:
        known -= 1
    own = _own_tokenizer(model.name_or_path, config.model.trust_remote_code)
    if own is None:
        return min(rows, known), 0
    # A model that is passed in may have been resized and trained since it was loaded.
    return min(rows, max(vocabulary_size(own), known if given else 0)), moved_tokens(own, tokenizer)


def moved_tokens(old: PreTrainedTokenizerBase, new: PreTrainedTokenizerBase) -> int:
    """How many tokens of the `old` tokenizer the `new` one lacks, or gives other ids."""
    vocabulary = new.get_vocab()
    return sum(vocabulary.get(token) != index for token, index in old.get_vocab().items())


def _own_tokenizer(name: str, trust_remote_code: bool) -> PreTrainedTokenizerBase | None:
    try:
        own = load_tokenizer(name, trust_remote_code) if name else None
    except (OSError, ValueError, TypeError, ImportError) as error:
        log.info("%s has no tokenizer to say which of its rows are trained: %s", name, first_line(error))
        return None
    return None if own is None or is_placeholder(own, name) else own


def resize(model: PreTrainedModel, rows: int) -> None:
    """Give the embedding and the head `rows` rows, of which the caller fills the new ones."""
    with compat.without_initialisation(model):
        model.resize_token_embeddings(rows, mean_resizing=False)


@torch.no_grad()
def grow_vocabulary(model: PreTrainedModel, trained: int, rows: int, seed: int) -> None:
    """Resize to `rows`, and draw the rows from `trained` on around the mean of those before."""
    if rows != model.config.get_text_config().vocab_size:
        resize(model, rows)
    parameters = dict.fromkeys(each for table in token_tables(model) for each in table.parameters(recurse=False))
    for index, parameter in enumerate(parameters):
        _forget_old_shape(parameter)
        if parameter.is_meta:  # Another rank has it.
            continue
        old = parameter[:trained].float().cpu()
        mean, generator = old.mean(0), torch.Generator().manual_seed(derive_seed(seed, "new rows", index))
        spread = (old - mean).mul_((COVARIANCE_SHARE / trained) ** 0.5)
        for new in parameter[trained:].split(_ROWS_AT_ONCE):
            # A random combination of the centred rows has their covariance, with no matrix to factorise.
            new.copy_(mean + torch.randn(len(new), trained, generator=generator) @ spread)


def _forget_old_shape(parameter: torch.Tensor) -> None:
    """Reset the shape that autograd expects while a user holds an earlier output. A change of type does that."""
    values = parameter.data
    parameter.data = values.new_empty(0, dtype=torch.complex64)
    parameter.data = values
