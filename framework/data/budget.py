"""How much of a source a run is to have, by its `max_tokens`, and where its lots are cut for that."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from framework.config.data import DataConfig, Source
from framework.data.stock import Cut, Lot

_MARGIN = 1.01


class Budget:
    """Amounts are in tokens to train on. Under `auto`, they are in documents if each of those has a row."""

    def __init__(self, source: Source, data: DataConfig, rows: Mapping[int, int] | None, fraction: float) -> None:
        """`rows` are those that the run draws at each context under `auto`, and `fraction` is what it holds out."""
        self._source, self._packing, self._fraction = source, data.packing, fraction
        self._amounts: dict[int, float] = {0: source.max_tokens if isinstance(source.max_tokens, int) else math.inf}
        """By `Cut.context`."""
        if rows:
            rows = {data.seq_len: rows.get(data.seq_len, sum(rows.values()))} if source.has_examples else rows
            margin = _MARGIN + fraction / 3  # A share that is held out by position may be larger than asked.
            for index, (seq_len, count) in enumerate(rows.items()):
                least = 0 if index else max(rows) if data.packing else 1  # A row of any context.
                needed = margin * max(least, count * (seq_len if data.packing else 1))
                self._amounts[seq_len if index else 0] = _rounded_up(needed)

    def size(self, lot: Lot, *, is_first: bool) -> float:
        size = lot.tokens
        if self._source.max_tokens == "auto":  # The last token of an example takes no place in its row.
            size = size - lot.documents * self._source.has_examples if self._packing else lot.documents
        return size * (1 - self._fraction if is_first and not lot.held_out else 1)

    def is_met(self, lots: Sequence[Lot]) -> bool:
        return not any(self._shortfalls(lots).values())

    def is_exceeded(self, lots: Sequence[Lot]) -> bool:
        taken = sum(lot.taken * size for lot, size in self._sized(lots))
        return self._source.max_tokens != "auto" and taken > self._amounts[0] + 1

    def lacking(self, lots: Sequence[Lot]) -> float:
        """The amount that must be tokenized, beyond what the lots have to spare."""
        spare = sum((1 - lot.taken) * size for lot, size in self._sized(lots) if not lot.is_gone)
        return sum(self._shortfalls(lots).values()) - spare

    def cut(self, lots: Sequence[Lot]) -> list[Lot]:
        """Take a portion for each shortfall from what the lots have to spare."""
        lots = list(lots)
        for context in self._amounts:
            for index, (lot, size) in enumerate(self._sized(lots)):
                if (amount := self._shortfalls(lots)[context]) and lot.taken < 1 and not lot.is_gone:
                    share = min(1.0, lot.taken + amount / size) if size else 1.0
                    lots[index] = replace(lot, cuts=(*lot.cuts, Cut(share, context)))
        return lots

    def _sized(self, lots: Sequence[Lot]) -> list[tuple[Lot, float]]:
        return [(lot, self.size(lot, is_first=not index)) for index, lot in enumerate(lots)]

    def _shortfalls(self, lots: Sequence[Lot]) -> dict[int, float]:
        short = dict(self._amounts)
        for lot, size in self._sized(lots):
            for start, (share, context) in lot.portions:
                if (context := context if self._source.max_tokens == "auto" else 0) in short:
                    short[context] -= (share - start) * size
        return {context: amount if amount >= 0.5 else 0 for context, amount in short.items()}


def _rounded_up(amount: float) -> int:
    """By up to 3%, so that runs which differ only in the shape of their batches mostly have one sample."""
    step = 1 << max(0, int(amount).bit_length() - 6)
    return math.ceil(amount / step) * step
