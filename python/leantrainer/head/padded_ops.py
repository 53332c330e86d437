"""Where an operation's result has gaps, given where its operands have them.

Gaps stay on the host until an operand on a device has a say in them. No rule waits for a device,
except where stock does too. A rule may find more gaps than there are, and never fewer.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from leantrainer.base.stand_in import FACTS
from leantrainer.compat.pytorch import VERSION, tree_map_only

Rule = Callable[[Tensor, int], Tensor]  # (a result, its place among the results) -> its gaps

_HOST = torch.device("cpu")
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
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"),
}
_MOVE = {
    *("__getitem__", "select", "narrow", "index_select", "gather", "take_along_dim", "transpose"),
    *("permute", "movedim", "split", "chunk", "unbind", "masked_select", "repeat_interleave"),
    *("roll", "flip", "repeat"),
}
_JOIN = {"cat", "concat", "stack"}
# Of some finite operands, these have a result or a derivative that is not finite.
_UNBOUNDED = {
    *("div", "truediv", "rdiv", "rtruediv", "reciprocal", "pow", "rpow", "sqrt", "rsqrt"),
    *("exp", "expm1", "log", "log1p", "xlogy"),
}
_MASKING = {"mul", "rmul", "and", "logical_and"}
_POINTWISE = {
    *(*_UNBOUNDED, *_MASKING, "add", "radd", "sub", "rsub", "neg", "abs", "square", "sign"),
    *("tanh", "sigmoid", "logsigmoid", "log_sigmoid", "softplus", "logaddexp", "erf", "dropout"),
    *("relu", "gelu", "silu", "clamp", "clip", "clamp_min", "clamp_max", "minimum", "maximum"),
    *("eq", "ne", "lt", "le", "gt", "ge", "or", "invert", "logical_or", "logical_not"),
    *("isnan", "isinf", "isfinite", "nan_to_num"),
}
_POINTWISE_LOSSES = {
    *("mse_loss", "l1_loss", "smooth_l1_loss", "binary_cross_entropy_with_logits", "kl_div"),
}
_ALONG_AN_AXIS = {
    *("softmax", "log_softmax", "logsumexp", "sum", "nansum", "mean", "any", "all"),
    *("max", "amax", "argmax", "min", "amin", "argmin"),
}
_ALONG_A_NAMED_AXIS = {"norm", "normalize", "topk"}
_OPERATORS = {"__iadd__": "add", "__isub__": "sub", "__imul__": "mul", "__itruediv__": "div"}


def tensors_in(*items: Any) -> list[Tensor]:
    """This and `mapped` run at each operation, for which torch's trees are too slow."""
    found = []
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, tuple | list | dict):
            found += tensors_in(*(item.values() if isinstance(item, dict) else item))
    return found


def mapped(kind: type, function: Callable[[Any], Any], item: Any) -> Any:
    if type(item) in (tuple, list):
        return type(item)([mapped(kind, function, part) for part in item])
    if type(item) is dict:
        return {name: mapped(kind, function, part) for name, part in item.items()}
    if isinstance(item, tuple | list | dict):
        return tree_map_only(kind, function, item)
    return function(item) if isinstance(item, kind) else item


def has_gaps(value: Any) -> bool:
    return isinstance(value, Tensor) and "gaps" in vars(value)


def _gaps(value: Any) -> Tensor:
    return value.gaps if has_gaps(value) else torch.zeros((), dtype=torch.bool, device=_HOST)


def sent(mask: Tensor, device: torch.device) -> Tensor:
    """The host need not wait for a copy that leaves it."""
    return mask.to(device, non_blocking=mask.is_cpu)


def _together(*masks: Tensor) -> list[Tensor]:
    device = next((mask.device for mask in masks if not mask.is_cpu), _HOST)
    return [sent(mask, device) for mask in masks]


def _compact(mask: Tensor) -> Tensor:
    """Of length one along each axis that it was expanded over."""
    steps = mask.stride()
    return mask if all(steps) else mask[tuple(slice(None if step else 1) for step in steps)]


def fitted(mask: Tensor, result: Tensor) -> Tensor:
    return _compact(mask.expand(result.shape))


def union(values: Sequence[Any]) -> Tensor:
    masks = _together(*(value.gaps for value in values if has_gaps(value)))
    return functools.reduce(torch.logical_or, masks)


def reads_no_values(name: str, args: Any) -> bool:
    return name in _FACTS or (name in _TAKE_A_MODEL and not has_gaps(args[0]))


