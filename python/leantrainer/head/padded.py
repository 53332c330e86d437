"""A tensor whose values at the padding were not computed, and which knows where that is.

Operations that keep positions apart pass the gaps on, and those that select or mask close them.
Any other use has the padding computed after all, so no loss ever sees a value that stock would not.

Whether gaps on a device are closed is not asked until something depends on it. Until then a tensor
may be a Padded with none.
"""

import contextlib
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from leantrainer.base.known_code import is_library
from leantrainer.base.snapshot import Autocast, apart_from_saved_hooks
from leantrainer.compat import pytorch
from leantrainer.head import padded_ops
from leantrainer.head.padded_ops import mapped, tensors_in

_IDENTITIES = (pytorch.DDP_SINK, "_AfterBackward")
_USUAL_FACTS = {
    Tensor.dim,
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device")),
}
_GRADIENT_USES = {"register_hook", "retain_grad", "grad"}
_EDGE_MAKER = torch.autograd.graph.get_gradient_edge.__code__
_SAFE_FILLING = 0.5  # every pointwise function is finite here, and so is its derivative
_thread = threading.local()
_calls = itertools.count()


class PaddingNeededError(RuntimeError):
    """The padding is needed, and can no longer be filled in. The step must start again with it."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause}. LeanConfig(trim_padding=False) computes the padding from the start"
        )


class UnseenReads(pytorch.DispatchMode):
    """Notes an operation that reached a Padded without asking it, as `torch.tensor` does.

    `to_dlpack` is not even an operation. Only Python's profiling hook hears of its calls, and not
    of their arguments, so each one counts as a read of all the padding. The hook also hears of
    the code that could send a gradient into the padding, without which none needs checking.
    """

    def __init__(self, on_export: Callable[[], None]) -> None:
        super().__init__()
        self._on_export = on_export
        self.saw_custom_backward = False

    def __enter__(self) -> Any:
        _thread.watcher = self
        if sys.getprofile() is None:
            sys.setprofile(self.on_call)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        if sys.getprofile() == self.on_call:
            sys.setprofile(None)
        else:  # the user's profiler has taken its place
            self.saw_custom_backward = True
        _thread.watcher = None
        super().__exit__(*error)

    def on_call(self, frame: Any, event: str, function: Any) -> None:
        if event == "call" and frame.f_code is _EDGE_MAKER:
            self.saw_custom_backward = True
        elif event == "c_call":
            if function.__name__ == "apply":
                self.saw_custom_backward |= not _is_harmless(function.__self__)
            elif function.__name__ in ("register_hook", "register_prehook"):  # of a graph's node
                self.saw_custom_backward = True
            # `__dlpack__` has asked already.
            elif function is to_dlpack and not is_library(frame.f_globals.get("__name__")):
                self._on_export()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not getattr(_thread, "depth", 0) and pytorch.graph_task() == -1:
            for leaf in _padded_in(args, kwargs or {}):
                decide([leaf])
                if type(leaf) is Padded:
                    leaf.skipped.fill_below_autograd(leaf, func)
        return pytorch.redispatched(func, args, kwargs or {})

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For a backbone's pass and for backward, whose many operations it would slow."""
        watcher = getattr(_thread, "watcher", None)
        with pytorch.mode_paused(self):  # which does nothing under a later mode
            _thread.watcher = watcher
            with unhooked():
                yield


@contextlib.contextmanager
def unhooked() -> Iterator[None]:
    """Without the profiling hook of `UnseenReads`, under which Python is several times slower.

    From Python 3.12 on, the switch costs as much as one operation on a Padded would save.
    """
    hook = sys.getprofile()
    if is_ours := getattr(hook, "__func__", None) is UnseenReads.on_call:
        sys.setprofile(None)
    try:
        yield
    finally:
        if is_ours and sys.getprofile() is None:
            sys.setprofile(hook)


def _is_harmless(owner: Any) -> bool:
    if not (isinstance(owner, type) and issubclass(owner, torch.autograd.Function)):
        return True
    return owner.__module__.startswith("leantrainer.") or f"{owner.__name__}Backward" in _IDENTITIES


@contextlib.contextmanager
def own_call() -> Iterator[None]:
    _thread.depth = getattr(_thread, "depth", 0) + 1
    try:
        with pytorch.subclasses_off():
            yield
    finally:
        _thread.depth -= 1


