"""What stands in for a head's `forward` while it is fused."""

import gc
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leantrainer.base.overrides import forward_function
from leantrainer.base.streamed import Streamed
from leantrainer.compat import pytorch, quantization
from leantrainer.compat.sharding import frees_after_forward, is_unit
from leantrainer.head.adapters import LOGITS_COPIES
from leantrainer.head.head_call import Head, HeadCall, OutputHooks
from leantrainer.head.lazy import LazyLogits, make_lazy, make_ordinary, make_real
from leantrainer.head.lazy_projection import LazyProjection
from leantrainer.head.padded import Padded
from leantrainer.head.sharded import with_output_hooks
from leantrainer.ops.operands import FLOAT_DTYPES, Projection, autocast_dtype, is_misaligned
from leantrainer.ops.self_check import failed_self_check, loss_check
from leantrainer.report import Fallback

_PLAIN = (Tensor, nn.Parameter, Padded)
_CHEAP_TO_COPY = 2**18  # elements


def is_held(source: HeadCall) -> bool:
    return source.is_fresh and bool(source.living())


def settle(sources: weakref.WeakSet[HeadCall], until: str = "after the step") -> None:
    """Computes the logits that someone still holds, while they can still be computed."""
    for source in list(sources):
        reason = f"its logits were kept {until}"
        if is_held(source) and all(item.reason != reason for item in source.head.report.fallbacks):
            gc.collect()  # torch.compile's tracing leaves them in garbage cycles
        if is_held(source):
            source.head.fall_back(reason, "keeping")
            make_real(source)
        if source.is_real:
            make_ordinary(source)
    sources.clear()


def why_operands_unsupported(
    input: Any, weight: Tensor, bias: Tensor | None, are_cast: bool
) -> str | None:
    """Why no kernel can take them. `are_cast` says that stock would give them one dtype."""
    for name, tensor in (("input", input), ("weight", weight), ("bias", bias)):
        if tensor is None:
            continue
        if type(tensor) not in _PLAIN or tensor.layout != torch.strided or tensor.is_nested:
            return f"its {name} is not a plain tensor but {type(tensor).__name__}"
        if tensor.dtype not in FLOAT_DTYPES:
            return f"its {name} is {tensor.dtype}"
        if tensor.device != input.device:
            return f"its {name} is on {tensor.device} and its input on {input.device}"
        if tensor.dtype != input.dtype and not are_cast:
            return f"its {name} is {tensor.dtype} and its input {input.dtype}"
    if pytorch.in_func_transform():
        return "it runs under a torch.func transform"
    if weight.dim() != 2 or input.shape[-1:] != weight.shape[1:] or weight.numel() == 0:
        return f"its input has shape {tuple(input.shape)} and its weight {tuple(weight.shape)}"
    return None


def _is_dearer_than_logits(weight: Tensor, input: Tensor, copies: int) -> bool:
    return weight.numel() > max(copies * input.shape[:-1].numel() * len(weight), _CHEAP_TO_COPY)


def _as_it_is(tensor: Tensor) -> Tensor:
    """A frozen weight gets no gradient from this call, even if it is thawed before the loss."""
    if tensor.requires_grad or type(tensor) is not nn.Parameter:
        return tensor
    return nn.Parameter(tensor, requires_grad=False)  # offloading leaves parameters in place


def _copied(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):  # or a sweep would copy it again, to save it for backward
        return tensor.to(dtype, copy=True)


def is_fusable(module: nn.Module) -> bool:
    forward = forward_function(module)
    return forward is nn.Linear.forward or quantization.is_four_bit(forward)


