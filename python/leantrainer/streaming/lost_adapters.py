"""PEFT moves a new adapter to its layer's device, which for an offloaded layer discards its values.

They are drawn again from the start of the random stream. That gives the very values of a model that
fits, unless something else drew between the seed and the adapters.
"""

import copy
import sys

import torch
from torch import Tensor, nn

_SPARE = "drawn_again"
_RANDOM_STARTS = (True, False, "gaussian")  # the others also edit the layer's own weight


def _drawn_again(tuner: nn.Module, adapter: str) -> dict[str, Tensor]:
    """By the names of the adapter's own weights."""
    config = copy.deepcopy(tuner.peft_config[adapter])
    if getattr(config, "init_lora_weights", True) not in _RANDOM_STARTS:
        return {}
    config.modules_to_save = config.trainable_token_indices = None
    tuner.peft_config[_SPARE] = config
    tuner.inject_adapter(tuner.model, _SPARE)
    named = ((name, weight) for name, weight in tuner.named_parameters() if _SPARE in name)
    drawn = {name.replace(_SPARE, adapter): weight.detach() for name, weight in named}
    tuner.delete_adapter(_SPARE)
    return drawn


def draw_lost_adapters(model: nn.Module, lost: list[Tensor]) -> bool:
    """Fills those weights, which hold nothing yet. Returns whether they are as first drawn."""
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    flags = {weight: weight.requires_grad for weight in model.parameters()}
    missing, checks = set(lost), []
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(torch.initial_seed())
        for tuner in [m for m in model.modules() if tuners and isinstance(m, tuners.BaseTuner)]:
            for adapter in list(tuner.peft_config):
                for name, drawn in _drawn_again(tuner, adapter).items():
                    weight = tuner.get_parameter(name)
                    if weight in missing:
                        missing.remove(weight.copy_(drawn))
                    else:
                        checks.append(torch.equal(weight, drawn.to(weight)))
    for weight, flag in flags.items():
        weight.requires_grad_(flag)
    if missing:
        name = next(name for name, weight in model.named_parameters() if weight in missing)
        raise ValueError(
            f"{name} has no values, because it was added to a layer that device_map had "
            "offloaded. Load the model without device_map, and the trainer will stream its weights"
        )
    return bool(checks) and all(checks)
