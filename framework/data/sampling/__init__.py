"""Decide which tokens make up sample N: rows, packing, mixing, the validation split and fill-in-the-middle."""
