"""Which source each sample comes from, and how far into that source it lies."""

import logging
import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from typing import Any

log = logging.getLogger(__name__)

Weights = Mapping[str, float]


@dataclass(frozen=True)
class Share:
    name: str
    identity: str
    weight: int
    consumed: int
    """How many samples the source had given when the phase began."""


@dataclass(frozen=True)
class Phase:
    """A stretch of samples under one set of weights.

    The sources are halved again and again, and each pair of halves takes turns in proportion to its weights. So
    every block of as many samples as the weights add up to holds them exactly, and every shorter run nearly.
    """

    start: int
    shares: tuple[Share, ...]

    @cached_property
    def _sums(self) -> list[int]:
        return [0, *accumulate(share.weight for share in self.shares)]

    def locate(self, sample: int) -> tuple[Share, int]:
        """The source of `sample`, and how many samples that source gave before it."""
        count, low, high = sample - self.start, 0, len(self.shares)
        while high - low > 1:
            middle = (low + high) // 2
            left = self._left(count, low, middle, high)
            if self._left(count + 1, low, middle, high) > left:
                count, high = left, middle
            else:
                count, low = count - left, middle
        return self.shares[low], self.shares[low].consumed + count

    def consumed(self, position: int) -> list[int]:
        """How many samples each source has given before `position`."""
        counts = self._divide(position - self.start, 0, len(self.shares))
        return [share.consumed + count for share, count in zip(self.shares, counts, strict=True)]

    def _divide(self, count: int, low: int, high: int) -> list[int]:
        if high - low == 1:
            return [count]
        middle = (low + high) // 2
        left = self._left(count, low, middle, high)
        return self._divide(left, low, middle) + self._divide(count - left, middle, high)

    def _left(self, count: int, low: int, middle: int, high: int) -> int:
        """How many of the first `count` samples of sources `low` to `high` come from those before `middle`."""
        part, whole = self._sums[middle] - self._sums[low], self._sums[high] - self._sums[low]
        return (2 * count * part + whole) // (2 * whole)

    @property
    def recipe(self) -> set[tuple[str, str, int]]:
        return {(share.name, share.identity, share.weight) for share in self.shares}

    def __str__(self) -> str:
        return ", ".join(f"{share.name} {100 * share.weight / self._sums[-1]:.4g}%" for share in self.shares)


class Mixture:
    """The phases that `history` had before `position`, and from there on those that `stages` ask for."""

    def __init__(
        self,
        identity: Mapping[str, str],
        stages: Sequence[tuple[int, Weights]],
        history: Sequence[Mapping[str, Any]] = (),
        position: int = 0,
    ) -> None:
        self._identity = identity
        past = [Phase(phase["start"], tuple(Share(**share) for share in phase["shares"])) for phase in history]
        position = position if past else 0
        self._phases = [phase for phase in past if phase.start < position]
        current = [weights for start, weights in stages if start <= position][-1]
        for start, weights in {position: current, **{start: w for start, w in stages if start > position}}.items():
            self._begin(start, weights)
        if position and (was := _phase_at(past, position)).recipe != (now := _phase_at(self._phases, position)).recipe:
            log.info(f"The mixture changes at sample {position:,}, from {was} to {now}.")
            old = {share.name: share.identity for phase in past for share in phase.shares}
            for share in now.shares:
                if old.get(share.name, share.identity) != share.identity and not share.consumed:
                    log.info(f"Source {share.name} holds other data than before, and starts anew.")

    @property
    def history(self) -> list[dict[str, Any]]:
        return [{"start": phase.start, "shares": [asdict(share) for share in phase.shares]} for phase in self._phases]

    def locate(self, sample: int) -> tuple[Share, int]:
        return _phase_at(self._phases, sample).locate(sample)

    def consumed(self, position: int) -> dict[str, int]:
        """How many samples each present source has given before `position`, also under an earlier name."""
        given: dict[tuple[str, str], int] = {}
        for index, phase in enumerate(self._phases):
            end = self._phases[index + 1].start if index + 1 < len(self._phases) else position
            if phase.start <= position:
                for share, count in zip(phase.shares, phase.consumed(min(end, position)), strict=True):
                    given.pop((share.name, share.identity), None)
                    given[share.name, share.identity] = count
        renamed = {held: count for (name, held), count in given.items() if self._identity.get(name) != held}
        return {name: given.get((name, held), renamed.get(held, 0)) for name, held in self._identity.items()}

    def _begin(self, start: int, weights: Weights) -> None:
        consumed = self.consumed(start)
        shares = (Share(name, self._identity[name], weight, consumed[name]) for name, weight in _whole(weights).items())
        phase = Phase(start, tuple(shares))
        if not self._phases or self._phases[-1].recipe != phase.recipe:
            self._phases.append(phase)


def _phase_at(phases: Sequence[Phase], sample: int) -> Phase:
    return phases[bisect_right(phases, sample, key=lambda phase: phase.start) - 1]


def _whole(weights: Weights) -> dict[str, int]:
    """The smallest whole numbers in the ratio of the weights as they were written: 0.7 and 0.3 are 7 and 3."""
    exact = {name: Fraction(str(weight)) for name, weight in weights.items() if weight}
    unit = Fraction(
        math.gcd(*(weight.numerator for weight in exact.values())),
        math.lcm(*(weight.denominator for weight in exact.values())),
    )
    return {name: int(weight / unit) for name, weight in exact.items()}
