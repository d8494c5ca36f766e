"""The work of `pretrain replay`."""
