"""The first-use check can come anywhere in a user's step, and must neither see nor touch it."""

import os
import signal

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from leantrainer.base.oom import is_out_of_memory
from leantrainer.ops import devices, self_check
from leantrainer.ops.doctor import run_doctor
from leantrainer.ops.fault_marks import DeviceFaultError, FaultMarks

CPU = torch.device("cpu")


class Unchecked(devices.Device):
    """The CPU backend, checked as a GPU is. `before_product` sees the operands of each product."""

    def __init__(self):
        super().__init__(CPU, devices.host_device().backend)
        self.before_product = lambda left, right: None

    def gemm(self, left, right, product, accumulate):
        self.before_product(left, right)
        devices.CpuDevice.gemm(left, right, product, accumulate)


@pytest.fixture
def device(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("CUDA_CACHE_DISABLE", raising=False)
    monkeypatch.setitem(devices.opened, CPU, Unchecked())
    return devices.opened[CPU]


@pytest.mark.parametrize("operation", self_check.CHECKS)
def test_no_mode_or_hook_of_the_caller_sees_it(device, operation):
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    class Operators(TorchDispatchMode):
        __torch_dispatch__ = Functions.__torch_function__

    hooks = torch.autograd.graph.saved_tensors_hooks(seen.append, seen.append)
    state = torch.get_rng_state()
    with torch.autocast("cpu"), torch.device("meta"), hooks, Functions(), Operators():
        verdict = self_check.failed_self_check(CPU, operation, torch.float32)
    assert (verdict, seen) == (None, [])
    assert device.verdicts == {(operation, torch.float32): None}
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory."),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("CUDA error: out of memory"),
        MemoryError("cuModuleLoadData failed: out of memory (status 2)"),
    ],
    ids=["allocator", "cublas", "runtime", "ours"],
)
def test_lack_of_memory_is_no_verdict(device, error):
    def fail(*_):
        raise error

    device.before_product = fail
    with pytest.raises(type(error)):
        self_check.failed_self_check(CPU, "loss", torch.float32)
    assert not list(device.cache.iterdir())
    device.before_product = lambda *_: None
    assert self_check.failed_self_check(CPU, "loss", torch.float32) is None


@pytest.mark.parametrize("operation", ["loss", "predictions"])
def test_a_fault_in_aligned_products_alone_is_found(device, operation):
    multiply = device.gemm

    def wrong_if_aligned(left, right, product, accumulate):
        multiply(left, right, product, accumulate)
        if left.shape[0] % 8 == left.shape[1] % 8 == 0:
            product *= 1.1

    device.gemm = wrong_if_aligned
    assert "differs from PyTorch's" in self_check.failed_self_check(CPU, operation, torch.float32)


def test_the_first_use_may_come_inside_backward():
    """On a GPU that is autograd's own thread, which is then busy."""
    place = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
    verdicts = []
    leaf = torch.ones(1, device=place, requires_grad=True)
    leaf.register_hook(lambda _: verdicts.append(self_check.run_check(place, "loss", leaf.dtype)))
    leaf.sum().backward()
    assert verdicts == [None]


def next_run(operation="loss", dtype=torch.float32):
    devices.opened[CPU].verdicts.clear()
    return self_check.failed_self_check(CPU, operation, dtype)


def failing_with(error):
    def fail(*_):
        raise error

    return fail


def die_in_the_check():
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        return
    try:
        self_check.CHECKS["loss"] = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        next_run()
    finally:
        os._exit(0)


def test_a_check_that_ended_a_process_is_skipped_until_the_doctor_passes_it(device, caplog):
    die_in_the_check()
    device.before_product = failing_with(AssertionError("it was tried again"))
    for dtype in (torch.float32, torch.float16):
        assert "an earlier run crashed" in self_check.failed_self_check(CPU, "loss", dtype)
    (warning,) = caplog.messages
    assert "leantrainer doctor" in warning and str(device.cache) in warning

    device.before_product = lambda *_: None
    assert next_run("predictions") is None
    lines = []
    assert run_doctor(lines.append)
    assert sum("Trying it again" in line for line in lines) == 1
    assert next_run() is None and not list(device.cache.iterdir())


def test_a_mark_is_for_one_gpu_and_one_build(device, monkeypatch, tmp_path):
    die_in_the_check()
    with monkeypatch.context() as other:
        other.setattr(device, "name", "another GPU")
        assert next_run() is None
    with monkeypatch.context() as other:
        (tmp_path / "build").write_bytes(b"another build")
        other.setattr(devices._C, "__file__", str(tmp_path / "build"))
        assert next_run() is None
    assert next_run() is not None


def test_a_check_that_another_process_is_running_is_no_fault(device):
    with FaultMarks(device, "loss").held():  # the lock is the open file's, not the process's
        assert next_run() is None
        assert len(list(device.cache.iterdir())) == 1
    assert not list(device.cache.iterdir())


def test_ctrl_c_is_no_fault(device):
    device.before_product = failing_with(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        next_run()
    assert not list(device.cache.iterdir())


@pytest.mark.parametrize("words", ["an illegal memory access", "CUBLAS_STATUS_ALLOC_FAILED"])
def test_a_fault_that_only_raises_is_remembered(device, monkeypatch, words):
    device.before_product = failing_with(RuntimeError(f"CUDA error: {words}"))
    monkeypatch.setattr(self_check, "has_faulted", lambda _: True)
    with pytest.raises(DeviceFaultError, match="The next run will skip") as caught:
        next_run()
    assert words in str(caught.value.__cause__) and not is_out_of_memory(caught.value)
    assert "an earlier run crashed" in next_run()
    lines = []
    assert not run_doctor(lines.append)
    assert any(words in line for line in lines) and next_run() is not None


@pytest.mark.parametrize("is_free", [True, False])
def test_doubtful_words_are_a_verdict_only_while_memory_is_free(device, monkeypatch, is_free):
    device.before_product = failing_with(RuntimeError("CUBLAS_STATUS_NOT_INITIALIZED"))
    monkeypatch.setattr(self_check, "has_plenty", lambda _: is_free)
    if is_free:
        assert "NOT_INITIALIZED" in next_run()
    else:
        with pytest.raises(RuntimeError, match="NOT_INITIALIZED"):
            next_run()
    assert not list(device.cache.iterdir())


def test_a_cache_that_cannot_be_written_costs_only_the_mark(device, monkeypatch):
    device.cache.parent.write_text("a file is in the folder's way")
    assert next_run() is None
    device.before_product = failing_with(RuntimeError("CUDA error: misaligned address"))
    monkeypatch.setattr(self_check, "has_faulted", lambda _: True)
    with pytest.raises(DeviceFaultError, match=r"Restart it\.$"):
        next_run()


@pytest.mark.gpu
def test_a_fault_of_the_models_own_kernels_is_not_blamed_on_the_check(monkeypatch, tmp_path):
    place = torch.device("cuda", 0)
    gpu = devices.device_for(place)
    monkeypatch.setattr(gpu, "verdicts", {})
    monkeypatch.setattr(gpu, "cache", tmp_path)
    monkeypatch.setattr(torch.cuda, "synchronize", failing_with(RuntimeError("device-side assert")))
    with pytest.raises(RuntimeError, match="device-side assert"):
        self_check.failed_self_check(place, "loss", torch.float32)
    assert not list(tmp_path.iterdir())
