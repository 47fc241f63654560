"""The arena's stacking is right for any sizes, and tight for those that it was made for."""

import itertools
import random

import pytest

from iree_py.stream.stacking import block_offsets, peak_live_bytes, stack


def random_blocks(generator, count):
    starts = sorted(generator.randrange(count) for _ in range(count))
    intervals = [(start, start + generator.choice([0, 1, 1, 2, 3, 8])) for start in starts]
    return intervals, [64 * generator.choice([1, 4, 16, 18, 64]) for _ in starts]


@pytest.mark.parametrize("seed", range(20))
def test_blocks_that_are_live_together_never_overlap(seed):
    generator = random.Random(seed)
    intervals, planned = random_blocks(generator, 40)
    order, below = stack(intervals, [planned])
    _, height = block_offsets([planned[index] for index in order], below)
    live = [
        sum(s for (a, b), s in zip(intervals, planned, strict=True) if a <= t <= b)
        for t in range(50)
    ]
    assert max(live) == peak_live_bytes(intervals, planned) <= height <= 1.25 * max(live)

    sizes = [generator.choice([0, 1, 100, 5000]) for _ in order]
    offsets, height = block_offsets(sizes, below)
    assert all(offset % 64 == 0 for offset in offsets)
    for i, j in itertools.combinations(range(len(order)), 2):
        (a, b), (c, d) = intervals[order[i]], intervals[order[j]]
        if a <= d and c <= b:
            assert offsets[i] + sizes[i] <= offsets[j] <= height - sizes[j]
