import contextlib
import ctypes
import os
import re
import sys
import threading

import pytest
import torch
import transformers

import leantrainer
from experiments import arguments, task
from gpus import PLACE, full_size
from leantrainer import LeanConfig
from leantrainer.base import oom
from leantrainer.base.oom import OutOfMemoryError, is_out_of_memory
from leantrainer.base.sizes import parse_size
from leantrainer.estimation.dry_run import DryRun, Setup
from leantrainer.estimation.targets import gpu_arch
from leantrainer.recovery import diagnosis
from leantrainer.schedule.plan import EVERY_LAYER, Schedule
from scarcity import after, fail, fail_times, first_layer, limit_rows, plans_of
from two_processes import run_in_two_processes

GIB = 2**30


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (RuntimeError("CUDA error: out of memory"), True),
        (
            RuntimeError(
                "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"
            ),
            True,
        ),
        (
            RuntimeError(
                "DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"
            ),
            True,
        ),
        (MemoryError(), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        (
            RuntimeError("CUDA error: CUBLAS_STATUS_INVALID_VALUE when calling `cublasGemmEx`"),
            False,
        ),
        (RuntimeError("out of resource: shared memory, Required: 98304"), False),
        (OutOfMemoryError("already explained"), False),
    ],
)
def test_what_counts_as_out_of_memory(error, expected):
    assert is_out_of_memory(error) == expected


CERTAIN = [
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "cuFFT error: CUFFT_ALLOC_FAILED",
    "cusolver error: CUSOLVER_STATUS_ALLOC_FAILED, when calling `cusolverDnCreate(handle)`",
    "Triton Error [CUDA]: out of memory",
    "NCCL error in: x.cpp:1, unhandled cuda error\nLast error:\nFailed to CUDA calloc 512 bytes",
]
DOUBTFUL = [
    "GET was unable to find an engine to execute this computation",
    "Unable to find a valid cuDNN algorithm to run convolution",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR",
    "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
    "cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`",
    "CUDA error: insufficient resources when calling `cusparseSpGEMM_compute(handle)`",
    "cuFFT error: CUFFT_INTERNAL_ERROR",
    'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp":1',
    "cublasLt ran into an error!\n\tshapeA=(8, 8)",
]


@pytest.mark.parametrize("words", CERTAIN + DOUBTFUL)
def test_a_librarys_own_words_are_taken_for_the_devices(words):
    with oom.Attempt(lambda: PLACE, on_host=lambda: False) as attempt:
        raise RuntimeError(words)
    assert attempt.finish().is_certain == (words in CERTAIN)


def trainer_that_fails_with(folder, words, above_rows):
    def check(output):
        if len(output) > above_rows:
            raise RuntimeError(words)

    model, data = task("single")
    after(first_layer(model), check)
    return leantrainer.Trainer(model, arguments(folder), train_dataset=data)


def test_doubtful_words_are_recovered_from(tmp_path):
    trainer = trainer_that_fails_with(tmp_path, DOUBTFUL[0], above_rows=2)
    trainer.train()
    assert "micro-batches of 2" in plans_of(trainer)[0]


@pytest.mark.parametrize("is_free", [True, False])
def test_doubtful_words_that_no_plan_cures_reach_the_user(tmp_path, monkeypatch, is_free):
    monkeypatch.setattr(oom, "free_bytes", lambda _: GIB if is_free else 0)
    trainer = trainer_that_fails_with(tmp_path, DOUBTFUL[0], above_rows=0)
    with pytest.raises(RuntimeError, match=DOUBTFUL[0]) as caught:
        trainer.train()
    assert isinstance(caught.value, torch.OutOfMemoryError) != is_free
    assert str(caught.value).startswith(DOUBTFUL[0] if is_free else "Probably not enough memory")
    assert str(caught.value).count("Tried: ") == 1
    assert str(caught.value.__cause__) == DOUBTFUL[0]


