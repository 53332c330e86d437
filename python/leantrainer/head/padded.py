"""A tensor whose values at the padding were not computed, and which knows where that is.

Operations that keep positions apart pass the gaps on, and those that select or mask close them.
Any other use has the padding computed after all, so no loss ever sees a value that stock would not.
"""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from leantrainer.base.known_code import is_library
from leantrainer.base.snapshot import Autocast, apart_from_saved_hooks
from leantrainer.compat import pytorch
from leantrainer.compat.pytorch import tree_leaves, tree_map_only
from leantrainer.head import padded_ops

_IDENTITIES = (pytorch.DDP_SINK, "_AfterBackward")
_GRADIENT_USES = {"register_hook", "retain_grad", "grad"}
_own_calls = threading.local()


class PaddingNeededError(RuntimeError):
    """The padding is needed, and can no longer be filled in. The step must start again with it."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause}. LeanConfig(trim_padding=False) computes the padding from the start"
        )


class UnseenReads(pytorch.DispatchMode):
    """Notes an operation that reached a Padded without asking it, as `torch.tensor` does.

    `to_dlpack` is not even an operation. Only Python's profiling hook hears of its calls, and not
    of their arguments, so each one counts as a read of all the padding.
    """

    def __init__(self, on_export: Callable[[], None]) -> None:
        super().__init__()
        self._on_export = on_export

    def __enter__(self) -> Any:
        sys.setprofile(self._on_call)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        sys.setprofile(None)
        super().__exit__(*error)

    def _on_call(self, frame: Any, event: str, function: Any) -> None:
        is_export = function is to_dlpack and event == "c_call"
        if is_export and not is_library(frame.f_globals.get("__name__")):  # `__dlpack__` has asked
            self._on_export()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not getattr(_own_calls, "depth", 0) and pytorch.graph_task() == -1:
            for leaf in tree_leaves((args, kwargs)):
                if type(leaf) is Padded:
                    leaf.skipped.fill_below_autograd(leaf, func)
        with pytorch.subclasses_off():
            return func(*args, **kwargs or {})

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """For a backbone's pass and for backward, whose many operations it would slow."""
        return pytorch.mode_paused(self)


@contextlib.contextmanager
def _own_call() -> Iterator[None]:
    _own_calls.depth = getattr(_own_calls, "depth", 0) + 1
    try:
        with pytorch.subclasses_off():
            yield
    finally:
        _own_calls.depth -= 1


class _Recipe:
    """How to make one tensor again from its inputs' true values."""

    def __init__(self, function: Callable[..., Any], args: Any = (), kwargs: Any = None) -> None:
        self.function = function
        self.inputs = tree_map_only(Padded, Padded.recipe, (args, kwargs or {}))
        self.versions = self._versions()
        self.has_grad = torch.is_grad_enabled()
        self.autocast = Autocast()
        self.tensor: Callable[[], Padded | None] = lambda: None
        self.value: Tensor | None = None

    def _versions(self) -> list[int]:
        given = (leaf for leaf in tree_leaves(self.inputs) if isinstance(leaf, Tensor))
        return [pytorch.version_of(tensor) for tensor in given if not tensor.is_inference()]

    def follow(self) -> Tensor:
        if self.value is None:
            if self.versions != self._versions():
                raise PaddingNeededError("the loss reads the padding after changing what led to it")
            args, kwargs = tree_map_only(_Recipe, _Recipe.follow, self.inputs)
            with torch.set_grad_enabled(self.has_grad), self.autocast.replayed():
                value = self.function(*args, **kwargs)
                tensor = self.tensor()
                if tensor is not None and tensor.viewed is None:
                    # The other positions have been used, with their own dropout.
                    value = torch.where(tensor.gaps, value, tensor)
            self.value = value
        return self.value


