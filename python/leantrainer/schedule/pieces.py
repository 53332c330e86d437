"""Cuts a row along its length, in each part of a layer that can take it so.

A piece saves nothing for backward but its input, and is computed again by itself. Its input goes
through the layer's own hooks, before any piece runs. So the layer's recomputation, which stops at
the last tensor that it saved, does not repeat a feed-forward that ends the layer.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from leantrainer.base.decisions import decide
from leantrainer.base.overrides import ForwardOverride
from leantrainer.base.snapshot import ModuleIndex, ModuleStates
from leantrainer.compat import hugging_face
from leantrainer.schedule.activations import Activations
from leantrainer.schedule.coupling import moves_buffers, why_padding_counts
from leantrainer.schedule.layer_calls import LayerCall
from leantrainer.schedule.probes import treats_tokens_separately

Track = Callable[[LayerCall, ModuleStates], Activations]

_FEED_FORWARD = re.compile(r"(mlp|ffn|feedforward|layerff|moe|moeblock)$", re.IGNORECASE)
_LEAST_PIECE_BYTES = 2**20  # of its widest tensor. Smaller ones would be mostly Python
_running: ContextVar["Cutter | None"] = ContextVar("cutter", default=None)


class _Saves(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return upstream


def _saved(tensor: Tensor) -> Tensor:
    return _Saves.apply(tensor) if tensor.requires_grad and torch.is_grad_enabled() else tensor


def _saved_by(node: Any) -> Tensor:
    return node.saved_tensors[0]


def _token_wise_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost ones that are known to be so, and that save more than their input."""
    for child in module.children():
        name = type(child).__name__
        is_listed = _FEED_FORWARD.search(name) or name.endswith("RMSNorm")
        if not (is_listed or hasattr(child, "base_layer")):
            yield from _token_wise_parts(child)
        elif why_padding_counts(child) is None and not moves_buffers(child):
            yield child


def _widest(module: nn.Module) -> int:
    """A quantized weight's own shape says nothing."""
    widths = [getattr(part, "out_features", 0) for part in module.modules()]
    floats = (weight for weight in module.parameters() if weight.is_floating_point())
    return max(*widths, *(max(weight.shape, default=0) for weight in floats), 1)


def _is_quadratic(module: nn.Module, query: Tensor, dropout: float, gpu_arch: int | None) -> bool:
    """Whether the attention function will make a score for each pair of tokens at once."""
    name = getattr(getattr(module, "config", None), hugging_face.ATTENTION_NAME, None)
    if name != "sdpa" or gpu_arch is None:
        return name == "eager" or (name == "sdpa" and dropout > 0)
    kind = query.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else query.dtype
    return dtype == torch.bfloat16 and gpu_arch < 80


def _attend_some(
    function: Callable[..., Any],
    module: nn.Module,
    dtypes: list[torch.dtype],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal_from: int | None,
    **options: Any,
) -> Tensor:
    if causal_from is not None:
        shape = 1, 1, query.shape[2], key.shape[2]
        mask = torch.ones(shape, dtype=torch.bool, device=query.device).tril_(causal_from)
    return function(module, query, key.to(dtypes[0]), value.to(dtypes[1]), mask, **options)[0]


def _attention(
    function: Callable[..., Any], module: nn.Module, /, *args: Any, **options: Any
) -> Any:
    cutter = _running.get()
    if cutter is None or len(args) != 4 or any(type(x) is not Tensor for x in args[:3]):
        return function(module, *args, **options)
    return cutter.attend(function, module, *args, **options)


