"""A recovery prints our line alone, and all else that reaches standard error stays."""

import ctypes
import os

import pytest
import torch
import transformers

import leantrainer
from experiments import arguments, long_task
from gpus import full_size
from leantrainer.ops.allocator_log import without_allocator_warnings

WARNING = (
    "[W101 12:00:00.1 CUDACachingAllocator.cpp:3933] memory allocation failed with OOM on device 0 "
    "while trying to allocate 20971520 bytes (free: 0, total: 1024).\n"
)
OTHERS = [
    "[W101 12:00:00.1 CUDACachingAllocator.cpp:10] Warning: expandable_segments not supported\n",
    "my allocation failed with OOM on device 0\n",
    f"Two lines at once\n{WARNING}",
    "x" * 100_000,
]


def write_to_cerr(text):
    library = ctypes.CDLL("libstdc++.so.6")
    cerr = ctypes.byref(ctypes.c_char.in_dll(library, "_ZSt4cerr"))
    library._ZNSo5writeEPKcl(cerr, text.encode(), ctypes.c_long(len(text)))


def test_only_the_allocators_line_is_dropped_and_only_meanwhile(capfd):
    gpu = torch.device("cuda")
    with without_allocator_warnings(gpu, recovers=True):
        with without_allocator_warnings(gpu, recovers=True):
            write_to_cerr(WARNING)
        for text in [WARNING, *OTHERS]:
            write_to_cerr(text)
        os.write(2, b"last words")
        assert capfd.readouterr().err == "".join(OTHERS) + "last words"
    with without_allocator_warnings(gpu, recovers=False):
        write_to_cerr(WARNING)
    assert capfd.readouterr().err == WARNING


@pytest.mark.virtual_gpu
@pytest.mark.parametrize("method", ["train", "evaluate"])
def test_a_recovery_on_a_full_gpu(tmp_path, capfd, caplog, method):
    def run(cls):
        model, data = long_task("causal", 32, 64, width=4096)
        sizes = {"per_device_train_batch_size": 32, "per_device_eval_batch_size": 32}
        trainer = cls(model, arguments(tmp_path, max_steps=1, **sizes), None, data, data)
        with full_size(64):
            getattr(trainer, method)()

    with pytest.raises(torch.OutOfMemoryError):
        run(transformers.Trainer)
    if "failed with OOM" not in capfd.readouterr().err:
        pytest.skip("this release of torch logs no failed allocation")
    run(leantrainer.Trainer)
    assert "OOM" not in capfd.readouterr().err and "Memory ran out" in caplog.text
