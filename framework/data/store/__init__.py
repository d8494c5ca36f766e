"""The token store: its format on disk, its catalog and its checksums."""
