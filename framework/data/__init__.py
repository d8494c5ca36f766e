"""The data pipeline: from raw files to batches that depend only on the seed, the tokens and the sample index.

Text passes through the modules in this order:

- Reading: `listing` finds a source's files, `reading` opens them, and `readers` yields what `filters` keep.
- Choosing: a `preparation` restores a `stock`, and adds `lots` as its `budget` asks, of `parts` or by `sampling`.
- Building: `workers` turn each part into a shard, through the `sieve` and `tokenizing`, `sft` or `token_files`.
- Storing: `token_store` holds the shards, `catalog` finds them, `checksums` guards them, and `usage` prunes them.
- Drawing: a `corpus` cuts stores into `rows`, which a `stream` takes in an `order`. A `loader` follows a `schedule`.
"""
