"""Carries a placement out on a real optimizer."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from leantrainer.base import data_watch
from leantrainer.base.progress import setting_aside
from leantrainer.base.streamed import Streamed
from leantrainer.ops.pages import FLOATS, HostSpace, TransferQueue
from leantrainer.paging import optimizers
from leantrainer.paging.gradients import PagedGradient
from leantrainer.paging.placement import Placement, ring_bytes
from leantrainer.paging.state import PagedState
from leantrainer.paging.stepping import BucketedStep

_LEAST_BYTES = 32 * 2**10  # a bias or a norm's weight is not worth a slot of the ring


def weights_beyond(room: int, sizes: dict[Tensor, int]) -> list[Tensor]:
    """The weights that are left when the first have filled `room`.

    Those are the best to keep: backward finishes them last, with no work left to hide a copy.
    """
    left = []
    for weight, size in sizes.items():
        if 0 < size <= room:
            room -= size
        else:
            left.append(weight)
    return left


class Pager:
    """Owns the rings and the hooks of one paged run, from its start until `close`."""

    def __init__(
        self,
        optimizer: Optimizer,
        device: torch.device,
        placement: Placement,
        space: HostSpace,
        state_stays: bool = False,
    ) -> None:
        moments = optimizers.state_sizes(optimizer)
        least = min(_LEAST_BYTES, max(weight.nbytes for weight in moments) // 64 + 1)
        self.optimizer = optimizer
        self.space = space
        self.queue = TransferQueue(device, ring_bytes(placement.bucket) // 2).open()
        self.state = PagedState(self.queue, space, least)
        # Without buckets, the optimizer's own step fetches each gradient as it uses it.
        self.step = None if state_stays else BucketedStep(optimizer, self.state, placement.bucket)
        self.gradients: dict[Tensor, PagedGradient] = {}
        self._moments = {
            weight: sizes if self.step else []
            for weight, sizes in moments.items()
            if type(weight) in (nn.Parameter, Tensor) or isinstance(weight, Streamed)
            if weight.device == device
            if weight.dtype in FLOATS and weight.nbytes >= least and weight.is_contiguous()
        }
        try:
            with setting_aside(placement.disk):
                self.keep(placement.gradients.device, placement.state.device)
        except BaseException:
            self.close()
            raise
        data_watch.listen(self)

    def on_data(self, tensor: Tensor) -> None:
        """It listens only so that the watch stays on, and guards its paged tensors."""

    def keep(self, gradient_bytes: int, state_bytes: int) -> None:
        """Pages whatever lies beyond these sizes. A gradient goes when it is next added to."""
        sizes = {weight: weight.nbytes for weight in self._moments}
        gradients = [
            weight
            for weight in weights_beyond(gradient_bytes, sizes)
            if weight not in self.gradients and weight.requires_grad
        ]
        for weight in gradients:  # first, since they have the first claim on the RAM
            self.gradients[weight] = PagedGradient(weight, self.queue, self.space)
        sizes = {weight: sum(moments) for weight, moments in self._moments.items() if self.step}
        states = [
            weight for weight in weights_beyond(state_bytes, sizes) if weight not in self.state
        ]
        is_known = optimizers.is_known(self.optimizer)  # or its sizes are only a guess
        for weight in states:
            entries = self.optimizer.state.get(weight, {})
            self.state.include(weight, entries, self._moments[weight] if is_known else [])

    def could_still_page(self, with_gradients: bool) -> int:
        """In bytes."""
        state = sum(map(sum, self._moments.values())) - self.state_bytes
        gradients = sum(weight.nbytes for weight in self._moments) - self.gradient_bytes
        return state + gradients if with_gradients else state

    @property
    def gradient_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.gradients)

    @property
    def state_bytes(self) -> int:
        return sum(sum(sizes) for weight, sizes in self._moments.items() if weight in self.state)

    def close(self) -> None:
        """The optimizer keeps its paged state, which can still be read, saved and stepped."""
        data_watch.stop(self)
        if self.step:
            self.step.close()
        while self.gradients:
            self.gradients.popitem()[1].close()
        self.queue.close()