class Cutter:
    """Serves one call of a layer, and its recomputation."""

    def __init__(self, verdicts: dict[Any, bool], gpu_arch: int | None) -> None:
        self._verdicts, self._gpu_arch = verdicts, gpu_arch
        self.track: Track | None = None  # while the layer's activations are being held
        self.has_cut = False
        self.piece_bytes = 0  # that the largest piece saves

    def call_layer(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """It lies beneath the fused layers, so that its stand-ins go around theirs."""
        recorded = hugging_face.recorded_outputs(module.modules())
        wants_maps = kwargs.get("output_attentions") or any("attentions" in k for k in recorded)
        with contextlib.ExitStack() as stack:
            if not decide((self, "routers"), lambda: any("router" in key for key in recorded)):
                for part in _token_wise_parts(module):
                    is_fused = isinstance(vars(part).get("forward"), ForwardOverride)
                    if not is_fused or _FEED_FORWARD.search(type(part).__name__):
                        stack.enter_context(ForwardOverride(part, self._call_part))
            if not decide((self, "attention maps"), lambda: bool(wants_maps)):
                stack.callback(_running.reset, _running.set(self))
                stack.enter_context(hugging_face.wrapped_attention(_attention))
            return forward(*args, **kwargs)

    def _run(self, module: nn.Module, forward: Any, pieces: list[dict[Any, Any]]) -> list[Tensor]:
        self.has_cut = True
        calls = [LayerCall(forward, arguments, 0, {}) for arguments in pieces]
        if self.track is None or not torch.is_grad_enabled():
            return [call.run() for call in calls]
        states, outputs = ModuleStates(ModuleIndex(module)), []
        for call in calls:
            activations = self.track(call, states)
            activations.drops = True
            for tensor in call.plain_tensors():
                if type(node := tensor.grad_fn).__name__ == f"{_Saves.__name__}Backward":
                    activations.leave_to(tensor, functools.partial(_saved_by, node))
            outputs.append(activations.run(call))
            self.piece_bytes = max(self.piece_bytes, activations.saved_bytes)
        return outputs

    def _call_part(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or type(states := args[0]) is not Tensor or states.dim() != 3:
            return forward(*args, **kwargs)
        budget = max(states.nbytes // 2, _LEAST_PIECE_BYTES)
        length = max(budget // (_widest(module) * states.itemsize), 1)
        kind = type(module), module.training
        if length >= states.shape[:2].numel():
            return forward(states)
        if kind not in self._verdicts:
            self._verdicts[kind] = treats_tokens_separately(module, forward, states)
        if not self._verdicts[kind]:
            return forward(states)
        tokens = states.reshape(1, -1, states.shape[2])
        pieces = [{0: _saved(piece)} for piece in tokens.split(length, 1)]
        return torch.cat(self._run(module, forward, pieces), 1).view(*states.shape[:2], -1)

    def attend(
        self,
        function: Callable[..., Any],
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Any,
        **options: Any,
    ) -> tuple[Tensor, Any]:
        """A few queries at a time. Each sees all the keys, so the heads may have any extras."""
        count, score_bytes = query.shape[2], 4 * query.shape[:2].numel() * key.shape[2]
        length = max(max(2 * query.nbytes, _LEAST_PIECE_BYTES) // score_bytes, 1)
        is_plain = mask is None or (type(mask) is Tensor and mask.dim() == 4)
        dropout = options.get("dropout", 0.0)
        if length >= count or not (
            is_plain and _is_quadratic(module, query, dropout, self._gpu_arch)
        ):
            return function(module, query, key, value, mask, **options)
        is_causal = mask is None and hugging_face.implies_causal_mask(module, options)
        # The pieces' gradients of the keys and values add up, which 16 bits would round each time.
        dtypes, shared = [key.dtype, value.dtype], [_saved(x.float()) for x in (key, value)]
        pieces = []
        for index, queries in enumerate(query.split(length, 2)):
            pieces.append({0: _saved(queries), 1: shared[0], 2: shared[1], 3: mask} | options)
            for name, pairs in list(pieces[-1].items())[3:]:
                if type(pairs) is Tensor and pairs.dim() == 4 and pairs.shape[2] == count:
                    pieces[-1][name] = pairs[:, :, index * length : (index + 1) * length]
            pieces[-1]["causal_from"] = index * length if is_causal else None
        forward = functools.partial(_attend_some, function, module, dtypes)
        return torch.cat(self._run(module, forward, pieces), 1), None
