"""The rendezvous refuses ranks that cannot form one job."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from framework.distributed.environment import Launch
from framework.distributed.rendezvous import RankInfo, missing_ranks, rendezvous
from framework.errors import UserError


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
