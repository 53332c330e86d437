"""Finds the modules inside a model's layers that we have a leaner way to run.

They are ours only during a call of their layer, and only where that call is large enough to gain.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.normalization import LayerNorm  # Liger may replace `nn.LayerNorm`

from leantrainer.base.decisions import decide
from leantrainer.base.overrides import ForwardOverride, Wrapper
from leantrainer.compat import pytorch
from leantrainer.compat.features import Feature, unsupported_reason
from leantrainer.compat.sharding import is_unit
from leantrainer.layers import linear, recognition
from leantrainer.layers.parts import HAS_OTHER_CODE, Part, Parts, not_fused
from leantrainer.layers.remaking import forget_offers
from leantrainer.layers.rotary import rotary_functions
from leantrainer.layers.stock_code import LayerCode, is_watched
from leantrainer.report import LeanReport

_FASTER = ("RMSNorm", "gated activation", "LoRA")  # the other parts only save memory


def least_numbers(width: int, gpu_arch: int | None, is_short: bool) -> int:
    """The size of hidden states that repays our own calls, which take 1 to 2 ms a layer."""
    if is_short:
        return 2**15
    if gpu_arch is None:
        return 2**16
    return max(2**18, 2 ** (29 if gpu_arch < 80 else 32) // width)  # the GPU's work hides them


class LayerFusion:
    """Serves the layers of `models`, for as long as those have the same parts and hooks."""

    def __init__(
        self,
        models: Sequence[nn.Module],
        layers: Sequence[nn.Module],
        gpu_arch: int | None,
        has_user_code: bool,
        more_loras: dict[Any, bool] | None = None,
    ) -> None:
        self._models, self._layers, self._gpu_arch = models, layers, gpu_arch
        self._parts, self._more_loras = Parts(has_user_code), more_loras or {}
        modules = (module for layer in layers for module in layer.modules())
        widths = (vars(module).get("in_features") or vars(module).get("nx") for module in modules)
        self._width: int = next(filter(None, widths), 1)
        self._is_faster = False
        self._left: set[str] = set()  # why some modules are left as they are
        self._code: dict[nn.Module, LayerCode] = {}

    @functools.cached_property
    def _overrides(self) -> dict[nn.Module, dict[str, ForwardOverride]]:
        """By layer, and by name in it."""
        modules = (module for model in self._models for module in model.modules())
        is_compiled = any(map(pytorch.is_compiled_module, modules))
        if reason := unsupported_reason(Feature.LAYERS) or (is_compiled and "they are compiled"):
            self._left.add(reason)
            return {}
        self._code = {layer: LayerCode(layer) for layer in self._layers}
        layers = list(filter(self._is_stock, self._layers))  # or what it computes may not last
        if len(layers) < len(self._layers):
            self._left.add(HAS_OTHER_CODE)
        loras = linear.lora_forwards() | self._more_loras
        return {layer: dict(self._overrides_in(layer, "", loras)) for layer in layers}

    def _overrides_in(
        self, parent: nn.Module, prefix: str, loras: dict[Any, bool]
    ) -> Iterator[tuple[str, ForwardOverride]]:
        for name, module in parent.named_children():
            # A tuner calls its parts in its own way, and an expert has too few tokens to gain.
            is_closed = hasattr(module, "base_layer") or name == "experts"
            if wrapper := self._wrapper_for(module, parent, loras):
                yield prefix + name, ForwardOverride(module, wrapper)
            elif is_closed or next(module.parameters(recurse=False), None) is not None:
                self._left.add(not_fused(module))
            yield from () if is_closed else self._overrides_in(module, f"{prefix}{name}.", loras)

    def _wrapper_for(
        self, module: nn.Module, parent: nn.Module, loras: dict[Any, bool]
    ) -> Wrapper | None:
        parts, forward = self._parts, type(module).forward
        part: Part
        if forward in loras:
            name, part = "LoRA", functools.partial(parts.lora, loras[forward])
        elif linear.is_linear(module):
            name, part = "linear", parts.linear
        elif type(module) is LayerNorm and recognition.is_stock_code(forward):
            name, part = "LayerNorm", parts.layer_norm
        elif recognition.gated_mlp_of(module):
            name, part = "gated activation", parts.gated_mlp
        elif recognition.rms_norm_of(module, torch.float32):
            name, part = "RMSNorm", parts.rms_norm
        elif recognition.activation_of(module) and not recognition.gated_mlp_of(parent):
            name, part = "activation", parts.activation
        elif rotary_functions(forward):
            self._is_faster = True
            return parts.attention
        else:
            return None
        # GPT-2 spells its GELU out, in eight operations.
        self._is_faster |= name in _FASTER or "tanh" in forward.__code__.co_names
        return parts.wrapper(name, part, module)

    def _is_stock(self, layer: nn.Module) -> bool:
        is_stock = not is_watched() and self._code[layer].is_stock()
        if not is_stock:
            self._parts.left.add(HAS_OTHER_CODE)
        return is_stock

    def _call_layer(
        self,
        least: dict[bool, float],
        layer: nn.Module,
        module: nn.Module,
        forward: Any,
        /,
        *args: Any,
        **kw: Any,
    ) -> Any:
        """`module` is `layer` or a replica."""
        states = next((x for x in (*args, *kw.values()) if isinstance(x, Tensor)), None)
        if type(states) is not Tensor or states.numel() < least[torch.is_grad_enabled()]:
            return forward(*args, **kw)
        if pytorch.in_func_transform() or not decide(layer, lambda: self._is_stock(layer)):
            forget_offers()
            return forward(*args, **kw)
        overrides = self._overrides[layer]
        if module is not layer:
            twins = ((name, twin) for name, twin in module.named_modules() if name in overrides)
            overrides = {name: ForwardOverride(x, overrides[name].wrapper) for name, x in twins}
        with _attached(list(overrides.values())):
            output = forward(*args, **kw)
        if is_unit(layer):  # its weights will not be gathered during a later layer's backward
            forget_offers()
        return output

    @contextlib.contextmanager
    def around(self, size: float, report: LeanReport, is_short: bool = False) -> Iterator[None]:
        """For a batch of `size` numbers, or 0 if unknown. Where memory `is_short`, time is second.

        It must span backward too, where a layer may be computed again.
        """
        least: dict[bool, float] = {  # by whether there are gradients
            has_grad: least_numbers(self._width, self._gpu_arch, is_short and has_grad)
            for has_grad in (False, True)
        }
        if 0 < size * self._width < least[True]:
            yield
            return
        layers, parts = self._overrides, self._parts
        if not self._is_faster:
            least = {False: math.inf, True: least[True] if is_short else math.inf}
        call = functools.partial(self._call_layer, least)
        chosen = layers if least[True] < math.inf else ()
        try:
            with _attached([ForwardOverride(x, functools.partial(call, x)) for x in chosen]):
                yield
        finally:
            forget_offers()
            if parts.used:
                report.fused_layers[", ".join(sorted(parts.used, key=str.lower))] += 1
            report.stock_layers.update(sorted(self._left | parts.left))
            parts.used.clear()
            parts.left.clear()


@contextlib.contextmanager
def _attached(overrides: list[ForwardOverride]) -> Iterator[None]:
    try:
        for override in overrides:
            override.attach()
        yield
    finally:
        for override in overrides:
            override.detach()
