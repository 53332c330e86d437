"""Which of a model's weights would be streamed, by the rules that the trainer follows."""

from typing import NamedTuple

from torch import nn

from leantrainer.base.batches import Batch
from leantrainer.estimation.quantized import QuantizedLinear
from leantrainer.streaming import admission, room


class StreamedWeights(NamedTuple):
    """In bytes."""

    ram: int = 0
    files: int = 0  # that they were loaded from, or for trained weights and on a CPU, ours
    working: int = 0  # of the device, for the rings and the layer that is visiting
    are_trained: bool = False

    @property
    def size(self) -> int:
        return self.ram + self.files

    @property
    def freed(self) -> int:
        return self.size - self.working


class Streamable:
    """What streaming could do for one model on one device."""

    def __init__(self, model: nn.Module, capacity: int, is_gpu: bool) -> None:
        self._model, self._capacity, self._is_gpu = model, capacity, is_gpu
        packed = [m for m in model.modules() if isinstance(m, QuantizedLinear)]
        four_bit = {part.weight for part in packed if part.quantization.bits == 4}
        layers = admission.layers_to_stream(
            model, capacity, lambda weight: weight in four_bit or admission.is_streamable(weight)
        )
        weights = [weight for layer in layers for weight in layer]
        self.size = sum(weight.nbytes for weight in weights)
        self._are_trained = any(weight.requires_grad for weight in weights)
        self._largest_layer = max((sum(w.nbytes for w in layer) for layer in layers), default=0)
        largest = max((weight.nbytes for weight in weights), default=0)
        self._rings = 2 * room.ring_bytes(largest, capacity)

    def from_the_start(self, weights: int, batch: Batch, scratch: int) -> int:
        """The bytes that leave before the first step, given those of all the weights."""
        free = self._capacity - weights
        if not self._is_gpu:
            return self.size if free <= 0 else 0
        if not room.needs_streaming(self.size, free):
            return 0
        work = room.work_of(self._model, batch, training=True)
        wanted = room.room_to_leave(work, self._largest_layer, scratch, self._capacity)
        return min(wanted + self._rings - free, self.size)

    def to_free(self, wanted: int) -> int:
        return (
            min(wanted + self._largest_layer + self._rings, self.size)
            if self._is_gpu
            else self.size
        )

    def placed(self, size: int, ram_room: int) -> StreamedWeights:
        if not (size and self._is_gpu):
            return StreamedWeights(files=size, are_trained=self._are_trained)
        ram, working = min(size, ram_room), self._largest_layer + self._rings
        return StreamedWeights(ram, size - ram, working, self._are_trained)
