"""Which linear layers may be a model's head. A wrong guess costs a little time, never accuracy."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from leantrainer.ops.self_check import compile_ahead, loss_check


class Candidate(NamedTuple):
    name: str
    module: nn.Linear
    is_declared: bool  # by the model's config, rather than guessed from its place

    @property
    def is_wide(self) -> bool:
        """Whether its logits are larger than its input."""
        return self.module.out_features > self.module.in_features


def _declared_widths(model: nn.Module) -> set[int]:
    widths = set()
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            for name in ("num_labels", "vocab_size", "decoder_vocab_size", "tgt_vocab_size"):
                widths.add(getattr(module.config, name, None))
    return {width for width in widths if isinstance(width, int)}


def _outside_layer_stacks(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Linear]]:
    if isinstance(module, nn.Linear):
        yield name or type(module).__name__, module
    for child_name, child in module.named_children():
        # A list of bare linear layers is several heads. An adapter's layers are never one.
        is_stack = isinstance(module, nn.ModuleList) and not isinstance(child, nn.Linear)
        if not is_stack and not child_name.startswith("lora_"):
            yield from _outside_layer_stacks(child, f"{name}.{child_name}" if name else child_name)


def find_heads(model: nn.Module) -> list[Candidate]:
    layers = {module: name for name, module in _outside_layer_stacks(model, "")}
    if not layers:
        everywhere = [(m, name) for name, m in model.named_modules() if isinstance(m, nn.Linear)]
        layers = dict(everywhere[-1:])
    widths = _declared_widths(model)
    found = [
        Candidate(name, module, module.out_features in widths) for module, name in layers.items()
    ]
    declared = [candidate for candidate in found if candidate.is_declared]
    is_stock_model = type(model).__module__.startswith(("transformers.", "peft."))
    return declared if declared and is_stock_model else found


def adapter_heads(model: nn.Module, heads: list[Candidate]) -> list[Candidate]:
    """The last layers of the LoRA adapters on wide heads, whose results are added to the logits."""
    found = []
    for head in heads:
        wrapper, _, name = head.name.rpartition(".")
        if name == "base_layer" and head.is_declared and head.is_wide:
            layers = getattr(model.get_submodule(wrapper), "lora_B", {})
            found += [Candidate(f"{wrapper}.lora_B.{key}", layers[key], True) for key in layers]
    return found


def is_renormalized(model: nn.Module, head: nn.Linear) -> bool:
    embeddings = (part for part in model.modules() if vars(part).get("max_norm") is not None)
    return any(getattr(part, "weight", None) is head.weight for part in embeddings)


def compile_for_heads(model: nn.Module, device: torch.device, scratch: int) -> None:
    """Starts on the kernels that the first step is likely to need."""
    if device.type == "cuda":
        widths = (head.module.out_features for head in find_heads(model))
        for check in {loss_check("cross_entropy", 1, width, scratch) for width in widths}:
            compile_ahead(device, check)
