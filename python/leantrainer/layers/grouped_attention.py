"""Keeps grouped-query attention linear in memory where there is no flash kernel.

For a batch without a mask, transformers passes `enable_gqa=True`. Flash and cuDNN attention take
that, but need sm_80 and 16 bits. The efficient kernel refuses it before PyTorch 2.14,
which leaves the math kernel and its length x length matrices. With a mask transformers repeats the
keys and values instead, and that is the branch we choose.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from leantrainer.compat.hugging_face import GQA_CHOOSER
from leantrainer.report import Fallback, LeanReport

_HOME, _CHOOSER = GQA_CHOOSER
_stock_chooser: Any = getattr(_HOME, _CHOOSER, None)


def _efficient_kernel_groups(device: torch.device) -> bool:
    """Asks about an empty batch, which takes no memory."""
    query, key = (torch.empty(0, heads, 8, 8, dtype=torch.half, device=device) for heads in (4, 2))
    call = torch.backends.cuda.SDPAParams(query, key, key, None, 0.0, False, True)
    return torch.backends.cuda.can_use_efficient_attention(call)


def _lacks_flash(key: torch.Tensor) -> bool:
    if not key.is_cuda:
        return False
    # Under autocast the keys may be fp32 here, and still reach the kernel in 16 bits.
    is_fp32 = key.dtype == torch.float32 and not torch.is_autocast_enabled(key.device.type)
    return torch.cuda.get_device_capability(key.device)[0] < 8 or is_fp32


def _groups_only_for_flash(mask: Any, key: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
    return not _lacks_flash(key) and _stock_chooser(mask, key, *args, **kwargs)


@contextlib.contextmanager
def grouped_attention(device: torch.device, report: LeanReport) -> Iterator[None]:
    """Must span backward too: a checkpointed layer has to recompute the shapes that it saved."""
    chooser = getattr(_HOME, _CHOOSER, None)
    if (
        device.type != "cuda"
        or chooser is _groups_only_for_flash
        or _efficient_kernel_groups(device)
    ):
        yield
    elif chooser is None or chooser is not _stock_chooser:
        reason = f"transformers' {_CHOOSER} is missing or was replaced"
        report.add_fallback(Fallback("grouped-query attention", reason))
        yield
    else:
        setattr(_HOME, _CHOOSER, _groups_only_for_flash)
        try:
            yield
        finally:
            setattr(_HOME, _CHOOSER, chooser)
