"""Real ranks for tests. They are forked from one process that has imported everything, which saves 20 s a case."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import time
import traceback

import cloudpickle

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["preload"])
# Where the fork server finds `preload`.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]))


class Ranks:
    """`work()` running on each of `count` ranks. Leaving the `with` block kills those that are left.

    `fresh` ranks import everything themselves, as CUDA and the hub's settings need.
    """

    def __init__(self, count, work, fresh=False):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]

        self.processes, self._answers = [], []
        for rank in range(count):
            env = dict(os.environ)
            if count > 1:
                env |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(count)}
                env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
            answer, pipe = _context.Pipe(duplex=False)
            context = multiprocessing.get_context("spawn") if fresh else _context
            self.processes.append(context.Process(target=_rank, args=(cloudpickle.dumps(work), env, os.getcwd(), pipe)))
            self.processes[-1].start()
            pipe.close()
            self._answers.append(answer)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()

    def outcome(self, rank, timeout=120):
        """The rank's result or its exception, or its exit status if it gave neither."""
        assert self._answers[rank].poll(timeout), f"rank {rank} hangs"
        try:
            return cloudpickle.loads(self._answers[rank].recv_bytes())
        except EOFError:
            self.processes[rank].join(timeout)
            return Exited(self.processes[rank].exitcode)

    def outcomes(self, timeout=120):
        return [self.outcome(rank, timeout) for rank in range(len(self.processes))]


class Exited(Exception):
    @property
    def status(self):
        return self.args[0]


def on_ranks(count, work, timeout=120, fresh=False):
    """Each rank's result. The first failure is raised here."""
    with Ranks(count, work, fresh) as ranks:
        results = []
        for rank in range(count):
            results.append(ranks.outcome(rank, timeout))
            if isinstance(results[-1], BaseException):
                raise results[-1]
        return results


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def wait_for(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def _rank(work, env, folder, pipe):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(folder)
    try:
        outcome = cloudpickle.loads(work)()
    except BaseException as error:  # noqa: BLE001 - It goes to the test.
        error.add_note(f"On rank {env.get('RANK', 0)}:\n{traceback.format_exc()}")
        outcome = error
    pipe.send_bytes(cloudpickle.dumps(outcome))
    pipe.close()
