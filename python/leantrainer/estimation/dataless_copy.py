"""A copy of a model whose weights hold no data."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from leantrainer.compat.hugging_face import DEVICE_HOOK, HOOKED_FORWARD, UNWRAPPED_FORWARD
from leantrainer.compat.pytorch import COMPILED_CALL, HOOKS
from leantrainer.estimation.dataless import DatalessTensors
from leantrainer.estimation.quantized import Quantization, QuantizedLinear

_WRAPPERS = ("forward", UNWRAPPED_FORWARD, DEVICE_HOOK, HOOKED_FORWARD, COMPILED_CALL)


def _is_part_of_the_model(hook: Any) -> bool:
    """Other hooks are the user's, and must not see a step that never happened."""
    return str(getattr(hook, "__module__", "")).startswith(("torch.", "transformers.", "peft."))


def _quantized_copy(
    layer: Any, bias: Any, quantization: Quantization, tensors: DatalessTensors
) -> nn.Module:
    replica = QuantizedLinear(layer.in_features, layer.out_features, bias, quantization)
    replica.weight = nn.Parameter(tensors.stand_in(replica.weight), requires_grad=False)
    return replica


def dataless_copy(
    model: nn.Module,
    tensors: DatalessTensors,
    dtype: torch.dtype | None,
    widened: tuple[torch.dtype, ...],
) -> nn.Module:
    """`dtype` recasts the weights. Trainable ones of a `widened` dtype are kept in fp32."""
    copies: dict[int, Any] = {}
    quantized = {
        layer: quantization
        for layer in model.modules()
        if (quantization := Quantization.of_layer(layer))
    }
    packed = {id(layer.weight) for layer in quantized}
    for name, weight in model.named_parameters():
        if id(weight) in packed:
            continue
        if getattr(weight, "ordinary_class", type(weight)) is not nn.Parameter:
            raise ValueError(f"{name} is a {type(weight).__name__}, whose kernels are not known")
        stored = dtype if dtype and weight.is_floating_point() else weight.dtype
        if weight.requires_grad and stored in widened:
            stored = torch.float32
        copies[id(weight)] = nn.Parameter(tensors.stand_in(weight, stored), weight.requires_grad)
    for layer, quantization in quantized.items():
        copies[id(layer)] = _quantized_copy(
            layer, copies.get(id(layer.bias)), quantization, tensors
        )
    for module in model.modules():
        own = vars(module)
        for value in (*module.buffers(recurse=False), *own.values()):
            if isinstance(value, Tensor) and id(value) not in copies:
                copies[id(value)] = tensors.stand_in(value)
        for hooks in (own[name] for name in HOOKS):
            kept = (item for item in hooks.items() if _is_part_of_the_model(item[1]))
            copies[id(hooks)] = type(hooks)(kept)
        # Autocast, device placement and our own heads wrap `forward` on the instance.
        for wrapper in _WRAPPERS:
            if own.get(wrapper) is not None:
                copies[id(own[wrapper])] = None
    replica = copy.deepcopy(model, copies)
    for module in replica.modules():
        vars(module).pop("forward", None)
    return replica
