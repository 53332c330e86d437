"""What advice needs to know of a model, so that it does not suggest what is done already."""

from collections import Counter

from torch import nn

_QUANTIZED_BITS = {"Params4bit": 4, "Int8Params": 8}  # bitsandbytes' classes of weights


def has_adapters(model: nn.Module) -> bool:
    """PEFT's or a script's own, wherever in the model they are."""
    return any(getattr(part, "peft_config", None) for part in model.modules()) or any(
        "lora_" in name.lower() for name, _ in model.named_parameters()
    )


def weight_bits(model: nn.Module) -> int:
    """The width of most of the weights. Other methods than bitsandbytes' count as the narrowest."""
    for weight in model.parameters():
        if bits := _QUANTIZED_BITS.get(type(weight).__name__):
            return bits
    if getattr(getattr(model, "config", None), "quantization_config", None):
        return 4
    sizes = Counter[int]()
    for weight in model.parameters():
        sizes[8 * weight.element_size()] += weight.numel()
    return max(sizes, key=sizes.__getitem__, default=32)
