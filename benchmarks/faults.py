"""Fail each read and write of a short run in turn, and compare it with an unbroken one: python benchmarks/faults.py

A point is one call of the C library on a file of the run, its cache or its inputs. The command either outlasts the
fault, or ends with status 1 and a message and is then given again. Either way it must leave what an unbroken one does.
"""

import argparse
import ctypes
import gc
import gzip
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

TIMEOUT_SECONDS = 120
SHARED = {
    "run": {"dir": "run"},
    "train": {"duration": 4, "global_batch_size": 2},
    "schedule": {"warmup": 1},
    "checkpoint": {"every": 2, "keep": 1, "milestones": [2]},
    "eval": {"max_tokens": 16},
    "log": {"every": 1},
}
MODEL = {
    "model_type": "llama",
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
DATA = {"seq_len": 16, "cache_dir": "cache", "validation": {"fraction": 0.1}}
TEXT = {"path": "text/*.gz", "on_error": "skip"}
PAIRS = {"path": "pairs.parquet", "prompt": "q", "completion": "a", "on_error": "skip"}
SCENARIOS = {
    "fresh": {
        "model": {"config": MODEL},
        "tokenizer": {"train": {"kind": "char"}},
        "data": DATA | {"sources": [TEXT, PAIRS]},
    },
    "pretrained": {"model": {"pretrained": "base"}, "data": DATA | {"sources": [{"path": "tokens.bin"}]}},
}
COMMANDS = {
    "prepare": ["prepare", "run.json"],
    "start and save": ["run", "run.json", "run.stop_after_step=2"],
    "resume and finish": ["run", "run.json"],
    "export": ["export", "run", "--out", "exported"],
}
_CHANGING = re.compile(r"(?<=\.)[0-9a-f]{8}(?=\.tmp)|(?:(?<=/readers/)|(?<=/readers/\.))[0-9a-f]{32}")
"""The random parts of names: of a temporary file, and of the record of a cache's reader."""


def write_inputs(folder: Path, scenario: str) -> None:
    import numpy as np
    import pyarrow.parquet
    import torch
    from tokenizers import Tokenizer, models
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    (folder / "text").mkdir(parents=True)
    for part in range(2):
        lines = "".join(json.dumps({"text": f"line {part} and {n * n}"}) + "\n" for n in range(20))
        (folder / f"text/{part}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    pairs = {"q": [f"{n}+1" for n in range(20)], "a": [str(n + 1) for n in range(20)]}
    pyarrow.parquet.write_table(pyarrow.table(pairs), folder / "pairs.parquet")
    np.random.default_rng(0).integers(40, size=400, dtype=np.uint16).tofile(folder / "tokens.bin")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**MODEL, vocab_size=40))
    model.generation_config.repetition_penalty = 1.1
    model.save_pretrained(folder / "base")
    backend = Tokenizer(models.WordLevel({f"t{id}": id for id in range(40)}, "t0"))
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="t2", chat_template="x").save_pretrained(
        folder / "base"
    )
    (folder / "run.json").write_text(json.dumps(SHARED | SCENARIOS[scenario]))


def in_child(work: Callable[[], object], output: Path) -> int:
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status = 1
    try:
        signal.alarm(TIMEOUT_SECONDS)
        for stream in (1, 2):
            os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        work()
        status = 0
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else print(leaving.code, flush=True) or 1
    finally:
        os._exit(status)