class LazyForward:
    """Returns lazy logits from a head, or real ones with a fallback that says why."""

    def __init__(
        self,
        head: Head,
        module: nn.Module,
        is_auxiliary: bool = False,
        sharded_in: Sequence[nn.Module] = (),
    ) -> None:
        """`sharded_in` has the head and the modules around it, if the run is a sharded one."""
        self.head = head
        self._sharded_in = sharded_in
        self._is_four_bit = quantization.is_four_bit(forward_function(module))
        self._is_auxiliary = is_auxiliary
        # Real logits of a teacher would make the student's real too.
        self._copies = LOGITS_COPIES if is_auxiliary else 1

    def _likely_check(self, input: Tensor, weight: Tensor) -> str:
        return loss_check("cross_entropy", input.shape[:-1].numel(), len(weight), self.head.scratch)

    def __call__(self, module: nn.Linear, forward: Any, input: Any = None, x: Any = None) -> Tensor:
        input = x if input is None else input  # bitsandbytes' name for it
        if isinstance(input, LazyLogits):
            input = input.real_for("linear")
        if self._is_four_bit:
            return self._four_bit(module, forward, input)
        weight: Tensor = module.weight
        if isinstance(weight, Streamed):  # a kernel needs it whole, until its backward is over
            weight = weight.clone()
        bias: Tensor | None = module.bias
        autocast = autocast_dtype(input.device)
        dtype = autocast or input.dtype
        reason = why_operands_unsupported(input, weight, bias, autocast is not None)
        hooks = None
        if self._sharded_in and not reason:
            hooks, (input, weight, bias) = with_output_hooks(input, weight, bias)
        reason = reason or failed_self_check(input.device, self._likely_check(input, weight), dtype)
        # Moving averages and teachers are swapped in through `.data`, which bumps no version.
        is_trained = torch.is_grad_enabled() and not self._is_auxiliary
        may_be_swapped = not (is_trained or self.head.weights_are_steady)
        # FSDP2 frees the weight in backward, which the user's logits may outlive, or at once.
        units = list(filter(is_unit, self._sharded_in))
        is_freed_at_once = any(map(frees_after_forward, units))
        may_be_lost = may_be_swapped or (bool(units) and not self.head.weights_are_steady)
        copies = LOGITS_COPIES if is_trained else self._copies
        is_dear = may_be_lost and not reason and _is_dearer_than_logits(weight, input, copies)
        if is_dear and not is_freed_at_once:  # or gathering it has just taken two copies
            reason = "its logits are smaller than a safe copy of its weight"
            self.head.on_fallback(Fallback(self.head.name, reason, "linear", has_cure=False))
            return F.linear(input, weight, bias)
        if self.head.was_reached and is_trained and not reason:
            reason = "this step reaches for its weights' .data, and may change them"
        if reason:
            self.head.fall_back(reason, "linear")
            return F.linear(input, weight, bias)
        if is_misaligned(weight):  # moved once here, or the op would copy it at every step
            with torch.inference_mode(False):
                weight.data = weight.data.clone()
        if not torch.is_grad_enabled():
            input, weight = input.detach(), weight.detach()
            bias = None if bias is None else bias.detach()
        if has_copies := may_be_lost or is_freed_at_once:
            weight = _copied(weight, dtype)
            bias = None if bias is None else _copied(bias, bias.dtype)
        weight, bias = _as_it_is(weight), None if bias is None else _as_it_is(bias)
        return self._lazy(module, Projection(input, weight, bias, dtype), dtype, has_copies, hooks)

    def _four_bit(self, module: nn.Linear, forward: Any, input: Tensor) -> Tensor:
        """bitsandbytes too expands the whole weight for a product, and again for backward."""
        reason = quantization.why_not_four_bit(module)
        if not reason:
            dtype = quantization.four_bit_dtype(module, input)
            weight = quantization.dequantized(module).to(dtype)
            bias: Tensor | None = module.bias
            reason = why_operands_unsupported(
                input, weight, bias, are_cast=True
            ) or failed_self_check(input.device, self._likely_check(input, weight), dtype)
            if not reason:
                input = input if torch.is_grad_enabled() else input.detach()
                bias = None if bias is None else bias.to(dtype, copy=True)
                hooks = None
                if self._sharded_in:
                    hooks, (input, bias) = with_output_hooks(input, bias)
                projection = Projection(input, weight, bias, dtype)
                return self._lazy(module, projection, input.dtype, True, hooks)
            del weight
        self.head.fall_back(reason, "linear")
        return forward(input)

    def _lazy(
        self,
        module: nn.Linear,
        projection: Projection,
        dtype: torch.dtype,
        has_copies: bool,
        hooks: OutputHooks | None,
    ) -> Tensor:
        if not projection.weight.requires_grad:
            # Stock does not save the input either, so the model may overwrite it.
            projection = replace(projection, input=projection.input.clone())
        source = HeadCall(
            self.head, projection, getattr(module, pytorch.IS_REPLICA, False), has_copies
        )
        source.output_hooks = hooks
        form = LazyProjection(projection, source.shape, dtype, projection.input.device)
        return make_lazy((source,), form, form.dense)
