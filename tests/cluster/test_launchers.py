"""Every real launcher and launch script, on two hosts."""

import signal
import sys

import psutil
import pytest
from commands import pretrain
from lab import NODES, finish, script, until
from runs import ROOT, ZERO3, saved_steps

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("cluster"), pytest.mark.timeout(1200)]

SCRIPT = ROOT / "launch" / "pretrain.py"
AWKWARD = """it's a "run" $HOME `id` 100%j é"""
SECRET = {"WANDB_API_KEY": "made-up-for-this-test"}

# The hosts that run it, its command with {node} for the node's rank, an override, and the logged launcher and stage.
LAUNCHES = {
    "accelerate": (
        NODES,
        f"accelerate launch --config_file {ROOT}/accelerate_configs/multinode.yaml"
        " --num_processes 2 --main_process_ip n1 --machine_rank {node}",
        "train.deepspeed=null",
        "torchrun",
        3,
    ),
    "deepspeed-pdsh": (["head"], "deepspeed --hostfile hosts", "train.deepspeed=zero2", "deepspeed", 2),
    "deepspeed-no-ssh": (
        NODES,
        "deepspeed --hostfile hosts --no_ssh --master_addr n1 --master_port 29501 --node_rank {node}",
        "train.deepspeed=zero1",
        "deepspeed",
        1,
    ),
    "torchrun": (
        NODES,
        "torchrun --nnodes 2 --master_addr n1 --master_port 29502 --node_rank {node}",
        "train.deepspeed=zero2",
        "torchrun",
        2,
    ),
    "srun": (["head"], "srun --nodes=2 --ntasks-per-node=1 --cpus-per-task=1 python", ZERO3, "srun", 3),
    "mpirun": (["head"], "mpirun --allow-run-as-root --hostfile hosts python", "train.deepspeed=zero2", "mpirun", 2),
}
# These two set no MASTER_ADDR, which Accelerate asks for only without DeepSpeed.
LAUNCHES |= {f"{name}-ddp": (*LAUNCHES[name][:2], "train.deepspeed=null", name, 0) for name in ("srun", "mpirun")}


def assert_no_secret_in(folder):
    stored = [path for path in folder.rglob("*") if path.is_file() and b"made-up-for-this-test" in path.read_bytes()]
    assert not stored


@pytest.mark.parametrize(
    "name", [name if name == "srun" else pytest.param(name, marks=pytest.mark.slow) for name in LAUNCHES]
)
def test_each_launcher_forms_one_job_that_trains_like_one_process(lab, trial, tmp_path, name):
    hosts, command, zero, launcher, stage = LAUNCHES[name]
    (tmp_path / "hosts").write_text("n1 slots=1\nn2 slots=1\n")
    (tmp_path / "ds_configs").symlink_to(ROOT / "ds_configs")
    launchers = [
        lab.start(host, *command.format(node=node).split(), SCRIPT, *trial.arguments, zero, cwd=tmp_path, env=SECRET)
        for node, host in enumerate(hosts)
    ]
    for process in launchers:
        finish(process)
    trial.assert_finished_like_one_process()
    opening = trial.log.splitlines()[:3]
    assert opening[0].endswith(f"2 ranks, started by {launcher}")
    assert opening[1:] == ["  n1: rank 0 on CPU", "  n2: rank 1 on CPU"]
    assert (f"ZeRO-{stage}" if stage else "DDP") in trial.log
    assert (trial.folder / "logs" / "rank-00001.log").exists()
    assert_no_secret_in(tmp_path)


@pytest.mark.parametrize("trial", [AWKWARD], indirect=True, ids=["awkward"])
@pytest.mark.slow
def test_the_hostfile_wrapper_runs_hierarchical_zero_and_carries_the_environment(lab, trial, tmp_path):
    (tmp_path / "hosts").write_text("# Two ranks each.\nn1 slots=2\n\nn2   # as PBS writes it\nn2\n")
    trial.hold_after(2)
    command = ROOT / "launch/hostfile.sh", "hosts", *trial.arguments, "train.deepspeed=zero3_multinode"
    wrapper = lab.start("head", *command, cwd=tmp_path, env=SECRET | {"PYTHON": sys.executable})
    trial.wait_until_held()
    last_rank = (trial.folder / "pid-3").read_text()
    assert SECRET["WANDB_API_KEY"] in lab.run("n2", "cat", f"/proc/{last_rank}/environ")
    for host in ("head", *NODES):
        assert SECRET["WANDB_API_KEY"] not in lab.run(host, "ps", "-ewwo", "args")
    (trial.folder / "hold").unlink()
    finish(wrapper)
    trial.assert_finished_like_one_process()
    assert "n1: rank 0, 1 on CPU\n  n2: rank 2, 3 on CPU" in trial.log
    assert_no_secret_in(tmp_path)


