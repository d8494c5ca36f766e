"""The patches of FSDP2 against what they replace."""

import pytest
import torch
from torch.distributed.fsdp._fully_shard import _fsdp_param

from framework.engine import compat


@pytest.mark.parametrize(("rows", "ranks"), [(8, 4), (7, 4), (5, 4), (2, 8)])
def test_lazy_chunks_hold_what_fsdps_own_chunks_hold(rows, ranks):
    weight = torch.arange(3 * rows).view(rows, 3)
    expected = _fsdp_param._chunk_with_empty(weight, ranks, dim=0)
    with compat.lazy_chunks():
        found = _fsdp_param._chunk_with_empty(weight, ranks, dim=0)
    assert not isinstance(found, list)
    assert [found[rank].tolist() for rank in range(ranks)] == [chunk.tolist() for chunk in expected]
