"""Any CUDA call may fail. The caller gets an exception, and nothing is left behind."""

import ctypes
import functools
import gc
import multiprocessing
import weakref

import pytest
import torch

from cuda_sim import stand_in, workloads
from cuda_sim.device import SimulatedDevice
from cuda_sim.stand_in import Policy, Schedule
from leantrainer import _C
from leantrainer.ops import devices
from leantrainer.ops.accumulator import Accumulator, Column
from leantrainer.ops.pages import HostBuffer, TransferQueue
from ops.loss_problems import PLANS, assert_identical, fused, problem_for

CPU = torch.device("cpu")
HEAP_BLOCKS = ctypes.c_long.in_dll(ctypes.CDLL(_C.__file__), "live_heap_blocks")
DEVICE_BUFFERS = weakref.WeakSet()


class WatchedDevice(SimulatedDevice):
    def empty(self, rows, cols, dtype):
        tensor = super().empty(rows, cols, dtype)
        DEVICE_BUFFERS.add(tensor.untyped_storage())
        return tensor


def held():
    gc.collect()
    ours = {"heap blocks": HEAP_BLOCKS.value, "device buffers": len(DEVICE_BUFFERS)}
    return stand_in.resources() | ours


@pytest.fixture(autouse=True)
def no_device_is_open(monkeypatch):
    monkeypatch.setattr(devices, "opened", {})


def open_and(workload):
    devices.opened[CPU] = WatchedDevice("sm_75")
    workload()


def calls_to_open_and(workload):
    with stand_in.traced() as trace:
        open_and(workload)
    devices.opened.clear()
    return trace.calls


def half_precision_loss(plan):
    problem = problem_for(plan, CPU, rows=3, ignored=0.4, dtype=torch.float16, scratch=8 << 10)
    return fused(problem)


def fail_each_call(workload, calls, out_of_memory):
    before = held()
    for index, name in enumerate(calls):
        with stand_in.failing(after=index, out_of_memory=out_of_memory):
            if name == "cudaHostAlloc":
                open_and(workload)
            else:
                with pytest.raises(MemoryError if out_of_memory else RuntimeError, match=name):
                    open_and(workload)
        if devices.opened:
            workload()  # the device is still usable
        devices.opened.clear()
        stand_in.raise_refusals()
        assert held() == before, f"after failing call {index}, {name}"


@pytest.mark.parametrize("plan", PLANS)
def test_each_call_of_a_loss(plan):
    Schedule().apply()
    workload = functools.partial(half_precision_loss, plan)
    fail_each_call(workload, calls_to_open_and(workload), out_of_memory=False)


@pytest.mark.parametrize(
    ("policy", "out_of_memory"),
    [(Policy.ALL_DEFERRED, True), (Policy.COMPUTE_FIRST, False), (Policy.COPIES_FIRST, False)],
)
def test_each_call_of_an_evaluation(monkeypatch, policy, out_of_memory):
    Schedule(policy).apply()
    workload = functools.partial(workloads.streamed_results, batches=2)
    with monkeypatch.context() as patch:
        unclosed = []
        patch.setattr(Accumulator, "close", lambda self: unclosed.append(self))
        calls = calls_to_open_and(workload)
    unclosed.clear()
    fail_each_call(workload, calls, out_of_memory)


def test_each_call_of_paging():
    """Up to the calls that close the rings, which come from a destructor and raise nothing."""
    Schedule().apply()
    workload = functools.partial(workloads.paged_round_trips, count=9)
    calls = calls_to_open_and(workload)
    last_launch = len(calls) - calls[::-1].index("cuLaunchKernel")
    fail_each_call(workload, calls[:last_launch], out_of_memory=False)


def test_nothing_is_read_from_pages_after_a_transfer_has_failed(use_card):
    use_card()
    queue, pages, values = TransferQueue(CPU, 2**15), HostBuffer(40), torch.ones(10)
    with stand_in.failing(function="cudaMemcpyAsync"), pytest.raises(RuntimeError):
        queue.send(pages, values)
    with pytest.raises(RuntimeError, match="an earlier transfer failed"):
        queue.fetch(pages, values)


def test_each_call_of_closing_an_accumulator(use_card):
    """These raise nothing: the results are complete, and the release still happens."""
    use_card()

    def filled():
        accumulator = Accumulator(1 << 20, None, slot_bytes=1024)
        Column(accumulator, torch.int64, 1).append(torch.arange(300))
        return accumulator

    accumulator = filled()
    with stand_in.traced() as closing:
        accumulator.close()
    before = held()
    for index, name in enumerate(closing.calls):
        accumulator = filled()
        with stand_in.traced() as trace, stand_in.failing(after=index):
            accumulator.close()
        assert trace.injected == [name]
        assert held() == before, f"after failing call {index}, {name}"


@pytest.mark.parametrize("policy", Policy)
def test_pageable_memory_serves_when_pinning_fails(use_card, policy):
    use_card("sm_75", Schedule(policy))
    workloads.streamed_results()
    before = held()
    with stand_in.traced() as trace, stand_in.failing(function="cudaHostAlloc", out_of_memory=True):
        workloads.streamed_results()
    assert set(trace.downloads) == {"pageable"}
    assert held() == before


def test_a_failure_does_not_change_later_results(use_card):
    use_card()
    expected = half_precision_loss("recompute")
    with stand_in.failing(function="cublasGemmEx"), pytest.raises(RuntimeError):
        half_precision_loss("recompute")
    assert_identical(half_precision_loss("recompute"), expected)


def test_a_forked_child_makes_no_cuda_call():
    """As a DataLoader worker does, it inherits an open ring and then drops it."""
    Schedule().apply()
    devices.opened[CPU] = SimulatedDevice("sm_75")
    accumulator = Accumulator(1 << 20, None, slot_bytes=1024)
    Column(accumulator, torch.int64, 1).append(torch.arange(300))

    def child():
        with stand_in.traced() as trace:
            with pytest.raises(RuntimeError, match="forked"):
                workloads.ranking()
            accumulator.close()
            devices.opened.clear()
            gc.collect()
        assert trace.calls == []

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


def test_leaks_would_show():
    Schedule().apply()
    before = held()
    devices.opened[CPU] = WatchedDevice("sm_75")
    accumulator = Accumulator(1 << 20, None, slot_bytes=1024)
    Column(accumulator, torch.bfloat16, 1).append(torch.ones(300, dtype=torch.bfloat16))
    grown = {name for name, count in held().items() if count > before[name]}
    assert grown >= {
        "heap blocks",
        "device buffers",
        "streams",
        "events",
        "pinned buffers",
        "modules",
    }
