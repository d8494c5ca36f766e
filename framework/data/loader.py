"""What the trainer needs of its training and validation data, and the loader for the config's sources."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from types import MappingProxyType
from typing import Any, Protocol

from framework.config import Config
from framework.config.data import DataConfig
from framework.config.values import Span
from framework.data.batch import Batch
from framework.data.corpus import Corpus, Stocks, open_corpus
from framework.data.demand import stock_key
from framework.data.encoder import HFTokenizer
from framework.data.order import ORDER_VERSION, derive_key, share_seen_twice
from framework.data.read_ahead import ReadAhead
from framework.data.schedule import BatchSchedule, Past, start_key
from framework.data.stock import Stock
from framework.data.stream import Sample, SampleStream
from framework.distributed.parallel_dims import ParallelDims
from framework.system.errors import UserError
from framework.system.threads import in_background


class BatchLoader(ABC):
    identity: dict[str, str]
    schedule: BatchSchedule
    width: int
    """About how long a row of the first stage is."""
    stocks: Mapping[str, Stock] = MappingProxyType({})
    """What the run has of each training source, by `stock_key`."""

    def seek(self, step: int, state: Any) -> None:  # noqa: B027 - A loader without a state needs none.
        """Resume after `step`, at which `state()` gave `state`."""

    @abstractmethod
    def batch(self, step: int) -> Batch:
        """This rank's rows of `step`."""

    def peek(self, step: int) -> Batch | None:
        """What `batch` will give for the next step, if that can be known without moving on."""
        return None

    def state(self) -> Any:
        """What a checkpoint must hold, as JSON, for `seek`. None if the step is enough."""
        return None

    def epochs(self, step: int) -> dict[str, float]:
        """How many times each source has been read, up to and including `step`."""
        return {}

    def seen_twice(self, step: int) -> dict[str, float]:
        """The expected share of each source that is read more than once, if the run has several contexts."""
        return {}


class ValidationSet(Protocol):
    @property
    def bytes_per_token(self) -> float | None: ...

    def __len__(self) -> int: ...

    def batch(self, start: int, stop: int) -> Batch: ...


def open_corpora(
    config: Config,
    data: DataConfig,
    tokenizer: HFTokenizer,
    isolated: bool,
    stocks: Stocks | None = None,
    order: int = ORDER_VERSION,
) -> dict[int, Corpus]:
    """The corpus at each of the run's contexts. Each has an order of its own."""
    first, *later = config.contexts
    at = partial(open_corpus, tokenizer=tokenizer, isolated=isolated, stocks=stocks, order=order)
    corpora = {first: at(data, seed=config.run.seed)}
    for seq_len in later:
        try:
            corpora[seq_len] = at(data.at_context(seq_len), seed=derive_key(config.run.seed, "context", seq_len))
        except UserError as error:
            raise UserError(f"train.stages, at seq_len {seq_len:,}: {error}") from None
    return corpora


class CorpusLoader(BatchLoader):
    """Loads the config's sources, from one stream for each context. It reads the next step's rows ahead."""

    def __init__(
        self, config: Config, corpora: Mapping[int, Corpus], past: Past | None = None, dims: ParallelDims | None = None
    ) -> None:
        self._corpora, self.width = corpora, config.data.seq_len
        self.identity = corpora[self.width].identity
        self.schedule = BatchSchedule.of(
            config, lambda rows, seq_len, mix: corpora[seq_len].rates(rows, mix), past, dims
        )
        self.stocks = {
            stock_key(name, corpus.data.training_sources[name], seq_len): portions.stock
            for seq_len, corpus in corpora.items()
            for name, portions in corpus.training.items()
            if portions.stock.lots[0].files
        }
        self.seek(0, None)

    def check_reach(self, step: int, state: Any) -> None:
        """Refuse to go on from `step` if the rest of the run needs text that is gone."""
        if any(lot.is_gone for stock in self.stocks.values() for lot in stock.lots):
            self.seek(step, state)
            for seq_len, stream in self._streams.items():
                stream.check_reach(*(self.schedule.consumed(at, seq_len) for at in (step, self.schedule.total_steps)))

    def seek(self, step: int, state: Any) -> None:
        phases = state if isinstance(state, list) else []  # A branch's parent may have had other data.
        self._streams: dict[int, SampleStream] = {}
        for seq_len, corpus in self._corpora.items():
            history = [phase for phase in phases if phase.get("seq_len", self.width) == seq_len]
            position = self.schedule.consumed(step, seq_len)
            self._streams[seq_len] = corpus.stream(partial(self._first_sample, seq_len), history, position)
        self._ahead: dict[int, Future[Batch]] = {}
        is_remote = any(each.store.is_remote for each in self._corpora[self.width].training.values())
        self._from_server = ReadAhead(self.schedule.total_steps) if is_remote else None

    def _first_sample(self, seq_len: int, start: Span) -> int:
        return self.schedule.consumed(self.schedule.starts[start_key("data", start)], seq_len)

    def batch(self, step: int) -> Batch:
        batch = self._ahead[step].result() if step in self._ahead else self._next(step)
        self._ahead = {later: reading for later, reading in self._ahead.items() if later == step + 1}
        self._read_ahead(step + 1)
        return batch

    def peek(self, step: int) -> Batch | None:
        """The next read starts here, while a GPU is busy. At a step's start its thread would hold up the launches."""
        reading = self._ahead.get(step)  # A failure belongs to its own step, where `batch` raises it.
        if not reading or reading.exception():
            return None
        self._read_ahead(step + 1)
        return reading.result()

    def _read_ahead(self, step: int) -> None:
        if step not in self._ahead and step <= self.schedule.total_steps:
            self._ahead[step] = in_background(lambda: self._next(step))

    def stream_at(self, step: int) -> SampleStream:
        return self._streams[self.schedule.at(step).data.seq_len]

    def samples(self, step: int) -> list[Sample]:
        """This rank's."""
        return self.stream_at(step).of_step(self.schedule.all_samples(step), self.schedule.samples(step))

    def read(self, step: int) -> Batch:
        return self.stream_at(step).collate(self.samples(step))

    def _next(self, step: int) -> Batch:
        """As `read`, for a step that the later ones will follow."""
        if not self._from_server:
            return self.read(step)
        rows = self._from_server.rows(step, lambda later: [each.address for each in self.samples(later)])
        return self.stream_at(step).collate(self.samples(step), rows)

    def state(self) -> Any:
        """The phases of the mixture, and the passes of grown sources. Those of a later context name it."""
        return [
            phase if seq_len == self.width else phase | {"seq_len": seq_len}
            for seq_len, stream in self._streams.items()
            for phase in stream.history
        ]

    def epochs(self, step: int) -> dict[str, float]:
        return {name: sum(epochs) for name, epochs in self._epochs_by_context(step).items()}

    def seen_twice(self, step: int) -> dict[str, float]:
        by_context = self._epochs_by_context(step) if len(self._streams) > 1 else {}
        training = self._corpora[self.width].training
        shared = [
            name for name in by_context if not any(cut.context for lot in training[name].stock.lots for cut in lot.cuts)
        ]
        return {name: share_seen_twice(by_context[name]) for name in shared}

    def _epochs_by_context(self, step: int) -> dict[str, list[float]]:
        each = [stream.epochs(self.schedule.consumed(step, seq_len)) for seq_len, stream in self._streams.items()]
        return {name: [epochs[name] for epochs in each] for name in self.identity}
