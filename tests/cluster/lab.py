"""A private cluster on this machine: the hosts head, n1 and n2, with real Slurm and sshd.

Each host has its own network, name, mounts and processes, and there is no route out. The namespaces have no names, and
each lasts only while this process holds a pipe to it, so nothing outlives a test run that is killed.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
from runs import ROOT

ADDRESSES = {"head": "10.77.0.10", "n1": "10.77.0.11", "n2": "10.77.0.12"}
NODES = ("n1", "n2")
PATIENCE = 400
PACKAGES = {
    "ip": "iproute2",
    "slurmctld": "slurmctld",
    "slurmd": "slurmd",
    "sbatch": "slurm-client",
    "munged": "munge",
    "pdsh": "pdsh",
    "sshd": "openssh-server",
    "ssh": "openssh-client",
    "mpirun": "openmpi-bin",
}
_PATH = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin"
_NAMESPACES = ["--net", "--uts", "--ipc", "--mount", "--pid"]

_BOOT = """
hostname "$1"
mount --bind "$2/hosts" /etc/hosts
mount --bind "$2/nsswitch.conf" /etc/nsswitch.conf
for folder in /dev/shm /run "$2/private"; do mount -t tmpfs none "$folder"; done
mkdir /run/sshd
ip link set lo up
echo ready
read -r _
"""

# A short life for credentials cuts the delay of a requeue from minutes to seconds.
_SLURM = """
ClusterName=lab
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={state}/munge.sock,cred_expire=10
StateSaveLocation={state}/controller
SlurmdSpoolDir={state}/%n
SlurmctldLogFile={state}/controller.log
SlurmdLogFile={state}/%n.log
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MessageTimeout=30
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
NodeName=n[1-2] CPUs=16
PartitionName=main Nodes=ALL Default=YES PriorityTier=1 GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def why_unavailable():
    """The reason why no cluster can be made here, or None."""
    if sys.platform != "linux" or os.geteuid():
        return "the two-host cluster needs root on Linux"
    if missing := [package for program, package in PACKAGES.items() if not shutil.which(program, path=_PATH)]:
        return f"the two-host cluster needs: apt-get install {' '.join(missing)}"
    trial = subprocess.run(["unshare", *_NAMESPACES, "--fork", "true"], capture_output=True, text=True, timeout=60)
    return f"the two-host cluster needs namespaces: {trial.stderr.strip()}" if trial.returncode else None


def until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.3)
    return result


