"""`pretrain run`."""

import gc

from framework.cli.arguments import ConfigArguments
from framework.cli.ranks import LocalRank, Nproc, config_of_rank


def run(arguments: ConfigArguments = None, nproc: Nproc = None, local_rank: LocalRank = None) -> None:
    """Train, or resume training. With no CONFIG, run the demo."""
    del local_rank
    config = config_of_rank(["run"], arguments or [], nproc)

    from framework.training.trainer import Trainer

    if not gc.get_freeze_count():  # Each full collection would otherwise scan the libraries' objects, for 0.2 s.
        gc.freeze()
    Trainer(config).train()
