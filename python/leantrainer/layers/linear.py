"""Decides, call by call, whether a linear layer or PEFT's LoRA layer can be one `project`."""

import functools
import sys
import types
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from leantrainer.base.known_code import is_known
from leantrainer.base.streamed import Streamed
from leantrainer.compat.hugging_face import LORA_HELPERS
from leantrainer.compat.pytorch import base_of
from leantrainer.layers.projection import Adapter, project
from leantrainer.layers.recognition import is_close, is_decorated, is_untouched, smoothly, trial
from leantrainer.layers.remaking import offer_for
from leantrainer.ops import layer_kernels
from leantrainer.ops.operands import autocast_dtype

_STOCK = {
    cls: cls.forward
    for cls in (nn.Linear, Conv1D, nn.Dropout, nn.Identity)
    if is_known(cls.forward) and not is_decorated(cls.forward)
}
# Each class, and whether it widens the input under autocast too.
_LORA_LAYERS = {
    ("peft.tuners.lora.layer", "Linear"): True,
    ("peft.tuners.lora.bnb", "Linear4bit"): False,
}


def _is_stock(module: nn.Module, *classes: type) -> bool:
    return type(module) in classes and type(module).forward is _STOCK.get(type(module))


def is_linear(module: nn.Module) -> bool:
    return _is_stock(module, nn.Linear, Conv1D)


def _operands(linear: Any, input: Tensor, keeps_copies: bool) -> tuple[Any, Tensor, Any] | None:
    """The dtype of its product, its weight as [inputs, outputs] and its bias, if they are usual."""
    weight, bias = linear.weight, linear.bias
    tensors = [x for x in (input, weight, bias) if x is not None]
    dtype = autocast_dtype(input.device)
    is_usual = layer_kernels.takes(*(x for x in tensors if not isinstance(x, Streamed)))
    if not (is_usual and (dtype or len({x.dtype for x in tensors}) == 1)):
        return None
    if keeps_copies and dtype:
        weight = weight.to(dtype)
    return dtype or input.dtype, weight if isinstance(linear, Conv1D) else weight.t(), bias


def lean_linear(linear: Any, input: Tensor, keeps_copies: bool) -> Tensor | None:
    """None if stock's would save no more."""
    weight, dtype = linear.weight, autocast_dtype(input.device)
    drops_input = weight.requires_grad and offer_for(input) is not None
    drops_cast = input.requires_grad and dtype not in (None, weight.dtype) and not keeps_copies
    if not ((drops_input or drops_cast) and torch.is_grad_enabled() and is_linear(linear)):
        return None
    operands = _operands(linear, input, keeps_copies)
    return project(input, *operands) if operands else None


@functools.cache
def _adds_low_rank_product(forward: Any) -> bool:
    """Whether this release of PEFT's `forward` does what we expect, with no other settings."""
    with trial() as random:
        input, base, down, noise, up = (random(2, 3, 8) for _ in range(5))
        layer = types.SimpleNamespace(
            base_layer=base.mul,
            lora_dropout={"": noise.mul},
            lora_A={"": functools.partial(torch.mul, down)},
            lora_B={"": up.mul},
            scaling={"": 0.7},
            lora_variant={},
            active_adapters=[""],
            disable_adapters=False,
            merged=False,
            **LORA_HELPERS,
        )
        layer.lora_A[""].weight = down
        output = smoothly(forward, layer, input, also=("clone",))
        return is_close(output, input * (base + 0.7 * noise * down * up))
    return False


def lora_forwards() -> dict[Any, bool]:
    """Those that are loaded and known, each with its entry in `_LORA_LAYERS`."""
    found = {}
    for (home, name), widens in _LORA_LAYERS.items():
        forward = getattr(getattr(sys.modules.get(home), name, None), "forward", None)
        is_bare = forward and is_known(forward) and not is_decorated(forward)
        if is_bare and _adds_low_rank_product(forward):
            found[forward] = widens
    return found


def _adapter(layer: Any, input: Tensor, widens: bool) -> Adapter | None:
    """The one that is at work now, unless it is anything more than two products and dropout."""
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if len(names) != 1 or layer.disable_adapters or layer.merged or names[0] in layer.lora_variant:
        return None
    (name,) = names
    down, up, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
    if not (
        all(map(is_untouched, (layer.base_layer, down, up, dropout)))
        and _is_stock(down, nn.Linear)
        and _is_stock(up, nn.Linear)
        and _is_stock(dropout, nn.Dropout, nn.Identity)
        and down.bias is None
        and not getattr(dropout, "inplace", False)
        and getattr(layer, "cast_input_dtype_enabled", True)
        and type(scale := layer.scaling[name]) in (int, float)
    ):
        return None
    down, up, bias, dtype = down.weight, up.weight, up.bias, autocast_dtype(input.device)
    chance = getattr(dropout, "p", 0.0) if dropout.training else 0.0
    # Without gradients, the caller may be a probe that has turned `F.dropout` off.
    if chance and not (chance < 1 and input.is_contiguous() and torch.is_grad_enabled()):
        return None
    if not (layer_kernels.takes(input, down, up, bias) and down.dtype == up.dtype):
        return None
    if len({input.dtype, down.dtype, dtype or input.dtype} - {torch.float32}) > 1 or (
        down.itemsize < input.itemsize and not dtype
    ):
        return None  # stock would round the input once more
    drawn = down.dtype if widens or not dtype else input.dtype
    dtype = dtype or down.dtype
    return Adapter(down.to(dtype).t(), up.to(dtype).t(), bias, scale, chance, drawn)


def adapted(base: nn.Module, input: Tensor, adapter: Adapter, keeps_copies: bool) -> Tensor:
    if is_linear(base) and (operands := _operands(base, input, keeps_copies)):
        return project(input, *operands, adapter)
    result = base(input)  # a quantized layer, say, which has a node of its own
    return project(input, result.dtype, adapter=adapter, base=result)


def _may_be_hidden_states(input: Tensor, adapter: Adapter) -> bool:
    """Whether we would save a tensor that the user can edit, where stock saves a copy."""
    is_copied = adapter.dropout or input.dtype != adapter.dropout_dtype
    return bool(is_copied) and base_of(input) is None and offer_for(input) is None


def lean_lora(layer: Any, input: Tensor, widens: bool, keeps_copies: bool) -> Tensor | None:
    if not (adapter := _adapter(layer, input, widens)):
        return None
    if keeps_copies and torch.is_grad_enabled() and _may_be_hidden_states(input, adapter):
        input = input.clone()
    return adapted(layer.base_layer, input, adapter, keeps_copies)
