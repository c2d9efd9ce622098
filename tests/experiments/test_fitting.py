"""The search for the largest size that fits, on made-up jobs whose need is known."""

import pytest

from tfleak.experiments.fix.fitting import AdjustableSize, next_value

LIMIT = 10_000


def values_tried(size, need_at):
    needs = {size.size: need_at(size.size)}
    while (value := next_value(size, needs, LIMIT)) and len(needs) < 10:
        needs[value] = need_at(value)
    return list(needs)[1:]


def test_a_buffer_whose_elements_were_measured_takes_one_rerun():
    size = AdjustableSize([], size=5000, smallest=50, bytes_each=4)
    assert values_tried(size, lambda length: 1000 + 4 * length) == [2100]


@pytest.mark.parametrize(
    "need_at",
    [lambda n: 1000 + 30 * n, lambda n: 1000 + 400 * n, lambda n: 2000 + n * n // 8],
    ids=["slightly over", "far over", "quadratic"],
)
def test_a_batch_ends_near_the_largest_that_fits(need_at):
    tried = values_tried(AdjustableSize([], size=512, smallest=1, bytes_each=None), need_at)[:4]
    largest = max(n for n in range(1, 512) if need_at(n) <= LIMIT)
    assert 0.8 * largest <= max(n for n in tried if need_at(n) <= LIMIT)


def test_it_stops_at_the_smallest_size():
    size = AdjustableSize([], size=5000, smallest=50, bytes_each=4)
    assert values_tried(size, lambda length: 12_000 + 4 * length) == [50]


def test_it_gives_up_on_a_size_that_memory_does_not_depend_on():
    size = AdjustableSize([], size=512, smallest=1, bytes_each=None)
    assert values_tried(size, lambda _: 12_000) == [250]
