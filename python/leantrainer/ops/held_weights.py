"""A head's weights as a fused operation found them, for a backward pass that comes after an edit.

Stock saves the probabilities, and multiplies their gradient by whatever the weight's memory holds
by then. We have to make the probabilities again, and so need the old values too.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from leantrainer.base.fingerprints import fingerprint
from leantrainer.compat import pytorch

DOUBLE_BACKWARD = "a double backward needs the real logits"
_EDITED = "its weight was edited between the loss and backward, which needs the real logits"

_awaiting_backward: "weakref.WeakSet[HeldWeights]" = weakref.WeakSet()
_lock = threading.Lock()  # DataParallel's threads share that set
_guards: list[None] = []
_unread: list[tuple[Tensor, torch.cuda.Event, str]] = []  # on their way from a GPU


def edited_error(when: str) -> RuntimeError:
    return RuntimeError(
        f"The head's weights were edited {when}, and the fused loss has no copy of their old "
        "values. Edit them as `weight.data` at that point, and not through an earlier alias, or "
        "use LeanConfig(fuse_head=False)"
    )


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """For a step of the user's code. Each guard costs a read of the weight."""
    _guards.append(None)
    try:
        yield
    finally:
        _guards.pop()


def is_guarded() -> bool:
    return bool(_guards)


def require_unedited(found: Tensor, known: Tensor, when: str) -> None:
    """Compares two checksums. In a guarded step, a GPU's answer is left to `check_edits`."""
    if _guards and known.is_cuda:
        differs = (found != known).any().to("cpu", non_blocking=True)
        _unread.append((differs, torch.cuda.current_stream(known.device).record_event(), when))
    elif not torch.equal(found, known):
        raise edited_error(when)


def check_edits() -> None:
    """It must come before an optimizer steps. It does not wait for the GPU's later work."""
    unread, _unread[:] = list(_unread), []
    for differs, arrival, when in unread:
        arrival.synchronize()
        if differs:
            raise edited_error(when)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def preserve_weights(weights: Iterable[Tensor]) -> None:
    """They are about to change, so operations whose backward is still to come copy them."""
    with _lock:
        if awaiting := list(_awaiting_backward):
            plain = (item for item in weights if type(item) is nn.Parameter)
            addresses = {_address(item) for item in plain if item.layout == torch.strided}
            for held in awaiting:
                held.preserve(addresses)


class HeldWeights:
    """Lives as long as one operation's node. Each head's operands begin: input, weight, bias."""

    def __init__(self, operands: Sequence[Any], dtypes: Sequence[torch.dtype]) -> None:
        """`dtypes` has one entry for each head: that of its product."""
        starts = range(0, len(operands), len(operands) // len(dtypes))
        # Stock multiplies by the weight's own memory, unless it has cast the weight.
        self._uncast = {
            start + 1
            for start, dtype in zip(starts, dtypes, strict=True)
            if operands[start + 1].dtype == dtype and operands[start].requires_grad
        }
        weights = {at: operands[at] for start in starts for at in (start + 1, start + 2)}
        weights = {at: weight for at, weight in weights.items() if weight is not None}
        # Setting a parameter's `.data` leaves its old memory to this alias. Any other tensor may
        # be a temporary, which a checkpoint must be able to drop.
        self._aliases = {at: w.detach() for at, w in weights.items() if type(w) is nn.Parameter}
        self._weights = {at: weakref.ref(self._aliases.get(at, w)) for at, w in weights.items()}
        is_checked = _guards and torch.is_grad_enabled()  # or the head has made copies
        self._fingerprints = {at: fingerprint(w) for at, w in weights.items() if is_checked}
        self._versions = {at: pytorch.version_of(alias) for at, alias in self._aliases.items()}
        self._copies: dict[int, Tensor] = {}
        with _lock:
            _awaiting_backward.add(self)

    def preserve(self, addresses: set[int]) -> None:
        for at, reference in self._weights.items():
            weight = reference()
            if weight is not None and at not in self._copies and _address(weight) in addresses:
                with torch.inference_mode(False):
                    self._copies[at] = weight.detach().clone()

    def check_rows(self, weight: Tensor, at: int, rows: Tensor) -> None:
        """Before a few rows of the weight or bias that is operand `at` are read again."""
        if (known := self._fingerprints.get(at)) is not None:
            is_few = len(rows) < len(weight)
            found = fingerprint(weight[rows] if is_few else weight)
            require_unedited(
                found, known[rows] if is_few else known, "between two uses of its logits"
            )

    def check_versions(self) -> None:
        """Comes before autograd's own check, whose words would blame a step that stock can run."""
        if any(pytorch.version_of(self._aliases[at]) != v for at, v in self._versions.items()):
            raise edited_error("in place between the loss and backward")

    def as_they_were(self, operands: Sequence[Any]) -> list[Any]:
        """In backward, the saved operands with the values that gave the result."""
        if not pytorch.keeps_graph():
            with _lock:
                _awaiting_backward.discard(self)
        old = [self._copies.get(at, self._aliases.get(at, t)) for at, t in enumerate(operands)]
        for at, known in self._fingerprints.items():
            require_unedited(fingerprint(old[at]), known, "between the loss and backward")
        return old

    def differ_from(self, operands: Sequence[Any]) -> bool:
        """Whether an operand no longer has the values that were preserved for it."""
        return any(not torch.equal(operands[at], old) for at, old in self._copies.items())

    def _edited(self, operands: Sequence[Any]) -> dict[int, Tensor]:
        now = {at: self._aliases.get(at, operands[at]) for at in self._uncast & self._copies.keys()}
        return {at: item for at, item in now.items() if not torch.equal(item, self._copies[at])}

    def why_unfused(self, operands: Sequence[Any]) -> str | None:
        if torch.is_grad_enabled():
            return DOUBLE_BACKWARD
        return _EDITED if self._edited(operands) else None

    def unfused_gradients(
        self,
        operands: Sequence[Any],
        needs: Sequence[bool],
        results_of: Callable[[list[Any]], list[tuple[Tensor, Tensor | None]]],
    ) -> list[Tensor | None]:
        """Through PyTorch. `results_of` operands gives each result with its upstream gradient."""
        create_graph, old = torch.is_grad_enabled(), self.as_they_were(operands)
        with torch.enable_grad():
            # Aliases stop the search here: a tied weight also lies upstream of the input.
            aliases: list[Any] = [t if t is None else t.view_as(t) for t in operands]
            for at, alias in enumerate(aliases):
                if alias is not None and _address(alias) != _address(old[at]):
                    aliases[at] = alias.clone()
                    aliases[at].data.copy_(old[at])
            used = [(y, up) for y, up in results_of(aliases) if y.requires_grad and up is not None]
        for at, edited in self._edited(operands).items():
            aliases[at].data.copy_(edited)
        wanted = [alias for alias, is_needed in zip(aliases, needs, strict=True) if is_needed]
        results, upstreams = zip(*used, strict=True)
        found = iter(torch.autograd.grad(results, wanted, upstreams, create_graph=create_graph))
        return [next(found) if is_needed else None for is_needed in needs]
