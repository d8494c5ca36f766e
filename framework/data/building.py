"""Make one shard from one part. Any process on any machine makes the same bytes of it."""

import json
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from framework.config.data import DataConfig, Source
from framework.data.catalog import CatalogEntry
from framework.data.checksums import write_checksums
from framework.data.encoder import Encoder
from framework.data.exclusions import load_exclusions
from framework.data.listing import FORMATS
from framework.data.origins import ShardOrigins
from framework.data.reading import Reading
from framework.data.sft import Example, ExampleEncoder
from framework.data.sieve import Sieve
from framework.data.stock import Part
from framework.data.store_files import HELD_OUT, cache_root, is_marked, read_json, write_folder, write_json
from framework.data.token_files import index_tokens
from framework.data.token_store import Shard, shard_folder, write_shard
from framework.data.tokenizing import encode_texts
from framework.system import files
from framework.system.errors import RunError
from framework.system.redaction import redact
from framework.system.retry import cause_of
from framework.system.threads import mapped_ahead

log = logging.getLogger(__name__)

_RECORD = "shard.json"
_PARTS_AHEAD = 3
"""While a part waits for a server, this many others keep the cores busy."""


@dataclass(frozen=True)
class Task:
    key: str
    number: int
    """By this the jobs of an array divide the tasks."""
    source: str
    is_validation: bool
    part: Part
    continues: bool
    """Whether the part takes up a file where the one before it has left off."""
    fraction: float
    exclusions: tuple[str, ...]
    limit: int | None = None

    @property
    def size(self) -> int:
        return sum(each.size for each in self.part)


class ShardBuilder:
    def __init__(self, data: DataConfig, encoder: Encoder) -> None:
        self.data, self.encoder, self.root = data, encoder, cache_root(data)
        self._exclusions = cache(partial(load_exclusions, data))

    def find(self, key: str) -> Shard | None:
        """The shard, if it is there and intact."""
        if not (fields := read_json((folder := shard_folder(self.root, key)) / _RECORD)):
            return None
        shard = Shard.parse(fields)
        return shard if (shard.is_intact(self.root) if isinstance(folder, Path) else not is_marked(folder)) else None

    def build_all(self, tasks: Sequence[Task], advance: Callable[[int], None] = lambda size: None) -> list[Shard]:
        """`advance` is told of the bytes that are read."""
        waits = not isinstance(self.root, Path) or any("://" in task.part[0].file.url for task in tasks)
        build = partial(self.build, advance=advance)
        return list(mapped_ahead(build, tasks, _PARTS_AHEAD) if waits else map(build, tasks))

    def build(self, task: Task, advance: Callable[[int], None] = lambda size: None) -> Shard:
        folder, read = shard_folder(self.root, task.key), list[int]()

        def note(size: int) -> None:
            read.append(size)
            advance(size)

        try:
            was_there = isinstance(folder, Path) and files.exists(folder)
            if not (shard := self.find(task.key)):  # Another job may have just finished it.
                if was_there and isinstance(folder, Path):
                    log.warning(f"{folder} is damaged, and is rebuilt.")
                    files.remove_folder(folder)
                # After a transient error of the source or the cache, the part is read again from its start.
                doing = f"prepare {task.part[0].file.url} in {self.root}"
                shard = write_folder(folder, partial(self._fill, task, note), _RECORD, task=doing)
        except (OSError, RunError) as error:
            if not (shard := self.find(task.key)):  # The job that completes a store removes the others' drafts.
                raise store_error(self.data, error) if isinstance(error, OSError) else error from None
        advance(task.size - sum(read))
        return shard

    def remove_drafts(self, shards: Iterable[Shard]) -> None:
        """Remove what killed workers have left of these shards, which are complete."""
        keys = {shard.key for shard in shards}
        for draft in filter(files.is_draft, files.entries(self.root / "shards") if isinstance(self.root, Path) else ()):
            if draft.name.split(".")[1] in keys:
                shutil.rmtree(draft, ignore_errors=True)

    def _fill(self, task: Task, advance: Callable[[int], None], folder: Path) -> Shard:
        source = (self.data.validation_sources if task.is_validation else self.data.training_sources)[task.source]
        if FORMATS[(file := task.part[0].file).format].holds_tokens:
            shard = index_tokens(folder, task.key, file, CatalogEntry(source, self.data, self.encoder), task.limit)
            write_checksums(folder, shard.arrays(folder))
            shard = replace(shard, in_place=shard.in_place and replace(shard.in_place, url=redact(shard.in_place.url)))
        else:
            shard = self._tokenize(folder, task, Reading(source, advance))
        write_json(folder / _RECORD, **asdict(shard))
        return shard

    def _tokenize(self, folder: Path, task: Task, reading: Reading) -> Shard:
        origins, source = ShardOrigins(continues=task.continues), reading.source
        examples = ExampleEncoder.of(source, self.encoder, self.data.seq_len)
        sieve = Sieve(
            self._exclusions(task.exclusions),
            task.fraction,
            reading.notes,
            lambda document, name: origins.contaminated.append((document.slice, document.line, name)),
        )
        with tempfile.TemporaryFile("w+") as set_aside:

            def trained() -> Iterator[Any]:
                for document, is_held in islice(
                    sieve.sift(origins.read_part(task.part, reading, examples)), task.limit
                ):
                    if is_held:
                        print(json.dumps(document.content, default=asdict), file=set_aside)
                    else:
                        origins.add(document)
                        yield document.content

            shard = self._write(folder, task.key, trained(), source, examples)
            if set_aside.tell():
                set_aside.seek(0)
                held = (Example(**each) if examples else each for each in map(json.loads, set_aside))
                (folder / HELD_OUT).mkdir()
                held_out = self._write(folder / HELD_OUT, f"{task.key}/{HELD_OUT}", held, source, examples)
                shard = replace(shard, held_out=held_out)
        origins.write(folder)
        return replace(
            shard,
            notes={**shard.notes, **+reading.notes},
            first_problem=reading.first_problem,
            copies=sorted(sieve.copies),
        )

    def _write(
        self, folder: Path, key: str, contents: Iterator[Any], source: Source, examples: ExampleEncoder | None
    ) -> Shard:
        special = source.special_tokens
        batches = examples.encode(contents) if examples else encode_texts(contents, self.encoder, special=special)
        return write_shard(folder, key, batches, self.encoder.size)


def store_error(data: DataConfig, error: OSError) -> RunError:
    return RunError(f"Cannot use the token store in {cache_root(data)} (data.cache_dir): {cause_of(error)}")
