"""The doctor names the rank that is at fault, and leaves nothing behind."""

import json
import os
import shutil
import subprocess
import sys

import planted
import pytest
from bases import small_tokenizer
from commands import call, pretrain, refusal
from layouts import save_family
from ranks import on_ranks
from runs import TINY

from framework.doctor.findings import odd_ones_out, slow_ranks, wrong_results


@pytest.fixture
def arguments(tmp_path, corpus):
    return [
        TINY,
        f"run.dir={tmp_path / 'run'}",
        f"data.sources.0.path={corpus}",
        f"data.cache_dir={tmp_path / 'cache'}",
    ]


def diagnose(ranks, arguments, on_rank_1=lambda: None, on_others=lambda: None):
    """Rank 0's exit status and JSON."""

    def work():
        from framework.doctor import machine

        machine.SHARING_SECONDS = 0.5
        (on_rank_1 if os.environ["RANK"] == "1" else on_others)()
        return call(["doctor", *arguments, "--json"])

    (status, printed, errors), *others = on_ranks(ranks, work)
    assert printed, errors
    assert [other[:2] for other in others] == [(0, "")] * (ranks - 1)
    return status, json.loads(printed)


def problems(diagnosis):
    """Whether a healthy rank looks slow depends on the other tests that are running."""
    return [(each["check"], each["ranks"]) for each in diagnosis["problems"] if each["check"] != "speed"]


def test_healthy_ranks_have_no_problem_and_no_run_is_started(arguments, tmp_path):
    pretrain("prepare", *arguments)
    before = sorted(tmp_path.rglob("*"))
    status, diagnosis = diagnose(3, [*arguments, "parallel.sequence=3"])
    assert not problems(diagnosis) and not diagnosis["warnings"] and diagnosis["ok"] == (status == 0)
    assert diagnosis["bandwidth"].keys() == {"all_reduce", "all_gather", "reduce_scatter", "all_to_all"}
    assert all(rank["matmul_flops"] > 0 < rank["step_seconds"] for rank in diagnosis["ranks"])
    assert sorted(tmp_path.rglob("*")) == before and "sequence 3" in diagnosis["layout"]


@pytest.mark.slow
def test_a_slow_rank_is_named(arguments):
    status, diagnosis = diagnose(2, arguments, lambda: planted.slow_matmuls(0.1))
    assert status == 1 and {(each["check"], *each["ranks"]) for each in diagnosis["problems"]} == {("speed", 1)}
    assert "Run `pretrain prepare` first" in diagnosis["warnings"][0]["message"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "fault", "named"),
    [(2, planted.wrong_matmuls, [1]), (3, planted.wrong_attention, [1]), (2, planted.wrong_attention, [0, 1])],
)
def test_a_rank_that_computes_wrongly_is_named(arguments, ranks, fault, named):
    status, diagnosis = diagnose(ranks, arguments, fault)
    assert status == 1 and problems(diagnosis) == [("result", named)]


@pytest.mark.slow
def test_a_rank_that_sees_another_folder_other_tokens_and_another_tokenizer_is_named(tmp_path, corpus, monkeypatch):
    for name, first in (("here", []), ("there", ["<extra>"])):
        small_tokenizer(first).save_pretrained(tmp_path / name / "tokenizer")
    relative = [TINY, "run.dir=run", f"data.sources.0.path={corpus}", "data.cache_dir=cache"]
    relative.append("tokenizer={pretrained: tokenizer, train: null}")
    monkeypatch.chdir(tmp_path / "here")
    pretrain("prepare", *relative)
    status, diagnosis = diagnose(3, relative, lambda: os.chdir(tmp_path / "there"))
    assert status == 1 and problems(diagnosis) == [("tokenizer", [1]), ("run folder", [1]), ("tokens", [1])]


@pytest.mark.slow
def test_a_nodes_own_copy_of_the_tokens_serves_until_it_is_damaged(tmp_path, corpus, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    relative = [TINY, f"run.dir={tmp_path / 'run'}", f"data.sources.0.path={corpus}", "data.cache_dir=cache"]
    pretrain("prepare", *relative)
    there = shutil.copytree(tmp_path / "here", tmp_path / "there")
    assert not problems(diagnose(2, relative, lambda: os.chdir(there))[1])
    os.truncate(next(there.rglob("tokens.bin")), 10)
    assert problems(diagnose(2, relative, lambda: os.chdir(there))[1]) == [("tokens", [1])]


def test_a_layout_that_would_be_refused_is_a_problem(arguments, tmp_path):
    model = [f"model.pretrained={save_family('minimax', tmp_path / 'base')}", "tokenizer.train=null"]
    assert problems(diagnose(2, [*arguments, *model, "parallel.sequence=2"])[1]) == [("layout", [0, 1])]


def test_a_wrong_collective_another_version_and_a_low_limit_are_named(arguments):
    def spoil():
        import resource

        import torch.distributed as dist

        from framework.doctor import machine

        exchange, versions = dist.all_to_all_single, machine.versions
        dist.all_to_all_single = lambda result, sent: (exchange(result, sent), result[0, :1].add_(1))
        machine.versions = lambda device: versions(device) | {"torch": "1.0"}
        resource.setrlimit(resource.RLIMIT_AS, (2**40, 2**40))

    _, diagnosis = diagnose(2, arguments, spoil)
    assert problems(diagnosis) == [("versions", [1]), ("collectives", [1])]
    assert [each["ranks"] for each in diagnosis["warnings"] if each["check"] == "limits"] == [[1]]


def test_a_mistake_in_the_config_is_an_error_as_for_a_run(arguments):
    assert "needs a multiple of 2 ranks" in refusal("doctor", *arguments, "parallel.tensor=2")


@pytest.mark.slow
def test_nproc_starts_the_ranks_and_one_report_is_printed(arguments):
    command = [sys.executable, "-m", "framework", "doctor", *map(str, arguments), "--nproc=2"]
    printed = subprocess.run(command, capture_output=True, text=True, timeout=200).stdout
    assert printed.count("Devices      2 x CPU on 1 node") == 1 and "Warning with rank 0 on " in printed


def test_the_few_are_named_and_not_the_many_even_if_rank_0_is_among_them():
    assert [each.ranks for each in odd_ones_out("versions", "torch", ["a", "b", None, "b"])] == [(0,)]
    assert [each.ranks for each in wrong_results([[1.0], [2.0], [2.0 + 1e-6]], set())] == [(0,)]
    assert [each.ranks for each in wrong_results([[float("nan")], [2.0]], set())] == [(0,)]
    assert slow_ranks([2.0, 1.0, 2.0, 1.1], 1.6).keys() == {0, 2}


@pytest.mark.parametrize(
    ("file", "setting"),
    [
        ("a", "run.dir={}/a/run"),
        ("a", "log.dir={}/a/logs"),
        ("run/checkpoints", "run.seed=0"),
        ("run/model/a", "run.seed=0"),
    ],
)
def test_the_doctor_fails_where_the_run_could_not_write(arguments, tmp_path, file, setting):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("mine")
    status, printed, _ = call(["doctor", *arguments, setting.format(tmp_path), "--json"])
    assert status == 1 and problems(json.loads(printed)) == [("run folder", [0])]
    assert call(["run", *arguments, setting.format(tmp_path)])[0] in (1, 2)
