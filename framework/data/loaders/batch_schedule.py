"""The indices of the samples of step N, and this rank's share. `SampleStream.locate` turns an index into a row."""

from dataclasses import dataclass
from typing import Self

from framework import limits
from framework.config import Config
from framework.distributed.parallel_dims import ParallelDims
from framework.errors import UserError


@dataclass(frozen=True)
class BatchSchedule:
    """Samples are counted from 0 over the whole run, and steps from 1."""

    global_batch_size: int
    dims: ParallelDims

    @classmethod
    def of(cls, config: Config, dims: ParallelDims) -> Self:
        size, ranks = config.train.global_batch_size, dims.dp_size
        rows, rest = divmod(size, ranks)
        if rest:
            sharers = f"{ranks} ranks" if ranks == dims.ranks else f"{ranks} groups of {dims.ranks // ranks} ranks"
            raise UserError(
                f"train.global_batch_size is {size}, which {sharers} cannot share evenly. "
                f"Make it a multiple, such as {(rows + 1) * ranks}, or start another number of ranks."
            )
        if rows * config.data.seq_len > limits.TOKENS_A_RANK:
            raise UserError(
                f"train.global_batch_size and data.seq_len give each of {ranks} ranks {rows * config.data.seq_len:,} "
                f"tokens a step, which is past the limit of {limits.TOKENS_A_RANK:,}. The batch size counts sequences."
            )
        return cls(size, dims)

    @property
    def rows_per_rank(self) -> int:
        return self.global_batch_size // self.dims.dp_size

    def consumed(self, step: int) -> int:
        """The number of samples in the steps up to and including `step`."""
        return step * self.global_batch_size

    def samples(self, step: int) -> range:
        """This rank's samples of `step`."""
        first = self.consumed(step - 1) + self.dims.dp_rank * self.rows_per_rank
        return range(first, first + self.rows_per_rank)
