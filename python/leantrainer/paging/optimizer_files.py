"""Reads stock's optimizer.pt a tensor at a time. Writing it needs no help: see `PagedTensor`."""

import functools
import os
from typing import Any, BinaryIO

import torch
from torch import Tensor
from torch.optim import Optimizer

from leantrainer.compat.paging import checkpoint_offset
from leantrainer.compat.pytorch import tree_map_only
from leantrainer.paging.optimizers import weights_of
from leantrainer.paging.state import PagedState
from leantrainer.paging.weight_files import read_exactly

_FILE_NAME = "optimizer.pt"


def _read_bytes(file: BinaryIO, saved: Tensor, target: Any, skipped: int = 0) -> None:
    offset = checkpoint_offset(saved)
    assert offset is not None
    read_exactly(file, offset + skipped, target)


def _in_ram(file: BinaryIO, saved: Tensor) -> Tensor:
    if not saved.is_meta:
        return saved.clone()  # or it would keep the file mapped
    raw = torch.empty(saved.untyped_storage().nbytes(), dtype=torch.uint8, device="cpu")
    _read_bytes(file, saved, raw.numpy())
    return raw.view(saved.dtype).as_strided(saved.shape, saved.stride(), saved.storage_offset())


def _placed(file: BinaryIO, state: PagedState, weight: Tensor | None, saved: Tensor) -> Tensor:
    """One tensor of a weight's state, where the run will keep it."""
    if weight is None or not (type(saved) is Tensor and state.is_worth_paging(saved)):
        return _in_ram(file, saved)
    if weight not in state:
        return _in_ram(file, saved).to(weight.device)
    paged = state.empty(weight, saved.shape, saved.dtype)
    pages = paged.stored.pages
    if saved.is_meta:
        _read_bytes(file, saved, pages.array(), int(saved.storage_offset()) * saved.element_size())
    else:
        paged.stored.on_host().copy_(saved.view(-1))
    pages.evict()
    paged.stored.is_being_loaded = True
    return paged


def read_optimizer(
    optimizer: Optimizer, state: PagedState, path: Any, *args: Any, **options: Any
) -> Any:
    """Stands in for `torch.load`, which would take all of the state into RAM."""
    if not isinstance(path, str | os.PathLike) or os.path.basename(path) != _FILE_NAME:
        return torch.load(path, *args, **options)
    options["map_location"] = "meta"
    saved = torch.load(path, **options)
    offsets: list[int | None] = []
    tree_map_only(Tensor, lambda tensor: offsets.append(checkpoint_offset(tensor)), saved)
    if None in offsets:
        options.update(map_location="cpu", mmap=True)
        saved = torch.load(path, **options)
    # Groups that do not match are for the optimizer to refuse, in its own words.
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    weights = dict(zip(indices, (weight for _, weight in weights_of(optimizer)), strict=False))
    with open(path, "rb") as file:
        states = saved.pop("state")
        loaded = {"state": {}} | tree_map_only(Tensor, functools.partial(_in_ram, file), saved)
        for index, entries in states.items():
            place = functools.partial(_placed, file, state, weights.get(index))
            loaded["state"][index] = tree_map_only(Tensor, place, entries)
    return loaded
