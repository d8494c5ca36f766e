"""The endless sequence of training samples: the source and the row of each, and their places in a step's batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from framework.data.arrays import Fetcher
from framework.data.batch import Batch
from framework.data.order import Mixture, Passes, by_lane, derive_key
from framework.data.rows import Address, Row
from framework.system.errors import UserError

if TYPE_CHECKING:
    from framework.data.corpus import Corpus

History = Sequence[Mapping[str, Any]]


class Sample(NamedTuple):
    source: str
    address: Address
    number: int
    """Its place in the stream, which seeds its infilling."""


class SampleStream:
    def __init__(self, corpus: "Corpus", mixture: Mixture, history: History, position: int) -> None:
        """`history` says when each source that has grown began its portions, of which those before `position` stand."""
        self.corpus, self._mixture, self._fetch = corpus, mixture, Fetcher()
        self._numbers = {name: number for number, name in enumerate(corpus.training)}
        consumed = mixture.consumed(position)
        self._passes = {name: self._passes_of(name, history, consumed[name]) for name in corpus.training}
        grown = [
            {"source": name, "identity": corpus.identity[name], "passes": [[*each] for each in passes.firsts]}
            for name, passes in self._passes.items()
            if len(passes.firsts) > 1
        ]
        self.history = mixture.history + grown
        """JSON data from which `Corpus.stream` can resume this stream at any position."""

    def _passes_of(self, name: str, history: History, consumed: int) -> Passes:
        corpus, portions = self.corpus, self.corpus.training[name]
        own = [each for each in history if each["identity"] == corpus.identity[name]]
        saved = max(own, key=lambda each: each["source"] == name, default={})
        rows = list(map(len, portions.layouts))
        begun = [each for each in saved.get("passes", [(0, 0, rows[0])]) if each[1] < consumed]
        if any(rows[portion : portion + 1] != [size] for portion, _, size in begun):
            raise UserError(f"{name} lacks text that the run has read since it grew. Restore its max_tokens and files.")
        sizes = {portion: rows[portion] for portion in portions.preferred}
        return Passes(sizes, begun, consumed, corpus.seed, corpus.order, corpus.data.seq_len)

    def locate(self, sample: int) -> Sample:
        share, position = self._mixture.locate(sample)
        identity, name = self.corpus.identity, share.name
        if identity.get(name) != share.identity:
            name = next((other for other in identity if identity[other] == share.identity), "")
        if not name:
            raise UserError(f"Sample {sample:,} came from source {share.name}, which has since changed or gone.")
        return self._sample(name, position, sample)

    def _sample(self, name: str, position: int, number: int) -> Sample:
        portion, row, epoch = self._passes[name].locate(position)
        corpus = self.corpus
        shift = derive_key(corpus.seed, epoch, "shift") % corpus.data.seq_len if epoch and corpus.order > 1 else 0
        return Sample(name, Address(corpus.training[name].layouts[portion], row, shift), number)

    def of_step(self, everything: range, own: range) -> list[Sample]:
        """The samples at a rank's `own` places in a step's batch.

        With a large source, the batch is sorted by lane. Each lane then stays with one rank, or nearly.
        """
        before, after = self._mixture.consumed(everything.start), self._mixture.consumed(everything.stop)
        names = sorted((name for name in after if after[name] > before[name]), key=self.corpus.identity.__getitem__)
        counts = [after[name] - before[name] for name in names]
        if sum(counts) != len(everything) or not any(self._passes[name].has_lanes(before[name]) for name in names):
            return list(map(self.locate, own))
        order = by_lane([self._passes[name].lane(before[name]) for name in names], counts)
        places = zip(own, order[own.start - everything.start :][: len(own)].tolist(), strict=True)
        return [self._sample(names[at], before[names[at]] + index, number) for number, (at, index) in places]

    def batch(self, start: int, stop: int) -> Batch:
        """Consecutive samples."""
        return self.collate(list(map(self.locate, range(start, stop))))

    def collate(self, samples: Sequence[Sample], stored: Sequence[Row] | None = None) -> Batch:
        sources = np.array([self._numbers[each.source] for each in samples], np.int64)
        batch = self.corpus.collate(self.rows(samples, stored))
        return replace(batch, sources=sources if len(self._numbers) > 1 else None)

    def rows(self, samples: Sequence[Sample], stored: Sequence[Row] | None = None) -> list[Row]:
        """The rows as they are trained on. `stored` has them as they are in the store, if they were read ahead."""
        reads: list[Callable[[], Row]] = [partial(layout.row, row, shift) for _, (layout, row, shift), _ in samples]
        rows, corpus = list(stored or self._fetch(reads)), self.corpus
        for at, (_, address, number) in enumerate(samples):
            if corpus.infiller and not (store := address.layout.store).has_targets:
                rows[at] = corpus.infiller.training_row(rows[at], corpus.seed, number, store.end_token)
        return rows

    def epochs(self, position: int) -> dict[str, float]:
        """How many epochs of each source the samples before `position` amount to."""
        consumed = self._mixture.consumed(position)
        return {name: consumed[name] / len(portions) for name, portions in self.corpus.training.items()}

    def check_reach(self, start: int, stop: int) -> None:
        """Refuse to go on if these samples need text that is gone."""
        first, last = self._mixture.consumed(start), self._mixture.consumed(stop)
        for name, portions in self.corpus.training.items():
            if portions.gone & self._passes[name].portions_in(first[name], last[name]):
                raise UserError(
                    f"The run has yet to read text of {name} whose files and tokens are both gone. Restore either, or "
                    "add enough new text that the source does not repeat."
                )
