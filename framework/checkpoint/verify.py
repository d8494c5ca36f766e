"""Checking all of the tokens that a run trains and validates on."""

from collections.abc import Iterator
from typing import NamedTuple

from framework import hub
from framework.checkpoint.manifest import Checkpoint
from framework.checkpoint.origin import Origin
from framework.data.catalog import cache_root, manifest_path, open_store
from framework.data.checksums import DamagedTokens
from framework.data.encoder import Encoder
from framework.data.store import read_json
from framework.model.architecture import has_tokenizer
from framework.model.tokenizer import load_tokenizer


class Finding(NamedTuple):
    source: str
    intact: bool
    text: str


def verify_tokens(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Stores are found as the run's next start would find them, so relative paths start at the working directory."""
    data, folder = Origin(checkpoint, is_own=True).as_begun(checkpoint.config).data, checkpoint.run.model
    if not (data.sources or data.validation_sources) or not has_tokenizer(folder):
        return
    hub.pin(checkpoint.manifest.get("hub", {}))
    encoder = Encoder(load_tokenizer(str(folder)))
    for name, source in (data.training_sources | data.validation_sources).items():
        if read_json(manifest_path(source, data, encoder)) is None:
            yield Finding(
                name, True, f"The tokens of {name} are not checked: {cache_root(data)} has none of {source.path}"
            )
            continue
        try:
            open_store(source, data, encoder).verify()
            yield Finding(name, True, f"The tokens of {name} are whole")
        except DamagedTokens as damage:
            yield Finding(name, False, f"The tokens of {name}: {damage}")
