"""Randomness as a function of the run's seed and a place in the run, so that no generator state needs saving."""

import random

import numpy as np
import torch
import xxhash


def derive_seed(*place: int | str) -> int:
    return xxhash.xxh3_64_intdigest(repr(place).encode()) >> 1


def seed_torch(*place: int | str) -> None:
    seed = derive_seed(*place)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def seed_everything(*place: int | str) -> None:
    """For users' code, which may draw from any of the global generators."""
    seed_torch(*place)
    seed = derive_seed(*place)
    random.seed(seed)
    np.random.seed(seed % 2**32)
