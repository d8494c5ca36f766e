"""Deciding whether packed documents are isolated, that is, kept from attending to each other."""

import logging
from collections.abc import Callable

from framework.config.data import DataConfig
from framework.system.errors import UserError

log = logging.getLogger(__name__)


def choose_isolation(
    data: DataConfig, saved: bool | None = None, probe: Callable[[], str | None] | None = None
) -> bool:
    """`saved` is the checkpoint's choice, which `auto` keeps.

    `probe` returns why the model cannot have isolation. A caller without a model gives none, and gets the answer for a
    model that can.
    """
    wanted = data.isolate_documents
    if wanted is False or not data.packing:
        return False
    if saved is not None and wanted in ("auto", saved):
        return saved
    if not (obstacle := probe and probe()):
        return True
    if wanted is True:
        raise UserError(f"data.isolate_documents is true, but {obstacle}. Set it to auto.")
    log.info("Documents are not isolated, because %s", obstacle)
    return False


def has_padded_rows(data: DataConfig, isolated: bool) -> bool:
    """Whether most rows end in padding. Examples share a row only if they are isolated."""
    return not data.packing or (not isolated and any(source.has_examples for source in data.sources))
