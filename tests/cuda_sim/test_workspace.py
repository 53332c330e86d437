"""After 2.14, torch's cuBLAS handle has no workspace, and our products must lend it one."""

import pytest
import torch

from cuda_sim import stand_in
from leantrainer.compat import pytorch
from leantrainer.ops import devices, self_check
from ops.loss_problems import assert_identical, fused, problem_for

CPU = torch.device("cpu")
SIZE = 2**16


@pytest.fixture
def bare_handle(monkeypatch, use_card):
    use_card()
    monkeypatch.setattr(pytorch, "BLAS_HANDLE_HAS_WORKSPACE", False)
    monkeypatch.setattr(torch.backends.cuda, "cublas_workspace_size", lambda: SIZE, raising=False)
    with stand_in.without_workspace():
        yield
    assert stand_in.resources()["changed cuBLAS handles"] == 0


def loss():
    return fused(problem_for("recompute", CPU, dtype=torch.float16))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("operation", ["loss", "predictions", "tokens"])
def test_products_are_right_in_a_lent_workspace(bare_handle, operation, dtype):
    assert self_check.run_check(CPU, operation, dtype) is None


def test_the_stand_in_refuses_a_product_without_one(bare_handle, monkeypatch):
    monkeypatch.setattr(pytorch, "BLAS_HANDLE_HAS_WORKSPACE", True)
    with pytest.raises(stand_in.Refused, match="no room for a workspace"):
        loss()


def test_torchs_own_workspace_is_left_alone(use_card, request):
    use_card()
    with stand_in.traced() as trace:
        expected = loss()
    assert not {"cublasSetWorkspace_v2", "cublasSetStream_v2"} & set(trace.calls)
    request.getfixturevalue("bare_handle")
    assert_identical(loss(), expected)


@pytest.mark.parametrize("call", ["cublasSetWorkspace_v2", "cublasGemmEx", "cublasSetStream_v2"])
def test_a_failure_leaves_the_handle_as_it_was(bare_handle, call):
    with stand_in.failing(function=call), pytest.raises(RuntimeError, match=call):
        loss()


def test_no_room_for_it_is_the_allocators_error(bare_handle, monkeypatch):
    gpu = devices.opened[CPU]
    allocate = gpu.allocate

    def all_but_the_workspace(shape, dtype):
        if shape == (1, SIZE):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return allocate(shape, dtype)

    monkeypatch.setattr(gpu, "allocate", all_but_the_workspace)
    with pytest.raises(torch.OutOfMemoryError):
        loss()
