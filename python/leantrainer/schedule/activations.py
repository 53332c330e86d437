"""What one run of a layer saved for backward, which can be dropped or offloaded at any later time.

Backward computes again what was dropped. That run must be the first over again, so it gets the
first one's arguments, weights, random streams, autocast and module state, whatever the user has
done to those in between.
"""

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from leantrainer.base.decisions import Decisions
from leantrainer.base.fingerprints import fingerprint, ordered_fingerprint
from leantrainer.base.snapshot import AttentionKernels, Autocast, ModuleStates, RandomState
from leantrainer.base.streamed import Streamed, edit_counts
from leantrainer.compat.pytorch import base_of, graph_task, version_of
from leantrainer.compat.sharding import is_freed
from leantrainer.schedule.layer_calls import JoinedCacheEntry, LayerCall
from leantrainer.schedule.offloading import Fetch, Offloader, is_weight
from leantrainer.schedule.samples import ANOTHER_PATH, EDITED_INPUT, SampleChecks, sample_of

_SAMPLES = 4  # of a layer's last saved tensors, which depend on nearly all that it did
# DataParallel's backward has a thread for each GPU, and they share the host's random streams.
_ONE_AT_A_TIME = threading.RLock()


class _HasAllError(Exception):
    """A recomputation has reached the last tensor that backward needs."""


def has_storage(value: Any) -> bool:
    is_plain = (
        type(value) in (Tensor, nn.Parameter, JoinedCacheEntry) and value.layout == torch.strided
    )
    return is_plain and not value.is_inference()


def _view_of(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for two tensors that read the same memory in the same way."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    return tensor.untyped_storage(), *layout


class LayerWeights:
    """A layer's weights as its forward pass found them."""

    def __init__(self, module: nn.Module, may_have_aliases: bool) -> None:
        # Setting a parameter's `.data` leaves its old memory to the alias.
        self._aliases: dict[Tensor, Tensor] = {
            w: w.detach() for w in module.parameters() if has_storage(w)
        }
        self._versions = {weight: version_of(weight) for weight in self._aliases}
        self._fingerprints = {w: fingerprint(w) for w in self._aliases if may_have_aliases}
        self._copies: dict[Tensor, Fetch] = {}
        self._streamed = [w for w in module.parameters() if isinstance(w, Streamed)]
        self._edit_counts = edit_counts(self._streamed)

    def __contains__(self, weight: Tensor) -> bool:
        return weight in self._aliases

    def by_storage(self) -> dict[UntypedStorage, Tensor]:
        return {alias.untyped_storage(): weight for weight, alias in self._aliases.items()}

    def copy_away(self, weight: Tensor, offloader: Offloader) -> None:
        if weight not in self._copies:
            self._copies[weight] = offloader.send_away(self._aliases[weight])

    def copy_of(self, view: Tensor) -> Tensor | None:
        """Of a weight or of a view of one, from before it was edited."""
        weight = view if view in self._copies else base_of(view)
        if weight not in self._copies:
            return None
        offset = view.storage_offset() - self._aliases[weight].storage_offset()
        return self._copies[weight]().as_strided(view.shape, view.stride(), offset)

    def have_changed(self) -> bool:
        def is_same(weight: Tensor) -> bool:
            known = self._fingerprints.get(weight)
            return version_of(weight) == self._versions[weight] and (
                known is None or torch.equal(fingerprint(self._aliases[weight]), known)
            )

        return not all(weight in self._copies or is_same(weight) for weight in self._aliases)

    @contextlib.contextmanager
    def put_back(self) -> Iterator[None]:
        if self._edit_counts != edit_counts(self._streamed):
            raise RuntimeError(
                "a streamed weight was changed between its forward pass and backward, which has "
                "to repeat that pass, and there is no room for its old values"
            )
        if self.have_changed():
            raise RuntimeError(
                "the model's weights were changed between its forward pass and backward, which has "
                "to repeat it. Change them as `weight.data` at that point, and not through an "
                "earlier alias, or lower the batch size"
            )
        old = {w: alias for w, alias in self._aliases.items() if _view_of(alias) != _view_of(w)}
        old |= {weight: fetch() for weight, fetch in self._copies.items()}
        later = {weight: weight.data for weight in old}
        try:
            for weight, values in old.items():
                weight.data = values
            yield
        finally:
            for weight, values in later.items():
                weight.data = values


class _Saved:
    """One tensor on the device, on the host or dropped. Hooks turn off autograd's version check."""

    def __init__(self, owner: "Activations | None", tensor: Tensor) -> None:
        self.owner, self.kind = owner, (tensor.shape, tensor.dtype)
        self.fetch: Fetch | None = None
        self.tensor: Tensor | None
        self.hold(tensor)

    def hold(self, tensor: Tensor) -> None:
        # Autograd too keeps a parameter itself, and so follows a new `.data`.
        self.tensor = tensor if is_weight(tensor) else tensor.detach()
        self._version = version_of(tensor)

    @property
    def is_intact(self) -> bool:
        return self.tensor is not None and version_of(self.tensor) == self._version

    @property
    def can_be_dropped(self) -> bool:
        return self.tensor is not None and self.is_intact and not is_freed(self.tensor)

    def offload(self, offloader: Offloader) -> int:
        if self.tensor is None or not (self.is_intact and offloader.takes(self.tensor)):
            return 0
        size = self.tensor.nbytes
        self.fetch, self.tensor = offloader.send_away(self.tensor), None
        return size

    def unpack(self) -> Tensor:
        if self.owner is not None:
            self.owner.needed_by = graph_task()
            if self.tensor is None and self.fetch is None:
                self.owner.recompute()
        if self.fetch is not None:
            return self.fetch()
        if self.tensor is None or not self.is_intact:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation"
            )
        return self.tensor


