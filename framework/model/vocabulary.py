"""Growing a trained model's vocabulary."""

import logging

import torch
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from framework.config import Config
from framework.errors import first_line
from framework.model.architecture import vocabulary_size
from framework.model.placement import Placement
from framework.model.tokenizer import added_tokens
from framework.seeds import derive_seed

log = logging.getLogger(__name__)

COVARIANCE_SHARE = 1e-5
"""transformers draws new rows with 1e-9 of the covariance, and they then coincide in bf16."""


def trained_rows(name: str, rows: int, tokenizer: PreTrainedTokenizerBase, config: Config) -> int:
    """How many of a pretrained embedding's `rows` stand for tokens. The others are padding, and were never trained."""
    try:
        own = AutoTokenizer.from_pretrained(name, trust_remote_code=config.model.trust_remote_code)
        if len(own) > len(own.all_special_ids):  # A folder without tokenizer files gives one of special tokens alone.
            return min(rows, vocabulary_size(own))
    except (OSError, ValueError, TypeError) as error:
        log.debug("%s has no tokenizer: %s", name, first_line(error))
    added = [index for token, index in tokenizer.get_added_vocab().items() if token in added_tokens(config)]
    return min([rows, *added])


@torch.no_grad()
def grow_vocabulary(model: PreTrainedModel, trained: int, rows: int, placement: Placement, seed: int) -> None:
    """Resize to `rows`, and draw the rows from `trained` on around the mean of those before."""
    with placement.loading():
        if rows != model.config.get_text_config().vocab_size:
            model.resize_token_embeddings(rows, mean_resizing=False)
    head = model.get_output_embeddings()
    candidates = [model.get_input_embeddings().weight, getattr(head, "weight", None), getattr(head, "bias", None)]
    for index, parameter in enumerate(dict.fromkeys(p for p in candidates if p is not None)):
        with placement.whole([parameter]):
            old = parameter[:trained].float().cpu()
            generator = torch.Generator().manual_seed(derive_seed(seed, "new rows", index))
            # A random combination of the centred rows has their covariance, with no matrix to factorise.
            mix = torch.randn(rows - trained, trained, generator=generator) * (COVARIANCE_SHARE / trained) ** 0.5
            parameter[trained:] = (old.mean(0) + mix @ (old - old.mean(0))).to(parameter)
    log.info("Drew %d new embedding rows after the %d trained ones", rows - trained, trained)
