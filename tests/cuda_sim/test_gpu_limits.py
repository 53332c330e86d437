"""All of the GPU benchmark that runs without a GPU. Times here mean nothing."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

from benchmarks.loss import gpu_limits
from benchmarks.loss.gpu_profile import SPAN, host_waits, kernel_seconds
from benchmarks.loss.row_workloads import Size, row_workloads
from cuda_sim import stand_in

HOST = torch.device("cpu")
SMALL = Size(rows=8, hidden=16, classes=203)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_stated_bytes_are_those_of_the_launches(use_card, dtype):
    use_card("sm_80")
    for workload in row_workloads(SMALL, HOST, dtype):
        with stand_in.counted() as trace:
            workload.run()
        moved = Counter()
        for kernel, count, _ in map(str.split, trace.kernel_bytes):
            moved[kernel.removesuffix("_kernel")] += int(count)
        assert {kernel: moved[kernel] for kernel in workload.kernel_bytes} == workload.kernel_bytes


def test_a_whole_run_says_what_the_profiler_could_not_see(use_card, monkeypatch, capsys):
    use_card()
    monkeypatch.setattr(gpu_limits, "REPEATS", 1)
    limits = json.loads(json.dumps(gpu_limits.measure(SMALL, HOST, [torch.float16])))
    gpu_limits.print_limits(limits)
    assert capsys.readouterr().out.count("not measured") == 8 + 4  # kernels and plans
    pinned = limits["copy_bytes_per_second"]["device to pinned"]
    shares = [
        (found["share"], found["bytes_per_second"]) for found in limits["accumulator"].values()
    ]
    assert [share == rate / pinned for share, rate in shares] == [True, True]


def test_the_accumulator_is_timed_on_every_batch(use_card):
    use_card()
    batch = torch.randn(SMALL.rows, SMALL.classes).half()
    result = gpu_limits.accumulated(SMALL, lambda column, rows: column.append(batch, rows))
    np.testing.assert_array_equal(result, batch.repeat(gpu_limits.BATCHES, 1))


def test_reading_a_profile():
    def event(name, start, end, device=DeviceType.CPU):
        return FunctionEvent(0, name, thread=0, start_us=start, end_us=end, device_type=device)

    events = [
        event(SPAN, 10, 100),
        event(SPAN, 20, 130, DeviceType.CUDA),
        event("cudaMemcpyAsync", 11, 12),
        event("cudaStreamSynchronize", 12, 15),
        event("fold_rows_kernel", 20, 50, DeviceType.CUDA),
        event("gradient_rows_kernel", 50, 90, DeviceType.CUDA),
        event("fold_rows_kernel", 90, 130, DeviceType.CUDA),
        event("cudaDeviceSynchronize", 101, 131),
    ]
    assert kernel_seconds(events, "fold_rows") == pytest.approx(70e-6)
    assert host_waits(events) == 1


def test_without_a_gpu_it_says_so(tmp_path, capsys):
    gpu_limits.main(["--json", str(tmp_path / "limits.json")])
    assert "not run" in capsys.readouterr().out
    assert json.loads((tmp_path / "limits.json").read_text()) == {"ran": False}
