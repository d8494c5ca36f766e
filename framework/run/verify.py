"""Checking what a run has stored, its checkpoints, its exports and its tokens, against their checksums."""

from collections.abc import Callable, Iterator
from pathlib import Path

from framework.checkpoint.manifest import Checkpoint, CorruptCheckpointError, checkpoints_at, checkpoints_in
from framework.checkpoint.reader import CheckpointReader
from framework.data.catalog import CatalogEntry
from framework.data.checksums import CorruptTokensError
from framework.data.corpus import recall_stocks, validation_key
from framework.data.demand import Demand, stock_key
from framework.data.encoder import Encoder
from framework.data.store_files import cache_root
from framework.export.provenance import PROVENANCE, CorruptExportError, verify_export
from framework.migration.round_robin import scrambling_of
from framework.model.building.architecture import has_tokenizer
from framework.model.tokenizer import open_tokenizer
from framework.run.retention import milestones_in
from framework.system import hub
from framework.system.errors import RunError
from framework.system.files import entries, exists
from framework.system.remote import Location


def verify_run(path: Location, say: Callable[[object], None]) -> None:
    """Check a run, a checkpoint or an export. Each finding goes to `say`, and any damage is raised at the end."""
    exports = [path] if exists(path / PROVENANCE) else _exports_of(path)
    paths = checkpoints_in(path / "checkpoints") if exports else checkpoints_at(path)
    damaged, newest = 0, None
    for folder in paths:
        try:
            CheckpointReader(newest := Checkpoint.open(folder)).verify()
            if fault := scrambling_of(newest):
                raise CorruptCheckpointError(fault)
            say(f"{folder} is intact")
        except CorruptCheckpointError as damage:
            is_there = paths == [path] or folder in checkpoints_in(folder.parent)
            say(damage if is_there else f"{folder} was deleted by the running job")
            damaged += is_there
    problems = [f"Damaged checkpoints: {damaged} of {len(paths)}"] if damaged else []
    if broken := sum(not _is_intact(export, say) for export in exports):
        problems.append(f"Damaged exports: {broken} of {len(exports)}")
    if newest and paths != [path]:
        problems += [f"The tokens of {name} are damaged" for name in _damaged_sources(newest, say)]
    if problems:
        raise RunError(". ".join(problems))


def _exports_of(run: Location) -> list[Location]:
    """A run's exports. In a mirror one counts once its training.json is there. On a disk it is damaged without."""
    folders = [*entries(run / "exports"), *filter(exists, [run / "final"])]
    expected = {*milestones_in(run / "exports"), run / "final"} if isinstance(run, Path) else set()
    return [
        each for each in folders if not each.name.startswith(".") and (each in expected or exists(each / PROVENANCE))
    ]


def _is_intact(export: Location, say: Callable[[object], None]) -> bool:
    try:
        say(f"{export} is intact" if verify_export(export) else f"{export} is not checked: it has no checksums")
    except CorruptExportError as damage:
        say(damage)
        return False
    return True


def _damaged_sources(checkpoint: Checkpoint, say: Callable[[object], None]) -> Iterator[str]:
    """The sources whose stores are damaged. As at a start, relative paths begin at the working directory."""
    data, folder = checkpoint.config.data, checkpoint.run.model
    if not (data.sources or data.validation_sources) or not has_tokenizer(folder):
        return
    hub.pin(checkpoint.manifest.hub)
    encoder = Encoder(open_tokenizer(str(folder), "The run's model/ folder"))
    stocks = recall_stocks(data, encoder, Demand(checkpoint.config.run.seed, checkpoint.order))
    stocks |= checkpoint.manifest.identity.stocks
    for name, source in (data.training_sources | data.validation_sources).items():
        stock = stocks.get((stock_key if name in data.training_sources else validation_key)(name, source, data.seq_len))
        lots = [lot for lot in stock.lots if not lot.is_gone] if stock else []
        if not (stores := list(filter(None, map(CatalogEntry(source, data, encoder).open, lots)))):
            say(f"The tokens of {name} are not checked: {cache_root(data)} has none of {source.path}")
            continue
        try:
            for store in stores:
                store.verify()
            say(f"The tokens of {name} are intact")
        except CorruptTokensError as damage:
            say(f"The tokens of {name}: {damage}")
            yield name
