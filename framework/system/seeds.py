"""Seeds derived from the run's seed and a key such as the step, so that no generator's state needs to be saved."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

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


def host_generator_states(device: torch.device) -> object:
    """A value that changes with every random number that is not drawn on `device`."""
    of_torch = None if device.type == "cpu" else torch.get_rng_state().numpy().tobytes()
    return random.getstate(), [np.asarray(part).tolist() for part in np.random.get_state()], of_torch


@contextmanager
def restoring_generators(device: torch.device) -> Iterator[None]:
    """Put the global generators back into their present states when the context ends."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
