"""The byte counts of the model of paging are those of the real pager. No time is judged."""

import contextlib

import pytest
import torch

from benchmarks.modelled import paging
from benchmarks.modelled.paging import GIB, Rates
from leantrainer.base.host import default_spill_dir
from leantrainer.ops.pages import HostSpace
from leantrainer.paging.pager import Pager
from leantrainer.paging.placement import Needs, place


def test_a_step_moves_each_gradient_and_moment_once_each_way():
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    weights = [torch.ones(rows, 64, device=device, requires_grad=True) for rows in (64, 256)]
    optimizer, size = torch.optim.AdamW(weights, fused=True), sum(x.nbytes for x in weights)
    ram = 0 if device.type == "cpu" else 3 * size
    placed = place(Needs(gradients=size, state=2 * size, largest=0), 4 * size, ram, offload=True)
    host, moved = HostSpace(ram, default_spill_dir(None)), []
    with contextlib.closing(Pager(optimizer, {device: placed}, host)) as pager:
        for _ in range(2):
            sum(weight.square().sum() for weight in weights).backward()
            optimizer.step()
            optimizer.zero_grad()
            moved.append(pager.queues[device].sent + pager.queues[device].fetched)
    assert moved[1] - moved[0] == placed.moved == 2 * 3 * size


def test_the_model_against_sums_done_by_hand():
    rates = Rates(pcie=12 * GIB, host_copy=10 * GIB, disk=GIB)
    # The weights leave 2.5 GiB. The rings and two of the largest gradient take all but 272 MiB.
    lent = 272 / 1024
    cost = paging.ours(3 * GIB, GIB // 4, 36 * GIB, backward=1.0, rates=rates, is_whole=False)
    assert cost[:3] == ((72 - 2 * lent) * GIB, 27 * GIB, (9 - lent) * GIB)
    assert cost.seconds == pytest.approx((1.2 - 1.0) + (6.0 - lent / 5) + 2 * (9 - lent))
    whole = paging.ours(3 * GIB, GIB // 4, 36 * GIB, backward=1.0, rates=rates, is_whole=True)
    assert whole.disk == cost.disk - 5.5 * GIB  # half of the layers' gradients
    assert paging.bitsandbytes(3 * GIB, rates) is None
