"""Input past a stated limit gets status 2 at once, under a cap on memory and time. Each limit is in the manual."""

import gzip
import json
import os
import resource
import subprocess
import sys
from subprocess import PIPE

import pytest
from ranks import on_ranks
from runs import ROOT, TINY, train

from framework import UserError, load_config

BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 10)
)
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}\n" for n in range(1, 12))
FILES = {
    "aliases.yaml": BOMB,
    "merges.yaml": MERGES,
    "cycle.yaml": "model: {config: &me {model_type: llama, inner: *me}}",
    "deep.json": '{"model": {"config": ' + '{"a": ' * 400 + "1" + "}" * 402,
    "deep.yaml": "model: " + "[" * 50_000,
    "large.yaml": "#" * 9_000_000,
}
OVERRIDES = [
    "train.duration=1e999",
    "train.duration=1e30 tokens",
    f"train.duration={'9' * 5000}",
    "eval.every=1e-320 tokens",
    "optimizer.lr=1e999",
    "train.global_batch_size=1B",
    "data.seq_len=1T",
    "model.config.num_hidden_layers=1M",
    "model.overrides={text_config: {num_local_experts: 1B}}",
    "model.config.vocab_size=1T",
    "model.pad_vocab_to=1T",
    "tokenizer.train={vocab_size: 1T}",
    "eval.generation.max_new_tokens=1T",
    f"model.config.a={'[' * 5000}",
    f"model.config{'.a' * 5000}=1",
]


