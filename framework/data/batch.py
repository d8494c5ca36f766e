"""The rows that a step trains on."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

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
