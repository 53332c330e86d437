"""How a 4-bit layer of bitsandbytes holds its weight, and what it computes with it."""

import sys
from typing import Any

import torch
from torch import Tensor


def is_four_bit(forward: Any) -> bool:
    layers = sys.modules.get("bitsandbytes.nn")
    return layers is not None and forward is layers.Linear4bit.forward


def why_not_four_bit(layer: Any) -> str | None:
    state = getattr(layer.weight, "quant_state", None)
    if state is None:
        return "its 4-bit weight has no quantization state"
    if getattr(state, "packing_format_for_cpu", False):
        return "bitsandbytes has packed its weight for inference on a CPU"
    return None


def four_bit_dtype(layer: Any, input: Tensor) -> torch.dtype:
    """The dtype of the product, which autocast does not change."""
    if not layer.compute_type_is_set:  # the layer chooses it at its first call, for good
        layer.set_compute_type(input)
        layer.compute_type_is_set = True
    return layer.compute_dtype or input.dtype


def dequantized(layer: Any) -> Tensor:
    dequantize = sys.modules["bitsandbytes.functional"].dequantize_4bit
    # It transposes the result for a packed weight that is a row.
    return dequantize(layer.weight.view(-1, 1), layer.weight.quant_state)
