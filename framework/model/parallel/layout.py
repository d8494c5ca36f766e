"""A layout: the ranks' axes, how the model may be split, and where a pipeline cuts it."""

from bisect import bisect_right
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise

from framework.distributed.parallel_dims import ParallelDims


@dataclass(frozen=True)
class SplitFacts:
    """What a trial has shown about splitting a model. The defaults are the cautious facts."""

    stack: str = ""
    """The name of the list of blocks that a pass goes through, each once."""
    tuples: dict[str, int] = field(default_factory=dict)
    """The classes of those blocks that return a tuple, each with its length."""
    tables: tuple[str, ...] = ()
    """The names of the embedding and the head, if only their own calls read their weights."""
    calls_layers: bool = False
    """Whether the same holds for the blocks' linear layers."""
    last_layers: tuple[str, ...] = ()
    """The layers of a block that end its attention or its MLP, if all around those works on each token alone."""
    rereads_embedding: bool = False
    """Whether later blocks are given the embedding's result too."""
    uncuttable: str | None = "no small copy of it can be tried"
    """Why a pipeline cannot cut the model, or None if it can."""


@dataclass(frozen=True)
class Layout:
    dims: ParallelDims = ParallelDims()
    facts: SplitFacts = SplitFacts()
    cuts: tuple[int, ...] = ()
    """The number of blocks in each chunk of a pipeline. The chunks are dealt out to its stages in turn."""

    @cached_property
    def chunks(self) -> list[range]:
        """The numbers of each chunk's blocks."""
        return [range(*edges) for edges in pairwise(accumulate(self.cuts, initial=0))]

    @property
    def interleave(self) -> int:
        """How many chunks a stage has."""
        return len(self.cuts) // self.dims.pipeline or 1

    @property
    def splits_tokens(self) -> bool:
        """Whether tensor-parallel ranks share out the tokens between the matmuls."""
        return self.dims.tensor > 1 and bool(self.facts.last_layers)

    def chunk_of(self, block: str) -> int | None:
        """The chunk that runs a block. Multi-token prediction follows the last one, and a tower never runs."""
        stack, _, number = block.rpartition(".")
        if stack != self.facts.stack:
            return len(self.cuts) - 1 if block.startswith("mtp.") else None
        return bisect_right(self.chunks, int(number), key=lambda chunk: chunk.start) - 1 if self.cuts else None

    def stage_of(self, block: str) -> int:
        return (self.chunk_of(block) or 0) % self.dims.pipeline

    def embeds(self, chunk: int, *, has_mtp: bool) -> bool:
        """Whether a chunk needs the embedding."""
        is_everywhere = self.facts.rereads_embedding or not self.facts.tables
        return chunk == 0 or is_everywhere or (has_mtp and chunk == len(self.cuts) - 1)

    def embedding_stages(self, *, has_mtp: bool) -> set[int]:
        return {chunk % self.dims.pipeline for chunk in range(len(self.cuts)) if self.embeds(chunk, has_mtp=has_mtp)}

    def bubble(self, micro_batches: int) -> float:
        """The time for which a stage waits for the pipeline to fill and drain, over the time that it works."""
        return (self.dims.pipeline - 1) / (self.interleave * micro_batches)
