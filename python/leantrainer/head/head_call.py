"""One call of a head: what all the lazy logits derived from it have in common."""

import contextlib
import math
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from leantrainer.base.fingerprints import fingerprint
from leantrainer.compat.pytorch import saved_tensor_hooks, version_of
from leantrainer.compat.sharding import is_freed
from leantrainer.ops.accumulator import Sink
from leantrainer.ops.fused import Ranking
from leantrainer.ops.held_weights import require_unedited
from leantrainer.ops.operands import Projection
from leantrainer.report import Fallback, Fused, LeanReport

_PLUMBING = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))
_PLUMBING_PREFIXES = tuple(f"{folder}/" for folder in _PLUMBING)

# a handle's id -> the place of the hooked logits among their call's members, and the hook
OutputHooks = OrderedDict[int, tuple[int, Callable[[torch.Tensor], torch.Tensor]]]


def call_site() -> str:
    """The innermost caller outside torch and leantrainer."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PLUMBING_PREFIXES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def is_generating() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and "transformers/generation/" not in frame.f_code.co_filename:
        frame = frame.f_back
    return frame is not None


@dataclass
class Lookahead:
    """What an evaluation asked of earlier batches' logits after their loss.

    The loss's own pass then makes it too, which saves a second product with the weight.
    """

    k: int = 0
    sink_for: "Callable[[HeadCall], Sink | None] | None" = None
    on_streamed: "Callable[[HeadCall], None] | None" = None


@dataclass
class Head:
    """A head's name, its settings, and where its doings are reported."""

    name: str
    scratch: int
    report: LeanReport
    on_fallback: Callable[[Fallback], None]
    on_call: "Callable[[HeadCall], None]"
    has_plain_weight: bool  # a parameter, and so the same in each of DataParallel's replicas
    weights_are_steady: bool  # no code is about to run that might swap them
    is_wide: bool  # its logits are larger than its input, so that real ones cost something
    lookahead: Lookahead | None = None
    was_reached: bool = False  # its weights, through `.data`, in this step

    def fall_back(self, reason: str, operation: str, site: str = "") -> None:
        """A user cannot change a line of an installed library."""
        _, in_library, place = site.rpartition("-packages/")
        self.on_fallback(
            Fallback(self.name, reason, operation, place, self.is_wide and not in_library)
        )

    def note_unfused_backward(self, reason: str) -> None:
        self.report.add_fallback(Fallback(self.name, reason, "backward", has_cure=self.is_wide))


class HeadCall:
    """Holds the operands of one call of a head until its logits are made real or its step ends."""

    def __init__(
        self, head: Head, projection: Projection, in_replica: bool = False, has_copies: bool = False
    ) -> None:
        self.head = head
        self.lookahead = None if in_replica else head.lookahead
        self.projection: Projection | None = projection
        self.shape = (*projection.input.shape[:-1], projection.classes)
        self.members: list[weakref.ref[Any]] = []  # its lazy logits, oldest first
        self.scored: Projection | None = None  # the last logits whose loss was fused
        self.ranking: Ranking | None = None  # of `scored`
        self.is_real = False
        self._stock_bytes = math.prod(self.shape) * projection.dtype.itemsize
        self.overflows: list[torch.Tensor] = []  # whether each added bias left the head's range
        self.has_copies = has_copies  # of the head's weights, which may then change freely
        self.trained = [t for t in projection.tensors if t is not None and t.requires_grad]
        self.is_bypassed = False  # a fused operation takes a gradient past its logits
        self.saved_hooks = saved_tensor_hooks()
        self.output_hooks: OutputHooks | None = None  # only a sharded model's head has them
        self._versions = self._current_versions()
        is_safe = has_copies or head.weights_are_steady
        self._fingerprints = [] if is_safe else self._current_fingerprints()
        head.on_call(self)

    def living(self) -> list[Any]:
        return [lazy for member in self.members if (lazy := member()) is not None]

    def _current_versions(self) -> list[int]:
        tensors = self.projection.tensors if self.projection else ()
        return [version_of(t) for t in tensors if t is not None and not t.is_inference()]

    def _current_fingerprints(self) -> list[torch.Tensor]:
        weights = self.projection.tensors[1:] if self.projection else ()
        return [fingerprint(weight) for weight in weights if weight is not None]

    @property
    def is_fresh(self) -> bool:
        if self.projection is None or self._current_versions() != self._versions:
            return False
        return self.output_hooks is None or not is_freed(self.projection.weight)

    def check_fresh(self) -> None:
        if not self.is_fresh:
            raise RuntimeError(
                f"the logits of {self.head.name} were not computed, and now cannot be: its weights "
                "or input have changed, or its step was interrupted. Read them earlier, or use "
                "LeanConfig(fuse_head=False)"
            )

    def check_unedited(self) -> None:
        """Before the weights are read. Unlike `check_fresh`, it reads them itself."""
        self.check_fresh()
        if self._fingerprints:
            when = f"between the call of {self.head.name} and the use of its logits"
            for found, known in zip(self._current_fingerprints(), self._fingerprints, strict=True):
                require_unedited(found, known, when)

    def release(self) -> None:
        self.projection = self.scored = self.ranking = None
        self.trained = []

    def note_fused(self, operation: str, plan: str, stock_bytes: int = 0) -> None:
        """`stock_bytes` is what the operation would have taken, if that is known."""
        self._stock_bytes = max(self._stock_bytes, stock_bytes)
        if torch.is_grad_enabled():
            self.head.report.unbuilt_logits = self._stock_bytes
        self.head.report.fused[Fused(self.head.name, operation, plan)] += 1


@contextlib.contextmanager
def as_called(sources: Iterable[HeadCall]) -> Iterator[None]:
    """A weight that has been frozen since its head ran still gets that call's gradient.

    PEFT freezes an adapter for as long as it is disabled, or another is active.
    """
    frozen = [t for source in sources for t in source.trained if not t.requires_grad]
    for tensor in frozen:
        tensor.requires_grad = True
    try:
        yield
    finally:
        for tensor in frozen:
            tensor.requires_grad = False
