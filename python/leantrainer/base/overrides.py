"""Stands in for one module's `forward` for a while, and then leaves no trace."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from leantrainer.compat.hugging_face import forward_slot
from leantrainer.compat.pytorch import REPLICATE, graph_task
from leantrainer.compat.rebinding import swapped

Wrapper = Callable[..., Any]  # (module, the forward that it stands in for, *args, **kwargs)


def beneath_overrides(forward: Any) -> Any:
    """What a module had as its own `forward` before any of ours. None is the class's method."""
    while isinstance(forward, ForwardOverride):
        forward = forward.previous
    return forward


class _Rewrapped(functools.partial[Any]):
    """An override's wrapper with its module, around another forward than its own."""


def with_innermost(forward: Any, wrapper: Callable[..., Any]) -> Any:
    """`forward` with `wrapper(the module's own forward, ...)` beneath all of our overrides."""
    if isinstance(forward, ForwardOverride):
        forward = _Rewrapped(forward.wrapper, forward.module, forward.__wrapped__)
    if not isinstance(forward, _Rewrapped):
        return functools.partial(wrapper, forward)
    *given, inner = forward.args
    return _Rewrapped(forward.func, *given, with_innermost(inner, wrapper), **forward.keywords)


def beneath_all(forward: Any) -> Any:
    """The module's own forward, ready to call."""
    return beneath_all(forward.__wrapped__) if isinstance(forward, ForwardOverride) else forward


def forward_function(module: nn.Module) -> Any:
    """The function that computes the module's result, below device hooks and overrides."""
    forward = beneath_overrides(vars(module).get(forward_slot(module)))
    if forward is None:
        return type(module).forward
    if isinstance(forward, functools.partial) and forward.args == (module,):
        return forward.func  # what a copy made during a step is left with
    return forward.__func__ if getattr(forward, "__self__", None) is module else forward


class ForwardOverride:
    """Sends the calls of one module through `wrapper` between `attach` and `detach`.

    It sits inside accelerate's device hook, so the inputs are already on the module's device. Each
    of DataParallel's replicas gets one of its own, and a copied or pickled module gets none.
    Another thread that calls the module meanwhile gets its own `forward`.
    """

    def __init__(self, module: nn.Module, wrapper: Wrapper) -> None:
        self._module = weakref.ref(module)  # a cycle would keep a replica's weights alive
        self.wrapper = wrapper
        function = getattr(wrapper, "func", wrapper)
        self._job = getattr(function, "__qualname__", type(function))
        self._slot = forward_slot(module)
        self._thread: int | None = None  # None in a replica, which has a thread of its own
        self.previous: Any = None  # None stands for the class's method

    @property
    def module(self) -> Any:
        return self._module()

    @property
    def is_attached(self) -> bool:
        return self.module is not None and vars(self.module).get(self._slot) is self

    @property
    def __wrapped__(self) -> Any:
        module = self.module
        return self.previous or type(module).forward.__get__(module)

    @property
    def _serves_caller(self) -> bool:
        """Backward may run the module again, in a thread of autograd's."""
        is_own = self._thread in (None, threading.get_ident())
        return is_own or (graph_task is not None and graph_task() != -1)

    @torch.compiler.disable
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._serves_caller:
            return self.__wrapped__(*args, **kwargs)
        return self.wrapper(self.module, self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.previous is None:
            return functools.partial, (type(self.module).forward, self.module)
        return functools.partial, (self.previous,)

    def attach(self) -> None:
        own = vars(self.module)
        previous = own.get(self._slot)
        # An interrupted step, or a second trainer, may have left one that does the same job.
        if isinstance(previous, ForwardOverride) and previous._job == self._job:
            previous = previous.previous
        self._thread = threading.get_ident()
        self.previous, own[self._slot] = previous, self
        own[REPLICATE] = _Replicator(self)

    def detach(self) -> None:
        """A forward that was set in the meantime, such as a Hub kernel, stays."""
        if self.module is None:
            return
        own = vars(self.module)
        if self.is_attached:
            del own[self._slot]
            if self.previous is not None:
                own[self._slot] = self.previous
        if not isinstance(own.get(self._slot), ForwardOverride):
            own.pop(REPLICATE, None)

    def __enter__(self) -> None:
        self.attach()

    def __exit__(self, *_: object) -> None:
        self.detach()

    def bound_to(self, replica: nn.Module) -> "ForwardOverride":
        twin = ForwardOverride(replica, self.wrapper)
        twin._thread = None if self._serves_caller else self._thread
        previous = self.previous
        twin.previous = previous.bound_to(replica) if isinstance(previous, type(self)) else previous
        return twin


class _Replicator:
    """A replica shares its module's attributes, so it would call the first GPU's module."""

    def __init__(self, override: ForwardOverride) -> None:
        self._override = override

    def __call__(self) -> nn.Module:
        module = self._override.module
        replica = getattr(type(module), REPLICATE)(module)
        own, slot = vars(replica), forward_slot(module)
        del own[REPLICATE]
        if isinstance(own.get(slot), ForwardOverride):
            own[slot] = own[slot].bound_to(replica)
        return replica

    def __reduce__(self) -> tuple[Any, ...]:
        module = self._override.module
        return functools.partial, (getattr(type(module), REPLICATE), module)


def wrapped_backward(
    accelerator: Accelerator, wrapper: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """The accelerator's `backward` becomes `wrapper(the one before, loss, **options)`."""
    return swapped(accelerator, "backward", functools.partial(wrapper, accelerator.backward))
