"""Decides from sizes alone what stays on the device, and what goes to RAM and to disk."""

from dataclasses import dataclass, replace
from typing import NamedTuple

_MIB = 2**20
_LARGEST_BUCKET = 64 * _MIB
_SMALLEST_BUCKET = _MIB
_STEP_COPIES = 6  # of a bucket: its gradients, two moments, and an optimizer's temporaries
_LEAST_FOR_ACTIVATIONS = 1 / 4  # of the room, when the other choice is the disk
_LEAST_TAKEN_BACK = 8  # buckets


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What training takes beyond the weights, in bytes."""

    gradients: int
    state: int
    largest: int  # the largest single gradient
    step_temporaries: int = 0  # of the optimizer's step, when it updates all weights at once
    activations: int = 0  # the least that a batch takes, with autocast's copies of the weights
    accumulation: int = 1  # batches to a step
    gradients_stay: bool = False  # as under DDP, which reduces them on the device
    state_stays: bool = False  # for an optimizer that cannot take a few weights at a time
    narrow: int = 0  # the gradients that two bytes a value are likely to hold, at their full size
    is_sliced: bool = False  # the optimizer's step takes no more than a bucket of any weight

    @property
    def unpaged(self) -> int:
        """The least that a run takes without paging, so that a run which fits is never paged."""
        in_forward = self.activations + (self.gradients if self.accumulation > 1 else 0)
        return self.state + max(self.gradients + self.step_temporaries, in_forward)


class Tiers(NamedTuple):
    """Bytes in each tier."""

    device: int
    ram: int = 0
    disk: int = 0

    @property
    def paged(self) -> int:
        return self.ram + self.disk


@dataclass(frozen=True)
class Placement:
    """Where a run keeps its gradients and its optimizer's state."""

    gradients: Tiers
    state: Tiers
    accumulation: int = 1
    bucket: int = 0  # the bytes of weights that the optimizer updates at a time
    working: int = 0  # what paging itself takes of the device: the rings, and a bucket's step
    saved: int = 0  # by keeping gradients narrow. Their tiers count what is left
    lent: int = 0  # to the state on the device, out of what activations may ask for

    @property
    def is_paged(self) -> bool:
        return self.gradients.paged + self.state.paged > 0

    @property
    def device(self) -> int:
        return self.gradients.device + self.state.device

    @property
    def ram(self) -> int:
        return self.gradients.ram + self.state.ram

    @property
    def disk(self) -> int:
        return self.gradients.disk + self.state.disk

    @property
    def moved(self) -> int:
        """Bytes a step, both ways together. A gradient makes one round trip for each batch."""
        return 2 * (self.accumulation * self.gradients.paged + self.state.paged)

    @property
    def moved_on_disk(self) -> int:
        """The part of `moved` that is written to the disk or read from it."""
        return 2 * (self.accumulation * self.gradients.disk + self.state.disk)

    def taking_back(self) -> "Placement":
        """With a part of what was lent on disk after all."""
        size = min(max(self.lent // 4, _LEAST_TAKEN_BACK * self.bucket), self.lent)
        state = Tiers(self.state.device - size, self.state.ram, self.state.disk + size)
        return replace(self, state=state, lent=self.lent - size)

    def widened(self) -> "Placement":
        """For a batch that runs in parts, whose gradients' sums take all four bytes."""
        gradients = self.gradients._replace(disk=self.gradients.disk + self.saved)
        return replace(self, gradients=gradients, saved=0)


def _share_out(size: int, device_room: int, ram_room: int) -> Tiers:
    device = min(size, max(device_room, 0))
    ram = min(size - device, max(ram_room, 0))
    return Tiers(device, ram, size - device - ram)


def ring_bytes(bucket: int) -> int:
    """Of the two rings together, on a GPU. They take as much again of pinned RAM."""
    return 6 * bucket


def place(
    needs: Needs,
    device_room: int,
    ram_room: int,
    offload: bool | str = "auto",
    spares_disk: bool = False,
) -> Placement:
    """`device_room` is what the weights leave, and `offload` is LeanConfig's `offload_state`.

    When the device is the CPU, its memory is the RAM, so `ram_room` is 0. `spares_disk` is for a
    run on a GPU whose steps recover from a shortage.
    """
    if offload is False or (offload == "auto" and needs.unpaged <= device_room):
        return Placement(Tiers(needs.gradients), Tiers(needs.state), needs.accumulation)
    bucket = min(device_room // 64, needs.gradients, _LARGEST_BUCKET)
    bucket = max(bucket // _MIB * _MIB, _SMALLEST_BUCKET)
    working = ring_bytes(bucket) + _STEP_COPIES * bucket
    # Backward holds three copies of a tied weight's gradient at once. Half of the room goes to
    # activations in any case, since computing them twice costs more than these copies do.
    reserved = max(working + needs.activations + 3 * needs.largest, device_room // 2)
    kept = needs.state if needs.state_stays else 0
    spare = 0 if offload is True else device_room - reserved - kept
    # Gradients come first in each tier: they travel once a batch, and the state once a step.
    gradients = _share_out(
        needs.gradients, needs.gradients if needs.gradients_stay else spare, ram_room
    )
    state = _share_out(needs.state, kept or spare - gradients.device, ram_room - gradients.ram)
    placement = Placement(gradients, state, needs.accumulation, bucket, working)
    if not (spares_disk and placement.disk) or needs.gradients_stay or needs.state_stays:
        return placement
    # The disk costs far more than recomputing does. A schedule can make do with the layers' inputs.
    least = max(int(_LEAST_FOR_ACTIVATIONS * device_room), 2 * needs.largest)
    lends = needs.is_sliced and offload is not True
    most = device_room - ring_bytes(bucket) - least if lends else 0
    return _off_the_disk(placement, needs, max(most, placement.device), ram_room)


def _off_the_disk(usual: Placement, needs: Needs, device_room: int, ram_room: int) -> Placement:
    """Only state takes more of the device than is usual, since it can leave at any time."""
    # A narrow gradient takes twice as much of the device as of the host, so it has the last claim.
    claim = max(needs.gradients - needs.narrow, device_room - needs.state)
    kept = min(usual.gradients.device, claim if needs.is_sliced else needs.gradients)
    saved = min(needs.narrow, needs.gradients - kept) // 2
    gradients = _share_out(needs.gradients - saved, kept, ram_room)
    # Whole tensors do not fill a tier exactly.
    beyond_ram = needs.state - (ram_room - gradients.ram) + usual.bucket
    wanted = min(max(beyond_ram, usual.state.device), device_room - kept)
    state = _share_out(needs.state, wanted, ram_room - gradients.ram)
    lent = state.device - usual.state.device
    return replace(usual, gradients=gradients, state=state, saved=saved, lent=lent)


def ram_for_paging(available: int, processes: int = 1) -> int:
    """A quarter is left for the pinned rings, the data, the predictions and the disk's cache."""
    return available * 3 // (4 * processes)
