"""Starting the ranks of one node with --nproc."""

import signal
import subprocess
import sys

from commands import refusal
from ranks import wait_for

TORCHRUN = "TORCHELASTIC_RUN_ID=x RANK=0 LOCAL_RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=9"


def test_nproc_under_a_launcher_of_ranks_is_refused(monkeypatch):
    for pair in TORCHRUN.split():
        monkeypatch.setenv(*pair.split("="))
    assert "torchrun starts the ranks already" in refusal("run", "--nproc=2")


def test_a_node_numbers_its_ranks_and_passes_signals_on(tmp_path):
    rank = ["bash", "-c", 'touch "$RANK-of-$WORLD_SIZE-local-$LOCAL_RANK-at-$MASTER_ADDR"; exec sleep 999']
    code = "from framework.distributed.spawn import Launch, spawn\n"
    code += f"exit(spawn({rank}, 2, Launch('srun', 2, 3, 0, 'a', 9)))"
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path) as node:
        try:
            wait_for(lambda: len(list(tmp_path.iterdir())) == 2)
        finally:
            node.terminate()
        assert node.wait(timeout=60) == 128 + signal.SIGTERM
    assert {path.name for path in tmp_path.iterdir()} == {"4-of-6-local-0-at-a", "5-of-6-local-1-at-a"}
