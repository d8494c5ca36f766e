import resource

import pytest
from ranks import on_ranks

from framework import Trainer, UserError
from framework.distributed.world import allow_sockets


def test_a_job_raises_its_soft_limit_on_open_files(tiny):
    config = tiny("run", "train.duration=1")

    def work():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 4096))
        Trainer(config).train()
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    assert on_ranks(2, work) == [4096, 4096]


def test_a_hard_limit_that_is_too_low_is_named():
    with pytest.raises(UserError, match=r"512 ranks needs 3,840 open files .* allows 1,024\. Raise `ulimit -Hn`"):
        on_ranks(1, lambda: (resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024)), allow_sockets(512)))
