"""What runs in place of each kind of module inside a layer.

Each call is judged as it comes, so whatever has been changed in a module since is respected.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache

from leantrainer.base.decisions import decide
from leantrainer.base.overrides import Wrapper
from leantrainer.compat import hugging_face, pytorch
from leantrainer.layers import linear, recognition
from leantrainer.layers.remaking import offer
from leantrainer.layers.rotary import RotaryForwards
from leantrainer.ops import layer_formulas, layer_kernels

Part = Callable[[Any, Tensor], Tensor | None]  # a module's result, or None to run it as it is
HAS_OTHER_CODE = "some hold a hook, a patch or code of yours"


def not_fused(module: nn.Module) -> str:
    kind = "this kind of adapter" if hasattr(module, "base_layer") else type(module).__name__
    return f"{kind} is not fused"


def _layer_norm(shape: Any, eps: float, input: Tensor, weight: Any, bias: Any) -> Tensor:
    if input.dtype == torch.float32:  # autocast may have widened them
        weight, bias = (x if x is None else x.float() for x in (weight, bias))
    return F.layer_norm(input, shape, weight, bias, eps)


def _gate(mlp: recognition.GatedMlp, *halves: Tensor) -> Tensor:
    is_usual = layer_kernels.takes(*halves) and halves[0].shape == halves[-1].shape
    if len(halves) == 1:
        joined = layer_kernels.joined_gated_activation if is_usual else layer_formulas.joined_gate
        return joined(halves[0], mlp.activation, mlp.gate_first)
    separate = layer_kernels.gated_activation if is_usual else layer_formulas.gate
    gate, up = halves if mlp.gate_first else halves[::-1]
    return separate(gate, up, mlp.activation)


class Parts:
    """The user's code may edit a tensor before backward, so with it we keep stock's copies."""

    def __init__(self, has_user_code: bool) -> None:
        self._has_user_code = has_user_code
        self.used: set[str] = set()  # the names of the parts that this step has fused
        self.left: set[str] = set()  # why it has not fused others
        self._rotary_forwards = RotaryForwards(functools.partial(self.used.add, "rotary embedding"))

    def _may_fuse(self, module: nn.Module, forward: Any) -> bool:
        if getattr(forward, "__func__", None) is not type(module).forward:
            self.left.add(HAS_OTHER_CODE)
            return False
        if is_in_checkpoint := pytorch.is_in_checkpoint():  # whose second pass we may not see
            self.left.add("they run inside a checkpoint of PyTorch's own")
        return not is_in_checkpoint

    def wrapper(self, name: str, part: Part, module: nn.Module) -> Wrapper:
        return functools.partial(self._call, name, part, (type(module), type(module).forward))

    def _call(
        self, name: str, part: Part, kind: Any, module: Any, forward: Any, /, *args: Any, **kw: Any
    ) -> Any:
        is_usual = len(args) == 1 and not kw and type(args[0]) is Tensor and args[0].numel()
        is_same = kind == (type(module), type(module).forward)
        if is_usual and is_same and self._may_fuse(module, forward):
            if (output := part(module, *args)) is not None:
                self.used.add(name)
                return output
            if name != "linear" and torch.is_grad_enabled():  # or there was nothing to save
                self.left.add(not_fused(module))
        return forward(*args, **kw)

    def attention(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._may_fuse(module, forward) or hugging_face.has_hub_function(module):
            return forward(*args, **kwargs)
        has_cache = any(isinstance(value, Cache) for value in (*args, *kwargs.values()))
        ours = decide(module, lambda: self._rotary_forwards.of(type(module).forward, has_cache))
        return ours(module, *args, **kwargs)

    def _copy_if_at_risk(self, tensor: Any) -> Any:
        is_at_risk = self._has_user_code and tensor is not None and torch.is_grad_enabled()
        return tensor.clone() if is_at_risk else tensor

    def linear(self, module: Any, input: Tensor) -> Tensor | None:
        return linear.lean_linear(module, input, self._has_user_code)

    def lora(self, widens: bool, module: Any, input: Tensor) -> Tensor | None:
        return linear.lean_lora(module, input, widens, self._has_user_code)

    def rms_norm(self, module: Any, input: Tensor) -> Tensor | None:
        if not (norm := recognition.rms_norm_of(module, input.dtype)):
            return None
        weight = getattr(module, norm.weight_name)
        if weight.shape != input.shape[-1:] or not layer_kernels.takes(input, weight):
            return None
        function = functools.partial(
            layer_kernels.rms_norm,
            eps=getattr(module, norm.eps_name),
            weight_offset=norm.weight_offset,
            rounds_before_weight=norm.rounds_before_weight,
        )
        if input.dtype != torch.float32 and input.dim() < 4:  # it may be one of the hidden states
            input = self._copy_if_at_risk(input)
        copy = self._copy_if_at_risk(weight)
        is_widened = not norm.rounds_before_weight and weight.dtype != torch.float32
        output = function(input, copy if norm.weight_offset or is_widened else weight)
        return offer(output, function, input, copy)

    def layer_norm(self, module: Any, input: Tensor) -> Tensor | None:
        output = type(module).forward(module, input)
        if output.dtype != input.dtype:  # autocast has made a copy, and the input is not kept
            return output
        function = functools.partial(_layer_norm, module.normalized_shape, module.eps)
        weights = map(self._copy_if_at_risk, (module.weight, module.bias))
        return offer(output, function, input, *weights)

    def activation(self, module: Any, input: Tensor) -> Tensor | None:
        if not (name := recognition.activation_of(module)):
            return None
        function = layer_formulas.ACTIVATIONS[name]
        return offer(function(input), function, input)

    def gated_mlp(self, module: Any, input: Tensor) -> Tensor | None:
        if not (mlp := recognition.gated_mlp_of(module)):
            return None
        halves = [getattr(module, name)(input) for name in mlp.inputs]
        output = offer(_gate(mlp, *halves), functools.partial(_gate, mlp), *halves)
        del halves
        for name in mlp.outputs:
            output = getattr(module, name)(output)
        return output
