"""A tensor that stands for a head's logits without computing them.

Handlers record what they can, or run a fused operation. Any other use computes the logits with the
very calls that stock would have made, and they are an ordinary tensor from then on.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from leantrainer.base.stand_in import FACT_ATTRIBUTES, FACT_METHODS
from leantrainer.compat import pytorch
from leantrainer.compat.pytorch import tree_map_only
from leantrainer.head.formula import Description, Formula, detached, needs_gradient
from leantrainer.head.head_call import HeadCall, as_called, call_site
from leantrainer.head.lazy_projection import LazyProjection
from leantrainer.head.padded import Padded, completed, unhooked
from leantrainer.head.padded_ops import is_in_place
from leantrainer.head.replay import Replay

Handler = Callable[..., Any]
# What a handler's first argument may be. With ANYTHING, it finds the lazy ones for itself.
LOGITS, LOG_PROBABILITIES, FORMULA, ANYTHING = "logits", "log-probabilities", "formula", "anything"
FORMS, LAZY = (LOGITS, LOG_PROBABILITIES), (LOGITS, LOG_PROBABILITIES, FORMULA)
_HANDLERS: dict[Any, list[tuple[Sequence[str], Handler]]] = {}

_FACTS = {
    *(getattr(Tensor, name).__get__ for name in FACT_ATTRIBUTES),
    *(getattr(Tensor, name) for name in FACT_METHODS),
    *(torch.numel, torch.is_floating_point, torch.is_complex),
}


def handles(*functions: Any, on: Sequence[str] = (LOGITS,)) -> Callable[[Handler], Handler]:
    """Registers `handler(function, lazy, ...)`. It returns NotImplemented to leave the call to
    those registered after it, and at last to real logits."""

    def register(handler: Handler) -> Handler:
        for function in functions:
            _HANDLERS.setdefault(function, []).append((on, handler))
        return handler

    return register


class LazyLogits(Tensor):
    """Has a `description` of its values, until `real_for` replaces that with the values."""

    follows_gaps = True  # a Padded among the operands leaves the call to this class
    sources: tuple[HeadCall, ...]
    _replay: Replay | None
    _value: Tensor | None
    _node: Any  # the grad_fn it was made with

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        lazy = args[0] if args else None
        if func in _FACTS and isinstance(lazy, LazyLogits) and lazy._value is None:
            with pytorch.subclasses_off():
                return func(*args, **kwargs)
        if not args and "input" in kwargs:
            kwargs = dict(kwargs)
            args = (lazy := kwargs.pop("input"),)
        if len(args) > 1 or kwargs:
            args = tuple(map(_true_index, args))
            kwargs = {name: _true_index(value) for name, value in kwargs.items()}
        kind = lazy.kind if isinstance(lazy, LazyLogits) else None
        with unhooked(), as_called(_sources_in((*args, *kwargs.values()))):
            for kinds, handler in _HANDLERS.get(func, ()):
                if kind in kinds or ANYTHING in kinds:
                    result = handler(func, *args, **kwargs)
                    if result is not NotImplemented:
                        return result
        result = _call_on_real(func, args, kwargs)
        # An in-place method returns its own tensor, which autograd's mark_dirty relies on.
        name = pytorch.name_of(func)
        is_method = name.endswith("_") and not name.endswith("__") and isinstance(lazy, LazyLogits)
        return lazy if is_method and result is lazy._value else result  # type: ignore[union-attr]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Below autograd, which has already tied the result to this tensor's dense backward.
        def plain(lazy: LazyLogits) -> Tensor:
            with pytorch.exclude_key(pytorch.AUTOGRAD_KEY, False):
                return completed(lazy.real_for(pytorch.name_of(func))).detach()

        args, kwargs = tree_map_only(LazyLogits, plain, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _current_node(self) -> Any:
        with pytorch.subclasses_off():
            return self.grad_fn

    @property
    def source(self) -> HeadCall:
        return self.sources[0]

    @property
    def kind(self) -> str | None:
        """What handlers may take this tensor for, or None if they must leave it alone."""
        # A checkpoint that began after the head would run its part again on real logits.
        if not self._is_described or pytorch.saved_tensor_hooks() != self.source.saved_hooks:
            return None
        if isinstance(self.description, Formula):
            return FORMULA
        return LOG_PROBABILITIES if self.form.is_normalized else LOGITS

    @property
    def is_pending(self) -> bool:
        """Whether this tensor is just what `form.projection` would compute."""
        return (
            self._is_described
            and isinstance(self.description, LazyProjection)
            and not self.form.is_normalized
        )

    @property
    def _is_described(self) -> bool:
        """Whether `description` still says all there is to know about this tensor."""
        if self._replay is None:
            return False
        node = self._current_node()
        if node is not self._node and type(node).__name__ == pytorch.DDP_SINK:
            self._pass_ddp_sink(node)
        return node is self._node

    def _pass_ddp_sink(self, node: Any) -> None:
        # DDP returns clones from an identity function, whose backward must run but needs no values.
        replay = self.replay
        if replay.parents and isinstance(form := replay.parents[0].form, LazyProjection):
            input, *others = form.tensors
            with torch.enable_grad():
                tensors = iter((_After.apply(input, self), *others))
                replay.form = form.with_tensors(tensors, keeps_rows=False)
            self._node, replay.keeps_gradient = node, True

    @property
    def replay(self) -> Replay:
        if self._replay is None:
            raise RuntimeError("these logits are no longer lazy")
        return self._replay

    @property
    def description(self) -> Description:
        description = self.replay.form
        assert description is not None
        return description

    @property
    def form(self) -> LazyProjection:
        description = self.description
        assert isinstance(description, LazyProjection)
        return description

    def record(self, form: Description, func: Any, /, *args: Any, **kwargs: Any) -> "LazyLogits":
        """A lazy tensor for `func(self, *args, **kwargs)`, which `form` must describe."""
        return make_lazy(
            self.sources, form, lambda real: func(real, *args, **kwargs), (self.replay,)
        )

    def rescale(self, form: LazyProjection, compute: Callable[[Tensor], Tensor]) -> bool:
        """Becomes `compute(self)`, if no other tensor could show that nothing changed in place."""
        node = self._node
        is_alone = all(lazy is self for source in self.sources for lazy in source.living())
        has_own_history = type(node).__name__ == "_DeferBackward" and torch.is_grad_enabled()
        if not is_alone or not (node is None or has_own_history):
            return False
        self._replay = Replay(compute, (self.replay,), form, self.replay.keeps_gradient)
        if node is not None:
            node.form = _without_tensors(form)
        return True

    def real_for(self, operation: str) -> Tensor:
        """The real logits, reporting that `operation` needed them."""
        source = self.source
        if self._value is None:
            source.check_fresh()
            reason = f"{operation} needs the real logits"
            source.head.fall_back(reason, operation, call_site())
            make_real(source)
        assert self._value is not None
        if self._current_node() is not self._node:
            # A custom function or a reentrant checkpoint returned this tensor as its own output.
            with torch.enable_grad():
                self._value = _GradientTo.apply(self, [self._value.detach()])
            self._node = self._current_node()
        return self._value


def _true_index(item: Any) -> Any:
    """Handlers follow the gaps of numbers, but not those of an index, a mask or a label."""
    if type(item) is tuple:
        return tuple(map(_true_index, item))
    return completed(item) if type(item) is Padded and not item.is_floating_point() else item


def _sources_in(items: Sequence[Any]) -> Iterator[HeadCall]:
    for item in items:
        if isinstance(item, LazyLogits):
            yield from getattr(item, "sources", ())  # autograd handles it before it has any
        elif isinstance(item, tuple | list):
            yield from _sources_in(item)


def _call_on_real(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = pytorch.name_of(func)
    is_edited = args and isinstance(args[0], LazyLogits) and is_in_place(name, kwargs)
    for source in args[0].sources if is_edited else ():
        if source.projection:  # gaps could not be followed through all the views of the logits
            completed(source.projection.input)
    args, kwargs = tree_map_only(LazyLogits, lambda lazy: lazy.real_for(name), (args, kwargs))
    if any(type(leaf) is Padded for leaf in pytorch.tree_leaves((args, kwargs))):
        return func(*args, **kwargs)
    with pytorch.subclasses_off():  # or a lazy tensor in an odd container recurses
        return func(*args, **kwargs)


def make_real(source: HeadCall) -> None:
    """Computes every living member now, so that a later in-place change reaches only views.

    A member that also draws on another head's call takes that one's members with it.
    """
    sources, members = [source], {}
    for item in sources:
        item.check_unedited()
        for lazy in item.living():
            members[id(lazy)] = lazy
            sources += [other for other in lazy.sources if other not in sources]
    values: dict[Replay, Any] = {}
    is_elsewhere = pytorch.saved_tensor_hooks() != source.saved_hooks
    with as_called(sources):
        for lazy in members.values():
            lazy.replay.follow(values, is_elsewhere)
    for lazy in members.values():
        lazy._value, lazy._replay = values[lazy.replay], None
    for item in sources:
        item.is_real = True
        item.release()


def make_ordinary(source: HeadCall) -> None:
    """Real logits that outlive their step become plain tensors, which any code can take."""
    members = source.living()
    kept = {id(lazy) for lazy in members}
    for item in {source, *(other for lazy in members for other in lazy.sources)}:
        item.members[:] = [member for member in item.members if id(member()) not in kept]
    for lazy in members:
        value = completed(lazy.real_for("keeping"))
        # It stays a working subclass if a graph or a weak reference still holds it.
        with contextlib.suppress(RuntimeError), pytorch.subclasses_off():
            torch.utils.swap_tensors(lazy, value.view_as(value))


def make_lazy(
    sources: tuple[HeadCall, ...],
    form: Description,
    compute: Callable[..., Tensor],
    parents: tuple[Replay, ...] = (),
) -> LazyLogits:
    keeps_gradient = torch.is_grad_enabled()
    form = form if keeps_gradient else detached(form)
    lazy: LazyLogits = (
        _Defer.apply(form, *form.tensors) if needs_gradient(form) else _empty_shell(form)
    )
    lazy.sources, lazy._replay = sources, Replay(compute, parents, form, keeps_gradient)
    lazy._value, lazy._node = None, lazy._current_node()
    for source in sources:
        source.members.append(weakref.ref(lazy))
    return lazy


def sources_of(lazies: Sequence[LazyLogits]) -> tuple[HeadCall, ...]:
    return tuple(dict.fromkeys(source for lazy in lazies for source in lazy.sources))


def _without_tensors(form: Description) -> Description:
    return form.with_tensors(itertools.repeat(...), keeps_rows=False)


def _empty_shell(form: Description) -> LazyLogits:
    lazy = pytorch.make_wrapper_subclass(
        LazyLogits, form.shape, dtype=form.dtype, device=form.device
    )
    lazy._value = None
    pytorch.refuse_memory(lazy)  # or code that asks no subclass would crash
    return lazy


def _addresses_of_weights(tensors: Sequence[Any]) -> dict[int, int]:
    return {at: t.data_ptr() for at, t in enumerate(tensors) if type(t) is torch.nn.Parameter}


class _Defer(torch.autograd.Function):
    """Gives lazy logits a true backward, for code that reaches autograd without the handlers."""

    @staticmethod
    def forward(ctx: Any, form: Description, *tensors: Tensor | None) -> LazyLogits:
        ctx.set_materialize_grads(False)
        # A teacher may have run in inference mode, whose tensors autograd refuses to save.
        ctx.unsaved = {i: t for i, t in enumerate(tensors) if t is not None and t.is_inference()}
        ctx.save_for_backward(*(None if i in ctx.unsaved else t for i, t in enumerate(tensors)))
        ctx.form, ctx.addresses = _without_tensors(form), _addresses_of_weights(tensors)
        return _empty_shell(form)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        needs, saved = ctx.needs_input_grad[1:], ctx.saved_tensors
        if any(ctx.addresses.get(at, to) != to for at, to in _addresses_of_weights(saved).items()):
            raise RuntimeError(
                "the head's weight.data was replaced before the backward pass of a custom function "
                "of its logits. Replace it after backward, or use LeanConfig(fuse_head=False)"
            )
        differentiable = torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases stop the search here: a tied weight also lies upstream of the input.
            aliases: list[Any] = [
                ctx.unsaved.get(index) if t is None else t.view_as(t)
                for index, t in enumerate(saved)
            ]
            logits = ctx.form.with_tensors(iter(aliases)).dense()
        wanted = [alias for alias, needed in zip(aliases, needs, strict=True) if needed]
        found = iter(torch.autograd.grad(logits, wanted, gradient, create_graph=differentiable))
        return None, *(next(found) if needed else None for needed in needs)


class _GradientTo(torch.autograd.Function):
    """The boxed value, whose gradient goes to the lazy tensor's own history."""

    @staticmethod
    def forward(ctx: Any, lazy: LazyLogits, box: list[Tensor]) -> Tensor:
        return box[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _After(torch.autograd.Function):
    """`tensor`, whose backward also wakes the history of `other`, with no gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, other: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
