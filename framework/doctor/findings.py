"""What the doctor finds, and comparing the ranks' answers to find it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median_low

import numpy as np

_SAME_RESULT = 1e-4
"""Devices of different makes round fp32 differently, by about a hundredth of this."""


@dataclass(frozen=True)
class Finding:
    check: str
    ranks: tuple[int, ...]
    message: str
    """It follows the names of the ranks."""
    is_problem: bool = True
    """If not, the job would still work."""


def reported(check: str, messages: Sequence[str | None], *, is_problem: bool = True) -> Iterator[Finding]:
    """One finding for each message that any rank has."""
    for message, ranks in _ranks_by_answer(messages).items():
        if message:
            yield Finding(check, ranks, message, is_problem)


def odd_ones_out(check: str, what: str, answers: Sequence[str | None], *, is_problem: bool = True) -> Iterator[Finding]:
    """The ranks whose answer is not the commonest one. In a tie, rank 0's counts. None is no answer."""
    groups = {answer: ranks for answer, ranks in _ranks_by_answer(answers).items() if answer is not None}
    usual = max(groups, key=lambda answer: len(groups[answer]), default=None)
    for answer, ranks in groups.items():
        if answer != usual and usual is not None:
            yield Finding(check, ranks, f"{what} is {answer}, where rank {groups[usual][0]} has {usual}.", is_problem)


def wrong_results(results: Sequence[Sequence[float] | None], known_wrong: set[int]) -> Iterator[Finding]:
    """The ranks whose result is not that of most others. Those that are `known_wrong` have no vote."""
    groups: list[tuple[np.ndarray, list[int]]] = []
    for rank, result in enumerate(results):
        if result is not None and rank not in known_wrong:
            values = np.array(result)
            alike = (r for v, r in groups if v.shape == values.shape and np.abs(v - values).max() <= _SAME_RESULT)
            if (ranks := next(alike, None)) is None:
                groups.append((values, ranks := []))
            ranks.append(rank)
    sizes = sorted((len(ranks) if np.isfinite(values).all() else 0 for values, ranks in groups), reverse=True)
    is_tie = len(sizes) > 1 and sizes[0] == sizes[1]
    for values, ranks in groups:
        if not np.isfinite(values).all():
            yield Finding("result", tuple(ranks), "The small step gives a loss or a gradient that is not finite.")
        elif len(ranks) < sizes[0]:
            yield Finding("result", tuple(ranks), "The small step gives another result than on most ranks.")
    if is_tie and sizes[0]:
        tied = tuple(sorted(rank for _, ranks in groups if len(ranks) == sizes[0] for rank in ranks))
        yield Finding("result", tied, "These disagree on the small step, and too few ranks are left to tell who errs.")


def slow_ranks(seconds: Sequence[float | None], limit: float) -> dict[int, float]:
    """How many times as long as a typical rank each slow one takes."""
    known = {rank: time for rank, time in enumerate(seconds) if time is not None}
    typical = median_low(known.values()) if known else 0.0
    return {rank: time / typical for rank, time in known.items() if time > limit * typical}


def _ranks_by_answer(answers: Iterable[str | None]) -> dict[str | None, tuple[int, ...]]:
    ranks = defaultdict(list)
    for rank, answer in enumerate(answers):
        ranks[answer].append(rank)
    return {answer: tuple(each) for answer, each in ranks.items()}
