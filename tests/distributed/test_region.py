import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from framework.distributed.regions import Region, overlaps

shapes = st.shared(st.lists(st.integers(1, 5), min_size=1, max_size=3))


@st.composite
def regions(draw):
    shape = draw(shapes)
    is_flat = draw(st.booleans())
    ends = [sorted(draw(st.tuples(*[st.integers(0, size)] * 2))) for size in ([math.prod(shape)] if is_flat else shape)]
    start, size = [first for first, _ in ends], [last - first for first, last in ends]
    return Region.flat(*start, *size) if is_flat else Region.box(shape, start, size)


def places(shape, region):
    return region.of(torch.arange(math.prod(shape)).view(shape)).flatten().clone()


@settings(derandomize=True, deadline=None, max_examples=300)
@given(shapes, regions(), regions())
def test_copying_the_overlaps_copies_each_shared_value_once_and_nothing_else(shape, saved, wanted):
    source, expected = places(shape, saved), places(shape, wanted)
    found = torch.zeros_like(expected)
    for theirs, mine in overlaps(shape, saved, wanted):
        assert theirs.stop <= len(source)
        mine.of(found).add_(theirs.of(source) + 1)
    assert torch.equal(found, (expected + 1).where(torch.isin(expected, source), 0))


@settings(derandomize=True, deadline=None)
@given(shapes, regions(), st.integers(0, 4), st.integers(1, 5))
def test_a_regions_part_in_some_rows_is_a_run_of_its_values(shape, region, first, count):
    rows = range(first % shape[0], min(first % shape[0] + count, shape[0]))
    skipped, part = region.in_rows(shape, rows)
    inside = torch.arange(math.prod(shape)).view(shape)[rows.start : rows.stop]
    own = places(shape, region)
    assert part.of(inside).flatten().tolist() == own[skipped : skipped + part.numel].tolist()
    assert part.numel == torch.isin(own, inside).sum()
