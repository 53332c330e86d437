"""The benchmark's byte counts are those of the real pager. No time is judged."""

import pytest

import paging_costs
from paging_costs import GIB, Rates


def test_a_step_moves_each_gradient_and_moment_once_each_way():
    moved = {name: paging_costs.measured(name, 64, 8, 1)[0] for name in ("unpaged", "leantrainer")}
    matrices = 2 * 256 * 64 + 2 * (4 * 64 * 64 + 3 * 64 * 192)
    assert moved == {"unpaged": 0, "leantrainer": 2 * 12 * matrices}


def test_the_model_against_sums_done_by_hand():
    rates = Rates(pcie=12 * GIB, host_copy=10 * GIB, disk=GIB)
    # 12 GiB of weights leave nothing, so 27 of the 36 GiB go to RAM and 9 to the disk.
    cost = paging_costs.ours(3 * GIB, GIB // 4, 36 * GIB, backward=1.0, rates=rates)
    assert cost[:3] == (72 * GIB, 27 * GIB, 9 * GIB)
    assert cost.seconds == pytest.approx((1.2 - 1.0) + 6.0 + 18.0)
    assert paging_costs.bitsandbytes(3 * GIB, rates) is None
