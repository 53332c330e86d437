"""A head's weights and inputs as one evaluation saw them, and the logits that they give."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from leantrainer.base import host
from leantrainer.base.nested import PADDING, stored_dtype
from leantrainer.base.oom import Attempt
from leantrainer.base.progress import progress, setting_aside
from leantrainer.base.sizes import format_size
from leantrainer.config import LeanConfig
from leantrainer.ops.fused import fused_loss
from leantrainer.ops.host_store import budget_of, disk_room, ram_left
from leantrainer.ops.operands import Objective, Projection
from leantrainer.ops.pages import HostBuffer
from leantrainer.ops.self_check import failed_self_check
from leantrainer.ops.temporaries import in_plain_memory, spilling_arrays
from leantrainer.ops.unfused import unfused_logits
from leantrainer.report import LeanReport

NO_ROW = -1  # stands for a position that only padding fills
COMPUTING = "Computing lazy predictions"
_KEPT_TILES = 2
_TILES_IN_SCRATCH = _KEPT_TILES + 2  # the operation needs room too
_MOST_LOSS_ROWS = 4096  # more would take memory and gain no speed
_HOST = torch.device("cpu")


def packed_input(projection: Projection) -> Tensor:
    """NumPy has no bfloat16, so its bits travel as float16's, at half the size of widening them."""
    input = projection.input.detach().to(projection.dtype).contiguous()
    return input.view(torch.float16) if input.dtype == torch.bfloat16 else input