class SkippedPadding:
    """The padding of one call of a backbone, and each tensor made from it, until the step ends."""

    def __init__(self, compute: Callable[[], list[Any]] | None) -> None:
        """`compute` gives the true outputs. Without it they are true already, and only watched."""
        self.compute = compute
        self.tensors: list[weakref.ref[Padded]] = []
        self.is_read = self.has_foreign_history = False
        self._outputs: list[Any] = []

    def mark(self, output: Tensor, gaps: Tensor, index: int, watches_gradient: bool) -> None:
        """Makes the backbone's output number `index` a Padded."""
        if watches_gradient and output.requires_grad:
            output.register_hook(lambda gradient: self._check_gradient(gradient, gaps))
        self.adopt(output, gaps, _Recipe(lambda: self._outputs[index]))

    def adopt(self, tensor: Any, gaps: Tensor, recipe: _Recipe, viewed: Any = None) -> None:
        tensor.__class__ = Padded
        tensor.skipped, tensor.gaps, tensor.viewed = self, gaps, viewed
        tensor.made_by, tensor.true = recipe, None
        recipe.tensor = weakref.ref(tensor)
        self.tensors.append(recipe.tensor)

    def living(self) -> list["Padded"]:
        tensors = {id(tensor): tensor for ref in self.tensors if type(tensor := ref()) is Padded}
        return list(tensors.values())

    def _check_gradient(self, gradient: Tensor | None, gaps: Tensor) -> None:
        """A custom autograd function's backward is beyond the reach of any recipe."""
        if gradient is not None and (gradient.nan_to_num(0, 0, 0) * gaps).any():
            if self.compute is not None:
                raise PaddingNeededError("the loss has begun to train the padding")
            self.is_read = True

    def fill(self) -> None:
        """Gives each living tensor its true values."""
        tensors = self.living()
        if self.compute is not None and not self.is_read:
            if self.has_foreign_history:
                raise PaddingNeededError(
                    "the loss reads the padding after a custom function or a hook"
                )
            with apart_from_saved_hooks():
                self._outputs = self._outputs or self.compute()
                with _own_call():
                    values = [tensor.made_by.follow() for tensor in tensors]
            for tensor, value in zip(tensors, values, strict=True):
                tensor.true = value
                if tensor.viewed is None:  # for code that reads its memory
                    with _own_call():
                        tensor.data.copy_(value.detach())
        self.is_read = True
        for tensor in tensors:
            if tensor.true is None or not tensor.true.requires_grad:
                tensor.become_ordinary()

    def fill_below_autograd(self, operand: Tensor, func: Any) -> None:
        """Autograd has already tied the operation's result to the operand's old history."""
        with pytorch.subclasses_off():
            is_tied = operand.requires_grad and func is not torch.ops.aten.detach.default
        if self.compute is None:
            self.is_read = True
        elif is_tied and not self.is_read:
            raise PaddingNeededError("the loss has begun to copy padded states")
        else:
            with pytorch.exclude_key(pytorch.AUTOGRAD_KEY, False):
                self.fill()

    def let_go(self) -> None:
        """The living tensors become ordinary ones."""
        for tensor in self.living():
            true = tensor.true
            tensor.become_ordinary()
            if true is not None and true.requires_grad:
                tensor.data = true.detach()
        self.tensors, self._outputs = [], []


