"""A linear head, its inputs, and the products that any way of training it must take."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Head:
    rows: int
    hidden: int
    classes: int
    kept: float = 1.0
    has_bias: bool = False
    is_frozen: bool = False
    is_multi_label: bool = False
    softcap: float | None = None
    dtype: torch.dtype = torch.float32
    has_fp32_weights: bool = False  # under autocast, as with Trainer's fp16=True

    @property
    def kept_rows(self) -> int:
        return round(self.kept * self.rows)

    @property
    def weight_dtype(self) -> torch.dtype:
        return torch.float32 if self.has_fp32_weights else self.dtype


GPT2 = Head(2048, 768, 50257)
BERT_MLM = Head(2048, 768, 30522, kept=0.15, has_bias=True)
QWEN2 = Head(2048, 896, 151936)
GEMMA2 = Head(2048, 2304, 256000, softcap=30.0)


class Inputs(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    labels: Tensor


def make_inputs(head: Head, place: torch.device) -> Inputs:
    generator = torch.Generator(place).manual_seed(0)

    def uniform(shape: tuple[int, ...], size: float, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=place).uniform_(
            -size, size, generator=generator
        )

    stored = head.weight_dtype
    hidden = uniform((head.rows, head.hidden), 2.0, head.dtype).requires_grad_()
    # Logits get a spread of about 3, as a trained model's have.
    weight = uniform((head.classes, head.hidden), 4.5 / math.sqrt(head.hidden), stored)
    bias = uniform((head.classes,), 1.0, stored) if head.has_bias else None
    for parameter in (weight, bias):
        if parameter is not None:
            parameter.requires_grad_(not head.is_frozen)
    if head.is_multi_label:
        labels = uniform((head.rows, head.classes), 1.0, head.dtype).gt_(0.99)
    else:
        labels = torch.randint(head.classes, (head.rows,), generator=generator, device=place)
        order = torch.randperm(head.rows, generator=generator, device=place)
        labels[order[head.kept_rows :]] = -100
    return Inputs(hidden, weight, bias, labels)


def digest(tensor: Tensor) -> np.ndarray:
    """One number a row, to which each of its elements contributes."""
    rows = tensor.detach().reshape(-1, tensor.shape[-1] if tensor.dim() > 1 else 1)
    probe = torch.arange(1, rows.shape[1] + 1, device=rows.device).cos()
    return torch.cat([part.float() @ probe for part in rows.split(4096)]).cpu().numpy()


def bare_products(head: Head, inputs: Inputs) -> Callable[[], None]:
    """Whole products over the kept rows, into memory that has been touched already."""
    hidden = inputs.hidden.detach()[: head.kept_rows]
    # Tensor cores are slow on an odd width, which no contender is obliged to keep.
    classes = head.classes // 8 * 8 or head.classes
    weight = inputs.weight.detach()[:classes].to(head.dtype)
    logits = hidden.new_zeros(len(hidden), classes)
    hidden_gradient, weight_gradient = torch.zeros_like(hidden), torch.zeros_like(weight)

    def multiply() -> None:
        torch.mm(hidden, weight.T, out=logits)
        torch.mm(logits, weight, out=hidden_gradient)
        if not head.is_frozen:
            torch.mm(logits.T, hidden, out=weight_gradient)

    return multiply