class HeadCopy:
    """Owns a copy of a head's weights on the host, for as long as its predictions are held."""

    def __init__(
        self,
        projection: Projection,
        dtype: torch.dtype,
        config: LeanConfig,
        folder: Path | None,
        report: LeanReport,
    ) -> None:
        """`dtype` is that of the logits that the model returned."""
        weight, bias = (
            None if tensor is None else tensor.detach().to(_HOST, projection.dtype, copy=True)
            for tensor in (projection.weight, projection.bias)
        )
        assert weight is not None
        self._on_host = Projection(
            weight[:0], weight, bias, projection.dtype, projection.scale, projection.softcap
        )
        self._on_device: Projection | None = None
        self._device = projection.input.device
        self._has_computed = False
        self._holders = 0
        self._model_dtype = dtype
        self._config, self._folder, self._report = config, folder, report
        self.dtype = stored_dtype(dtype)
        self.classes = projection.classes
        self.nbytes = weight.nbytes
        self.spoiled = ""  # why a change to its predictions was lost, if one was
        # Oldest first. They are the head's, since batches that are kept apart each have their own.
        self.recent_tiles: dict[tuple[object, int], Tensor] = {}
        self.tile_bytes = config.scratch_bytes // _TILES_IN_SCRATCH
        self.tile_rows = max(self.tile_bytes // (4 * self.classes), 1)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Once they are on the device, the weights stay there until the outermost block ends."""
        self._holders += 1
        try:
            yield
        finally:
            self._holders -= 1
            if not self._holders:
                self._on_device = None

    def raise_if_spoiled(self) -> None:
        if self.spoiled:
            raise RuntimeError(self.spoiled)

    def _uploaded(self) -> Projection:
        _, weight, bias = self._on_host.tensors
        bias = None if bias is None else bias.to(self._device)
        return replace(self._on_host, weight=weight.to(self._device), bias=bias)

    def _projection(self, hidden: np.ndarray) -> Projection:
        if self._on_device is None:
            # Another device would round otherwise, so it cannot change after the first use.
            with Attempt(lambda: self._device, not self._has_computed) as attempt:
                self._on_device = self._uploaded()
            if attempt.finish():
                self._report.add_note(
                    f"The GPU has no room for a copy of the head ({format_size(self.nbytes)}), "
                    "so the CPU computes the lazy predictions."
                )
                self._device = _HOST
        self._has_computed = True
        projection = self._on_device or self._on_host
        return replace(
            projection, input=torch.from_numpy(hidden).view(projection.dtype).to(self._device)
        )

    def logits(self, hidden: np.ndarray) -> Tensor:
        with self.held():
            logits = unfused_logits(self._projection(hidden))
            return logits.to(self._model_dtype).to(_HOST).to(self.dtype)

    @property
    def fuses_losses(self) -> bool:
        return failed_self_check(self._device, "loss", self._on_host.dtype) is None

    def losses(self, hidden: np.ndarray, objective: Objective) -> Tensor:
        projection = self._projection(hidden)
        scratch = self._config.scratch_bytes
        return fused_loss(projection, objective.to(self._device), scratch)[0].to(_HOST)

    def memory_room(self) -> int:
        return min(ram_left(self._config, self._report), host.available_memory() // 2)

    def allocate(self, shape: tuple[int, ...], like: Tensor, use: str, span: int = 0) -> Tensor:
        """An empty result in RAM, or else on disk, or an error that names `use`.

        With a `span`, it is that many elements in a row, for the caller to lay out.
        """
        layout = (span,) if span else shape
        size = math.prod(layout) * like.element_size()
        if size <= self.tile_bytes or not like.is_cpu:
            return like.new_empty(layout)
        memory = self.memory_room()
        disk = disk_room(self._folder, budget_of(self._config, self._report))
        if size > max(memory, disk):
            raise MemoryError(
                f"{use} needs {format_size(size)} of the lazy predictions at once, of shape "
                f"{shape}, but there is room for {format_size(memory)} in RAM and "
                f"{format_size(disk)} on disk. Reduce them over the classes first, as argmax "
                "does; take a few rows at a time; or set LeanConfig(spill_dir=...) to a larger disk"
            )
        if size > memory:  # NumPy would keep the GIL meanwhile, and so the progress bar waiting
            with setting_aside(size):
                raw = HostBuffer(size, self._folder).array()
        else:
            with spilling_arrays(memory, self._folder):
                raw = np.empty(size, np.uint8)
        return torch.from_numpy(raw).view(like.dtype).view(layout)


class StoredLogits:
    """The logits of one output, numbered by row without the padding.

    A row is always computed in the same tile, so it has the same bits however it is reached.
    Otherwise a logit might not equal itself, and a count of those above it would be wrong.
    """

    def __init__(self, head: HeadCopy, hidden: np.ndarray, best: np.ndarray) -> None:
        """`best` is each position's argmax, or padding."""
        self.head = head
        self._hidden = hidden.reshape(-1, hidden.shape[-1])
        self._positions = positions = np.flatnonzero(best != PADDING)
        self._best = np.append(best.reshape(-1)[positions], 0)  # NO_ROW's classes all tie
        self.row_at = np.full(best.size, NO_ROW)
        self.row_at[positions] = np.arange(len(positions))
        self._key = object()

    def _tile(self, number: int) -> Tensor:
        recent, size = self.head.recent_tiles, self.head.tile_rows
        tile = recent.pop((self._key, number), None)
        if tile is None:
            for key in list(recent)[: 1 - _KEPT_TILES]:
                recent.pop(key, None)
            tile = self.head.logits(self._hidden[self._positions[number * size :][:size]])
        recent[self._key, number] = tile
        return tile

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        with self.head.held(), in_plain_memory(), torch.no_grad():
            yield

    def read(self, rows: np.ndarray) -> Tensor:
        head = self.head
        tiles, places = np.divmod(rows, head.tile_rows)
        wanted = np.unique(tiles[rows != NO_ROW]).tolist()
        if len(wanted) == 1 and NO_ROW not in rows:
            return self._tile(wanted[0]).index_select(0, torch.from_numpy(places))
        block = torch.full((len(rows), head.classes), PADDING, dtype=head.dtype, device=_HOST)
        for tile in wanted:
            block[tiles == tile] = self._tile(tile)[places[tiles == tile]]
        return block

    def best(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(self._best[rows.reshape(-1)].reshape(rows.shape))

    def losses(self, rows: np.ndarray, objective: Objective) -> Tensor:
        """The fused loss of each row. None of them may be padding."""
        row_bytes = self._hidden.shape[1] * self._hidden.itemsize
        step = max(min(self.head.tile_bytes // row_bytes, _MOST_LOSS_ROWS), 1)
        losses = torch.empty(len(rows), dtype=torch.float32, device=_HOST)
        with self.computing(), progress(COMPUTING, len(rows)) as advance:
            for start in range(0, len(rows), step):
                part = slice(start, start + step)
                hidden = self._hidden[self._positions[rows[part]]]
                target = objective.target[part]
                losses[part] = self.head.losses(hidden, replace(objective, target=target))
                advance(len(hidden))
        return losses
