"""The rendezvous refuses ranks that cannot form one job, and lets in nobody else."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from ranks import on_ranks
from runs import At
from torch.distributed import distributed_c10d

from framework import Trainer
from framework.distributed.environment import Launch
from framework.distributed.rendezvous import RankInfo, missing_ranks, rendezvous
from framework.system.errors import UserError


@pytest.mark.parametrize(
    ("second", "message"), [((1, 3), "as part of [23] ranks, but .* as part of [23]"), ((1, 4), "Rank 1 was started")]
)
def test_ranks_that_disagree_fail_at_the_rendezvous_instead_of_waiting(second, message):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    places = [(0, 2), second] if second[1] == 3 else [(0, 4), (1, 4), second]
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(rendezvous, Launch("test", rank, size, 0, "127.0.0.1", port)) for rank, size in places]
        for future in futures:
            with pytest.raises(UserError, match=message):
                future.result(timeout=120)


def test_a_loopback_address_is_an_error_only_between_hosts():
    assert missing_ranks([RankInfo(0, 4, "a", True), RankInfo(2, 4, "a", True)]) == [1, 3]
    with pytest.raises(UserError, match=r"a would offer .* GLOO_SOCKET_IFNAME"):
        missing_ranks([RankInfo(0, 2, "a", True), RankInfo(1, 2, "b", False)])


def test_a_job_on_one_machine_listens_on_loopback_and_unpickles_nothing(tiny):
    config = tiny("run", "eval.prompts=[the]")

    def work():
        def unpickle(*_):
            raise AssertionError("a rank has unpickled a message")

        del os.environ["GLOO_SOCKET_IFNAME"]
        distributed_c10d._tensor_to_object, addresses = unpickle, set()

        def look(run):
            addresses.update(each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN")

        Trainer(config, callbacks=[At(5, look)]).train()
        return addresses

    assert on_ranks(2, work) == [{"127.0.0.1"}] * 2


@pytest.mark.parametrize("kind", ["os:system", "subprocess:Popen", "framework.training.trainer:Trainer", "eval"])
def test_a_message_names_no_class_but_a_record_of_ours(kind):
    from framework.distributed import messages

    value = {"a": (1, {2}), 3: [b"\xff", Path("x"), RankInfo(0, 2, "a", True), None, float("inf")], "\0type": "set"}
    assert messages.decode(messages.encode(value)) == value
    with pytest.raises(TypeError, match="not a kind of message"):
        messages.decode(json.dumps({"\0type": kind, "arguments": ["true"]}).encode())
