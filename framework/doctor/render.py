"""A diagnosis as the terminal shows it, and as JSON."""

import json
from collections import Counter
from collections.abc import Callable
from itertools import groupby

from framework.doctor.examine import Diagnosis
from framework.doctor.findings import Finding
from framework.system.formatting import size, three_digits
from framework.system.logs import counted

_NAMED_HOSTS = 8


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
