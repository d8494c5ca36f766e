"""List a source's files, and split them into parts, each of which becomes one shard."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from framework.config.data import Source
from framework.data.arrays import chunks, open_lance
from framework.data.encoder import digest
from framework.data.listing import FORMATS, is_hub, list_files, locate_dataset
from framework.data.readers import can_seek
from framework.data.stock import File, Part, Slice
from framework.data.tables import ALIGNED_BYTES
from framework.data.token_files import sidecar_stamps, token_column
from framework.system.errors import UserError
from framework.system.retry import retry

PART_BYTES = ALIGNED_BYTES


def source_files(source: Source) -> list[File]:
    """List the source's files, and check that each key that the source sets applies to their formats."""
    files = retry(lambda: _with_sidecars(source), f"list {source.path}")
    formats = {file.format: FORMATS[file.format] for file in files}
    url_of = {formats[file.format].holds_tokens: file.url for file in reversed(files)}
    if len(url_of) > 1:
        both = f"tokens ({url_of[True]}) and text ({url_of[False]})"
        raise UserError(f"{source.path} holds both {both}. Choose with a glob.")
    if source.has_examples and (url := next((f.url for f in files if not formats[f.format].has_text_columns), None)):
        raise UserError(f"{url} has no columns for prompts or messages. Set the source's format, or narrow its path.")
    if source.filters and len(formats) > 1 and (url := next((f.url for f in files if f.format == "text"), None)):
        raise UserError(
            f"{url} has no columns for the source's filters. Narrow its path, or make it a source of its own."
        )
    for key in source.model_dump(exclude_defaults=True):
        takers = {name for name, known in FORMATS.items() if key in known.keys}
        if takers and takers.isdisjoint(formats):
            raise UserError(
                f"{source.path} is read as {', '.join(sorted(formats))}, where the source's {key} has no effect. "
                "Remove it, or set the source's format."
            )
    return files


def holds_tokens(files: list[File]) -> bool:
    return FORMATS[files[0].format].holds_tokens


def _with_sidecars(source: Source) -> list[File]:
    """The source's files. A token file's stamp also covers the index and the metadata beside it."""
    files = [locate_dataset(source)] if is_hub(source) else list_files(source)
    stamps = sidecar_stamps([file for file in files if FORMATS[file.format].holds_tokens])

    def refined(file: File) -> File:
        if file.format == "lance" and token_column(open_lance(file.url).schema, source):
            return replace(file, format="lance tokens")
        return replace(file, stamp=digest(file.stamp, next(stamps))) if FORMATS[file.format].holds_tokens else file

    return list(map(refined, files))


def unread(files: Iterable[File], parts: Iterable[Part] = ()) -> list[Slice]:
    """What the parts leave of the files."""
    taken = defaultdict(list)
    for file, start, stop in (each for part in parts for each in part):
        taken[file.name].append((start, stop))
    left = []
    for file in files:
        edges = [0, *(edge for span in sorted(taken.get(file.name, ())) for edge in span), file.size]
        gaps = zip(edges[::2], edges[1::2], strict=True)
        left += [Slice(file, start, stop) for start, stop in gaps if start < stop or len(edges) == 2]
    return left


def split_into_parts(slices: Iterable[Slice], source: Source) -> list[Part]:
    """Parts of about `PART_BYTES`, in order. A file is split only if it can be read from its middle."""

    def split(whole: Slice) -> list[Slice]:
        file = whole.file
        if whole.size <= PART_BYTES or not retry(partial(can_seek, file, source), f"read {file.url}"):
            return [whole]
        return [Slice(file, whole.start + low, whole.start + high) for low, high in chunks(whole.size, PART_BYTES)]

    return list(grouped([each for whole in slices for each in split(whole)], PART_BYTES, spans_alone=True))


def grouped(slices: Sequence[Slice], size: int, *, spans_alone: bool = False) -> Iterator[Part]:
    """Runs of slices that add up to at most `size`. A larger one stands alone, as do token files and a hub's files."""
    part: list[Slice] = []
    total = 0
    for each in slices:
        is_alone = each.file.member or FORMATS[each.file.format].holds_tokens or (spans_alone and each.span)
        weight = size + 1 if is_alone else each.size
        if part and total + weight > size:
            yield tuple(part)
            part, total = [], 0
        part.append(each)
        total += weight
    if part:
        yield tuple(part)
