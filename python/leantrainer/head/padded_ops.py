"""Where an operation's result has gaps, given where its operands have them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from leantrainer.base.stand_in import FACTS
from leantrainer.compat.pytorch import VERSION, tree_leaves

Rule = Callable[[Tensor, int], Tensor]  # (a result, its place among the results) -> its gaps

_FACTS = FACTS | {
    *("stride", "is_contiguous", "is_inference", VERSION, "nbytes", "__hash__"),
    *("new_zeros", "new_ones", "new_full", "new_empty"),
    *("zeros_like", "ones_like", "empty_like", "full_like"),
}
_TAKE_A_MODEL = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_KEEP_POSITIONS = {
    *("contiguous", "clone", "detach", "to", "type_as", "float", "half", "bfloat16", "double"),
    *("long", "int", "bool", "cpu", "cuda", "expand", "expand_as"),
}
_RESHAPE = {
    "view",
    "reshape",
    "flatten",
    "unflatten",
    "squeeze",
    "unsqueeze",
    "view_as",
    "reshape_as",
}
_MOVE = {
    *("__getitem__", "select", "narrow", "index_select", "gather", "take_along_dim", "transpose"),
    *("permute", "movedim", "split", "chunk", "unbind", "masked_select", "repeat_interleave"),
}
_POINTWISE = {
    *("add", "radd", "sub", "rsub", "div", "truediv", "neg", "abs", "pow", "square", "exp", "tanh"),
    *("sigmoid", "logsigmoid", "relu", "gelu", "silu", "erf", "clamp", "dropout", "eq", "ne"),
}
_MASKING = {"mul", "rmul", "and"}
_ALONG_LAST_AXIS = {"linear", "layer_norm", "rms_norm"}
_ALONG_AN_AXIS = {
    *("softmax", "log_softmax", "logsumexp", "sum", "mean", "max", "amax", "argmax"),
}
_OPERATORS = {"__iadd__": "add", "__isub__": "sub", "__imul__": "mul", "__itruediv__": "div"}


def _has_gaps(value: Any) -> bool:
    return isinstance(value, Tensor) and "gaps" in vars(value)


def _any_gaps(*values: Any) -> bool:
    return any(map(_has_gaps, tree_leaves(values)))


def _gaps(value: Any, like: Tensor) -> Tensor:
    if _has_gaps(value):
        return value.gaps
    return torch.zeros((), dtype=torch.bool, device=like.device)


def _compact(mask: Tensor) -> Tensor:
    """Of length one along each axis that it was expanded over."""
    return mask[tuple(slice(None if step else 1) for step in mask.stride())]


def _fitted(mask: Tensor, result: Tensor) -> Tensor:
    return _compact(mask.to(result.device).expand(result.shape))


def reads_no_values(name: str, args: Any) -> bool:
    return name in _FACTS or (name in _TAKE_A_MODEL and not _has_gaps(args[0]))


def is_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    has_suffix = name.endswith("_") and not name.endswith("__")
    return has_suffix or name in (*_OPERATORS, "__setitem__") or bool(kwargs.get("inplace"))


def out_of_place(name: str) -> str:
    name = _OPERATORS.get(name, name.strip("_"))
    return name if name in (*_POINTWISE, *_MASKING, "masked_fill", "setitem") else ""


def _reshaped(tensor: Any, result: Tensor, _: int) -> Tensor:
    if tensor.gaps.shape[-1:] == (1,) and result.shape[-1:] == tensor.shape[-1:]:
        return tensor.gaps.expand(*tensor.shape[:-1], 1).reshape(*result.shape[:-1], 1)
    return _compact(tensor.gaps.expand(tensor.shape).reshape(result.shape))


def _moved(name: str, args: Any, kwargs: Any, _: Tensor, index: int) -> Tensor:
    gaps = args[0].gaps.expand(args[0].shape)
    moved = getattr(gaps, name)(*args[1:], **kwargs)
    return _compact(moved[index] if isinstance(moved, tuple) else moved)


def _pointwise(operands: list[Any], masks: bool, result: Tensor, _: int) -> Tensor:
    gaps = functools.reduce(torch.logical_or, (_gaps(value, result) for value in operands))
    for value in operands if masks else ():
        if isinstance(value, Tensor) and not (_has_gaps(value) or value.requires_grad):
            gaps = gaps & (_compact(value) != 0)
    return _fitted(gaps, result)


def _chosen(condition: Tensor, one: Any, other: Any, result: Tensor, _: int) -> Tensor:
    return _fitted(
        torch.where(_compact(condition), _gaps(one, result), _gaps(other, result)), result
    )


def _overwritten(tensor: Any, index: Any, *_: Any) -> Tensor:
    gaps = tensor.gaps.expand(tensor.shape).clone()
    gaps[index] = False
    return gaps


def _along(tensor: Any, axis: Any) -> Rule | None:
    """None if the operation would mix known values with gaps."""
    if type(axis) is not int or tensor.dim() == 0:
        return None
    gaps = tensor.gaps
    if gaps.shape[axis] != 1:
        gaps = gaps.any(axis, keepdim=True)
        if not torch.equal(gaps, tensor.gaps.all(axis, keepdim=True)):
            return None
    return lambda result, _: gaps if result.dim() == gaps.dim() else gaps.squeeze(axis)


def _scored(logits: Any, target: Tensor, options: dict[str, Any]) -> Rule | None:
    if target.is_floating_point() or logits.dim() < 2:
        return None
    gaps = logits.gaps.any(1) & (target != options.get("ignore_index", -100))
    if options.get("reduction") != "none":
        return None if gaps.any() else lambda *_: gaps
    return lambda *_: gaps


def rule_for(name: str, args: Any, kwargs: dict[str, Any]) -> Rule | None:
    """None for an operation that needs the true values."""
    plain = name.strip("_")
    if plain in _POINTWISE or plain in _MASKING:
        return functools.partial(_pointwise, [*args, *kwargs.values()], plain in _MASKING)
    if name == "where" and len(args) == 3 and args[0].dtype == torch.bool:
        return None if _has_gaps(args[0]) else functools.partial(_chosen, *args)
    if not args or not _has_gaps(args[0]):
        return None
    tensor = args[0]
    if _any_gaps(args[1:], kwargs) and name not in _TAKE_A_MODEL:
        return None
    if name in _KEEP_POSITIONS:
        return lambda result, _: _fitted(tensor.gaps, result)
    if name in _RESHAPE and not any(isinstance(arg, torch.dtype) for arg in args):
        return functools.partial(_reshaped, tensor)
    if name in _MOVE:
        return functools.partial(_moved, name, args, kwargs)
    if name == "masked_fill" and len(args) > 1:
        return functools.partial(_chosen, args[1], None, tensor)
    if name == "setitem":
        return functools.partial(_overwritten, tensor, args[1])
    if name in _ALONG_LAST_AXIS and (name == "linear" or (len(args) > 1 and len(args[1]) == 1)):
        return _along(tensor, -1)
    if name in _ALONG_AN_AXIS:
        return _along(tensor, args[1] if len(args) > 1 else kwargs.get("dim"))
    if name in ("cross_entropy", "nll_loss") and len(args) == 2:
        return _scored(tensor, args[1], kwargs)
    return None
