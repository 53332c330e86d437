"""Where accelerate keeps the weights that a `device_map` has offloaded, and how to end that."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from accelerate.hooks import remove_hook_from_module
from accelerate.utils import PrefixedDataset, named_module_tensors
from torch import Tensor, nn

from leantrainer.compat.features import Feature, private
from leantrainer.compat.hugging_face import DEVICE_HOOK
from leantrainer.compat.pytorch import GRADIENT_HOOKS

_swap_contents = private("torch._C._swap_tensor_impl", Feature.STREAMING)
_MAP = "hf_device_map"


class InSafetensors(NamedTuple):
    path: str
    name: str


Source = Tensor | InSafetensors | None


def _offloading_hooks(model: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    for module in model.modules():
        outer = vars(module).get(DEVICE_HOOK)
        for hook in getattr(outer, "hooks", (outer,)):
            if getattr(hook, "offload", False):
                yield module, hook


def is_offloaded(model: nn.Module) -> bool:
    return next(_offloading_hooks(model), None) is not None


def _source(weights: Any, name: str) -> Source:
    while isinstance(weights, PrefixedDataset):
        weights, name = weights.dataset, weights.prefix + name
    entry = getattr(weights, "index", {}).get(name, {})
    if "safetensors_file" in entry and name not in getattr(weights, "state_dict", ()):
        return InSafetensors(entry["safetensors_file"], entry.get("weight_name", name))
    return weights[name] if name in list(weights) else None


def offloaded_sources(model: nn.Module) -> dict[Tensor, Source]:
    """For each weight or buffer without data, where its values are. A tied one has two names."""
    sources: dict[Tensor, Source] = {}
    for module, hook in _offloading_hooks(model):
        for name, tensor in named_module_tensors(
            module, hook.offload_buffers, hook.place_submodules, remove_non_persistent=True
        ):
            if tensor.is_meta and sources.get(tensor) is None:
                sources[tensor] = _source(hook.weights_map, name)
    return sources


def end_offloading(model: nn.Module, device: torch.device, is_spread: bool) -> None:
    """A model that is spread over GPUs keeps the hooks, which carry its inputs between them."""
    for _, hook in list(_offloading_hooks(model)):
        hook.offload, hook.weights_map = False, None
    for module in model.modules():
        own = vars(module)
        if is_spread and _MAP in own:
            places = own[_MAP].items()
            own[_MAP] = {name: device.index if at in ("cpu", "disk") else at for name, at in places}
        elif not is_spread:
            own.pop(_MAP, None)
            if DEVICE_HOOK in own:  # PEFT's wrappers show their model's too
                remove_hook_from_module(module)
            if getattr(own.get("forward"), "__func__", None) is type(module).forward:
                del own["forward"]


def become(tensor: Tensor, other: Tensor) -> None:
    """Gives a tensor another's class and values. Whatever holds it, as an optimizer does, follows.

    `torch.utils.swap_tensors` refuses a tensor that has a view, and leaves its hooks behind.
    """
    torch.clear_autocast_cache()  # which holds weak references
    gradient, hooks = tensor.grad, {name: getattr(tensor, name) for name in GRADIENT_HOOKS}
    other.requires_grad_(tensor.requires_grad)
    _swap_contents(tensor, other)
    tensor.__class__, other.__class__ = type(other), type(tensor)
    for name, table in hooks.items():
        if table is not None:
            setattr(tensor, name, table)
    if gradient is not None:
        tensor.grad = gradient.to(tensor.device, tensor.dtype)
