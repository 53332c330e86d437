"""Writes and reads a safetensors file without holding all of it in RAM."""

import errno
import json
import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from torch import Tensor

from leantrainer.base.oom import is_out_of_memory
from leantrainer.ops.pages import HostSpace

_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
DTYPES = {name: dtype for dtype, name in _NAMES.items()}
_METADATA = "__metadata__"
_LENGTH = struct.Struct("<Q")  # of the header
_CHUNK_BYTES = 16 * 2**20


def read_exactly(file: BinaryIO, offset: int, target: Any) -> None:
    file.seek(offset)
    if file.readinto(target) != len(target):  # type: ignore[attr-defined]
        raise OSError(errno.EIO, "the file ends too early", file.name)


def read_header(filename: str) -> tuple[dict[str, dict[str, Any]], int]:
    """Each tensor's entry, and the offset in the file that theirs count from."""
    with open(filename, "rb") as file:
        (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
        header = json.loads(file.read(length))
    header.pop(_METADATA, None)
    return header, _LENGTH.size + length


def write_weights(
    stock: Callable[..., None],
    tensors: dict[str, Tensor],
    filename: str | os.PathLike[str],
    metadata: dict[str, str] | None = None,
) -> None:
    """Stock's writer copies every weight from the GPU to RAM before it writes the first."""
    if any(type(item.data) is not Tensor or item.dtype not in _NAMES for item in tensors.values()):
        return stock(tensors, filename, metadata=metadata)
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))  # for alignment
    header: dict[str, Any] = {} if metadata is None else {_METADATA: metadata}
    end = 0
    for name in names:
        tensor, start = tensors[name], end
        end += tensor.nbytes
        dtype, shape = _NAMES[tensor.dtype], list(tensor.shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    # The file that is there may be the only copy, and the model's weights may be a map of it.
    draft = Path(f"{filename}.{os.getpid()}.partial")
    try:
        with draft.open("wb") as file:
            file.write(_LENGTH.pack(len(text)) + text)
            for name in names:
                raw = tensors[name].detach().contiguous().view(-1).view(torch.uint8)
                for chunk in raw.split(_CHUNK_BYTES):
                    file.write(chunk.cpu().numpy().data)
        draft.replace(filename)
    finally:
        draft.unlink(missing_ok=True)


def read_weights(disk: Callable[[], HostSpace], filename: str, **options: Any) -> dict[str, Tensor]:
    """Stock's reader makes a private map of the file, which a limit on memory counts in full."""
    try:
        return safetensors.torch.load_file(filename, **options)
    except (MemoryError, OSError, RuntimeError) as error:
        if not (is_out_of_memory(error) or os.strerror(errno.ENOMEM) in str(error)):
            raise
        header, data_start = read_header(filename)
        if any(entry["dtype"] not in DTYPES for entry in header.values()):
            raise
    space, tensors = disk(), {}
    with open(filename, "rb") as file:
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            pages = space.allocate(end - start)
            read_exactly(file, data_start + start, pages.array())
            pages.evict()
            raw = torch.from_numpy(pages.array()) if end > start else torch.empty(0)
            tensors[name] = raw.view(DTYPES[entry["dtype"]]).view(entry["shape"])
    return tensors