def is_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    has_suffix = name.endswith("_") and not name.endswith("__")
    return has_suffix or name in (*_OPERATORS, "__setitem__") or bool(kwargs.get("inplace"))


def out_of_place(name: str) -> str:
    name = _OPERATORS.get(name, name.strip("_"))
    return name if name in (*_POINTWISE, "masked_fill", "setitem") else ""


def is_unbounded(name: str, args: Any) -> bool:
    number = args[1] if len(args) > 1 and type(args[1]) in (int, float) else None
    if name.strip("_") in ("div", "truediv", "pow") and number is not None:
        return "pow" in name and not (number > 0 and number % 1 == 0)
    return name.strip("_") in _UNBOUNDED or name == "kl_div"


def _reshaped(tensor: Any, result: Tensor, _: int) -> Tensor:
    if tensor.gaps.shape[-1:] == (1,) and result.shape[-1:] == tensor.shape[-1:]:
        return tensor.gaps.expand(*tensor.shape[:-1], 1).reshape(*result.shape[:-1], 1)
    return _compact(tensor.gaps.expand(tensor.shape).reshape(result.shape))


def _spares_last_axis(name: str, args: Any) -> bool:
    """Whether the call takes whole rows, so that their gaps need not be spelt out."""
    if name == "index_select":
        return len(args) > 1 and type(args[1]) is int and 0 <= args[1] < args[0].dim() - 1
    if name != "__getitem__":
        return False
    items = args[1] if isinstance(args[1], tuple) else (args[1],)
    if not items or not all(isinstance(item, Tensor | slice | int) for item in items):
        return False
    axes = sum(item.dim() if _is_mask(item) else 1 for item in items)
    is_whole = type(items[-1]) is slice and items[-1] == slice(None)
    return axes < args[0].dim() or is_whole


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)


def _moved(func: Any, name: str, args: Any, kwargs: Any) -> Rule:
    tensor, options = args[0], (args[1:], kwargs)
    indices = tensors_in(options)

    @functools.cache
    def moved() -> Any:
        gaps, shape = tensor.gaps, tensor.shape
        if not any(map(_is_mask, indices)):  # whose count would be waited for on a device too
            gaps = _together(gaps, *(index for index in indices if not index.is_cpu))[0]
        if gaps.shape[-1:] == (1,) and _spares_last_axis(name, args):
            shape = (*shape[:-1], 1)
        rest, named = mapped(Tensor, lambda index: sent(index, gaps.device), options)
        return func(gaps.expand(shape), *rest, **named)

    return lambda _, at: _compact(moved()[at] if isinstance(moved(), tuple) else moved())


def _joined(func: Any, args: Any, kwargs: Any, result: Tensor, _: int) -> Tensor:
    parts = args[0]
    masks = _together(*map(_gaps, parts))
    shapes = [part.shape for part in parts]
    are_rows = all(
        part.dim() > 1 and part.shape[-1] > 1 and mask.shape[-1:] in ((), (1,))
        for part, mask in zip(parts, masks, strict=True)
    )
    if are_rows:
        shapes = [(*shape[:-1], 1) for shape in shapes]
    gaps = func(list(map(Tensor.expand, masks, shapes)), *args[1:], **kwargs)
    is_widened = are_rows and func is not torch.stack and gaps.shape[-1] > 1
    return gaps.any(-1, keepdim=True) if is_widened else gaps


def _padded(tensor: Any, widths: Any, *_: Any) -> Tensor:
    if len(widths) == 2 and tensor.gaps.shape[-1] == 1 < tensor.shape[-1]:
        return tensor.gaps
    return F.pad(tensor.gaps.expand(tensor.shape), widths)


def _may_close(gaps: Tensor, factor: Any) -> bool:
    """A constant can be a mask if it varies where the gaps do. A scale or a weight does not."""
    if not isinstance(factor, Tensor) or factor.requires_grad:
        return False
    if has_gaps(factor) and _gaps(factor).is_cpu:  # on a device, they may prove to be none
        return False
    lengths = zip(gaps.shape[::-1], factor.shape[::-1], strict=False)
    return any(min(pair) > 1 for pair in lengths)


def _pointwise(operands: list[Any], masks: bool, result: Tensor, _: int) -> Tensor:
    gaps = union(operands)
    for factor in operands if masks and sum(map(torch.is_tensor, operands)) > 1 else ():
        if _may_close(gaps, factor):
            gaps, counts, unknown = _together(gaps, _compact(factor) != 0, _gaps(factor))
            gaps = gaps & (counts | unknown)
    return fitted(gaps, result)


