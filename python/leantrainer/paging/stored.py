"""The values of one tensor, while they are off the device."""

import os

import torch
from torch import Tensor

from leantrainer.ops.pages import HostBuffer, TransferQueue, norm_of


class Stored:
    """Owns one tensor's pages, and lives as long as any `PagedTensor` that stands in for it.

    A gradient also has `squares`. It then knows its norm, and puts off multiplications until the
    values next pass through a GPU, so that unscaling and clipping move nothing. On a CPU they are
    not put off, since code can read the pages there without asking.
    """

    def __init__(
        self,
        queue: TransferQueue,
        pages: HostBuffer,
        dtype: torch.dtype,
        squares: Tensor | None = None,
    ) -> None:
        self.queue = queue
        self.pages = pages
        self.dtype = dtype
        self.elements = pages.size // dtype.itemsize
        self.squares = squares
        self.factors: Tensor | None = None  # since `squares` was taken
        self.is_being_loaded = False  # then nobody else has seen it
        self._process = os.getpid()

    @property
    def _put_off(self) -> Tensor | None:
        return None if self.queue.device.type == "cpu" else self.factors

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                "This gradient or optimizer state is paged by the parent process, which may change "
                "it at any time, so a forked child cannot use it. Clone it before the fork."
            )

    def read(self, start: int = 0, end: int | None = None) -> Tensor:
        """A flat copy on the device."""
        self._check_process()
        count = (self.elements if end is None else end) - start
        values = torch.empty(count, dtype=self.dtype, device=self.queue.device)
        return self.queue.fetch(self.pages, values, start * self.dtype.itemsize, self._put_off)

    def write(self, values: Tensor) -> None:
        self._check_process()
        self.queue.send(self.pages, values, squares=self.squares)
        self.factors = None

    def write_part(self, values: Tensor, start: int) -> None:
        """Parts come in order and cover the whole. The later ones can be read in the meantime."""
        self._check_process()
        self.queue.send(self.pages, values, start * self.dtype.itemsize)
        if start + values.numel() == self.elements:
            self.squares = self.factors = None

    def add(self, values: Tensor) -> None:
        assert self.squares is not None
        self._check_process()
        self.queue.add(self.pages, values, self._put_off, self.squares)
        self.factors = None

    def multiply(self, factor: Tensor | float) -> None:
        new = torch.as_tensor(factor, dtype=torch.float32, device=self.queue.device).view(1)
        self._check_process()
        if new.is_cpu and new.item() != 1:
            self.queue.fetch(self.pages, self.raw(), 0, new)
        self.factors = new.clone() if self.factors is None else torch.cat([self.factors, new])

    def norm(self) -> tuple[Tensor, Tensor]:
        """The norm, and 1.0 if any value is not finite."""
        assert self.squares is not None
        return norm_of(self.squares, self.factors)

    def on_host(self) -> Tensor:
        """A flat CPU tensor, which is the pages themselves where it can be."""
        if self._put_off is not None:
            return self.read().cpu()
        self._check_process()
        self.queue.flush()
        return self.raw()

    def raw(self) -> Tensor:
        """The pages as they are, without what is put off or still on its way."""
        return torch.from_numpy(self.pages.array()).view(self.dtype)
