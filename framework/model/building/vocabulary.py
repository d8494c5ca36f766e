"""Growing a trained model's vocabulary."""

import logging

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from framework.config import Config
from framework.errors import first_line
from framework.model.tokenizer import added_tokens, is_placeholder, load_tokenizer, vocabulary_size
from framework.seeds import derive_seed

log = logging.getLogger(__name__)

COVARIANCE_SHARE = 1e-5
"""transformers draws new rows with 1e-9 of the covariance, and they then coincide in bf16."""
_ROWS_AT_ONCE = 256


def trained_rows(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, config: Config, *, given: bool) -> int:
    """How many rows of the embedding stand for tokens that the model knows. The others are new, or padding."""
    rows, vocabulary = model.config.get_text_config().vocab_size, tokenizer.get_vocab()
    # Only at the end: a tokenizer that has sentinels of its own may keep them anywhere.
    added, known = {vocabulary.get(token) for token in added_tokens(config)}, vocabulary_size(tokenizer)
    while known - 1 in added:
        known -= 1
    own = _own_tokenizer(model.name_or_path, config.model.trust_remote_code)
    if own is None:
        return min(rows, known)
    if moved := sum(vocabulary.get(token) != index for token, index in own.get_vocab().items()):
        log.warning(
            f"The tokenizer is not that of {model.name_or_path}: {moved:,} of its tokens are missing or have other "
            "ids, so the model must learn their rows anew. To keep its own, set tokenizer={}. For fresh weights, "
            "use model.config."
        )
    # A model that is passed in may have been resized and trained since it was loaded.
    return min(rows, max(vocabulary_size(own), known if given else 0))


def _own_tokenizer(name: str, trust_remote_code: bool) -> PreTrainedTokenizerBase | None:
    try:
        own = load_tokenizer(name, trust_remote_code) if name else None
    except (OSError, ValueError, TypeError, ImportError) as error:
        log.info("%s has no tokenizer to say which of its rows are trained: %s", name, first_line(error))
        return None
    return None if own is None or is_placeholder(own, name) else own


@torch.no_grad()
def grow_vocabulary(model: PreTrainedModel, trained: int, rows: int, seed: int) -> None:
    """Resize to `rows`, and draw the rows from `trained` on around the mean of those before."""
    if rows != model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(rows, mean_resizing=False)
    head = model.get_output_embeddings()
    candidates = [model.get_input_embeddings().weight, getattr(head, "weight", None), getattr(head, "bias", None)]
    for index, parameter in enumerate(dict.fromkeys(p for p in candidates if p is not None)):
        _forget_old_shape(parameter)
        if parameter.is_meta:  # Another rank has it.
            continue
        old = parameter[:trained].float().cpu()
        mean, generator = old.mean(0), torch.Generator().manual_seed(derive_seed(seed, "new rows", index))
        spread = (old - mean).mul_((COVARIANCE_SHARE / trained) ** 0.5)
        for new in parameter[trained:].split(_ROWS_AT_ONCE):
            # A random combination of the centred rows has their covariance, with no matrix to factorise.
            new.copy_(mean + torch.randn(len(new), trained, generator=generator) @ spread)
    log.info("The embedding keeps its first %d rows, and is drawn anew up to %d", trained, rows)


def _forget_old_shape(parameter: torch.Tensor) -> None:
    """While a user holds an earlier output, autograd expects gradients of the old shape. A change of type resets it."""
    values = parameter.data
    parameter.data = values.new_empty(0, dtype=torch.complex64)
    parameter.data = values
