"""One rank's rows of each step."""

from concurrent.futures import Future
from typing import Any, Protocol

from framework.config.values import Span
from framework.data.batch import Batch
from framework.data.corpus import Corpus
from framework.progress import Pace
from framework.threads import in_background


class Feed(Protocol):
    identity: dict[str, str]
    pace: Pace
    width: int
    """About how long a row is."""

    def seek(self, step: int, state: Any) -> None:
        """Go on after `step`, at which `state()` gave `state`."""

    def batch(self, step: int) -> Batch: ...

    def state(self) -> Any: ...

    def epochs(self, step: int) -> dict[str, float]:
        """How many times each source has been read, up to and including `step`."""


class ValidationSet(Protocol):
    @property
    def bytes_per_token(self) -> float | None: ...

    def __len__(self) -> int: ...

    def batch(self, start: int, stop: int) -> Batch: ...


class CorpusFeed:
    """Reads the next step's rows while this step computes."""

    def __init__(self, corpus: Corpus, duration: Span, batch_size: int, rows: range) -> None:
        self._corpus, self._batch_size, self._rows = corpus, batch_size, rows
        self.identity, self.pace, self.width = corpus.identity, corpus.pace(batch_size), corpus.data.seq_len
        self._total = self.pace.steps(duration, "train.duration")
        self.seek(0, None)

    def seek(self, step: int, state: Any) -> None:
        def first_sample_of(start: Span) -> int:
            return self.pace.steps(start, "data.stages", self._total) * self._batch_size

        history = state if isinstance(state, list) else None  # A branch's parent may have had other data.
        self.stream = self._corpus.stream(first_sample_of, history, step * self._batch_size)
        self._ahead: dict[int, Future[Batch]] = {}

    def batch(self, step: int) -> Batch:
        batch = self._ahead[step].result() if step in self._ahead else self._read(step)
        self._ahead = {step + 1: in_background(lambda: self._read(step + 1))} if step < self._total else {}
        return batch

    def _read(self, step: int) -> Batch:
        first = (step - 1) * self._batch_size
        return self.stream.batch(first + self._rows.start, first + self._rows.stop)

    def state(self) -> Any:
        return self.stream.history

    def epochs(self, step: int) -> dict[str, float]:
        return self.stream.epochs(step * self._batch_size)
