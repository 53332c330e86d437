"""Reads a weight from the file that it was loaded from, and never writes to that file."""

import errno
import math
import os
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leantrainer.paging.weight_files import DTYPES, read_header

_CHUNK_BYTES = 16 * 2**20


class OpenFile:
    """It stays readable if it is deleted or replaced. A map of it would crash if it shrank."""

    def __init__(self, path: str) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._current_stamp()

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def read(self, offset: int, target: Tensor) -> None:
        raw = target.view(torch.uint8).numpy().data
        while raw and (count := os.preadv(self._descriptor, [raw], offset)):
            raw, offset = raw[count:], offset + count
        if raw or self._current_stamp() != self._stamp:
            raise OSError(
                errno.ESTALE,
                "the model's weights are read from this file as they are needed, and it has "
                "changed since it was loaded. Load the model again, and resume from a checkpoint",
                self._path,
            )


class FileRange(NamedTuple):
    file: OpenFile
    offset: int
    dtype: torch.dtype  # in the file

    def read(self, start: int, target: Tensor) -> None:
        """Fills a flat CPU tensor from element `start` on, with the cast that loading makes."""
        for chunk in target.split(_CHUNK_BYTES // self.dtype.itemsize):
            is_cast = chunk.dtype != self.dtype
            stored = torch.empty_like(chunk, dtype=self.dtype) if is_cast else chunk
            self.file.read(self.offset + start * self.dtype.itemsize, stored)
            if is_cast:
                chunk.copy_(stored)
            start += len(chunk)


class ModelFiles:
    """Opens each of one model's files once."""

    def __init__(self) -> None:
        self._files: dict[str, OpenFile] = {}
        self._headers: dict[str, tuple[dict[str, dict[str, Any]], int]] = {}

    def _open(self, path: str) -> OpenFile:
        if path not in self._files:
            self._files[path] = OpenFile(path)
        return self._files[path]

    def range_named(self, path: str, name: str, weight: Tensor) -> FileRange | None:
        """None if the file has no tensor of that name and size."""
        file = self._open(path)
        if path not in self._headers:
            self._headers[path] = read_header(path)
        header, start = self._headers[path]
        entry = header.get(name)
        if not entry or entry["dtype"] not in DTYPES or math.prod(entry["shape"]) != weight.numel():
            return None
        return FileRange(file, start + entry["data_offsets"][0], DTYPES[entry["dtype"]])

    def range_behind(self, tensor: Tensor) -> FileRange | None:
        """For a CPU tensor that is a map of a file, as transformers 5 loads them, and unedited."""
        if not (place := mapped_from(tensor)):
            return None
        found = FileRange(self._open(place[0]), place[1], tensor.dtype)
        length = _CHUNK_BYTES // tensor.itemsize
        for index, chunk in enumerate(tensor.view(-1).split(length)):
            found.read(index * length, stored := torch.empty_like(chunk))
            if not torch.equal(stored.view(torch.uint8), chunk.view(torch.uint8)):
                return None
        return found


def mapped_from(tensor: Tensor) -> tuple[str, int] | None:
    """The file that a CPU tensor's memory is a map of, and its offset there."""
    address = tensor.data_ptr()
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        span, _, offset, _, _, *path = line.split(maxsplit=5)
        start, end = (int(edge, 16) for edge in span.split("-"))
        if start <= address and address + tensor.nbytes <= end and path and os.path.isfile(path[0]):
            return path[0], int(offset, 16) + address - start
    return None
