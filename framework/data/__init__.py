"""From a corpus as it came to batches that are a pure function of the seed, the tokens and the sample index."""

from framework.data.batch import IGNORE, Batch
from framework.data.corpus import Corpus, Rows, Stream, open_corpus
from framework.data.encoder import tokenizer_fingerprint
from framework.data.estimate import Estimate, estimate_tokens
from framework.data.order import ORDER_VERSION
from framework.data.preparation import prepare

__all__ = [
    "IGNORE",
    "ORDER_VERSION",
    "Batch",
    "Corpus",
    "Estimate",
    "Rows",
    "Stream",
    "estimate_tokens",
    "open_corpus",
    "prepare",
    "tokenizer_fingerprint",
]