class Lab:
    def __init__(self, state, inits):
        self.state, self._inits = state, inits
        self.private = state / "private"
        """A folder that each host has for itself."""
        self.env = {
            "PATH": f"{state}/bin:{_PATH}",
            "HOME": f"{state}/home",
            "PYTHONPATH": str(ROOT),
            "LANG": "C.UTF-8",
            "SLURM_CONF": f"{state}/slurm.conf",
            "PRETRAIN_CACHE": f"{state}/cache",
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
        }

    def entry(self, host):
        return ["nsenter", f"--target={self._inits[host]}", *_NAMESPACES]

    def start(self, host, *command, cwd="/", env=None, output=subprocess.PIPE):
        words = [*self.entry(host), f"--wdns={cwd}", *map(str, command)]
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
        return subprocess.Popen(words, env=self.env | (env or {}), text=True, **streams)

    def run(self, host, *command, status=0, **options):
        return finish(self.start(host, *command, **options), status)

    def slurm_state(self, job):
        """Such as ("RUNNING", 1), where 1 is how often the job has been requeued."""
        state, restarts = self.run("head", "squeue", "-h", "-tall", "-OState:30,RestartCnt", "-j", job).split()
        return state, int(restarts)

    def wait_until_over(self, job):
        hastened = set()

        def is_over():
            row = self.run("head", "squeue", "-h", "-OReason:60,RestartCnt", "-j", job).split()
            if row[:1] == ["BeginTime"] and row[1] not in hastened:  # Slurm delays a requeued job by `cred_expire`.
                hastened.add(row[1])
                self.run("head", "scontrol", "update", f"JobId={job}", "StartTime=now+2")
            return not row

        until(is_over, f"job {job} to leave the queue")
        return self.slurm_state(job)

    def connect(self):
        self._ip("head", "link add bridge0 type bridge", "link set bridge0 up")
        for host, address in ADDRESSES.items():
            pair = f"link add to-{host} type veth peer name eth0 netns {self._inits[host]}"
            self._ip("head", pair, f"link set to-{host} master bridge0 up")
            self._ip(host, "link set eth0 addrgenmode none", f"address add {address}/24 dev eth0", "link set eth0 up")

    def _ip(self, host, *commands):
        words = ["nsenter", f"--target={self._inits[host]}", "--net", "ip", "-batch", "-"]
        subprocess.run(words, input="\n".join(commands), text=True, env=self.env, check=True, timeout=60)

    def start_slurm(self):
        state = self.state
        (state / "slurm.conf").write_text(_SLURM.format(state=state))
        (state / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # slurmd cannot detect one in here.
        self.run("head", "mungekey", "--create", f"--keyfile={state}/munge.key")
        files = (f"--{kind}-file={state}/munge.{kind}" for kind in ("key", "pid", "log", "seed"))
        self.run("head", "munged", "--force", f"--socket={state}/munge.sock", *files)
        self.run("head", "slurmctld", "-c")
        for node in NODES:
            self.run(node, "slurmd", "-c")
        until(lambda: self.run("head", "sinfo", "-h", "-pmain", "-tidle", "-o%D").strip() == "2", "the nodes")
        for client in ("sbatch", "squeue", "scancel"):  # With these on PATH, the test's own process is on a login node.
            entry = shlex.join([*self.entry("head"), "env", f"PATH={self.env['PATH']}"])
            script(state / "login" / client, f'exec {entry} env --chdir="$PWD" /usr/bin/{client} "$@"')

    def start_ssh(self):
        state = self.state
        for key in ("host-key", "user-key"):
            self.run("head", "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", state / key)
        variables = " ".join(f"{name}={value}" for name, value in self.env.items())
        (state / "sshd_config").write_text(
            f"HostKey {state}/host-key\nAuthorizedKeysFile {state}/user-key.pub\nSetEnv {variables}\n"
            "StrictModes no\nUsePAM no\nPasswordAuthentication no\nPermitUserRC no\nPidFile none\n"
        )
        (state / "known_hosts").write_text(f"{','.join(NODES)} {(state / 'host-key.pub').read_text()}")
        (state / "ssh_config").write_text(
            f"IdentityFile {state}/user-key\nUserKnownHostsFile {state}/known_hosts\n"
            "IdentitiesOnly yes\nIdentityAgent none\nBatchMode yes\n"
        )
        script(state / "bin" / "ssh", f'exec /usr/bin/ssh -F {state}/ssh_config "$@"')
        for node in NODES:
            self.run(node, shutil.which("sshd", path=_PATH), "-f", state / "sshd_config", "-E", state / f"{node}.ssh")


def finish(process, status=0):
    output = process.communicate(timeout=PATIENCE)[0]
    assert process.returncode == status, output
    return output


def script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)
    return path


@contextmanager
def open_lab():
    with ExitStack() as stack:
        # Not under pytest's folder, because the path of a socket must be short.
        state = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lab-", dir="/tmp")))
        state.chmod(0o755)
        for folder in ("controller", "home", "private", *NODES):
            (state / folder).mkdir()
        names = {"localhost": "127.0.0.1"} | ADDRESSES
        (state / "hosts").write_text("".join(f"{address} {host}\n" for host, address in names.items()))
        (state / "nsswitch.conf").write_text("passwd: files\ngroup: files\nshadow: files\nhosts: files\n")
        lab = Lab(state, {host: stack.enter_context(_host(host, state)) for host in ADDRESSES})
        lab.connect()
        lab.start_slurm()
        lab.start_ssh()
        yield lab


@contextmanager
def _host(name, state):
    """Yields the id of the host's first process. When that ends, the kernel ends all the others."""
    unshare = ["unshare", *_NAMESPACES, "--fork", "--mount-proc", "--kill-child"]
    command = [*unshare, "bash", "-ec", _BOOT, "-", name, state]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={"PATH": _PATH}) as host:
        assert host.stdout.readline() == b"ready\n", f"{name} did not come up"
        yield psutil.Process(host.pid).children()[0].pid