def command(folder: Path, arguments: list[str], point: tuple[str, int] = ("", 0)) -> tuple[int, str, list[str]]:
    """The exit status, what was printed, and the calls on files. The call `point` fails."""
    from framework.cli import main

    output, calls = folder.with_name("output"), folder.with_name("calls")
    output.unlink(missing_ok=True)

    def work() -> None:
        os.chdir(folder)
        log = os.open(calls, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
        ctypes.CDLL(None).arm(bytes(folder), point[0].encode(), point[1], log)
        main(arguments)

    return in_child(work, output), output.read_text(), calls.read_text().splitlines()


def contents(folder: Path) -> dict[str, object]:
    """All that the folder holds, but for times, logs and hidden drafts."""
    found: dict[str, object] = {}
    for path in sorted(folder.rglob("*")):
        name = str(path.relative_to(folder))
        if not path.is_file() or "/." in f"/{name}" or path.name in ("train.log", "events.jsonl"):
            continue
        if path.name == "metrics.jsonl":
            rows = map(json.loads, path.read_text().splitlines())
            found[name] = [
                {key: row[key] for key in row if not key.startswith(("perf/", "checkpoint/"))} for row in rows
            ]
        elif kept := {
            "manifest.json": "tensors identity",
            "training.json": "step tokens",
            "status.json": "state step",
        }.get(path.name):
            found[name] = [json.loads(path.read_text())[key] for key in kept.split()]
        else:
            found[name] = path.read_bytes()
    return found


def judge(folder: Path, arguments: list[str], point: tuple[str, int], expected: dict[str, object]) -> str:
    status, output, calls = command(folder, arguments, point)
    if not any(call.endswith(" FAILED") for call in calls):
        return "not reached"  # Threads decide how often a few calls are made.
    if "Traceback" in output or status not in (0, 1) or (status and "error: " not in output):
        return f"WRONG: status {status}\n{output[-1500:]}"
    if status and (again := command(folder, arguments))[0]:
        return f"WRONG: status {again[0]} at the second try\n{again[1][-1500:]}"
    found = contents(folder)
    if different := [name for name in found | expected if found.get(name) != expected.get(name)]:
        return f"WRONG: {', '.join(different)}"
    return "ended with status 1, then equal" if status else "outlasted, and equal"


def try_scenario(scenario: str, options: argparse.Namespace, scratch: Path) -> Counter[str]:
    folder, before, verdicts = scratch / "work", scratch / "before", Counter[str]()
    assert in_child(lambda: write_inputs(folder, scenario), scratch / "output") == 0
    rng, (job, jobs) = random.Random(f"{options.seed} {scenario}"), map(int, options.shard.split("/"))

    def restore() -> None:
        shutil.rmtree(folder)
        shutil.copytree(before, folder)

    for stage, arguments in COMMANDS.items():
        shutil.copytree(folder, before)
        restore()
        status, output, calls = command(folder, arguments)
        assert status == 0, output
        expected = contents(folder)
        counts = Counter(_CHANGING.sub(lambda name: "?" * len(name[0]), call) for call in calls)
        points = [(call, nth) for call, count in sorted(counts.items()) for nth in range(1, count + 1)]
        points = [point for point in points if re.search(options.only, point[0])][job::jobs]
        for point in rng.sample(points, min(options.sample, len(points))) if options.sample else points:
            restore()
            verdict = judge(folder, arguments, point, expected)
            verdicts[verdict.partition(":")[0]] += 1
            if verdict.startswith("WRONG") or (options.verbose and not verdict.startswith("outlasted")):
                print(
                    f"{scenario}, {stage}, call {point[1]} of {point[0].replace(str(folder), '.')}: {verdict}",
                    flush=True,
                )
        restore()
        assert command(folder, arguments)[0] == 0
        shutil.rmtree(before)
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, help="this many seeded points of each command, in place of all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shard", default="0/1", help="I/N: every Nth point, from point I on")
    parser.add_argument("--only", default="", help="the calls that match this pattern, such as '^write .*metrics'")
    parser.add_argument("--verbose", action="store_true", help="also name the points that end a command")
    options = parser.parse_args()
    if not hasattr(ctypes.CDLL(None), "arm"):
        with tempfile.TemporaryDirectory() as build:
            source = Path(__file__).with_suffix(".c")
            subprocess.run(["cc", "-shared", "-fPIC", "-o", f"{build}/faults.so", source], check=True, timeout=60)
            settings = {"LD_PRELOAD": f"{build}/faults.so", "OMP_NUM_THREADS": "1", "PRETRAIN_RETRY_SECONDS": "0.2"}
            sys.exit(subprocess.run([sys.executable, *sys.argv], env=os.environ | settings).returncode)

    # Once here, and not in each command.
    for name in (
        "pyarrow.parquet",
        "tenacity",
        "transformers.models.llama.modeling_llama",
        "torch._dynamo",
        "deepspeed",
        "peft",
    ):
        __import__(name)
    for name in ("cli", "training.trainer", "inference.export"):
        __import__(f"framework.{name}")
    gc.freeze()
    verdicts = Counter[str]()
    for scenario in SCENARIOS:
        with tempfile.TemporaryDirectory() as scratch:
            verdicts += try_scenario(scenario, options, Path(scratch).resolve())
    print(f"{verdicts.total()} points: {dict(verdicts)}")
    sys.exit(bool(verdicts["WRONG"]))


if __name__ == "__main__":
    main()
