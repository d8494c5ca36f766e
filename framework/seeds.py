"""Seeds derived from the run's seed and a key such as the step, so that no generator's state needs to be saved."""

import random

import numpy as np
import torch
import xxhash


def derive_seed(*key: int | str) -> int:
    return xxhash.xxh3_64_intdigest(repr(key).encode()) >> 1


def seed_torch(*key: int | str) -> None:
    seed = derive_seed(*key)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def seed_everything(*key: int | str) -> None:
    """Seed all the global generators, since a user's code may draw from any of them."""
    seed_torch(*key)
    seed = derive_seed(*key)
    random.seed(seed)
    np.random.seed(seed % 2**32)
