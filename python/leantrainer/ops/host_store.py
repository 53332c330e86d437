"""How much RAM a trainer may take on the host, and where the rest goes."""

import resource
import shutil
import weakref
from pathlib import Path

import torch

from leantrainer.base import host
from leantrainer.base.oom import Attempt
from leantrainer.base.sizes import parse_size
from leantrainer.config import LeanConfig
from leantrainer.ops.accumulator import Accumulator
from leantrainer.ops.activation_store import ActivationStore
from leantrainer.ops.pages import UNBOUNDED, HostBudget, HostSpace
from leantrainer.ops.self_check import failed_self_check
from leantrainer.report import LeanReport

_SMALL_SLOT_BYTES = 2**18
# A container's folders show the host's free space. Kaggle's show over 1 TB, and allow about 57 GiB.
DEFAULT_DISK_BYTES = 48 * 2**30
_BUDGETS: weakref.WeakKeyDictionary[LeanReport, HostBudget] = weakref.WeakKeyDictionary()


def budget_of(config: LeanConfig, report: LeanReport) -> HostBudget:
    """That of the trainer whose report it is. Several trainers can share a config."""
    if report not in _BUDGETS:
        budget = _BUDGETS[report] = HostBudget()
        if config.host_memory is not None:
            budget.ram = parse_size(config.host_memory, "host_memory")
        if config.spill_dir is None:
            budget.disk = DEFAULT_DISK_BYTES // host.local_processes()
    return _BUDGETS[report]


def ram_left(config: LeanConfig, report: LeanReport) -> int:
    """For predictions or for activations, beside what is paged."""
    left = max(budget_of(config, report).ram, 0)
    if config.host_memory is not None:
        return left
    # Every process on the machine keeps all the predictions, and compute_metrics needs room.
    return min(left, host.available_memory() // host.local_processes()) // 2


def _free_disk(folder: Path | None, budget: HostBudget) -> int:
    if folder is None:
        return 0
    usage = shutil.disk_usage(folder)
    free = usage.free // host.local_processes() if usage.total else UNBOUNDED  # some do not say
    return min(free, budget.disk)


def disk_room(folder: Path | None, budget: HostBudget) -> int:
    """The largest file that each of the machine's processes could make in `folder`."""
    free, limit = _free_disk(folder, budget), resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    return free if limit == resource.RLIM_INFINITY else min(free, limit)


def room_for_array(ram: int, folder: Path | None, budget: HostBudget, copies: int) -> int:
    """The largest array that fits `ram` or the disk, with room for `copies` in all."""
    memory = host.available_memory() // host.local_processes()
    largest = max(min(ram, memory), disk_room(folder, budget))
    return min(largest, (memory + _free_disk(folder, budget)) // copies)


def spill_folder(config: LeanConfig, output_dir: str | None, report: LeanReport) -> Path | None:
    if config.spill_dir is None:
        return host.default_spill_dir(output_dir)
    folder = Path(config.spill_dir).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(
            error.errno, f"spill_dir cannot be used: {error.strerror}", str(folder)
        ) from None
    if host.is_in_memory(folder):
        report.add_note(f"spill_dir {folder} is held in memory, so spilling there saves none.")
    return folder


def open_accumulator(
    config: LeanConfig, output_dir: str | None, report: LeanReport, device: torch.device
) -> Accumulator:
    """Its ring on `device` is allocated now, so that a batch cannot leave too little for it."""
    ram, disk = ram_left(config, report), budget_of(config, report).disk
    folder = spill_folder(config, output_dir, report)
    if device.type == "cpu" or failed_self_check(device, "predictions", torch.float32):
        return Accumulator(ram, folder, disk=disk)
    with Attempt(lambda: device):
        return Accumulator(ram, folder, disk=disk).opened_on(device)
    return Accumulator(ram, folder, _SMALL_SLOT_BYTES, disk).opened_on(device)


def open_space(
    config: LeanConfig, output_dir: str | None, report: LeanReport, ram: int
) -> HostSpace:
    return HostSpace(ram, spill_folder(config, output_dir, report), budget_of(config, report))


def open_activation_store(
    config: LeanConfig, output_dir: str | None, report: LeanReport, device: torch.device
) -> ActivationStore:
    ram = 0 if device.type == "cpu" else ram_left(config, report)  # there, RAM is what ran out
    return ActivationStore(device, open_space(config, output_dir, report, ram))
