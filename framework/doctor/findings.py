"""The doctor's findings: comparing the ranks' answers to make them, and showing them as text or JSON."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from statistics import median_low
from typing import Any

import numpy as np

from framework.distributed.world import World
from framework.system.formatting import size, three_digits
from framework.system.logs import counted

_NAMED_HOSTS = 8
_SAME_RESULT = 1e-4
"""Devices of different makes round fp32 differently, by about a hundredth of this."""


@dataclass(frozen=True)
class Finding:
    check: str
    ranks: tuple[int, ...]
    message: str
    """The sentence that is printed after the names of the ranks."""
    is_problem: bool = True
    """False for a warning, with which the job would still work."""


@dataclass
class Diagnosis:
    world: World
    ranks: list[dict[str, Any]] = field(default_factory=list)
    """Each rank's facts and measurements."""
    bandwidth: dict[str, float] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    layout: str | None = None

    @property
    def ok(self) -> bool:
        return not any(finding.is_problem for finding in self.findings)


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


def as_json_text(diagnosis: Diagnosis) -> str:
    def described(finding: Finding) -> dict[str, object]:
        hosts = _hosts(finding, diagnosis)
        return {"check": finding.check, "ranks": finding.ranks, "hosts": hosts, "message": finding.message}

    problems = [described(finding) for finding in diagnosis.findings if finding.is_problem]
    warnings = [described(finding) for finding in diagnosis.findings if not finding.is_problem]
    tree = {"ok": diagnosis.ok, "problems": problems, "warnings": warnings, "layout": diagnosis.layout}
    return json.dumps(tree | {"bandwidth": diagnosis.bandwidth, "ranks": diagnosis.ranks}, indent=1)


def as_text(diagnosis: Diagnosis) -> str:
    ranks, nodes = diagnosis.ranks, counted(len(set(diagnosis.world.hosts)), "node")

    def spread(key: str, shown: Callable[[float], str]) -> str:
        values = [each[key] for each in ranks if each[key] is not None]
        return " to ".join(dict.fromkeys([shown(min(values)), shown(max(values))])) if values else "no limit"

    devices = Counter(each["device"] for each in ranks)
    rates = (f"{name} {three_digits(rate / 1e9)} GB/s" for name, rate in diagnosis.bandwidth.items())
    lines = {
        "Devices": f"{', '.join(f'{count} x {name}' for name, count in devices.items())} on {nodes}",
        "Layout": diagnosis.layout,
        "Versions": ", ".join(f"{name} {version}" for name, version in ranks[0]["versions"].items()),
        "Matmul": ranks[0]["matmul_flops"]
        and spread("matmul_flops", lambda rate: f"{three_digits(rate / 1e12)} TFLOP/s"),
        "Small step": ranks[0]["step_seconds"]
        and spread("step_seconds", lambda time: f"{three_digits(1e3 * time)} ms"),
        "Collectives": ", ".join(rates),
        "Open files": spread("open_files", "{:,}".format),
        "Host memory": spread("host_memory", size),
    }
    findings = sorted(diagnosis.findings, key=lambda finding: finding.is_problem)
    problems = sum(finding.is_problem for finding in findings)
    parts = [
        "\n".join(f"{name:<13}{text}" for name, text in lines.items() if text),
        "\n".join(
            f"{'Problem' if each.is_problem else 'Warning'} with {_who(each, diagnosis)}: {each.message}"
            for each in findings
        ),
        f"The doctor found {counted(problems, 'problem')}." if problems else "The job should work here.",
    ]
    return "\n\n".join(filter(None, parts))


def _who(finding: Finding, diagnosis: Diagnosis) -> str:
    if len(finding.ranks) == diagnosis.world.size > 2:
        return "all ranks"
    runs = ([rank for _, rank in run] for _, run in groupby(enumerate(finding.ranks), lambda pair: pair[1] - pair[0]))
    ranks = ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    hosts = _hosts(finding, diagnosis)
    more = f" and {len(hosts) - _NAMED_HOSTS} more" if len(hosts) > _NAMED_HOSTS else ""
    return f"{'rank' if len(finding.ranks) == 1 else 'ranks'} {ranks} on {', '.join(hosts[:_NAMED_HOSTS])}{more}"


def _hosts(finding: Finding, diagnosis: Diagnosis) -> list[str]:
    return list(dict.fromkeys(diagnosis.world.hosts[rank] for rank in finding.ranks))