@pytest.mark.slow
def test_a_folder_that_the_nodes_do_not_share_is_found_at_the_start(lab, trial, tmp_path):
    (tmp_path / "hosts").write_text("n1\nn2\n")
    command = ROOT / "launch/hostfile.sh", "hosts", *trial.arguments, f"run.dir={lab.private}/run"
    output = lab.run("head", *command, cwd=tmp_path, env={"PYTHON": sys.executable}, status=2)
    assert "run.dir: n2 does not see what n1 writes" in output
    assert "Traceback" not in output


def test_a_node_that_cannot_start_ends_the_others(lab, tmp_path):
    (tmp_path / "hosts").write_text("n1\nn2\n")
    python = script(tmp_path / "python", '[[ $RANK == 1 ]] && { echo "no such module" >&2; exit 7; }\nexec sleep 9999')
    output = lab.run("head", ROOT / "launch/hostfile.sh", "hosts", cwd=tmp_path, env={"PYTHON": python}, status=1)
    assert "no such module\n" in output
    assert "error: n2 ended with status 7" in output
    assert "sleep 9999" not in lab.run("n1", "ps", "-eo", "args")


@pytest.mark.parametrize(
    ("interrupt", "status"), [("-INT -- -", 0), ("-TERM -- -", 0), ("-TERM ", 0), ("-KILL ", -signal.SIGKILL)]
)
def test_the_nodes_get_to_save_when_the_wrapper_is_interrupted(lab, tmp_path, interrupt, status):
    (tmp_path / "hosts").write_text("n1\nn2\n")
    saving = "trap 'sleep 1; echo saved $RANK; exit 0' TERM; touch up-$RANK; while :; do sleep .1; done"
    env = {"PYTHON": script(tmp_path / "python", saving)}
    starter = script(tmp_path / "starter", f"echo $$ >pid; exec {ROOT}/launch/hostfile.sh hosts")
    wrapper = lab.start("head", "setsid", "env", "--default-signal", starter, cwd=tmp_path, env=env)
    until(lambda: len(list(tmp_path.glob("up-*"))) == 2, "the nodes")
    lab.run("head", "bash", "-c", f"kill {interrupt}$(<pid)", cwd=tmp_path)
    assert sorted(finish(wrapper, status).splitlines()) == ["saved 0", "saved 1"]


@pytest.mark.parametrize("trial", [AWKWARD], indirect=True, ids=["awkward"])
@pytest.mark.slow
def test_the_pbs_script_trains_and_stops_and_the_lsf_script_resumes(lab, trial, tmp_path):
    # Neither scheduler can be installed. These two start a task as their manuals say, and note that they did.
    remote = 'touch "$0.used"; host=$(sed -n "$(($2 + 1))p" "$PBS_NODEFILE"); shift 3; ssh -n "$host" "${*@Q}"'
    script(tmp_path / "bin/pbsdsh", remote + ' || echo "pbsdsh: task 0x00000002 exit status $?"')
    script(tmp_path / "bin/blaunch", 'touch "$0.used"; exec ssh "$@"')
    (tmp_path / "nodes").write_text("n1\nn2\n")
    env = {"PATH": f"{tmp_path}/bin:{lab.env['PATH']}", "PBS_NODEFILE": tmp_path / "nodes"}
    env |= {"LSB_MCPU_HOSTS": "n1 4 n2 4 "}
    for scheduler in ("pbs", "lsf"):
        options = f"--scheduler={scheduler}", "--nodes=2", "--time=1h", "--dry-run"
        setup = f"--setup=touch {tmp_path}/set-up-{scheduler}-$(hostname)"
        text = pretrain("submit", *trial.arguments, "train.deepspeed=zero2", *options, setup)
        (tmp_path / f"{scheduler}.sh").write_text(text)

    trial.hold_after(2)
    job = lab.start("n1", "bash", tmp_path / "pbs.sh", env=env)
    trial.wait_until_held()
    psutil.Process(job.pid).children()[0].send_signal(signal.SIGTERM)
    finish(job)
    assert saved_steps(trial.config) == [3]
    assert "stopped: rank 0 got SIGTERM" in pretrain("status", trial.folder)

    lab.run("n1", "bash", tmp_path / "lsf.sh", env=env)
    trial.assert_finished_like_one_process()
    assert trial.log.count("n1: rank 0 on CPU\n  n2: rank 1 on CPU") == 2
    assert len(list(tmp_path.glob("set-up-*-n?"))) == 4
    assert len(list(tmp_path.glob("bin/*.used"))) == 2