class Recipe:
    """How to make one tensor again from its inputs' true values."""

    def __init__(self, function: Callable[..., Any], args: Any = (), kwargs: Any = None) -> None:
        self.function = function
        self.inputs = mapped(Padded, Padded.recipe, (args, kwargs or {}))
        self.has_grad = torch.is_grad_enabled()
        self._given = tensors_in(*self.inputs)
        self._trained = [leaf for leaf in self._given if self.has_grad and leaf.requires_grad]
        self.versions = self._versions()
        self.autocast = Autocast()
        self.tensor: Callable[[], Padded | None] = lambda: None
        self.value: Any = None

    def _versions(self) -> list[int]:
        return [pytorch.version_of(tensor) for tensor in self._given if not tensor.is_inference()]

    def follow(self) -> Any:
        if self.value is None:
            is_frozen = not all(tensor.requires_grad for tensor in self._trained)
            if is_frozen or self.versions != self._versions():
                raise PaddingNeededError("the loss reads the padding after changing what led to it")
            args, kwargs = mapped(Recipe, Recipe.follow, self.inputs)
            with torch.set_grad_enabled(self.has_grad), self.autocast.replayed():
                value = self.function(*args, **kwargs)
                tensor = self.tensor()
                if type(tensor) is Padded and tensor.viewed is None:
                    # The other positions have been used, with their own dropout.
                    value = torch.where(padded_ops.sent(tensor.gaps, value.device), value, tensor)
            self.value = value
        return self.value


class SkippedPadding:
    """The padding of one call of a backbone, and each tensor made from it, until the step ends."""

    def __init__(self, compute: Callable[[], list[Any]] | None) -> None:
        """`compute` gives the true outputs. Without it they are true already, and only watched."""
        self.compute = compute
        self.tensors: list[weakref.ref[Padded]] = []
        self.is_read = self.has_foreign_history = False
        self.is_used_apart = False  # from autograd
        self._outputs: list[Any] = []
        # Those that share a tensor with it, as a policy's and a reference's do, and it itself.
        self._group = [weakref.ref(self)]
        self._sources = weakref.WeakSet([self])  # those of them that its tensors are made from
        self.order = next(_calls)

    def mark(self, output: Tensor, gaps: Tensor, index: int, watches_gradient: bool) -> None:
        """Makes the backbone's output number `index` a Padded. `gaps` are best on the host."""
        gaps = padded_ops.fitted(gaps, output)
        if watches_gradient and output.requires_grad:
            watcher = getattr(_thread, "watcher", None)
            output.register_hook(lambda gradient: self._check_gradient(gradient, gaps, watcher))
        self.adopt(output, gaps, Recipe(lambda: self._outputs[index]))

    def adopt(self, tensor: Any, gaps: Tensor, recipe: Recipe, viewed: Any = None) -> None:
        tensor.__class__ = Padded
        tensor.skipped, tensor.gaps, tensor.viewed = self, gaps, viewed
        tensor.made_by, tensor.true, tensor.is_decided = recipe, None, gaps.is_cpu
        recipe.tensor = weakref.ref(tensor)
        self.tensors.append(recipe.tensor)

    def _members(self) -> list["SkippedPadding"]:
        return [member for ref in self._group if (member := ref()) is not None]

    def join(self, other: "SkippedPadding") -> None:
        """From now on, to read this one is to read the other too."""
        self._sources |= other._sources
        for member in other._members() if other._group is not self._group else ():
            member._group = self._group
            self._group.append(weakref.ref(member))

    def _marked(self) -> list["Padded"]:
        tensors = {id(tensor): tensor for ref in self.tensors if type(tensor := ref()) is Padded}
        return list(tensors.values())

    def related(self) -> list["Padded"]:
        """The tensors of its group, with those that may prove to have no gaps."""
        tensors = {id(item): item for member in self._members() for item in member._marked()}
        return list(tensors.values())

    def living(self) -> list["Padded"]:
        """Its tensors that have gaps."""
        decide(self._marked())
        return self._marked()

    def _check_gradient(
        self, gradient: Tensor | None, gaps: Tensor, watcher: UnseenReads | None
    ) -> None:
        """A custom autograd function's backward is beyond the reach of any recipe."""
        is_suspect = any(item.has_foreign_history or item.is_used_apart for item in self._members())
        if gradient is None or not (watcher is None or watcher.saw_custom_backward or is_suspect):
            return
        if (gradient.nan_to_num(0, 0, 0) * padded_ops.sent(gaps, gradient.device)).any():
            if self.compute is not None:
                raise PaddingNeededError("the loss has begun to train the padding")
            self.is_read = True

    def fill(self) -> None:
        """Gives each living tensor its true values."""
        decide(self.related())
        members = sorted(self._sources, key=lambda member: member.order)
        tensors = [tensor for member in members for tensor in member._marked()]
        if self.compute is not None and not self.is_read:
            if any(member.has_foreign_history for member in members):
                raise PaddingNeededError(
                    "the loss reads the padding after a custom function or a hook"
                )
            with apart_from_saved_hooks():
                for member in members:
                    assert member.compute is not None
                    member._outputs = member._outputs or member.compute()
                with own_call():
                    values = [tensor.made_by.follow() for tensor in tensors]
            for tensor, value in zip(tensors, values, strict=True):
                tensor.true = value
                if tensor.viewed is None:  # for code that reads its memory
                    with own_call(), torch.inference_mode(tensor.is_inference()):
                        tensor.data.copy_(value.detach())
        for member in members:
            member.is_read = True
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
    gaps: Tensor  # with as many axes as it has
    is_decided: bool  # it is known to have a gap
    viewed: "Padded | None"  # whose memory it shares
    made_by: Recipe
    true: Tensor | None  # once the padding is computed, with the history that leads to it

    def become_ordinary(self) -> None:
        for name in ("skipped", "gaps", "is_decided", "viewed", "made_by", "true"):
            del vars(self)[name]
        self.__class__ = Tensor  # type: ignore[assignment]

    def as_subclass(self, cls: Any) -> Any:
        return Tensor.as_subclass(completed(self), cls)

    def recipe(self) -> Recipe:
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
        if func in _USUAL_FACTS:
            with pytorch.subclasses_off():
                return func(*args, **kwargs)
        if not all(kind in (Padded, Tensor, torch.nn.Parameter) for kind in types):
            if any(hasattr(kind, "follows_gaps") for kind in types):
                return NotImplemented
            args, kwargs = mapped(Padded, completed, (args, kwargs))
            return func(*args, **kwargs)
        name = pytorch.name_of(func)
        if func.__name__ == "__set__" or not padded_ops.reads_no_values(name, args):
            padded = _padded_in(args, kwargs)
            result = _follow_gaps(func, name, args, kwargs, padded)
            if result is not NotImplemented:
                return result
            if decide(padded):
                return func(*args, **kwargs)
            args, kwargs = mapped(Padded, completed, (args, kwargs))
            # The true tensor has a history and a memory of its own, which earlier uses lack.
            is_changed = padded_ops.is_in_place(name, kwargs) and any(
                item.true is args[0] for item in padded if type(item) is Padded
            )
            if is_changed or (
                name in _GRADIENT_USES and any(type(item) is Padded for item in padded)
            ):
                raise PaddingNeededError(f"the loss has begun to call {name} on padded states")
        with own_call():
            return func(*args, **kwargs)


