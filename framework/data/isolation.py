"""Deciding whether packed documents are isolated, that is, kept from attending to each other."""

import logging

from framework.config.data import DataConfig
from framework.system.errors import UserError

log = logging.getLogger(__name__)


def choose_isolation(data: DataConfig, saved: bool | None = None, leak: str | None = None) -> bool:
    """`saved` is the checkpoint's choice, which `auto` keeps, and `leak` is why the model cannot isolate documents.

    Speed is no reason, since what a run learns must not depend on its GPU.
    """
    wanted = data.isolate_documents
    if wanted is False or not data.packing:
        return False
    if saved is not None and wanted in ("auto", saved):
        return saved
    if not leak:
        return True
    if wanted is True:
        raise UserError(f"data.isolate_documents is true, but {leak}. Set it to auto.")
    log.info("Documents are not isolated, because %s", leak)
    return False


def has_padded_rows(data: DataConfig, isolated: bool) -> bool:
    """Whether most rows end in padding. Examples share a row only if they are isolated."""
    return not data.packing or (not isolated and any(source.has_examples for source in data.sources))