def test_the_hosts_shortage_is_passed_on_before_there_is_a_device():
    with pytest.raises(MemoryError), oom.Attempt(pytest.fail, on_host=lambda: False):
        raise MemoryError


def test_nothing_is_retried_after_a_kernels_fault(monkeypatch):
    def synchronize(_):
        raise RuntimeError("CUDA error: device-side assert triggered")

    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    with pytest.raises(RuntimeError, match="CUBLAS"), oom.Attempt(lambda: torch.device("cuda")):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`")


def test_the_error_lists_what_was_tried_and_why_not_more(tmp_path):
    model, data = task("single")
    fail_times(model, 99)
    trainer = leantrainer.Trainer(
        model, arguments(tmp_path), train_dataset=data, compute_loss_func=print
    )
    with pytest.raises(torch.OutOfMemoryError) as caught:
        trainer.train()
    assert caught.value.__context__ is None
    for part in (
        "a batch of 4 x 9",
        "20.0 MiB",
        "with checkpointing and offloading",
        "micro-batches of 1 inside the layers",
        "not split",
    ):
        assert part in str(caught.value)


def error_with_room(tmp_path, monkeypatch, model, rows, length, room, **options):
    monkeypatch.setattr(diagnosis, "_capacity_and_others", lambda place, held: (held + room, 0))
    monkeypatch.setattr(oom, "memory_held", lambda place: 0)
    data = [{"input_ids": row, "labels": 0} for row in torch.randint(3, 200, (rows, length))]
    args = arguments(tmp_path, per_device_train_batch_size=rows)
    fail_times(model, 99)
    with pytest.raises(OutOfMemoryError) as caught:
        leantrainer.Trainer(model, args, train_dataset=data, **options).train()
    return " ".join(str(caught.value).split())


def test_the_error_has_the_estimates_counts(tmp_path, monkeypatch):
    model, _ = task("single", max_position_embeddings=512)
    model.gradient_checkpointing_enable()
    message = error_with_room(tmp_path, monkeypatch, model, 1, 512, GIB)
    usage = leantrainer.estimate(model, 1, 512, arguments(tmp_path).device).lean.usage
    counted = parse_size(re.search(r"activations ([\d.]+ \w+) logits", message)[1], "counted")
    assert counted == pytest.approx(usage.activations, rel=0.05)


def test_the_advised_batch_and_length_would_fit(tmp_path, monkeypatch):
    model, _ = task("single", max_position_embeddings=1024)
    # The reentrant kind, which is 4.57's default, would hide the forward pass from `fail_times`.
    model.gradient_checkpointing_enable({"use_reentrant": False})
    room = 2 * 2**20
    message = error_with_room(tmp_path, monkeypatch, model, 16, 512, room, compute_loss_func=print)
    rows = int(re.search(r"per_device_train_batch_size to (\d+)", message)[1])
    length = int(re.search(r"inputs to (\d+) tokens", message)[1])

    def peak(rows, length):
        """Under the leanest schedule, which `estimate` does not plan for."""
        place, ids = arguments(tmp_path).device, torch.ones(rows, length, dtype=torch.long)
        dry_run = DryRun(model, Setup(LeanConfig(), gpu_arch(place), has_single_gradients=False))
        leanest = Schedule(rows, 1, EVERY_LAYER, offloads=True)
        return dry_run.train({"input_ids": ids, "labels": ids[:, 0]}, leanest, True).peak

    assert peak(rows, 512) <= room < peak(2 * rows + 1, 512)
    assert peak(16, length) <= room < peak(16, 2 * length)


def test_a_model_that_cannot_be_counted_gets_the_measured_figure(tmp_path, monkeypatch):
    model, _ = task("single")
    model.lock = threading.Lock()  # cannot be copied
    assert "activations, until it failed" in error_with_room(
        tmp_path, monkeypatch, model, 2, 9, GIB
    )


def test_recovery_can_be_switched_off(tmp_path):
    model, data = task("single")
    limit_rows(model, 2)
    trainer = leantrainer.Trainer(
        model, arguments(tmp_path), train_dataset=data, lean=LeanConfig(recover=False)
    )
    for run in (trainer.train, lambda: trainer.predict(data)):
        with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"):
            run()


def test_a_model_that_cannot_be_moved_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.Trainer, "_move_model_to_device", lambda *_: fail())
    with pytest.raises(OutOfMemoryError, match="for the model"):
        leantrainer.Trainer(task("single")[0], arguments(tmp_path))


class Wide(torch.nn.Module):
    """Its weights take 1 GiB, and so do their gradients."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(2**14, 2**14, device="cuda"))

    def forward(self, features):
        return ((features @ self.weight).sum(),)


@pytest.mark.virtual_gpu("it fills 32 GiB")
def test_a_busy_gpu_is_blamed_on_its_other_users(tmp_path):
    runtime, foreign = ctypes.CDLL(None), ctypes.c_void_p()
    with full_size(32 * 1024), contextlib.ExitStack() as stack:
        # torch cannot tell memory taken behind its back from another process's.
        assert runtime.cudaMalloc(ctypes.byref(foreign), ctypes.c_size_t(int(25.5 * GIB))) == 0
        stack.callback(runtime.cudaFree, foreign)
        older = torch.empty(5 * GIB, dtype=torch.uint8, device="cuda")
        data = [{"features": torch.ones(2**14)}]
        with pytest.raises(OutOfMemoryError) as caught:
            lean = leantrainer.LeanConfig(offload_state=False)
            leantrainer.Trainer(Wide(), arguments(tmp_path), train_dataset=data, lean=lean).train()
        del older
    message = " ".join(str(caught.value).split())
    sizes = re.search(r"needs about (.*?) or more, and (.*?) of (.*?) is free", message).groups()
    needed, free, capacity = (parse_size(size, "size") / GIB for size in sizes)
    assert 2 <= needed <= 3
    assert (free, capacity) == pytest.approx((1.5, 32), abs=0.11)
    assert re.search(r"Stop the other processes on the \w+ \(see nvidia-smi\): 25.5 GiB", message)
    assert "older objects in this process 5.0 GiB" in message


@pytest.mark.large
@pytest.mark.cpu_only("its processes see no GPU")
def test_one_rank_out_of_memory_ends_the_whole_run(tmp_path):
    run = run_in_two_processes(__file__, tmp_path)
    assert run.returncode != 0
    assert "other processes cannot wait for a retry" in run.stderr


if __name__ == "__main__":
    model, data = task("single")
    if os.environ["RANK"] == "1":
        limit_rows(model, 2, in_backward=True)
    leantrainer.Trainer(model, arguments(sys.argv[1], use_cpu=True), train_dataset=data).train()


@pytest.mark.parametrize("stays_broken", [False, True])
def test_onednn_is_given_up_only_if_a_shortage_has_broken_it(monkeypatch, caplog, stays_broken):
    def refuse(*_):
        raise RuntimeError("could not create a primitive")

    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)
    if stays_broken:
        monkeypatch.setattr(torch.nn.functional, "gelu", refuse)
    with oom.Attempt(lambda: torch.device("cpu")) as attempt:
        refuse()
    assert attempt.finish()
    assert torch.backends.mkldnn.enabled != stays_broken
    assert ("oneDNN has stopped working" in caplog.text) == stays_broken


def test_a_shortage_is_caught_when_the_host_is_too_full_to_be_asked(monkeypatch):
    def refuse(*_):
        raise MemoryError

    with monkeypatch.context() as patch, oom.Attempt(lambda: torch.device("cpu")) as attempt:
        patch.setattr(oom.psutil, "Process", refuse)
        raise RuntimeError("could not create a primitive")
    assert attempt.finish().message == "could not create a primitive"
