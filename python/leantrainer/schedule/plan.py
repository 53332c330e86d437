"""How to run a batch, as a value, and the one function that chooses it from sizes and room."""

import math
import sys
from typing import NamedTuple

EVERY_LAYER = sys.maxsize
_TEMPORARIES = 0.5  # what a layer's backward pass takes beyond what the layer saved, as its share
_GRADIENTS_AT_ONCE = 3  # of its largest tensor's size: an operation's output and two operands
_WORST_CASE = 4 / 3  # times a layer's need, with the allocator's rounding and libraries' workspaces
_USABLE = 0.9  # of the room. A schedule at the very edge fails among the allocator's fragments


class Schedule(NamedTuple):
    rows: int  # in a micro-batch, which has a loss and a backward pass of its own
    layer_rows: int = 0  # that a layer takes at a time, or 0 for all of the micro-batch
    recomputed: int = 0  # layers, from the first
    offloads: bool = False
    cuts_length: bool = False  # of a row, in the parts of a layer that can take it in pieces

    def merged(self, other: "Schedule") -> "Schedule":
        """The leaner of the two in each respect."""
        layer_rows = min(filter(None, (self.layer_rows, other.layer_rows)), default=0)
        recomputed = max(self.recomputed, other.recomputed)
        offloads, cuts = self.offloads or other.offloads, self.cuts_length or other.cuts_length
        return Schedule(min(self.rows, other.rows), layer_rows, recomputed, offloads, cuts)

    def describe(self, batch_rows: int) -> str:
        size = f"micro-batches of {self.rows}" if self.rows < batch_rows else "the whole batch"
        if self.layer_rows:
            size = f"micro-batches of {self.layer_rows} inside the layers"
        used = {"checkpointing": self.recomputed, "offloading": self.offloads}
        means = " and ".join(name for name, is_used in used.items() if is_used)
        words = f"{size} with {means}" if means else size
        return f"{words}, and rows cut along their length" if self.cuts_length else words


class Sizes(NamedTuple):
    """What one pass of a batch through a stack of like layers takes, in bytes."""

    rows: int
    layers: int
    saved: int  # for backward by one layer, with its input
    input: int
    loss: int = 0
    gradients: int = 0  # that backward has still to allocate
    tokens: int = 0
    largest: int = 0  # of the tensors that one layer saved

    @property
    def temporaries(self) -> float:
        """The most in a layer's backward. A fused one saves less, but has gradients as large."""
        return max(_TEMPORARIES * self.saved, _GRADIENTS_AT_ONCE * self.largest)

    def of_one_row(self) -> "Sizes":
        per_row = (size // self.rows for size in (self.saved, self.input, self.loss, self.largest))
        saved, input, loss, largest = per_row
        return Sizes(1, self.layers, saved, input, loss, largest=largest)


def evenly(rows: int, most: float) -> int:
    """The size of the fewest equal parts of `rows` that have at most `most`, and at least one."""
    return math.ceil(rows / math.ceil(rows / max(int(min(most, rows)), 1)))


def choose(sizes: Sizes, room: int, splits_loss: bool, splits_layers: bool) -> Schedule:
    """The cheapest schedule that fits `room`, or else the leanest.

    Micro-batches repeat no work. Recomputing costs a layer's forward pass, and offloading a copy.
    """
    rows, layers, saved, input, loss, gradients, *_ = sizes
    one_layer = saved + sizes.temporaries
    worst_layer = _WORST_CASE * one_layer
    # A step that is split at its loss can run again, so it need not allow for the worst.
    if max(layers * saved + loss, gradients + (saved if splits_loss else worst_layer)) <= room:
        return Schedule(rows)
    if splits_loss and rows > 1:
        whole = layers * saved + max(loss, _TEMPORARIES * saved)
        # All but the first run beside the gradients.
        most = min(rows * _USABLE * (room - gradients) / whole, rows - 1)
        if most >= 1:
            return Schedule(evenly(rows, most))
        return choose(sizes.of_one_row(), room - gradients, False, False)
    beside = max(gradients, min(layers * input, room / 2)) + 2 * input
    # Backward cannot split a layer any further, and smaller parts repeat no more work.
    fitting = rows * _USABLE * (room - beside) / max(worst_layer, 1)
    at_a_time = evenly(rows, fitting / 2) if splits_layers and fitting < rows else rows
    share = at_a_time / rows
    # The last layers are the ones to keep: backward is done with them before it recomputes any.
    spare = _USABLE * room - layers * input - max(loss, sizes.temporaries * share)
    kept = min(max(int(spare // max(saved - input, 1)), 0), layers)
    offloads = layers * input + max(loss, one_layer * share) > room
    # Only for a layer that may not fit otherwise, since the pieces draw other dropout masks.
    cuts = worst_layer * share + gradients + 2 * input > room
    return Schedule(rows, at_a_time if at_a_time < rows else 0, layers - kept, offloads, cuts)


class SizeLimit:
    """The most input numbers to take at once, so that one long batch does not slow short ones."""

    def __init__(self) -> None:
        self._most = math.inf

    @property
    def is_set(self) -> bool:
        return self._most < math.inf

    def rows_for(self, rows: int, row_size: float) -> int:
        return evenly(rows, self._most / max(row_size, 1))

    def lower(self, rows: int, row_size: float) -> None:
        self._most = min(self._most, rows * max(row_size, 1))
