"""The rows that a step trains on, and whether the documents in a packed row are kept from attending to each other."""

import logging
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from framework.config.data import DataConfig
from framework.system.errors import UserError

log = logging.getLogger(__name__)

IGNORE = -100


@dataclass(frozen=True)
class Batch:
    """Rows of equal length, padded on the right."""

    input_ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    """`labels[i, t]` is the target of `input_ids[i, t]`, or `IGNORE`."""
    position_ids: NDArray[np.int64]
    """Restarts at 0 with each row and, where documents are isolated, with each document."""
    tokens: int
    """How many tokens are not padding."""
    words: float = 0.0
    """How many words of the source text they stand for."""
    sources: NDArray[np.int64] | None = None
    """In a mixture, the number of each row's source."""
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    """The other columns of a user's dataset, for the user's loss."""

    @property
    def targets(self) -> int:
        return int(np.count_nonzero(self.labels != IGNORE))

    @property
    def unpadded(self) -> int:
        """How many positions lead up to a target."""
        from_the_end = self.labels[:, ::-1] != IGNORE
        return int((from_the_end.shape[1] - from_the_end.argmax(1))[from_the_end.any(1)].sum())


def choose_isolation(data: DataConfig, saved: bool | None = None, leak: str | None = None) -> bool:
    """`saved` is the checkpoint's choice, which `auto` keeps, and `leak` is why the model cannot isolate documents.

    Speed is no reason, since what a run learns must not depend on its GPU.
    """
    wanted = data.isolate_documents
    if wanted is False or not data.packing:
        return False
    if saved is not None and wanted in ("auto", saved):
        return saved
    if not leak:
        return True
    if wanted is True:
        raise UserError(f"data.isolate_documents is true, but {leak}. Set it to auto.")
    log.info("Documents are not isolated, because %s", leak)
    return False


def has_padded_rows(data: DataConfig, isolated: bool) -> bool:
    """Whether most rows end in padding. Examples share a row only if they are isolated."""
    return not data.packing or (not isolated and any(source.has_examples for source in data.sources))
