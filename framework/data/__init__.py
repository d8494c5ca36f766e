"""The data pipeline: from raw files to batches that depend only on the seed, the tokens and the sample index."""
