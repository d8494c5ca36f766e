"""What the trainer needs of its training and validation data, wherever they come from."""

from abc import ABC, abstractmethod
from typing import Any, Protocol

from framework.data.batch import Batch
from framework.data.loaders.batch_schedule import BatchSchedule


class BatchLoader(ABC):
    identity: dict[str, str]
    schedule: BatchSchedule
    width: int
    """About how long a row of the first stage is."""

    def seek(self, step: int, state: Any) -> None:  # noqa: B027 - A loader without a state needs none.
        """Resume after `step`, at which `state()` gave `state`."""

    @abstractmethod
    def batch(self, step: int) -> Batch:
        """This rank's rows of `step`."""

    def peek(self, step: int) -> Batch | None:
        """What `batch` will give for the next step, if that can be known without moving on."""
        return None

    def state(self) -> Any:
        """What a checkpoint must hold, as JSON, for `seek`. None if the step is enough."""
        return None

    def epochs(self, step: int) -> dict[str, float]:
        """How many times each source has been read, up to and including `step`."""
        return {}

    def seen_twice(self, step: int) -> dict[str, float]:
        """The expected share of each source that is read more than once, if the run has several contexts."""
        return {}


class ValidationSet(Protocol):
    @property
    def bytes_per_token(self) -> float | None: ...

    def __len__(self) -> int: ...

    def batch(self, start: int, stop: int) -> Batch: ...
