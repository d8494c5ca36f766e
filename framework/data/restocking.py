"""Get a run's lots back, although their files may have moved or gone, and their tokens may be lost."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace

from framework.data.exclusions import store_copies
from framework.data.listing import compression_of, file_at, format_by_suffix
from framework.data.lots import LotMaker
from framework.data.stock import File, Lot, Stock
from framework.system.errors import UserError
from framework.system.redaction import redact

_FOLDERS_COMPARED, _FILES_SOUGHT = 4, 32


def restore_lots(saved: Stock, files: Sequence[File], maker: LotMaker, *, has_same_settings: bool) -> list[Lot]:
    """There are none if the source holds other text now."""
    recorded = list(dict.fromkeys(file for lot in saved.lots for file in lot.files))
    listed = {file.name: file for file in files}
    kept = {file: listed[file.name] for file in recorded if file.name in listed}
    if any(old.size != new.size for old, new in kept.items()):
        return []
    moved = _likely_moves([file for file in recorded if file not in kept], {*files} - {*kept.values()})
    for part in (part for lot in saved.lots for part in lot.parts):
        if any(each.file not in kept and each.file not in moved for each in part):  # Its tokens confirm no move.
            for file in {each.file for each in part} & moved.keys():
                if _likeness(file, 1) != _likeness(moved[file], 1):
                    del moved[file]
    for places in [kept | moved, kept] if moved else [kept]:
        missing = [file for file in recorded if file not in places]
        if not missing or (has_same_settings and _may_be_deleted(missing, saved, maker, are_all=not places)):
            lots = [_restored(lot, places, maker, has_same_settings) for lot in saved.lots]
            if all(new.content == old.content for new, old in zip(lots, saved.lots, strict=True)):
                return lots
    return []


def with_lot(lots: Sequence[Lot], new: Lot, files: Sequence[File], path: str) -> list[Lot]:
    """Add a lot, unless it is the text of files that are gone, as when a corpus has been converted to Parquet."""
    listed = {file.name for file in files}
    vanished = [lot for lot in lots if listed.isdisjoint(file.name for file in lot.files)]
    if same := next((lot for lot in vanished if lot.content == new.content), None):
        return [replace(new, cuts=lot.cuts) if lot is same else lot for lot in lots]
    totals = sum(lot.tokens for lot in vanished), sum(lot.documents for lot in vanished)
    stems = {_stem(file) for lot in lots for file in lot.files if file.name not in listed}
    if (new.words and totals == (new.tokens, new.documents)) or not stems.isdisjoint(map(_stem, new.files)):
        raise UserError(
            f"{path} seems to hold the run's text in other files than it was read from. Restore those, or take the "
            "new ones away, since the run can go on from its tokens."
        )
    return [*lots, new]


def _stem(file: File) -> str:
    """Its name without the suffixes of its format and its compression."""
    name = file.name.rpartition(".")[0] if compression_of(file.name) else file.name
    return name.rpartition(".")[0] if format_by_suffix(name) != "text" else name


def _may_be_deleted(missing: Sequence[File], saved: Stock, maker: LotMaker, *, are_all: bool) -> bool:
    """Not so if the source's path has changed to leave them out."""
    if saved.path == redact(maker.entry.source.path):
        return True
    return not are_all and not any(file_at(file.url) for file in missing[:: -(-len(missing) // _FILES_SOUGHT)])


def _restored(lot: Lot, places: dict[File, File], maker: LotMaker, has_same_settings: bool) -> Lot:
    """A part whose files are gone keeps its shard. Any other is made again if it has changed."""
    parts = [tuple(each._replace(file=places.get(each.file, each.file)) for each in part) for part in lot.parts]
    lost = {index for index, part in enumerate(lot.parts) if any(each.file not in places for each in part)}
    store, lot = maker.entry.open(lot), replace(lot, is_gone=False)
    if lost and maker.in_place:
        return replace(lot.made_of(parts), is_gone=True)
    if has_same_settings and lot.made_of(parts) == lot and maker.entry.holds(lot):
        return lot
    stored = dict(enumerate(store.shards)) if store and len(store.shards) == len(parts) else {}
    if not all(index in stored and maker.builder.find(stored[index].key) for index in lost):
        return replace(lot.made_of(parts), is_gone=True)
    copies = lot.validation and store_copies(maker.entry.data, None, lambda: lot.copies)
    maker = replace(maker, validation=lot.validation, copies=copies)
    return replace(maker.publish(parts, maker.build(parts, {index: stored[index] for index in lost})), cuts=lot.cuts)


def _likely_moves(missing: Sequence[File], new: set[File]) -> dict[File, File]:
    """Pair files of the same size, first those whose paths end most alike. Only the tokens can confirm a pair."""
    moves: dict[File, File] = {}
    for depth in range(_FOLDERS_COMPARED, -1, -1) if missing else ():
        candidates = defaultdict[object, deque[File]](deque)
        for file in sorted(new - {*moves.values()}, key=lambda file: file.name):
            candidates[_likeness(file, depth)].append(file)
        for file in missing:
            if file not in moves and (alike := candidates[_likeness(file, depth)]):
                moves[file] = alike.popleft()
    return moves


def _likeness(file: File, depth: int) -> tuple[object, ...]:
    return file.size, *file.name.split("/")[::-1][:depth]
