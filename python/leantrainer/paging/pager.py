"""Carries a placement out on a real optimizer."""

from collections.abc import Mapping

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
        placements: Mapping[torch.device, Placement],
        space: HostSpace,
        state_stays: bool = False,
        narrow: Mapping[Tensor, torch.dtype] | None = None,
    ) -> None:
        moments = optimizers.state_sizes(optimizer)
        least = min(_LEAST_BYTES, max(weight.nbytes for weight in moments) // 64 + 1)
        bucket = min(placement.bucket for placement in placements.values() if placement.bucket)
        self.optimizer = optimizer
        self.space = space
        self.queues = {place: TransferQueue(place, ring_bytes(bucket) // 2) for place in placements}
        self.state = PagedState(self.queues, space, least)
        # Without buckets, the optimizer's own step fetches each gradient as it uses it.
        self.step = None if state_stays else BucketedStep(optimizer, self.state, bucket)
        self._bucket, self._narrow = bucket, narrow or {}
        self.gradients: dict[Tensor, PagedGradient] = {}
        self._moments = {
            weight: sizes if self.step else []
            for weight, sizes in moments.items()
            if type(weight) in (nn.Parameter, Tensor) or isinstance(weight, Streamed)
            if weight.device in placements
            if weight.dtype in FLOATS and weight.nbytes >= least and weight.is_contiguous()
        }
        try:
            with setting_aside(sum(placement.disk for placement in placements.values())):
                self.follow(placements)
        except BaseException:
            self.close()
            raise
        data_watch.listen(self)

    def on_data(self, tensor: Tensor) -> None:
        """It listens only so that the watch stays on, and guards its paged tensors."""

    def follow(self, placements: Mapping[torch.device, Placement]) -> None:
        """Pages whatever the devices are not to keep. A gradient goes when it is next added to."""
        paged = {device: placement for device, placement in placements.items() if placement.bucket}
        for device, placement in paged.items():  # first, since they have the first claim on the RAM
            self.queues[device].open()
            self._keep_gradients(device, placement.gradients.device)
        for device, placement in paged.items():
            self._keep_state(device, placement.state.device)

    def _keep_gradients(self, device: torch.device, room: int) -> None:
        wide_first = sorted(self._moments, key=self._narrow.__contains__)
        sizes = {weight: weight.nbytes for weight in wide_first if weight.device == device}
        for weight in weights_beyond(room, sizes):
            if weight not in self.gradients and weight.requires_grad:
                queue, narrow = self.queues[device], self._narrow.get(weight)
                self.gradients[weight] = PagedGradient(weight, queue, self.space, narrow)

    def _keep_state(self, device: torch.device, room: int) -> None:
        here = (weight for weight in self._moments if self.step and weight.device == device)
        sizes = {weight: sum(self._moments[weight]) for weight in here if weight not in self.state}
        is_known = optimizers.is_known(self.optimizer)  # or its sizes are only a guess
        for weight in weights_beyond(room, sizes):
            entries = self.optimizer.state.get(weight, {})
            self.state.include(weight, entries, self._moments[weight] if is_known else [])

    def try_room_for_step(self, device: torch.device, working: int) -> None:
        """Allocates the state that the next step will make there, and `working` in buckets."""
        coming = [
            size
            for weight, sizes in self._moments.items()
            if weight.device == device and weight.grad is not None
            if weight not in self.state and not self.optimizer.state.get(weight)
            for size in sizes
        ]
        sizes = coming + [self._bucket] * (working // self._bucket)
        room = [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]
        room.clear()

    def could_still_page(self, with_gradients: bool) -> int:
        """In bytes."""
        state = sum(map(sum, self._moments.values())) - self.state_bytes
        gradients = sum(weight.nbytes for weight in self._moments) - self.gradient_bytes
        return state + gradients if with_gradients else state

    @property
    def gradient_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.gradients)

    @property
    def saved_bytes(self) -> int:
        """By keeping gradients narrow."""
        return sum(gradient.saved_bytes for gradient in self.gradients.values())

    @property
    def state_bytes(self) -> int:
        return sum(sum(sizes) for weight, sizes in self._moments.items() if weight in self.state)

    def close(self, lent: Mapping[torch.device, int] | None = None) -> None:
        """The optimizer keeps its paged state, which can still be read, saved and stepped.

        State that was `lent` room moves to the RAM that the gradients leave, as far as that goes.
        """
        data_watch.stop(self)
        if self.step:
            self.step.close()
        while self.gradients:
            self.gradients.popitem()[1].close()
        owed = dict(lent or {})
        for weight, sizes in self._moments.items():
            entries = self.optimizer.state.get(weight)
            is_owed = entries and owed.get(weight.device, 0) > 0 and weight not in self.state
            if is_owed and sum(sizes) <= self.space.ram_left:
                self.state.include(weight, self.optimizer.state[weight], sizes)
                owed[weight.device] -= sum(sizes)
        for queue in self.queues.values():
            queue.close()
