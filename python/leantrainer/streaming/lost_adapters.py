"""PEFT moves a new adapter to its layer's device, which for an offloaded layer discards its values.

They are drawn again from the start of the random stream. That gives the very values of a model that
fits, unless something else drew between the seed and the adapters.
"""

import contextlib
import copy
import sys
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from leantrainer.compat.rebinding import swapped

_SPARE = "drawn_again"
_IS_LOST = "awaits_values"  # on the weight, so that a constructor that fails cannot forget it
_RANDOM_STARTS = (True, False, "gaussian")  # the others also edit the layer's own weight


def mark_as_lost(weight: Tensor) -> None:
    vars(weight)[_IS_LOST] = True


def lost_weights(model: nn.Module) -> dict[Tensor, str]:
    return {weight: name for name, weight in model.named_parameters() if _IS_LOST in vars(weight)}


def refuse(name: str) -> NoReturn:
    raise ValueError(
        f"{name} has lost its values, because it was added, loaded or resized in a part of the "
        "model that device_map had offloaded. Load the model without device_map, and the trainer "
        "will stream its weights"
    )


def _drawn_again(tuner: Any, adapter: str) -> dict[str, Tensor]:
    """By the names of the adapter's own weights."""
    config = copy.deepcopy(tuner.peft_config[adapter])
    if getattr(config, "init_lora_weights", True) not in _RANDOM_STARTS:
        return {}
    config.modules_to_save = config.trainable_token_indices = None
    config.inference_mode = True  # AdaLoRA trains only one
    with contextlib.ExitStack() as stack:
        tuner.peft_config[_SPARE] = config
        stack.callback(tuner.delete_adapter, _SPARE)
        for each in tuner.peft_config.values():  # only one adapter may train the biases
            stack.enter_context(swapped(each, "bias", "none"))
        tuner.inject_adapter(tuner.model, _SPARE)
        named = ((name, weight) for name, weight in tuner.named_parameters() if _SPARE in name)
        return {name.replace(_SPARE, adapter): weight.detach() for name, weight in named}


def _all_drawn_again(model: nn.Module) -> dict[Tensor, Tensor]:
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    flags = {weight: weight.requires_grad for weight in model.parameters()}
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(torch.initial_seed())
            return {
                tuner.get_parameter(name): values
                for tuner in list(model.modules())
                if tuners and isinstance(tuner, tuners.BaseTuner)
                for adapter in list(tuner.peft_config)
                for name, values in _drawn_again(tuner, adapter).items()
            }
    finally:
        for weight, flag in flags.items():
            weight.requires_grad_(flag)


def draw_lost_adapters(model: nn.Module) -> bool:
    """Returns whether the adapters that kept their values show these to be as first drawn."""
    lost, drawn = lost_weights(model), _all_drawn_again(model)
    kept = {weight: values.to(weight) for weight, values in drawn.items() if weight not in lost}
    were_loaded = any(weight.any() and not values.any() for weight, values in kept.items())
    for weight, name in lost.items():
        if were_loaded or weight not in drawn:
            refuse(name)
    for weight in lost:
        weight.detach().copy_(drawn[weight])
        del vars(weight)[_IS_LOST]
    return bool(kept) and all(map(torch.equal, kept, kept.values()))