class _CheckpointedWeight(_Saved):
    """Stock's checkpoint saves no weight, so the user may edit one in place before backward."""

    def __init__(self, tensor: Tensor, weights: LayerWeights) -> None:
        super().__init__(None, tensor)
        self._view, self._weights = tensor, weights

    def unpack(self) -> Tensor:
        copy = None if self.is_intact else self._weights.copy_of(self._view)
        return super().unpack() if copy is None else copy


class _Argument(_Saved):
    """A tensor that a layer was called with. No version counts an edit through NumPy or DLPack."""

    def __init__(self, tensor: Tensor, checks: SampleChecks | None) -> None:
        super().__init__(None, tensor)
        self._learns, self._checks = tensor.requires_grad, checks
        is_checked = checks is not None and tensor.numel() > 0
        self._fingerprint = ordered_fingerprint(tensor) if is_checked else None

    def again(self) -> Tensor:
        if not (self.fetch or self.is_intact):
            raise RuntimeError(EDITED_INPUT)
        tensor = self.unpack().detach()
        if self._checks and self._fingerprint is not None:
            self._checks.compare_input(self._fingerprint, tensor)
        return tensor.requires_grad_(self._learns)


class Activations:
    """Autograd owns the saved tensors, and they keep this alive."""

    def __init__(
        self,
        call_number: int,
        call: LayerCall,
        states: ModuleStates,
        weights: LayerWeights,
        offloader: Offloader,
        checks: SampleChecks | None,
    ) -> None:
        self.call_number = call_number  # which the parts of one call share
        self.device, self.weights = call.main.device, weights
        self.saved_bytes = self.largest_bytes = 0
        self.can_recompute = True
        self.is_checkpointed = False  # as the user asked
        self.drops = self.offloads = False  # each tensor, as it is saved or computed again
        self.needed_by: int | None = None  # the backward pass that has begun to use them
        self._states, self._offloader, self._checks = states, offloader, checks
        self._samples: deque[tuple[weakref.ref[_Saved], Tensor]] = deque(maxlen=_SAMPLES)
        self._random, self._autocast = RandomState([self.device]), Autocast()
        self._kernels, self._decisions = AttentionKernels(), Decisions()
        arguments: dict[int, _Argument] = {}

        def hold(leaf: Any) -> Any:
            if has_storage(leaf) and id(leaf) not in arguments:
                arguments[id(leaf)] = _Argument(leaf, checks)
            return arguments.get(id(leaf), leaf)

        self._call_again = call.repeatable(hold)  # which copies a cache that is written in place
        self._input, self._arguments = arguments[id(call.main)], list(arguments.values())
        self._by_identity = arguments
        self._saved: list[weakref.ref[_Saved] | None] = []  # None for a weight, which stays

    def leave_to(self, tensor: Tensor, fetch: Fetch) -> None:
        """Lets go of an argument that something else has saved."""
        argument = self._by_identity[id(tensor)]
        argument.fetch, argument.tensor = fetch, None

    def run(self, call: LayerCall) -> Any:
        counted = weakref.WeakSet(tensor.untyped_storage() for tensor in call.plain_tensors())
        self.saved_bytes = call.main.nbytes

        def pack(tensor: Tensor) -> _Saved:
            if is_weight(tensor):
                self._saved.append(None)
                if self.is_checkpointed:
                    return _CheckpointedWeight(tensor, self.weights)
                return _Saved(None, tensor)
            if type(tensor) is Tensor and tensor.layout == torch.strided:
                storage = tensor.untyped_storage()
                size = 0 if storage in counted else storage.nbytes()
                self.saved_bytes += size
                self.largest_bytes = max(self.largest_bytes, size)
                counted.add(storage)
            saved = _Saved(self, tensor)
            self._saved.append(weakref.ref(saved))
            if self.drops:
                self._drop_with_sample(saved)
            return saved

        # Autocast's cache would keep the cast weights that are dropped here.
        with (
            torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved.unpack()),
            self._autocast.replayed(),
            self._decisions.kept(),
        ):
            output = call.run()
        if not call.is_unchanged():
            if self.drops:
                raise RuntimeError("a layer that edits its input in place cannot be recomputed")
            self.can_recompute = False
        return output

    def _living(self) -> list[_Saved]:
        return [saved for item in self._saved if item and (saved := item()) is not None]

    def drop(self) -> int:
        """Like the two below, it returns about how many bytes that frees."""
        held = [saved for saved in self._living() if saved.can_be_dropped]
        is_repeatable = self.can_recompute and all(a.fetch or a.is_intact for a in self._arguments)
        if not held or not is_repeatable or self.needed_by == graph_task():
            return 0
        self.drops = True
        for saved in held[:-_SAMPLES]:
            saved.tensor = None
        for saved in held[-_SAMPLES:]:
            self._drop_with_sample(saved)
        return self.saved_bytes

    def _drop_with_sample(self, saved: _Saved) -> None:
        tensor, saved.tensor = saved.tensor, None
        if self._checks and tensor is not None and (sample := sample_of(tensor)) is not None:
            self._samples.append((weakref.ref(saved), sample))

    def offload_input(self) -> int:
        return self._input.offload(self._offloader)

    def offload_saved(self) -> int:
        return sum(saved.offload(self._offloader) for saved in self._living())

    def before_edit(self, weight: Tensor, is_certain: bool = False) -> None:
        if weight in self.weights and self._living():
            if self.drops or (is_certain and self.is_checkpointed):
                self.weights.copy_away(weight, self._offloader)
            else:
                self.can_recompute = False  # which spares the copy, if room does not get short

    def needed_storages(self) -> set[UntypedStorage]:
        held = (argument.tensor for argument in self._arguments if argument.tensor is not None)
        return {*(tensor.untyped_storage() for tensor in held), *self.weights.by_storage()}

    def before_write(self, storage: UntypedStorage, copies: dict[Any, Tensor]) -> None:
        """`copies` lets all the layers that were given one mask share one copy of it."""
        if (weight := self.weights.by_storage().get(storage)) is not None:
            self.before_edit(weight, is_certain=True)
        for argument in self._arguments if self._living() else ():
            tensor = argument.tensor
            if tensor is not None and argument.is_intact and tensor.untyped_storage() is storage:
                if (view := _view_of(tensor)) not in copies:
                    copies[view] = tensor.detach().clone()
                argument.hold(copies[view])

    def recompute(self) -> None:
        missing = {
            place: saved
            for place, item in enumerate(self._saved)
            if item and (saved := item()) and saved.tensor is None and saved.fetch is None
        }
        places = iter(range(len(self._saved)))
        samples = {reference(): sample for reference, sample in self._samples}

        def pack(tensor: Tensor) -> None:
            saved = missing.get(place := next(places, -1))
            if saved is not None and saved.kind == (tensor.shape, tensor.dtype):
                missing.pop(place).hold(tensor)
                if self._checks and saved in samples:
                    self._checks.compare(samples[saved], tensor)
                if self.offloads:
                    saved.offload(self._offloader)
            if not missing:
                raise _HasAllError

        inputs = {id(argument): argument.again() for argument in self._arguments}
        any_tensor = inputs[id(self._input)]  # this run's own graph is never used
        with (
            _ONE_AT_A_TIME,
            self.weights.put_back(),
            self._states.applied(),
            self._random.replayed(),
            self._autocast.replayed(),
            self._decisions.kept(),
            self._kernels.replayed(),
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(pack, lambda _: any_tensor),
            contextlib.suppress(_HasAllError),
        ):
            self._call_again(lambda leaf: inputs.get(id(leaf), leaf))
        if missing:
            raise RuntimeError(ANOTHER_PATH)
