"""Gives the memory that activations hold to whatever operation runs out, and runs that again.

So the user's own lines, and backward, get their room without a line of theirs running twice.
"""

import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from leantrainer.base.gauges import free_bytes
from leantrainer.base.oom import Attempt, give_up_broken_onednn, is_shortage_on, requested_bytes
from leantrainer.base.snapshot import TorchRandomState
from leantrainer.compat import pytorch
from leantrainer.ops.pages import as_tensors_name_it
from leantrainer.schedule.activations import Activations, has_storage
from leantrainer.schedule.offloading import Offloader


class Reclaimer(pytorch.DispatchMode):
    """Knows one step's activations. An operation that fails to allocate has changed nothing."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or whatever the model compiles would run uncompiled

    def __init__(
        self, device: torch.device, offloader: Offloader, page_more: Callable[[], bool]
    ) -> None:
        super().__init__()
        self._device, self._offloader, self._page_more = device, offloader, page_more
        self._held: list[weakref.ref[Activations]] = []
        self._needers = weakref.WeakKeyDictionary[UntypedStorage, list[weakref.ref[Activations]]]()
        self._thread = threading.local()
        self.roots: list[Any] = []  # nodes of the graph, for what no layer of a library saved
        self.latest_root: Any = None
        self.recomputed: set[int] = set()  # the calls of layers whose activations were dropped
        self.has_offloaded = False
        self.free_before_backward: int | None = None

    def add(self, activations: Activations) -> None:
        self._held.append(weakref.ref(activations))

    def protect(self, activations: Activations) -> None:
        """From now on, what it needs to run again is copied before anything writes to it."""
        for storage in activations.needed_storages():
            self._needers.setdefault(storage, []).append(weakref.ref(activations))

    def unprotect(self, storage: UntypedStorage) -> None:
        self._needers.pop(storage, None)

    def _before_writing(self, written: list[Any]) -> None:
        for tensor in filter(has_storage, pytorch.tree_leaves(written)):
            storage = tensor.untyped_storage()
            copies: dict[Any, Tensor] = {}
            for reference in self._needers.pop(storage, ()):
                if activations := reference():
                    activations.before_write(storage, copies)

    def forget_graph(self) -> None:
        self.roots, self.latest_root = [], None

    def living(self, device: torch.device | None = None) -> list[Activations]:
        held = (item for reference in list(self._held) if (item := reference()) is not None)
        return [item for item in held if device in (None, item.device)]

    def droppable_bytes(self, device: torch.device) -> int:
        return sum(item.saved_bytes for item in self.living(device) if not item.drops)

    def drop(self, device: torch.device, wanted: float) -> int:
        """Oldest first. Returns about how many bytes that frees."""
        freed = 0
        for item in self.living(device):
            if freed < wanted and (size := item.drop()):
                freed += size
                self.recomputed.add(item.call_number)
        return freed

    def offload(self, device: torch.device, wanted: float, roots: list[Any]) -> int:
        """Layers' inputs first, since backward will not need those for longest."""
        sent, living = 0, self.living(device)
        for item in living:
            sent += item.offload_input() if sent < wanted else 0
        if sent < wanted:
            roots = [*roots, *self.roots, self.latest_root]
            sent += self._offloader.send_graph_away(roots, device, wanted - sent)
        for item in living:
            sent += item.offload_saved() if sent < wanted else 0
        self.has_offloaded |= sent > 0
        return sent

    def active(self, is_active: bool = True) -> contextlib.AbstractContextManager[None]:
        """For this thread. Backward's threads inherit modes, but DataParallel's do not."""
        if is_active == getattr(self._thread, "is_active", False):
            return contextlib.nullcontext()
        return self._entered() if is_active else pytorch.mode_paused(self)

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        self._thread.is_active = True
        try:
            with self:
                yield
        finally:
            self._thread.is_active = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Most are views, which need no room. In inference mode `reshape` arrives whole, and may.
        if getattr(func, "is_view", False) and not torch.is_inference_mode_enabled():
            with pytorch.subclasses_off():
                return func(*args, **kwargs)
        first: Any = args[0] if args else None
        is_plain = type(first) is Tensor
        if pytorch.graph_task() == -1:
            self.latest_root = (is_plain and first.grad_fn) or self.latest_root
            if self._needers and pytorch.is_mutating(func):
                self._before_writing(pytorch.written_by(func, args, kwargs))
        elif self.free_before_backward is None:
            self.latest_root, self.free_before_backward = None, free_bytes(self._device)
        device = kwargs.get("device") or (first.device if is_plain else self._device)
        is_random = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        random, has_collected = TorchRandomState([device]) if is_random else None, False
        while True:
            try:
                return pytorch.redispatched(func, args, kwargs)
            except (RuntimeError, MemoryError) as error:
                if not (is_shortage_on(self._device, error) and pytorch.is_repeatable(func)):
                    raise
                if not self.reclaim(device, max(requested_bytes(error), 1), args):
                    if has_collected:
                        raise
                    gc.collect()
                    has_collected = True
                give_up_broken_onednn(str(error))
            if random:
                random.restore()

    def reclaim(self, device: torch.device, wanted: int, args: Any) -> bool:
        if device.type != self._device.type or device.index is None:
            device = self._device
        device = as_tensors_name_it(device)
        if self.drop(device, wanted):
            return True
        with pytorch.subclasses_off():
            roots = [leaf.grad_fn for leaf in pytorch.tree_leaves(args) if isinstance(leaf, Tensor)]
        if node := pytorch.running_node():  # it has fetched its own tensors already
            roots = [source for source, _ in node.next_functions]
        with Attempt(lambda: device):  # there may be no room even for its rings
            if self.offload(device, wanted, roots):
                return True
        return self._page_more()
