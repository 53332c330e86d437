"""Holds the row kernels and the accumulator against a GPU's own copy speeds, and counts syncs."""

import argparse
import contextlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.loss.gpu_profile import host_waits, kernel_seconds, profiled
from benchmarks.loss.row_workloads import SCRATCH, Size, loss_step, random_projection, row_workloads
from leantrainer.ops.accumulator import Accumulator, Column
from leantrainer.ops.fused import predict
from leantrainer.ops.self_check import CHECKS, failed_self_check

GPT2 = Size(rows=2048, hidden=768, classes=50257)
REPEATS = 7
BATCHES = 5  # a gigabyte of GPT-2's logits
TARGET_SHARE = 0.8


def median_seconds(run: Callable[[], object], place: torch.device) -> float:
    synchronize = torch.get_device_module(place).synchronize
    times = []
    for _ in range(1 + REPEATS):
        synchronize()
        start = time.perf_counter()
        result = run()
        synchronize()
        times.append(time.perf_counter() - start)
        del result  # only now, since unmapping it takes time
    return statistics.median(times[1:])


def copy_rates(size: Size, place: torch.device) -> dict[str, float]:
    """Bytes a second. On the device, those read and those written both count."""
    count = 2 * size.rows * size.classes
    source = torch.randint(256, (count,), dtype=torch.uint8, device=place)
    target = torch.empty_like(source)
    pinned = torch.empty(count, dtype=torch.uint8, pin_memory=place.type == "cuda")

    def on_device() -> None:
        for _ in range(BATCHES):  # or the wait at the end would show on a fast GPU
            target.copy_(source)

    def to_fresh_memory() -> torch.Tensor:
        # NumPy asks for huge pages, as the accumulator does.
        return torch.from_numpy(np.empty(count, np.uint8)).copy_(pinned)

    return {
        "device": 2 * BATCHES * count / median_seconds(on_device, place),
        "device to pinned": count / median_seconds(partial(pinned.copy_, source), place),
        "pinned to fresh memory": count / median_seconds(to_fresh_memory, place),
    }


def row_kernel_rates(
    size: Size, place: torch.device, dtype: torch.dtype
) -> dict[str, float | None]:
    rates = {}
    for workload in row_workloads(size, place, dtype):
        events = profiled(workload.run, REPEATS)
        for kernel, moved in workload.kernel_bytes.items():
            seconds = kernel_seconds(events, kernel)
            name = f"{kernel}, {workload.name}, {str(dtype).removeprefix('torch.')}"
            rates[name] = REPEATS * moved / seconds if seconds else None
    return rates


def accumulated(size: Size, write_batch: Callable[[Column, int], None]) -> np.ndarray:
    """A whole evaluation's worth, from pinning the ring to the finished array."""
    rows = BATCHES * size.rows
    with contextlib.closing(Accumulator(8 * rows * size.classes, None)) as accumulator:
        column = Column(accumulator, torch.float16, 2)
        for _ in range(BATCHES):
            write_batch(column, rows)
        return column.finish()


def accumulator_rates(size: Size, place: torch.device) -> dict[str, float]:
    projection = random_projection(size, place, torch.float16)
    logits = projection.input @ projection.weight.T

    def append(column: Column, rows: int) -> None:
        column.append(logits, rows)

    def stream(column: Column, rows: int) -> None:
        predict(projection, SCRATCH, sink=column.sink(logits.shape, rows))

    return {
        name: BATCHES * logits.nbytes / median_seconds(partial(accumulated, size, write), place)
        for name, write in (("finished logits", append), ("logits streamed from the head", stream))
    }


def syncs_in_a_loss(size: Size, place: torch.device) -> dict[str, int | None]:
    projection = partial(random_projection, place=place, dtype=torch.float16)
    steps = {
        "head": loss_step(projection(size._replace(classes=2)), "head"),
        "frozen": loss_step(projection(size), "frozen"),
        "row_chunks": loss_step(projection(size), "row_chunks", scratch=2 * SCRATCH),
        "stored": loss_step(projection(size), "stored", "none"),
    }
    return {plan: host_waits(profiled(step, 1)) for plan, step in steps.items()}


def measure(size: Size, place: torch.device, dtypes: list[torch.dtype]) -> dict[str, Any]:
    copies = copy_rates(size, place)
    kernels: dict[str, float | None] = {}
    for dtype in dtypes:
        kernels |= row_kernel_rates(size, place, dtype)

    def shares(rates: dict[str, Any], limit: str) -> dict[str, Any]:
        return {
            name: {"bytes_per_second": rate, "share": rate and rate / copies[limit]}
            for name, rate in rates.items()
        }

    return {
        "size": size._asdict(),
        "copy_bytes_per_second": copies,
        "row_kernels": shares(kernels, "device"),
        "accumulator": shares(accumulator_rates(size, place), "device to pinned"),
        "host_syncs": syncs_in_a_loss(size, place),
    }


def print_limits(limits: dict[str, Any]) -> None:
    untraced = "not measured: the profiler cannot trace this GPU"
    print("\nCopies")
    for name, rate in limits["copy_bytes_per_second"].items():
        print(f"  {name:<40}{rate / 1e9:8.1f} GB/s")
    for part, title in (
        ("row_kernels", "Row kernels, as a share of the device copy"),
        ("accumulator", "The accumulator, as a share of the pinned copy"),
    ):
        print(f"\n{title} (target {TARGET_SHARE:.0%})")
        for name, found in limits[part].items():
            rate, share = found["bytes_per_second"], found["share"]
            print(f"  {name:<40}" + (f"{rate / 1e9:8.1f} GB/s {share:6.0%}" if rate else untraced))
    print("\nHost syncs in a forward and backward pass (target: at most 1)")
    for plan, syncs in limits["host_syncs"].items():
        print(f"  {plan:<40}" + (untraced if syncs is None else f"{syncs:8}"))


def measure_gpu() -> dict[str, Any]:
    place = torch.device("cuda", torch.cuda.current_device())
    has_bf16 = torch.cuda.get_device_capability(place) >= (8, 0)
    dtypes = [torch.float16, torch.bfloat16] if has_bf16 else [torch.float16]
    for dtype in dtypes:
        for operation in CHECKS:
            if cause := failed_self_check(place, operation, dtype):
                sys.exit(f"The GPU's limits were not measured: {cause}")
    name, threads = torch.cuda.get_device_name(place), torch.get_num_threads()
    print(f"Measured on {name}, with torch {torch.__version__} and {threads} host threads.")
    return {"gpu": name, "host_threads": threads, **measure(GPT2, place, dtypes)}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    options = parser.parse_args(arguments)
    result: dict[str, Any] = {"ran": torch.cuda.is_available() and torch.version.cuda is not None}
    if result["ran"]:
        result |= measure_gpu()
        print_limits(result)
    else:
        print(f"The GPU's limits were not run: torch {torch.__version__} sees no NVIDIA GPU.")
    if options.json:
        options.json.write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main()
