"""What FSDP2 and DeepSpeed do to a model, and which of their setups we can run in."""

import sys
from typing import Any

import accelerate.state
import torch
from torch import Tensor, nn
from transformers import TrainingArguments

from leantrainer.compat.features import find
from leantrainer.compat.hugging_face import sharding_in_use

# Where FSDP2 defines its hooks, and the class that it gives each unit.
FSDP2_CODE = "torch.distributed.fsdp._fully_shard."
_HOMES_OF_BACKWARD_SIGNALS = (FSDP2_CODE, "deepspeed.runtime.utils")
# What `__torch_function__` is given when FSDP2 asks whether an output is a view.
VIEW_BASE = getattr(find("torch.Tensor._base"), "__get__", None)


def unit_mixins() -> tuple[type, ...]:
    """What FSDP2 adds to the bases of a module. Importing it would slow the runs without it."""
    mixin = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return (mixin,) if mixin else ()


def is_unit(module: nn.Module) -> bool:
    """Whether FSDP2 gathers weights around its calls."""
    return isinstance(module, unit_mixins())


def is_fsdp1_wrapper(module: nn.Module) -> bool:
    """It gathers inside its own `forward`. TRL 0.24 puts a reference model in one under FSDP2."""
    return type(module).__name__ == "FullyShardedDataParallel"


def _setting(name: str) -> Any:
    is_set_up = accelerate.state.is_initialized()
    return getattr(accelerate.state.AcceleratorState(), name, None) if is_set_up else None


def sharding_of(model: nn.Module, args: TrainingArguments) -> str | None:
    """Like `sharding_in_use`, but it also knows a model that was sharded as it was loaded."""
    return sharding_in_use(args) or ("FSDP" if any(map(is_unit, model.modules())) else None)


def unsupported_sharding(model: nn.Module, args: TrainingArguments) -> str | None:
    """The name of the scheme in use, unless a layer's forward pass is local under it."""
    scheme, parallelism = sharding_of(model, args), _setting("parallelism_config")
    if scheme is None:
        return None
    if parallelism is not None and parallelism.non_data_parallel_size > 1:
        return f"{scheme} with tensor or sequence parallelism"
    if scheme == "FSDP":
        version = getattr(_setting("fsdp_plugin"), "fsdp_version", 1)
        return None if version == 2 or any(map(is_unit, model.modules())) else "FSDP1"
    if scheme == "DeepSpeed" and (plugin := _setting("deepspeed_plugin")) is not None:
        if plugin.get_value("tensor_parallel.autotp_size", 0) > 1:
            return "DeepSpeed with tensor parallelism"
        return "DeepSpeed's stage 3" if plugin.hf_ds_config.is_zero3() else None
    return scheme


def frees_after_forward(unit: Any) -> bool:
    """Whether the unit's gathered weights go when its call returns. If unknown, they may."""
    try:
        state = unit._get_fsdp_state()
        groups = vars(state).get("_fsdp_param_groups") or filter(None, [state._fsdp_param_group])
        return any(group._reshard_after_forward for group in groups)
    except AttributeError:
        return True


def is_backward_signal(hook: Any) -> bool:
    """Whether this hook on an output tells FSDP2 or DeepSpeed that backward has come to it.

    Such a hook may be called twice, and at most multiplies the gradient by a number.
    """
    return str(getattr(hook, "__module__", "")).startswith(_HOMES_OF_BACKWARD_SIGNALS)


def is_freed(tensor: Tensor) -> bool:
    """FSDP2 empties a gathered weight's memory, under every view of it, and refills it later."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0


def local_bytes(tensor: Tensor) -> int:
    """A sharded tensor's `nbytes` counts all its shards."""
    return int(getattr(tensor, "_local_tensor", tensor).nbytes)
