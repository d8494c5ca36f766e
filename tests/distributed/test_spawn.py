"""Starting the ranks of one node with --nproc."""

import signal
import subprocess
import sys

import pytest
from commands import refusal
from ranks import wait_for

from framework.distributed.spawn import spawn

TORCHRUN = "TORCHELASTIC_RUN_ID=x RANK=0 LOCAL_RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=9"


def test_nproc_under_a_launcher_of_ranks_is_refused(monkeypatch):
    for pair in TORCHRUN.split():
        monkeypatch.setenv(*pair.split("="))
    assert "torchrun starts the ranks already" in refusal("run", "--nproc=2")


def test_a_node_numbers_its_ranks_and_passes_signals_on(tmp_path):
    rank = ["bash", "-c", 'touch "$RANK-of-$WORLD_SIZE-local-$LOCAL_RANK-at-$MASTER_ADDR"; exec sleep 999']
    code = "from framework.distributed.environment import Launch\nfrom framework.distributed.spawn import spawn\n"
    code += f"exit(spawn({rank}, 2, Launch('srun', 2, 3, 0, 'a', 9)))"
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path) as node:
        try:
            wait_for(lambda: len(list(tmp_path.iterdir())) == 2)
        finally:
            node.terminate()
        assert node.wait(timeout=60) == 128 + signal.SIGTERM
    assert {path.name for path in tmp_path.iterdir()} == {"4-of-6-local-0-at-a", "5-of-6-local-1-at-a"}


@pytest.mark.parametrize(("ending", "status"), [("exit 2", 2), ("kill -KILL $$", 128 + signal.SIGKILL)])
def test_the_first_failure_ends_the_other_ranks_and_gives_the_status(ending, status):
    assert spawn(["bash", "-c", f"if ((RANK)); then {ending}; else exec sleep 999; fi"], 2) == status


def test_ranks_that_save_on_a_signal_end_with_status_0_and_may_print_to_stderr(capfd):
    received, handler = set(), signal.getsignal(signal.SIGTERM)
    saving = "trap 'echo saved; exit' USR1; sleep 0.5; kill -USR1 $PPID; while :; do sleep 0.1; done"
    assert spawn(["bash", "-c", saving], 1, stdout=2, received=received) == 0
    assert received == {signal.SIGUSR1} and capfd.readouterr() == ("", "saved\n")
    assert signal.getsignal(signal.SIGTERM) == handler


@pytest.mark.parametrize("name", ["TERM", "USR1", "INT"])
def test_a_signal_that_comes_while_the_ranks_start_is_passed_on(name):
    rank = ["bash", "-c", f"((RANK)) || kill -{name} $PPID; exec sleep 20"]
    code = f"from framework.distributed.spawn import spawn\nprint(spawn({rank}, 32))"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60, check=False)
    assert ended.stdout == f"{128 + signal.Signals[f'SIG{name}']}\n"