def _padded_in(args: Any, kwargs: dict[str, Any]) -> list[Padded]:
    return [item for item in tensors_in(args, kwargs) if type(item) is Padded]


def decide(tensors: Sequence[Any]) -> bool:
    """Makes ordinary those whose gaps have all been closed. False if there was nothing to ask.

    One wait for the device answers for all their relatives too.
    """
    groups = {item.skipped for item in tensors if type(item) is Padded and not item.is_decided}
    asked = {id(item): item for group in groups for item in group.related() if not item.is_decided}
    if not asked:
        return False
    with own_call():
        flags = [item.gaps.any() for item in asked.values()]
        answers = torch.stack([flag.to(flags[0].device) for flag in flags]).tolist()
    for item, has_gaps in zip(asked.values(), answers, strict=True):
        item.is_decided = True
        if not has_gaps:
            item.become_ordinary()
    return True


def completed(tensor: Tensor, unused_rows: Tensor | None = None) -> Tensor:
    """An ordinary tensor with true values, except perhaps in the last axis's `unused_rows`."""
    decide([tensor])
    if type(tensor) is not Padded:
        return tensor
    tensor.recipe()
    if tensor.true is None:
        if unused_rows is not None:
            gaps = padded_ops.sent(tensor.gaps, unused_rows.device)
            if not (gaps & ~unused_rows[..., None]).any():
                with own_call():
                    return tensor.view_as(tensor)
        tensor.skipped.fill()
    true = getattr(tensor, "true", None)
    return tensor if true is None else true


def padding_of(padded: Sequence[Padded]) -> SkippedPadding | None:
    """What a result of these tensors belongs to, or None if it must be made from true values."""
    sources = [item.skipped for item in padded]
    if any(item.is_read for item in sources) or len({not item.compute for item in sources}) != 1:
        return None
    latest = max(sources, key=lambda item: item.order)  # what is kept comes from earlier calls
    for other in set(sources) - {latest}:
        latest.join(other)
    return latest


