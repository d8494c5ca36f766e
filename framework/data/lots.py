"""Make a lot of a source: find the shards of its parts in the store, and have the workers build the rest."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from framework.data.arrays import Fetcher
from framework.data.building import ShardBuilder, Task
from framework.data.catalog import CatalogEntry, rules_of
from framework.data.encoder import digest
from framework.data.order import derive_key
from framework.data.sampling import Sampler
from framework.data.stock import Lot, Part
from framework.data.summary import write_contaminated
from framework.data.token_store import Shard
from framework.data.workers import Workers

log = logging.getLogger(__name__)

_PILOT_SLICES, _PILOT_GROWTH = 32, 7
"""Until so many small slices tell the tokens in a byte, a round of sampling reads at most 7 times what is known."""
_MARGIN = 1.01


class PendingError(Exception):
    """Other jobs of the array have yet to build their shards."""


@dataclass
class LotMaker:
    name: str
    is_validation: bool
    entry: CatalogEntry
    builder: ShardBuilder
    workers: Workers
    in_place: bool
    may_divide: bool
    """The jobs of an array divide only their first large round. Each then exits, but for the last to finish."""
    fraction: float = 0.0
    """The share of the documents that are held out by their hash."""
    passages: str = ""
    validation: str = ""
    """This and `passages` are the keys of what is left out."""
    copies: str = ""
    """The key of the hashes that stand in for `validation`, for a lot that is made again."""

    @property
    def settings(self) -> str:
        """A hash of all that decides a shard's content, apart from its part and `validation`."""
        entry, sifting = self.entry, (self.fraction, self.passages, self.entry.source.limit)
        return digest(entry.settings, rules_of(entry.source), self.in_place and entry.data.packing, sifting)

    def sample(
        self, sampler: Sampler, wanted: float, size_of: Callable[[Lot], float]
    ) -> tuple[list[Part], list[Shard]]:
        """Tokenize the `wanted` amount, in rounds. Each follows from those before it, so all workers agree on them."""
        parts, shards, size = list[Part](), list[Shard](), 0.0
        while size < wanted:
            read = sum(each.size for part in parts for each in part)
            amount = _MARGIN * (wanted - size) * read / size if size else math.inf
            is_pilot = not size or (read < _PILOT_SLICES * sampler.smallest and amount > _PILOT_GROWTH * read)
            if not (drawn := sampler.draw(_PILOT_GROWTH * read if is_pilot else amount)):
                break
            parts += drawn
            shards = self.build(parts, dict(enumerate(shards)), is_pilot=is_pilot)
            size = size_of(self.entry.describe(shards))
        return parts, shards

    def build(
        self, parts: Sequence[Part], built: Mapping[int, Shard] | None = None, *, is_pilot: bool = False
    ) -> list[Shard]:
        """The parts' shards, up to the source's `limit`. Those that are `built` are given by their index."""
        is_divided, self.may_divide = self.may_divide and not is_pilot, self.may_divide and is_pilot
        shards, tasks = dict(built or {}), list(self._tasks(parts))
        if left := self.entry.source.limit:  # Each shard depends on the number of documents before it.
            for index, task in enumerate(tasks):
                limited = replace(task, key=digest(task.key, left), number=tasks[0].number, limit=left)
                shards[index] = shard = shards.get(index) or self._run([limited], is_divided)[0]
                if not (left := left - sum(each.documents for each in shard.with_held_out)):
                    break
        else:
            unbuilt = [index for index in range(len(parts)) if index not in shards]
            shards |= zip(unbuilt, self._run([tasks[index] for index in unbuilt], is_divided), strict=True)
        return [shards[index] for index in sorted(shards)]

    def publish(self, parts: Sequence[Part], shards: Sequence[Shard]) -> Lot:
        copies = tuple(sorted({hashed for shard in shards for hashed in shard.copies}))
        lot = replace(self.entry.describe(shards), validation=self.validation, copies=copies).made_of(
            parts[: len(shards)]
        )
        self.builder.remove_drafts(shards)
        write_contaminated(self.entry, lot, shards)
        self.entry.publish(lot, shards)
        return lot

    def _tasks(self, parts: Sequence[Part]) -> Iterator[Task]:
        settings, reached = (self.settings, self.validation), None
        exclusions = self.passages, self.copies or self.validation
        for number, part in enumerate(parts, derive_key(self.name)):
            continues = len(part) == 1 and reached == (part[0].file, part[0].start)
            reached = (part[0].file, part[0].stop) if continues or (len(part) == 1 and not part[0].start) else None
            key = digest([(file.name, file.format, file.stamp, *span) for file, *span in part], continues, settings)
            yield Task(key, number, self.name, self.is_validation, part, continues, self.fraction, exclusions)

    def _run(self, tasks: Sequence[Task], is_divided: bool) -> list[Shard]:
        shards = self._look_up(tasks)
        if missing := [task for task in tasks if task.key not in shards]:
            size = sum(task.size for task in missing)
            log.info(f"Preparing {self.name}" + (f" ({size / 1e6:,.1f} MB)" if size else ""))
            shards |= {each.key: each for each in self.workers.build(self.builder, missing, is_divided=is_divided)}
            shards |= self._look_up([task for task in missing if task.key not in shards])
        if any(task.key not in shards for task in tasks):
            raise PendingError
        return [shards[task.key] for task in tasks]

    def _look_up(self, tasks: Sequence[Task]) -> dict[str, Shard]:
        found = Fetcher()([partial(self.builder.find, task.key) for task in tasks])
        return {shard.key: shard for shard in found if shard}
