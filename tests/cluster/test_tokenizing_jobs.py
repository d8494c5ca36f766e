"""Tokenizing on two hosts gives the store that one process makes, byte for byte."""

import pytest
from commands import pretrain
from corpora import prose, tokenizer, write_jsonl
from lab import ADDRESSES, NODES, finish, until
from runs import TINY, metrics

from framework import load_config
from framework.cluster.status import JobRecord
from framework.system.run_folder import RunFolder

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("cluster"), pytest.mark.timeout(1200)]


@pytest.fixture
def arguments(tmp_path):
    """The sample takes two small rounds, and then several parts of a megabyte."""
    (tmp_path / "text").mkdir()
    words = prose(0, 40_000).split()
    for file in range(16):
        texts = (f"{file} {at} {' '.join(words[at * 37 :][:200])}" for at in range(900))
        write_jsonl(tmp_path / f"text/{file}.jsonl", texts)
    tokenizer().save_pretrained(tmp_path / "tokenizer")
    given = "tokenizer.train=null", f"tokenizer.pretrained={tmp_path / 'tokenizer'}", f"run.dir={tmp_path / 'run'}"
    common = TINY, f"data.sources=[{{path: {tmp_path / 'text'}, max_tokens: 7M}}]", *given
    pretrain("prepare", *common, f"data.cache_dir={tmp_path / 'alone'}")
    return *common, f"data.cache_dir={tmp_path / 'shared'}"


def assert_same_store(folder):
    shared, alone = (
        {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}
        for root in (folder / "shared", folder / "alone")
    )
    assert shared.keys() == alone.keys() and shared == alone


@pytest.mark.slow
def test_an_array_on_two_hosts_tokenizes_before_the_job_trains(lab, on_login_node, arguments, tmp_path):
    pretrain("submit", *arguments, "--prepare-jobs=2", "--prepare-directive=--exclusive", "--setup=hostname")
    assert lab.wait_until_over(JobRecord.read(RunFolder(tmp_path / "run")).id) == ("COMPLETED", 0)
    outputs = [path.read_text() for path in tmp_path.glob("run/slurm-*_*.out")]
    assert len(outputs) == 2 and all("Preparing source0" in text for text in outputs)
    assert {text.split()[0] for text in outputs} == {*NODES}
    assert "Preparing" not in (tmp_path / "run/train.log").read_text()
    assert len(metrics(load_config(arguments[0], arguments[1:]))) == 8
    assert_same_store(tmp_path)


@pytest.mark.matrix
def test_ray_finishes_on_one_worker_when_the_other_is_killed(lab, arguments, tmp_path):
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": str(lab.private), "RAY_health_check_period_ms": "300"}
    quiet["RAY_AUTH_TOKEN"] = "made-up-token"
    address, small = f"{ADDRESSES['head']}:6379", ["--object-store-memory=100000000", "--block"]
    roles = {"head": ["--head", "--port=6379", "--num-cpus=0", "--include-dashboard=false", "--disable-usage-stats"]}
    roles |= {node: [f"--address={address}", "--num-cpus=1"] for node in NODES}
    # Each has a namespace of processes of its own, so that all of a node's processes end with the one that was started.
    own = "unshare", "--pid", "--fork", "--mount-proc", "--kill-child"
    nodes = {}
    try:
        for host, role in roles.items():
            command = f'echo $$ >{tmp_path}/{host}.pid; exec "$@"', "-", *own, "ray", "start", *role, *small
            with open(output := tmp_path / f"{host}.out", "w") as file:
                nodes[host] = lab.start(
                    host, "bash", "-c", *command, f"--node-ip-address={ADDRESSES[host]}", env=quiet, output=file
                )
            until(lambda output=output, node=nodes[host]: "runtime started" in output.read_text() or node.poll(), "Ray")
            assert nodes[host].poll() is None, output.read_text()
        driver = lab.start("head", "python", "-m", "framework", "prepare", *arguments, f"--ray={address}", env=quiet)
        until(
            lambda: len(list(tmp_path.glob("shared/shards/.*.tmp"))) == 2 or driver.poll(), "both workers to be at work"
        )
        lab.run("n2", "kill", "-KILL", (tmp_path / "n2.pid").read_text().strip())
        finish(driver)
    finally:
        for host, node in nodes.items():
            lab.start(host, "kill", "-KILL", (tmp_path / f"{host}.pid").read_text().strip()).communicate(timeout=60)
            node.wait(60)
    assert_same_store(tmp_path)