def _shares_memory(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def _safe(tensor: Padded, fill: Callable[..., Tensor] = Tensor.masked_fill) -> Tensor:
    """With a filling that gives no NaN or infinity, which a mask's zero would not remove."""
    gaps = padded_ops.sent(tensor.gaps, tensor.device).clone()  # it may be an inference tensor
    return fill(tensor, gaps, _SAFE_FILLING if tensor.is_floating_point() else 1)


def _follow_gaps(func: Any, name: str, args: Any, kwargs: Any, padded: list[Padded]) -> Any:
    skipped = padding_of(padded)
    if skipped is None:
        return NotImplemented
    with own_call():
        # This may be inside a custom function, of whose call from C no profiler is told.
        skipped.is_used_apart |= not torch.is_grad_enabled() and any(
            item.requires_grad for item in padded
        )
        # `autograd.grad` gets its inputs second. Any other argument would be read.
        uses = args[1:2] if name == "grad" and args[1:] else args[:1]
        is_for_gradient = name in _GRADIENT_USES and len(_padded_in(uses, {})) == len(padded)
        if is_for_gradient and skipped.compute is not None and padded[0].is_decided:
            skipped.has_foreign_history = True  # padding has no gradient, unless it is read later
            return func(*args, **kwargs)
        if padded_ops.is_in_place(name, kwargs):
            return _change_in_place(func, name, args, kwargs, skipped)
        has_out = kwargs.get("out") is not None
        rule = None if has_out else padded_ops.rule_for(func, name, args, kwargs)
        if rule is None:
            return NotImplemented
        result = _run(func, name, args, kwargs) if skipped.compute else func(*args, **kwargs)
        is_several = isinstance(result, tuple)
        parts = result if is_several else (result,)
        for index, part in enumerate(parts):
            if type(part) is Tensor and _may_be_open(gaps := rule(part, index)):
                pick = (lambda *a, at=index, **k: func(*a, **k)[at]) if is_several else func
                viewed = next((item for item in padded if _shares_memory(item, part)), None)
                skipped.adopt(part, gaps, Recipe(pick, args, kwargs), viewed)
    return result


def _may_be_open(gaps: Tensor) -> bool:
    return not gaps.is_cpu or bool(gaps.any())


def _run(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    """On operands whose padding was skipped."""
    if padded_ops.is_unbounded(name, args):
        args, kwargs = mapped(Padded, _safe, (args, kwargs))
    elif name == "linear" and len(args) > 1 and _is_worth_packing(*args[:2]):
        input = args[0]
        (kept,) = (~input.gaps.expand(*input.shape[:-1], 1)).reshape(-1).nonzero(as_tuple=True)
        kept = padded_ops.sent(kept, input.device)
        rows = func(input.flatten(0, -2).index_select(0, kept), *args[1:], **kwargs)
        every = rows.new_ones((*input.shape[:-1], rows.shape[-1]))
        every.view(-1, rows.shape[-1]).index_put_((kept,), rows)
        return every
    return func(*args, **kwargs)


def _is_worth_packing(input: Padded, weight: Tensor) -> bool:
    """A narrow product costs less than moving its rows."""
    has_rows = input.dim() > 1 and input.gaps.is_cpu and input.gaps.shape[-1] == 1
    is_wide = weight.dim() == 2 and len(weight) >= weight.shape[1]
    return has_rows and is_wide and bool(input.gaps.sum() * 8 >= input.gaps.numel())


def _change_in_place(func: Any, name: str, args: Any, kwargs: Any, skipped: SkippedPadding) -> Any:
    target, plain = args[0], padded_ops.out_of_place(name)
    rule = padded_ops.rule_for(func, plain, args, kwargs)
    is_alone = type(target) is Padded and target.viewed is None
    if rule is None or not is_alone or any(item.viewed is target for item in skipped.related()):
        return NotImplemented

    def on_a_copy(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        func(tensor := tensor.clone(), *args, **kwargs)
        return tensor

    gaps, recipe = rule(target, 0), Recipe(on_a_copy, args, kwargs)
    if skipped.compute and padded_ops.is_unbounded(plain, args):
        others, kwargs = mapped(Padded, _safe, (args[1:], kwargs))
        args = (_safe(target, Tensor.masked_fill_), *others)
    result = func(*args, **kwargs)
    target.made_by.tensor = lambda: None
    if _may_be_open(gaps):
        if skipped is not target.skipped:
            target.skipped.join(skipped)
        target.skipped.adopt(target, gaps, recipe)
    else:
        target.become_ordinary()
    return result
