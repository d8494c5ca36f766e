"""The data pipeline: from raw files to batches that depend only on the seed, the tokens and the sample index.

Text passes through the modules in this order:

- Reading: `listing` finds a source's files, `reading` opens them, and `readers` and `delimited` yield their documents.
- Preparing: `pipeline` turns each of a source's `parts` into a shard, by `tokenizing`, `sft` or `token_files`.
- Storing: `token_store` holds the shards, `catalog` finds them, `checksums` guards them, and `usage` prunes them.
- Sampling: a `corpus` cuts stores into `rows` and draws them in an `order`. The `loader` follows the `schedule`.
"""
