"""What scheduling must add under FSDP2 and DeepSpeed, where all processes keep in step.

The scheduler stands in for a layer's `forward`, inside FSDP2's hooks. So it splits, repeats and
recomputes only while the layer's weights are gathered, and none of that starts a collective.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import UntypedStorage, nn
from transformers import TrainingArguments

from leantrainer.base.oom import is_shortage_on
from leantrainer.compat.hugging_face import is_compiled
from leantrainer.compat.rebinding import swapped
from leantrainer.compat.sharding import is_fsdp1_wrapper, is_unit, unsupported_sharding
from leantrainer.schedule.reclaiming import Reclaimer

# Of a unit's weights, in its backward: their gradients, the buffer in which those are reduced,
# and the next unit's weights on their way.
_WORKING_COPIES = 3


def why_not_scheduled(model: nn.Module, args: TrainingArguments) -> str | None:
    """Why a sharded model's layers must all be left as they are."""
    if scheme := unsupported_sharding(model, args):
        return f"under {scheme}, repeating a layer might add a collective"
    if is_compiled(model, args):
        return "one process of a sharded run cannot leave its compiled code before the others"
    return None


def why_not_fused(scheme: str | None) -> str | None:
    """Each process decides by its own batch whether to fuse a layer."""
    reason = "DeepSpeed reduces gradients as they come, and fusing would reorder them"
    return reason if scheme == "DeepSpeed" else None


def why_layer_runs_once(layer: nn.Module, scheme: str | None) -> str | None:
    """Why one process may not split or repeat it while the others do not."""
    parts = list(layer.modules()) if scheme else []
    if any(map(is_unit, parts[1:])) or any(map(is_fsdp1_wrapper, parts)):
        return "FSDP gathers weights in the middle of a layer, so a repeat would gather again"
    if scheme == "DeepSpeed" and any("expert" in name for name, _ in layer.named_modules()):
        return "DeepSpeed reduces gradients as they come, and splitting could reorder the experts'"
    return None


def working_bytes(model: nn.Module) -> int:
    """About what FSDP2's own buffers take in backward."""
    sizes = [0]

    def bytes_outside_units(module: nn.Module) -> int:
        own = sum(weight.nbytes for weight in module.parameters(recurse=False))
        total = own + sum(map(bytes_outside_units, module.children()))
        if is_unit(module):
            sizes.append(total)
        return 0 if is_unit(module) else total

    bytes_outside_units(model)
    return _WORKING_COPIES * max(sizes)


@contextlib.contextmanager
def room_for_gathering(reclaimer: Reclaimer, device: torch.device) -> Iterator[None]:
    """FSDP2 frees and allocates gathered weights by resizing them, which no dispatch mode sees."""
    backend, reclaim = torch.get_device_module(device), reclaimer.reclaim
    stream, resize = backend.current_stream(device), UntypedStorage.resize_

    def reclaim_on_own_stream(*args: Any) -> bool:
        # FSDP2 allocates on streams that do not wait for the activations to be computed.
        with backend.stream(stream):
            return reclaim(*args)

    def resize_with_room(storage: UntypedStorage, size: int) -> Any:
        reclaimer.unprotect(storage)  # gathering it again is no edit
        while True:
            try:
                return resize(storage, size)
            except (RuntimeError, MemoryError) as error:
                if not (is_shortage_on(device, error) and reclaim_on_own_stream(device, size, ())):
                    raise

    with (
        swapped(reclaimer, "reclaim", reclaim_on_own_stream),
        swapped(UntypedStorage, "resize_", resize_with_room),
    ):
        yield
