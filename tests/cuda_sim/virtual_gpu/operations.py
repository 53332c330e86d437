"""Chooses how each of torch's CUDA operations runs on the virtual GPU. See src/values.cpp."""

import ctypes
import os
import re

import torch

from cuda_sim.virtual_gpu import gpu_only

UNREHEARSED, WIDENED, ONLY_ALLOCATES = 1, 2, 4

# These launch no kernel, so torch's own code does all of their work.
_LEFT_ALONE = re.compile(
    r"empty_strided|resize_|set_|is_set_to|record_stream|_local_scalar_dense"
    r"|_efficientzerotensor|view|view_as_\w+|as_strided|_reshape_alias|unfold"
    r"|_nested_view_from_buffer|_fused_sdp_choice"
)
# These read their own kernels' results, need a library that is not modelled, or hand their
# backward other tensors on a CPU.
_UNREHEARSED = re.compile(
    r"nonzero|_?unique\w*|bincount|histc|repeat_interleave|equal|convolution\w*"
    r"|_?linalg_(?!vector_norm)\w+"
    r"|_fft_\w+|log_sigmoid_\w+|_embedding_bag\w*|_?native_batch_norm\w*|_ctc_loss\w*"
)
# A GPU computes these in fp32 whatever the operands are.
_WIDENED = re.compile(r"(add|b|badd)?mm_?|native_(layer|group)_norm\w*|nll_loss\w*")
# Their generic kernels reach the GPU without going through the dispatcher.
_ALSO = ("aten::copy_", "aten::convolution")


def _has_kernel(name: str, *keys: str) -> bool:
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in keys)


def install() -> None:
    library = ctypes.PyDLL(os.environ["VIRTUAL_GPU_LIBRARY"])
    for name in torch._C._dispatch_get_all_op_names():
        base = name.removeprefix("aten::").partition(".")[0]
        if not name.startswith("aten::") or _LEFT_ALONE.fullmatch(base):
            continue
        host = gpu_only.HOSTS.get(name, name)
        has_values = _has_kernel(
            host, "CPU", "CompositeExplicitAutograd", "CompositeImplicitAutograd"
        )
        if has_values and (name in _ALSO or _has_kernel(name, "CUDA")):
            flags = UNREHEARSED if _UNREHEARSED.fullmatch(base) else 0
            flags |= WIDENED if _WIDENED.fullmatch(base) or host != name else 0
            # Without values, a kernel of ours that is not run leaves its loss as it was allocated.
            flags |= ONLY_ALLOCATES if base == "empty" else 0
            library.virtual_gpu_take_over(name.encode(), host.encode(), flags)
    torch.cuda._device_count_nvml = lambda: -1  # NVML would count the machine's real GPUs
    torch.backends.cudnn.enabled = False
    torch.cuda.nccl.is_available = lambda tensors: False  # DataParallel then sums by copying
