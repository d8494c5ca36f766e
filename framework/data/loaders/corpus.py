"""The loader for the sources of the config."""

from concurrent.futures import Future
from typing import Any

from framework.config.values import Span
from framework.data.batch import Batch
from framework.data.loaders.base import BatchLoader
from framework.data.loaders.batch_schedule import BatchSchedule
from framework.data.sampling.corpus import Corpus
from framework.threads import in_background


class CorpusLoader(BatchLoader):
    """It reads the next step's rows while this step computes."""

    def __init__(self, corpus: Corpus, duration: Span, batches: BatchSchedule) -> None:
        self._corpus, self._batches = corpus, batches
        self.identity, self.width = corpus.identity, corpus.data.seq_len
        self.rates = corpus.rates(batches.global_batch_size)
        self._total = self.rates.steps(duration, "train.duration")
        self.seek(0, None)

    def seek(self, step: int, state: Any) -> None:
        def first_sample_of(start: Span) -> int:
            return self._batches.consumed(self.rates.steps(start, "data.stages", self._total))

        history = state if isinstance(state, list) else None  # A branch's parent may have had other data.
        self.stream = self._corpus.stream(first_sample_of, history, self._batches.consumed(step))
        self._ahead: dict[int, Future[Batch]] = {}

    def batch(self, step: int) -> Batch:
        batch = self._ahead[step].result() if step in self._ahead else self.read(step)
        self._ahead = {step + 1: in_background(lambda: self.read(step + 1))} if step < self._total else {}
        return batch

    def peek(self, step: int) -> Batch | None:
        reading = self._ahead.get(step)  # A failure belongs to its own step, where `batch` raises it.
        return reading.result() if reading and not reading.exception() else None

    def read(self, step: int) -> Batch:
        samples = self._batches.samples(step)
        return self.stream.batch(samples.start, samples.stop)

    def state(self) -> Any:
        return self.stream.history

    def epochs(self, step: int) -> dict[str, float]:
        return self.stream.epochs(self._batches.consumed(step))
