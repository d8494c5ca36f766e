import os

import pytest


@pytest.fixture(autouse=True)
def _no_fsync(monkeypatch):
    """These tests write thousands of small files, and syncing them matters only after a power cut."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