# Each command is forked from one process that has imported the command line, which saves half a second a case.
CAPPED = """
import json, os, resource, sys
import framework.cli, framework.config

for line in sys.stdin:
    *arguments, log = json.loads(line)
    if not (child := os.fork()):
        resource.setrlimit(resource.RLIMIT_AS, (500 << 20, 500 << 20))
        resource.setrlimit(resource.RLIMIT_CPU, (5, 5))
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(framework.cli.main(arguments))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    """`capped(*arguments)` is the refusal of a command whose process gets 500 MB and 5 s of CPU time."""
    log = tmp_path_factory.mktemp("capped") / "stderr"

    def run(*arguments):
        print(json.dumps([*arguments, log], default=str), file=server.stdin, flush=True)
        status, message = int(server.stdout.readline()), log.read_text()
        assert status == 2 and len(message) < 2000 and "Traceback" not in message, message[-2000:]
        return message

    with subprocess.Popen([sys.executable, "-c", CAPPED], stdin=PIPE, stdout=PIPE, text=True) as server:
        yield run


@pytest.mark.parametrize("name", FILES)
def test_a_config_file_past_a_limit_is_refused(capped, tmp_path, name):
    (tmp_path / name).write_text(FILES[name])
    assert "the limit of" in capped("run", tmp_path / name)


@pytest.mark.parametrize("override", OVERRIDES, ids=lambda override: override[:40])
def test_a_value_past_a_limit_is_refused(capped, override):
    assert override[:12].partition("=")[0].partition(".")[0] in capped("run", "demo", override)


def test_too_many_ranks_sources_or_mistakes_get_a_short_message(capped, tmp_path):
    assert "--nproc" in capped("run", "demo", "--nproc=1000000")
    (tmp_path / "many.json").write_text(json.dumps({"data": {"sources": [{"path": "a"}] * 10_001}}))
    assert "the limit of 10,000" in capped("run", tmp_path / "many.json")
    (tmp_path / "many.json").write_text(json.dumps({"data": {"sources": [7] * 10_000}}))
    with pytest.raises(UserError) as refusal:
        load_config(tmp_path / "many.json")
    assert len(str(refusal.value)) < 5000


def with_memory_cap(work):
    """In a process that may grow by 1 GB."""

    def capped_work():
        import psutil

        limit = psutil.Process().memory_info().data + 2**30
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        return work()

    return on_ranks(1, capped_work, timeout=100)[0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.global_batch_size=1M", "data.seq_len=2048"], "tokens a step, which is past the limit"),
        (["train.duration=1e18 tokens"], "past the limit of 1e\\+12 steps"),
        (["model.config.hidden_size=900M", "model.config.intermediate_size=900M"], "cannot lay out|past the limit"),
        (["model.config={folder}"], "num_hidden_layers is past the limit"),
        (
            ["data.sources=[{{path: {folder}/long.jsonl, prompt: q, completion: a}}]"],
            "line 1: an example is longer than the limit",
        ),
    ],
)
def test_what_only_the_model_or_the_data_shows_is_refused_before_it_takes_memory(tiny, tmp_path, overrides, message):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3", "num_hidden_layers": 1000000000}')
    (tmp_path / "long.jsonl").write_text(json.dumps({"q": " " * 6_000_000, "a": "b"}))
    config = tiny("run", *(override.format(folder=tmp_path) for override in overrides))
    with pytest.raises(UserError, match=message):
        with_memory_cap(lambda: train(config))


@pytest.mark.parametrize(
    "filler", [" ", pytest.param("\n", marks=pytest.mark.matrix), pytest.param("a", marks=pytest.mark.matrix)]
)
def test_a_record_with_no_break_takes_memory_in_line_with_its_text(tmp_path, filler):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(json.dumps({"text": f"a{filler * 10_000_000}b"}).encode()))

    def prepare():
        from bases import small_tokenizer

        from framework.data import pipeline

        config = load_config({"data": {"sources": [{"path": tmp_path / "a.jsonl.gz"}], "cache_dir": tmp_path}})
        pipeline.prepare(config.data, small_tokenizer())

    with_memory_cap(prepare)
    assert next(tmp_path.rglob("tokens.bin")).stat().st_size == pytest.approx(2 * 10_000_003, rel=0.05)


def test_a_resume_reads_only_the_end_of_a_long_history(tiny):
    import psutil

    train(config := tiny("run", "run.stop_after_step=4"))
    for name in ("metrics.jsonl", "events.jsonl"):
        rows = (path := config.run.dir / name).read_bytes()
        path.write_bytes(rows.splitlines(keepends=True)[0] * 100_000 + rows + b'{"step": 5, "event": "skip"}\n{"st')
    before, size = psutil.Process().io_counters().read_chars, (config.run.dir / "metrics.jsonl").stat().st_size
    from framework import Trainer

    Trainer(tiny()).train()
    assert psutil.Process().io_counters().read_chars - before < size / 10
    rows = (config.run.dir / "metrics.jsonl").read_text().splitlines()[100_000:]
    assert [json.loads(row)["step"] for row in rows] == list(range(1, 9))
    assert b'"skip"' not in (config.run.dir / "events.jsonl").read_bytes()


def test_each_limit_is_in_the_manual():
    from framework.system import limits

    page = (ROOT / "docs/limits.md").read_text()
    values = [value for name, value in vars(limits).items() if name.isupper() and isinstance(value, int)]
    assert [value for value in values if f"{value:,}" not in page and f"{value:.0e}".replace("+", "") not in page] == []


@pytest.mark.parametrize("key", ["run.dir", "log.dir"])
def test_a_url_is_refused_where_a_path_is_meant(key):
    with pytest.raises(UserError, match=f"{key}: it is the URL s3://bucket/run, but it takes a path"):
        load_config("demo", [f"{key}=s3://bucket/run"])


def test_a_url_is_refused_as_an_output_and_as_the_cache(tmp_path, monkeypatch, corpus):
    from commands import refusal

    monkeypatch.chdir(tmp_path)
    assert "--out is the URL" in refusal("export", "run", "--out", "gs://bucket/model")
    monkeypatch.setenv("PRETRAIN_CACHE", "s3://bucket/cache")
    assert "PRETRAIN_CACHE is the URL" in refusal("prepare", TINY, f"data.sources.0.path={corpus}")
    assert not os.listdir()