class Padded(Tensor):
    """Holds a harmless filling wherever `gaps`, which broadcasts to its shape, is true."""

    skipped: SkippedPadding
    gaps: Tensor
    viewed: "Padded | None"  # whose memory it shares
    made_by: _Recipe
    true: Tensor | None  # once the padding is computed, with the history that leads to it

    def become_ordinary(self) -> None:
        for name in ("skipped", "gaps", "viewed", "made_by", "true"):
            del vars(self)[name]
        self.__class__ = Tensor  # type: ignore[assignment]

    def as_subclass(self, cls: Any) -> Any:
        return Tensor.as_subclass(completed(self), cls)

    def recipe(self) -> _Recipe:
        recipe = self.made_by
        with pytorch.subclasses_off():
            history = self.grad_fn
        if history is not None and not recipe.has_grad:  # a custom function returned it
            recipe.has_grad = True
            self.skipped.has_foreign_history |= type(history).__name__ not in _IDENTITIES
        return recipe

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not all(kind in (Padded, Tensor, torch.nn.Parameter) for kind in types):
            args, kwargs = tree_map_only(Padded, completed, (args, kwargs))
            return func(*args, **kwargs)
        name = pytorch.name_of(func)
        if func.__name__ == "__set__" or not padded_ops.reads_no_values(name, args):
            padded = [leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is Padded]
            result = _follow_gaps(func, name, args, kwargs, padded)
            if result is not NotImplemented:
                return result
            args, kwargs = tree_map_only(Padded, completed, (args, kwargs))
            # The true tensor has a history and a memory of its own, which earlier uses lack.
            is_changed = padded_ops.is_in_place(name, kwargs) and any(
                item.true is args[0] for item in padded if type(item) is Padded
            )
            if is_changed or (
                name in _GRADIENT_USES and any(type(item) is Padded for item in padded)
            ):
                raise PaddingNeededError(f"the loss has begun to call {name} on padded states")
        with _own_call():
            return func(*args, **kwargs)


def completed(tensor: Tensor, unused_rows: Tensor | None = None) -> Tensor:
    """An ordinary tensor with true values, except perhaps in the last axis's `unused_rows`."""
    if type(tensor) is not Padded:
        return tensor
    tensor.recipe()
    if tensor.true is None:
        if unused_rows is not None and not (tensor.gaps & ~unused_rows[..., None]).any():
            with _own_call():
                return tensor.view_as(tensor)
        tensor.skipped.fill()
    true = getattr(tensor, "true", None)
    return tensor if true is None else true


def _shares_memory(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def _follow_gaps(func: Any, name: str, args: Any, kwargs: Any, padded: list[Padded]) -> Any:
    skipped = padded[0].skipped if padded else None
    if skipped is None or skipped.is_read or any(item.skipped is not skipped for item in padded):
        return NotImplemented
    with _own_call():
        if name == "register_hook" and skipped.compute is not None:
            skipped.has_foreign_history = True  # padding has no gradient, unless it is read later
            return func(*args, **kwargs)
        if padded_ops.is_in_place(name, kwargs):
            return _change_in_place(func, name, args, kwargs, skipped)
        rule = None if "out" in kwargs else padded_ops.rule_for(name, args, kwargs)
        if rule is None:
            return NotImplemented
        result = func(*args, **kwargs)
        is_several = isinstance(result, tuple)
        parts = result if is_several else (result,)
        for index, part in enumerate(parts):
            if type(part) is Tensor and (gaps := rule(part, index)).any():
                pick = (lambda *a, at=index, **k: func(*a, **k)[at]) if is_several else func
                viewed = next((item for item in padded if _shares_memory(item, part)), None)
                skipped.adopt(part, gaps, _Recipe(pick, args, kwargs), viewed)
    return result


def _change_in_place(func: Any, name: str, args: Any, kwargs: Any, skipped: SkippedPadding) -> Any:
    target = args[0]
    rule = padded_ops.rule_for(padded_ops.out_of_place(name), args, kwargs)
    is_alone = type(target) is Padded and target.viewed is None
    if rule is None or not is_alone or any(item.viewed is target for item in skipped.living()):
        return NotImplemented

    def on_a_copy(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        func(tensor := tensor.clone(), *args, **kwargs)
        return tensor

    gaps, recipe = rule(target, 0), _Recipe(on_a_copy, args, kwargs)
    result = func(*args, **kwargs)
    target.made_by.tensor = lambda: None
    if gaps.any():
        skipped.adopt(target, gaps, recipe)
    else:
        target.become_ordinary()
    return result
