"""Who tokenizes: this process, one job of a scheduler's array, a Ray cluster, or all ranks of a training job."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

from rich import progress

from framework.data.building import ShardBuilder, Task
from framework.data.encoder import Encoder
from framework.data.token_store import Shard
from framework.system.errors import Failure, RunError, UserError, first_line
from framework.system.logs import console, printable

if TYPE_CHECKING:
    from framework.distributed.world import World

log = logging.getLogger(__name__)

T = TypeVar("T")

_LINE_SECONDS = 30
_RAY_RETRIES = 10


class Workers:
    """This process, as job number `job` of `jobs`."""

    def __init__(self, job: int = 0, jobs: int = 1) -> None:
        self.job, self.jobs = job, jobs

    def build(self, builder: ShardBuilder, tasks: Sequence[Task], *, is_divided: bool) -> list[Shard]:
        """Build the job's own tasks, and then, unless the work `is_divided`, those that the others have yet to."""
        tasks = sorted(tasks, key=lambda task: (task.number - self.job) % self.jobs)
        tasks = [task for task in tasks if task.number % self.jobs == self.job or not is_divided]
        with _Meter(tasks) as meter:
            return builder.build_all(tasks, meter.add)


class RayWorkers(Workers):
    """Each part is a task of one core. Ray gives the tasks of a worker that dies to another."""

    def __init__(self, address: str) -> None:
        super().__init__()
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            import ray
        except ImportError:
            raise UserError("--ray needs Ray. Run `pip install ray`, or install the extra [ray].") from None
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, ImportError, RuntimeError, ValueError) as error:
            raise UserError(f"--ray: cannot join the cluster at {address}: {first_line(error)}") from None

    def build(self, builder: ShardBuilder, tasks: Sequence[Task], *, is_divided: bool) -> list[Shard]:
        import ray

        data = builder.data.model_copy(update={"cache_dir": str(builder.root)})
        shared = ray.put((data, builder.encoder.tokenizer))
        remote = ray.remote(num_cpus=1, max_retries=_RAY_RETRIES)(_build_on_ray)
        sizes, shards = {remote.remote([shared], task): task.size for task in tasks}, []
        pending = list(sizes)
        with _Meter(tasks) as meter:
            while pending:
                done, pending = ray.wait(pending, num_returns=1 + len(pending) // 100)
                try:
                    shards += ray.get(done)
                except ray.exceptions.RayError as error:
                    cause = getattr(error, "cause", error)
                    failure = RunError(f"A worker of Ray failed: {first_line(cause)}. What is prepared is kept.")
                    raise cause if isinstance(cause, Failure) else failure from None
                meter.add(sum(sizes[each] for each in done))
        return shards


def _build_on_ray(shared: list[Any], task: Task) -> Shard:
    """`shared` is in a list, since Ray would otherwise fetch it for each task."""
    return _builder_on_ray(shared[0]).build(task)


@lru_cache(1)
def _builder_on_ray(shared: Any) -> ShardBuilder:
    import ray

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    data, tokenizer = ray.get(shared)
    return ShardBuilder(data, Encoder(tokenizer))


class RankWorkers(Workers):
    """The ranks of a job. Rank 0 decides what is needed, and the others serve it."""

    def __init__(self, world: "World", builder_at: Callable[[int], ShardBuilder]) -> None:
        """`builder_at` gives the builder for a context."""
        super().__init__()
        self._world, self._builder_at = world, builder_at

    def serve(self, lead: Callable[[], T]) -> T:
        """Call `lead` on rank 0, and return its result on all. This is a collective call."""

        def work() -> Any:
            if self._world.is_rank0:
                try:
                    return lead()
                finally:
                    self._round(None)
            while self._round(None) is not None:
                pass
            return None

        result = self._world.run_on_all(work)
        return self._world.run_on_rank0(lambda: result)

    def build(self, builder: ShardBuilder, tasks: Sequence[Task], *, is_divided: bool) -> list[Shard]:
        results = self._round((builder.data.seq_len, list(tasks))) or []
        if failure := next((each for each in results if isinstance(each, Failure)), None):
            raise failure
        return [shard for shards in results for shard in shards]

    def _round(self, order: tuple[int, list[Task]] | None) -> list[Any] | None:
        """Each rank's shards or its failure, on rank 0. None once rank 0 has no more work."""
        world = self._world
        if (given := world.run_on_rank0(lambda: order)) is None:
            return None
        # The hosts take turns, so that a few parts do not all go to the first.
        turns = sorted(range(world.size), key=lambda rank: world.hosts[:rank].count(world.hosts[rank]))
        own = given[1][turns.index(world.rank) :: world.size]
        result: Any
        try:
            result = super().build(self._builder_at(given[0]), own, is_divided=False) if own else []
        except Failure as failure:
            result = failure
        except Exception as error:
            log.exception("Tokenizing failed")
            result = RunError(f"Rank {world.rank} failed with {type(error).__name__}: {first_line(error)}")
        return world.gather_to_rank0(result)


class _Meter(progress.Progress):
    """Shows the bytes of input read, as a progress bar on a terminal and as periodic log lines elsewhere."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        bar = (progress.TextColumn("{task.description}", markup=False), progress.BarColumn(), progress.DownloadColumn())
        rates = (progress.TransferSpeedColumn(), progress.TimeRemainingColumn())
        super().__init__(*bar, *rates, console=console, transient=True, disable=not console.is_terminal)
        self._label, self._total = f"Preparing {tasks[0].source}" if tasks else "", sum(task.size for task in tasks)
        self._task = self.add_task(printable(self._label), total=self._total or None)
        self._logged_at = time.monotonic()

    def add(self, size: int) -> None:
        self.advance(self._task, size)
        if self.disable and time.monotonic() - self._logged_at > _LINE_SECONDS:
            self._logged_at, (task,) = time.monotonic(), self.tasks
            log.info(f"{self._label}: {task.percentage:.0f}%" if self._total else self._label)
