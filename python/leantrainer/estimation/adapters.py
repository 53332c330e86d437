"""Gives a model without data the quantized layers and the LoRA adapters that a run would have."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from leantrainer.estimation.quantized import Quantization, QuantizedLinear

_NAME = "default"


def _features(layer: Any) -> tuple[int, int]:
    if isinstance(layer, Conv1D):
        return layer.weight.shape[0], layer.weight.shape[1]
    return layer.in_features, layer.out_features


class Lora(nn.Module):
    """Computes as PEFT's layer does with its defaults: adapters in fp32, and no dropout.

    It has that layer's attributes too, so it is fused as that layer is.
    """

    active_adapters, lora_variant, disable_adapters, merged = (_NAME,), (), False, False

    def __init__(self, base: nn.Module, rank: int) -> None:
        super().__init__()
        inputs, outputs = _features(base)
        down = nn.Linear(inputs, rank, bias=False, device="meta", dtype=torch.float32)
        up = nn.Linear(rank, outputs, bias=False, device="meta", dtype=torch.float32)
        self.base_layer, self.scaling = base, {_NAME: 2.0}
        self.lora_A, self.lora_B, self.lora_dropout = (
            nn.ModuleDict({_NAME: part}) for part in (down, up, nn.Identity())
        )

    @property
    def weight(self) -> Any:
        return self.base_layer.weight

    def forward(self, inputs: Tensor) -> Tensor:
        result, down, up = self.base_layer(inputs), self.lora_A[_NAME], self.lora_B[_NAME]
        if not (isinstance(self.base_layer, QuantizedLinear) and torch.is_autocast_enabled("cpu")):
            inputs = inputs.to(torch.float32)
        return (result + up(down(inputs)) * self.scaling[_NAME]).to(result.dtype)


def _linear_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, layer in list(model.named_modules()):
        if type(layer) in (nn.Linear, Conv1D, QuantizedLinear):
            yield name, layer


def _vocabulary_head(model: nn.Module) -> nn.Module | None:
    return getattr(model, "get_output_embeddings", lambda: None)()


def _head(model: nn.Module) -> nn.Module | None:
    """The last layer, which neither transformers nor PEFT converts."""
    layers = [layer for _, layer in _linear_layers(model)]
    return _vocabulary_head(model) or (layers[-1] if layers else None)


def _replace(model: nn.Module, name: str, layer: nn.Module) -> None:
    parent, _, child = name.rpartition(".")
    setattr(model.get_submodule(parent), child, layer)


def quantize(model: nn.Module, quantization: Quantization) -> None:
    head = _head(model) if quantization.skipped is None else None
    for name, layer in _linear_layers(model):
        is_skipped = any(f".{part}." in f".{name}." for part in quantization.skipped or ())
        if not (layer is head or is_skipped or "lora_" in name):
            _replace(model, name, QuantizedLinear(*_features(layer), layer.bias, quantization))


def add_lora(model: nn.Module, rank: int) -> None:
    """As `target_modules="all-linear"`. A head that is new for the task trains whole."""
    head = _head(model)
    model.requires_grad_(False)
    if head is not None and head is not _vocabulary_head(model):
        head.requires_grad_(True)
    for name, layer in _linear_layers(model):
        if layer is not head:
            _replace(model, name, Lora(layer, rank))
