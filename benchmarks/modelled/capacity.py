"""LoRA on models and rows that a T4 cannot hold, at their real sizes on the virtual GPU.

.venv-gpu/bin/python tests/cuda_sim/run.py --gpus 1 -m benchmarks modelled-capacity
"""

import argparse
import contextlib
import gc
import os
import sys
import tempfile
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import peft
import torch
import transformers

import leantrainer
from benchmarks.harness.machine import first_device
from benchmarks.harness.tables import Row, duration, publish
from benchmarks.modelled.roofline import T4, Launch, Recorder
from benchmarks.training import architectures
from benchmarks.training.architectures import T4_BYTES, Architecture
from leantrainer import _C
from leantrainer.base import host
from leantrainer.ops.pages import HostSpace, TransferQueue
from leantrainer.ops.self_check import CHECKS, failed_self_check
from leantrainer.streaming import admission

GIB = 2**30
RAM = {"Colab": 9 * GIB, "Kaggle": 29 * GIB}
RAM_RATE, DISK_RATE = 10e9, 0.2e9  # bytes a second. PCIe is faster than the copy into the ring
_CHUNK = 8 * 2**20
_LARGE_GPU = 200 * GIB


class Case(NamedTuple):
    model: Architecture
    machine: str
    rows: int
    length: int


CASES = {
    "7b": Case(architectures.QWEN_7B, "Colab", 2, 2048),
    "8b": Case(architectures.LLAMA_8B, "Colab", 2, 2048),
    "14b": Case(architectures.QWEN_14B, "Kaggle", 2, 2048),
    "long-row": Case(architectures.QWEN_15B, "Kaggle", 1, 131072),
}


class Copy(NamedTuple):
    bytes: int
    rate: float
    ring_bytes: int


def seconds_with_copies(work: list[Launch | Copy]) -> float:
    """The host issues the work in order, and runs ahead of the GPU until a ring is full."""
    host_time = gpu_time = 0.0
    taken: deque[float] = deque()  # when the GPU was done with each slot of the ring
    for item in work:
        if isinstance(item, Launch):
            gpu_time = max(gpu_time, host_time) + T4.seconds([item])
            continue
        for start in range(0, item.bytes, _CHUNK):
            size = min(_CHUNK, item.bytes - start)
            while len(taken) >= max(item.ring_bytes // _CHUNK, 1):
                host_time = max(host_time, taken.popleft())
            host_time += size / item.rate
            gpu_time = max(gpu_time, host_time) + T4.seconds([Launch("copy", 2 * size)])
            taken.append(gpu_time)
    return gpu_time


class CountedHost:
    """The host's pages are counted and not made. Everything on the GPU is allocated as it is."""

    def __init__(self, ram: int) -> None:
        self._ram, self._spaces = ram, weakref.WeakSet[HostSpace]()
        self.most_ram = self.most_disk = 0
        self.work: list[Any] = []  # where the copies go

    def _in_ram(self) -> int:
        return sum(space.ram for space in self._spaces)

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        allocate = HostSpace.allocate

        def counted(space: HostSpace, *args: Any, **kwargs: Any) -> Any:
            pages = allocate(space, *args, **kwargs)
            self._spaces.add(space)
            self.most_ram = max(self.most_ram, self._in_ram())
            self.most_disk = max(self.most_disk, sum(item.disk for item in self._spaces))
            return pages

        def copied(queue: TransferQueue, pages: Any, tensor: Any, *_: Any, **__: Any) -> Any:
            rate = DISK_RATE if pages.on_disk else RAM_RATE
            self.work.append(Copy(tensor.nbytes, rate, queue.ring_bytes))
            return tensor

        with (
            mock.patch.multiple(
                _C, pages_create=lambda *_: None, conveyor_prefetch=lambda *_: None
            ),
            mock.patch.multiple(TransferQueue, send=copied, fetch=copied),
            mock.patch.multiple(
                admission, _fill=lambda target, _: target, flat_view=lambda *_: None
            ),
            mock.patch.object(admission, "mapped_from", lambda _: ("as if it were", 0)),
            mock.patch.object(HostSpace, "allocate", counted),
            mock.patch.object(host, "available_memory", lambda: self._ram - self._in_ram()),
        ):
            yield


class Outcome(NamedTuple):
    seconds: float
    seconds_without_copies: float
    moved: int
    ram: int
    disk: int
    plan: str


def _model(case: Case) -> Any:
    """On the CPU, in memory that is never touched."""
    config = case.model.config(case.length)
    config.tie_word_embeddings = case.model.hidden < 3000
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    model.to_empty(device="cpu").tie_weights()
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))


