"""Tells a run in bf16 that its GPU has none. torch emulates it there without a word."""

from collections.abc import Collection

import torch
from torch import nn
from transformers import TrainingArguments

from leantrainer.report import LeanReport

FIRST_ARCH_WITH_BF16 = 80


def lacks_bf16(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    return torch.cuda.get_device_capability(device)[0] * 10 < FIRST_ARCH_WITH_BF16


def computes_in_bf16(autocast: torch.dtype | None, weights: Collection[torch.dtype]) -> bool:
    """Any fp16 weight makes our trainer add fp16 autocast."""
    if autocast is not None:
        return autocast == torch.bfloat16
    return torch.bfloat16 in weights and torch.float16 not in weights


def fp16_advice(autocast: torch.dtype | None) -> str:
    """For the trainer's warning, its out-of-memory error and `estimate` alike."""
    change = "in place of bf16=True" if autocast else "which also works on bf16 weights"
    return (
        "This GPU has no bf16 arithmetic, nor fused attention for it, so attention takes memory "
        f"that grows with the square of the length. Set fp16=True, {change}."
    )


def advice_on_bf16(args: TrainingArguments, model: nn.Module) -> str | None:
    if not lacks_bf16(args.device):
        return None
    autocast = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None
    weights = {weight.dtype for weight in model.parameters()}
    return fp16_advice(autocast) if computes_in_bf16(autocast, weights) else None


def warn_of_emulated_bf16(args: TrainingArguments, model: nn.Module, report: LeanReport) -> None:
    if advice := advice_on_bf16(args, model):
        report.add_note(advice, "bf16")