def _chosen(condition: Tensor, one: Any, other: Any, result: Tensor, _: int) -> Tensor:
    unknown, choice, *sides = _together(
        _gaps(condition), _compact(condition), _gaps(one), _gaps(other)
    )
    return fitted(unknown | torch.where(choice, sides[0], sides[1]), result)


def _overwritten(tensor: Any, index: Any, *_: Any) -> Tensor:
    gaps = _together(tensor.gaps, *tensors_in(index))[0].expand(tensor.shape).clone()
    gaps[index] = False
    return gaps


def _along(gaps: Tensor, axes: Any) -> Rule | None:
    """None if the operation is known to mix real values with gaps, which few masks undo."""
    axes = range(gaps.dim()) if axes is None else (axes,) if type(axes) is int else axes
    if not isinstance(axes, range | tuple | list) or not (axes or gaps.dim() == 0):
        return None
    if gaps.dim() == 0:
        return lambda *_: gaps
    if not all(type(axis) is int and -gaps.dim() <= axis < gaps.dim() for axis in axes):
        return None
    reduced = gaps.any(tuple(axes), keepdim=True)
    if gaps.is_cpu and not torch.equal(reduced, gaps.all(tuple(axes), keepdim=True)):
        return None
    return lambda result, _: reduced if result.dim() == gaps.dim() else reduced.squeeze(tuple(axes))


def _scored(logits: Any, target: Tensor, options: dict[str, Any]) -> Rule | None:
    if target.is_floating_point() or logits.dim() < 2:
        return None
    counts = target != options.get("ignore_index", -100)
    gaps = torch.logical_and(*_together(logits.gaps.any(1), counts))
    return (lambda *_: gaps) if options.get("reduction") == "none" else _along(gaps, None)


def _rule_of_many(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Rule | None:
    """For the operations in which any operand may have gaps."""
    plain, operands = name.strip("_"), [*args, *kwargs.values()]
    if (
        plain in _POINTWISE
        or (name in ("min", "max") and len(args) == 2 and isinstance(args[1], Tensor))
        or (name in _POINTWISE_LOSSES and kwargs.get("reduction") == "none")
    ):
        return functools.partial(_pointwise, operands, plain in _MASKING)
    if name == "where" and len(args) == 3:
        ordered = (args[1], args[0], args[2]) if func is Tensor.where else args
        return functools.partial(_chosen, *ordered) if ordered[0].dtype == torch.bool else None
    if name == "masked_fill" and len(args) > 1:
        return functools.partial(_chosen, args[1], operands[-1], args[0])
    if name in _JOIN and args and len({part.dim() for part in args[0]}) == 1:
        return functools.partial(_joined, func, args, kwargs)
    if name == "cosine_similarity" and len(args) > 1 and args[0].shape == args[1].shape:
        return _along(union(args[:2]), args[2] if len(args) > 2 else kwargs.get("dim", 1))
    return None


def rule_for(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Rule | None:
    """None for an operation that needs the true values."""
    if rule := _rule_of_many(func, name, args, kwargs):
        return rule
    if not args or not has_gaps(args[0]):
        return None
    tensor = args[0]
    if any(map(has_gaps, tensors_in(args[1:], kwargs))) and name not in _TAKE_A_MODEL:
        return None
    if name in _KEEP_POSITIONS:
        return lambda result, _: fitted(tensor.gaps, result)
    if name in _RESHAPE and not any(isinstance(arg, torch.dtype) for arg in args):
        return functools.partial(_reshaped, tensor)
    if name in _MOVE:
        return _moved(func, name, args, kwargs)
    if name == "pad" and len(args) == 2 and kwargs.get("mode") == "constant":
        return functools.partial(_padded, *args)
    if name == "setitem":
        return functools.partial(_overwritten, tensor, args[1])
    is_norm = name in ("layer_norm", "rms_norm") and len(args) > 1 and len(args[1]) == 1
    if name == "linear" or is_norm:
        return _along(tensor.gaps, -1)
    if name.strip("_") == "matmul" and len(args) == 2 and args[1].dim() == 2:
        return _along(tensor.gaps, -1)
    if name in _ALONG_AN_AXIS and "axis" not in kwargs:
        return _along(tensor.gaps, args[1] if len(args) > 1 else kwargs.get("dim"))
    if name in _ALONG_A_NAMED_AXIS and "dim" in kwargs:
        return _along(tensor.gaps, kwargs["dim"])
    if name in ("cross_entropy", "nll_loss") and len(args) == 2:
        return _scored(tensor, args[1], kwargs)
    return None
