"""How much of a GPU the streamed weights leave free. `estimate` asks too."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from leantrainer.schedule.layers import find_layers

_LARGEST_RING = 192 * 2**20
_ONE_LAYER = 40  # hidden states, for what a layer saves and its backward pass takes
_WHOLE_BATCH, _ONE_ROW = 5, 10  # hidden states that even the leanest schedule holds of each
_COPIES_FOR_TRAINING = 4  # of a trained weight: its gradient, two moments and a temporary


class Work(NamedTuple):
    """What a batch brings. A hidden state is its tokens times the model's width, in bytes."""

    hidden_state: int = 0
    rows: int = 1
    layers: int = 0  # whose inputs are kept for backward
    trained: int = 0  # the bytes of the trained weights
    largest_trained: int = 0


def work_of(model: nn.Module, batch: object, training: bool) -> Work:
    """Only a batch of tokens shows the size of its hidden states."""
    trained = [w.nbytes for w in model.parameters() if training and w.requires_grad]
    layers = len(find_layers([model])) if training else 0
    work = Work(layers=layers, trained=sum(trained), largest_trained=max(trained, default=0))
    items = batch.items() if isinstance(batch, Mapping) else ()
    ids = [x for key, x in items if str(key).endswith("input_ids") and isinstance(x, Tensor)]
    tables = [part.weight for part in model.modules() if isinstance(part, nn.Embedding)]
    if not (ids and tables):
        return work
    table = max(tables, key=len)
    size = sum(x.numel() for x in ids) * table.shape[1] * table.itemsize
    return work._replace(hidden_state=size, rows=max(len(ids[0]), 1))


def needs_streaming(weights: int, free: int) -> bool:
    """`free` is what they would leave. With less than this, not even a tiny step is likely."""
    return free < weights // 16


def ring_bytes(largest_weight: int, capacity: int) -> int:
    """For each direction. The next weight should fit, to arrive while the last is in use."""
    return min(largest_weight, capacity // 64, _LARGEST_RING)


def room_to_leave(work: Work, largest_layer: int, scratch: int, capacity: int) -> int:
    """Enough to checkpoint every layer. Beyond a fifth of the GPU, the schedule makes do."""
    state = work.hidden_state
    least = _WHOLE_BATCH * state + _ONE_ROW * state // work.rows
    activations = max(min((work.layers + _ONE_LAYER) * state, capacity // 5), least)
    when_paged = capacity // 8 + 3 * work.largest_trained
    training = min(_COPIES_FOR_TRAINING * work.trained, when_paged)
    return largest_layer + min(scratch, capacity // 16) + activations + training + capacity // 32
