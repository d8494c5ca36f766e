"""What DDP shows to a user."""

import os

from ranks import on_ranks

from framework import Trainer


def test_ddp_does_not_advise_against_an_option_that_the_user_cannot_change(tiny, tmp_path):
    config = tiny("run", "train.duration=2")

    def work():
        with open(tmp_path / "stderr", "a") as file:
            os.dup2(file.fileno(), 2)
        Trainer(config).train()

    on_ranks(2, work)
    printed = (tmp_path / "stderr").read_text()
    assert "Finished at step 2" in printed and "find_unused_parameters" not in printed
