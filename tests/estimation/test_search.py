import random

import pytest

from leantrainer.estimation.search import largest_that_fits


@pytest.mark.parametrize("seed", range(200))
def test_the_search_is_exact_and_short(seed):
    draw = random.Random(seed).randint
    floor, base, slope, square = draw(0, 10**5), draw(0, 10**5), draw(1, 3000), draw(0, 1)
    capacity, calls = draw(0, 10**6), []

    def peak(size):
        calls.append(size)
        return max(floor, base + slope * size + square * size**2)

    found = largest_that_fits(peak, capacity, draw(1, 64))
    assert len(calls) <= 16
    assert (found == 0 or peak(found) <= capacity) and peak(found + 1) > capacity
