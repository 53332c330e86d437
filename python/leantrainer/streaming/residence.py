"""Where each streamed weight's values are, and which of them a GPU holds at the moment.

A *resident* stays on the GPU until room is needed. Any other weight is a *visitor* there, from its
first use until a weight of another layer is fetched. So all the pieces of a layer share one read,
and so do its recomputation and its backward pass.
"""

import itertools
import threading
import weakref
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from leantrainer.compat.pytorch import has_alias
from leantrainer.ops.pages import HostBuffer, HostSpace, TransferQueue
from leantrainer.streaming.files import FileRange

_BOUNCE_BYTES = 8 * 2**20
_numbers = itertools.count(1)
_RESIDENCES: "weakref.WeakValueDictionary[torch.device, Residence]" = weakref.WeakValueDictionary()


def flat_view(pages: HostBuffer, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(pages.array()).view(dtype)


@dataclass(eq=False)
class Visit:
    """What the weights of one layer have in common."""

    rank: int  # the highest is the first to leave


class Home:
    """One weight's values. They are in `on_device`, or else in `pages`, or else in `file`."""

    def __init__(self, gpu: "Residence", space: HostSpace, like: Tensor, visit: Visit) -> None:
        self.gpu, self.space, self.visit = gpu, space, visit
        self.number = next(_numbers)
        self.dtype, self.nbytes = like.dtype, like.nbytes
        self.on_device: Tensor | None = None
        self.pages: HostBuffer | None = None
        self.file: FileRange | None = None  # only while the weight is as it was loaded
        self.is_resident = self.is_ahead_of_pages = False
        self.edit_count = 0
        gpu.homes.add(self)

    def hold(self, values: Tensor) -> None:
        """Takes a contiguous tensor on the GPU, without a copy."""
        self.on_device, self.is_ahead_of_pages = values.detach().view(-1).data, True
        self.gpu.visitors.add(self)

    def take_pages(self) -> HostBuffer:
        """This comes before any edit or move, so that a full disk loses nothing."""
        if self.pages is None:
            self.pages, self.is_ahead_of_pages = self.space.allocate(self.nbytes), True
        return self.pages

    def copy_from_file(self) -> None:
        assert self.file is not None
        pages = self.space.allocate(self.nbytes)
        self.file.read(0, flat_view(pages, self.dtype))
        self.pages, self.is_ahead_of_pages = pages, False

    def reserve_pages(self) -> None:
        if self.pages is None and self.file is not None:
            self.copy_from_file()
        self.take_pages()

    def before_edit(self) -> None:
        if not self.is_resident:
            self.take_pages()
        self.is_ahead_of_pages, self.file = True, None
        self.edit_count += 1

    def arrive(self) -> Tensor:
        if self.on_device is None:
            with torch.inference_mode(False):
                values = torch.empty(
                    self.nbytes // self.dtype.itemsize, dtype=self.dtype, device=self.gpu.device
                )
            if self.pages is not None:
                self.gpu.queue.fetch(self.pages, values)
            else:
                assert self.file is not None
                self.gpu.fetch_from(self.file, values)
            self.gpu.visitors.add(self)
            self.on_device, self.is_ahead_of_pages = values, False
        return self.on_device

    def leave(self) -> int:
        """Returns the bytes that this frees. Memory that another tensor shares has to stay."""
        if self.on_device is None:
            return 0
        self.gpu.visitors.discard(self)
        if has_alias(self.on_device):
            self.is_resident = True
            return 0
        if self.file is None or (self.is_resident and self.nbytes <= self.space.ram_left):
            self.take_pages()
        if self.pages is not None and self.is_ahead_of_pages:
            self.gpu.queue.send(self.pages, self.on_device)
        self.is_resident, self.on_device = False, None
        return self.nbytes


class Residence:
    """Owns the rings of one GPU. All the streamed models there share it, and keep it alive."""

    def __init__(self, device: torch.device, ring_bytes: int) -> None:
        self.device = device
        self.queue = TransferQueue(device, ring_bytes).open()
        self.homes: weakref.WeakSet[Home] = weakref.WeakSet()
        self.visitors: weakref.WeakSet[Home] = weakref.WeakSet()
        self.kept_free = 0  # the bytes that the latest batch was given
        self.is_in_step = False  # whose activations should make way before any weight does
        self._bounce = HostBuffer(_BOUNCE_BYTES)
        self._lock = threading.RLock()  # autograd has threads of its own
        _RESIDENCES[device] = self

    @classmethod
    def on(cls, device: torch.device) -> "Residence | None":
        return _RESIDENCES.get(device)

    @staticmethod
    def everywhere() -> list["Residence"]:
        return list(_RESIDENCES.values())

    def fetch_from(self, file: FileRange, values: Tensor) -> None:
        """The ring has taken its own copy when `fetch` returns, so one buffer serves all chunks."""
        bounce = flat_view(self._bounce, values.dtype)
        for index, chunk in enumerate(values.split(len(bounce))):
            file.read(index * len(bounce), bounce[: len(chunk)])
            self.queue.fetch(self._bounce, chunk)

    def bring(self, homes: Collection[Home]) -> dict[Home, Tensor]:
        """For one operation. The host runs ahead of the GPU, so the copies overlap earlier work."""
        with self._lock:
            if any(home.on_device is None for home in homes):
                self.dismiss_visitors({home.visit for home in homes})
            return {home: home.arrive() for home in homes}

    def dismiss_visitors(self, except_of: Collection[Visit] = ()) -> int:
        visitors = [home for home in self.visitors if not home.is_resident]
        return sum(home.leave() for home in visitors if home.visit not in except_of)

    def release(self, wanted: float) -> int:
        """Sends residents away, the last layers first. Returns the bytes that this frees.

        Neighbours go together, since transformers loads a model into one block of the allocator's.
        """
        freed = 0
        with self._lock:
            residents = (home for home in self.homes if home.is_resident)
            for home in sorted(residents, key=lambda home: (-home.visit.rank, -home.number)):
                if freed < wanted:
                    freed += home.leave()
        return freed

    @property
    def largest_visit(self) -> int:
        """The bytes of the largest layer."""
        sizes: dict[Visit, int] = {}
        for home in self.homes:
            sizes[home.visit] = sizes.get(home.visit, 0) + home.nbytes
        return max(sizes.values(), default=0)

    @property
    def visiting_bytes(self) -> int:
        return sum(home.nbytes for home in self.visitors if not home.is_resident)
