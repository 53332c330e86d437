"""Keeps a float32 gradient in two bytes a value, where that loses nothing.

Under autocast, one product makes a linear layer's gradient in 16 bits, and autograd widens it.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import TrainingArguments
from transformers.pytorch_utils import Conv1D

from leantrainer.ops.pages import HostBuffer
from leantrainer.paging.stored import Stored

_CHUNK = 2**20  # values that are widened at a time


def narrow_dtypes(args: TrainingArguments, model: nn.Module) -> dict[Tensor, torch.dtype]:
    """The weights whose gradients are likely to be 16-bit numbers. Each one is still checked.

    Those outside the layers are left out: a head's is summed in float32, and may be tied.
    """
    if not (args.fp16 or args.bf16) or args.gradient_accumulation_steps > 1:
        return {}
    stacks = (part for part in model.modules() if isinstance(part, nn.ModuleList))
    parts = (part for stack in stacks for part in stack.modules())
    return {
        weight: torch.float16 if args.fp16 else torch.bfloat16
        for part in parts
        if isinstance(part, nn.Linear | Conv1D)
        for weight in part.parameters(recurse=False)
        if weight.dtype == torch.float32 and weight.dim() == 2
    }


def narrowed(values: Tensor, dtype: torch.dtype) -> Tensor | None:
    """None if any value would change. Infinities and NaNs stay, so an overflow is narrow too."""
    narrow = values.to(dtype)
    return None if (values - narrow).nan_to_num_().any() else narrow


class NarrowStored(Stored):
    """Reads as float32, on a GPU. The first write moves it to pages of the full size."""

    def __init__(self, narrow: Stored, take_wide_pages: Callable[[], HostBuffer]) -> None:
        super().__init__(narrow.queue, narrow.pages, torch.float32, narrow.squares)
        self.elements = narrow.elements
        self._narrow: Stored | None = narrow
        self._take_wide_pages = take_wide_pages

    def _widen(self) -> None:
        if self._narrow is None:
            return
        self._check_process()
        pages = self._take_wide_pages()
        for start in range(0, self.elements, _CHUNK):
            values = self._narrow.read(start, min(start + _CHUNK, self.elements))
            self.queue.send(pages, values.float(), start * self.dtype.itemsize)
        self.pages, self._narrow = pages, None

    def read(self, start: int = 0, end: int | None = None) -> Tensor:
        if self._narrow is None:
            return super().read(start, end)
        values = self._narrow.read(start, end).float()
        for factor in () if self.factors is None else self.factors:
            values.mul_(factor)
        return values

    def write(self, values: Tensor) -> None:
        self._widen()
        super().write(values)

    def write_part(self, values: Tensor, start: int) -> None:
        self._widen()
        super().write_part(values, start)

    def add(self, values: Tensor) -> None:
        self._widen()
        super().add(values)

    def on_host(self) -> Tensor:
        return super().on_host() if self._narrow is None else self.read().cpu()