def second_step(case: Case, is_lean: bool = True, capacity: int = T4_BYTES) -> Outcome:
    from benchmarks.modelled.work_counts import traced_launches
    from cuda_sim import stand_in
    from cuda_sim.virtual_gpu import controls

    place, counted = first_device(), CountedHost(RAM[case.machine])
    recorder, traces = Recorder(place), list[Any]()

    class Records(transformers.TrainerCallback):
        def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
            recording.close()
            if state.global_step == 1:
                counted.work = recorder.launches
                traces.append(recording.enter_context(stand_in.traced()))
                recording.enter_context(recorder)

    for check in CHECKS:
        failed_self_check(place, check, torch.float32 if check == "paging" else torch.float16)
    gc.collect()
    torch.cuda.empty_cache()
    tokens = torch.randint(3, 1000, (case.rows, case.length))
    with (
        controls.changed(controls.capacity, capacity),
        controls.changed(controls.has_values, False),
        counted.standing_in(),
        tempfile.TemporaryDirectory() as folder,
        contextlib.ExitStack() as recording,
    ):
        settings = {"fp16": True, "gradient_checkpointing": True, "save_strategy": "no"}
        settings |= {"per_device_train_batch_size": case.rows, "max_steps": 2, "report_to": []}
        trainer = (leantrainer.Trainer if is_lean else transformers.Trainer)(
            _model(case),
            transformers.TrainingArguments(folder, disable_tqdm=True, **settings),
            train_dataset=[{"input_ids": row, "labels": row} for row in tokens],
            callbacks=[Records],
        )
        trainer.train()
    work = counted.work
    own = T4.seconds(traced_launches(traces[0]), recorder.waits)  # which hides no copy
    recoveries = trainer.lean_report().recoveries if is_lean else []
    return Outcome(
        own + seconds_with_copies(work),
        own + T4.seconds(item for item in work if isinstance(item, Launch)),
        sum(item.bytes for item in work if isinstance(item, Copy)),
        counted.most_ram,
        counted.most_disk,
        recoveries[-1].plan if recoveries else "the whole batch with checkpointing",
    )


def row_of(case: Case) -> Row:
    ours = second_step(case)
    row = {
        "Run": f"{case.model.name}, {case.rows} x {case.length:,}, {case.machine}",
        "RAM": f"{ours.ram / GIB:.1f} GiB",
        "Disk": f"{ours.disk / GIB:.1f} GiB",
        "Moved a step": f"{ours.moved / GIB:.1f} GiB",
        "Modelled step": duration(ours.seconds),
        "Over the same with no copies": f"{ours.seconds / ours.seconds_without_copies:.2f}",
    }
    if case.rows > 1:  # no GPU holds stock's logits of the long row
        stock = second_step(case, is_lean=False, capacity=_LARGE_GPU)
        row["Over stock on a GPU large enough"] = f"{ours.seconds / stock.seconds:.2f}"
    print(case.model.name, ours.plan)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default {' '.join(CASES)}")
    names = parser.parse_args().names or CASES
    if unknown := set(names) - CASES.keys():
        parser.error(f"no run is called {' or '.join(unknown)}")
    if "VIRTUAL_GPU_VALUES" not in os.environ:
        parser.error("it needs the virtual GPU")
    with contextlib.redirect_stdout(sys.stderr):
        rows = [row_of(CASES[name]) for name in names]
    publish("modelled-capacity", rows)


if __name__ == "__main__":
    main()
