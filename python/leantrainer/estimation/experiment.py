"""The run that an estimate is for."""

from dataclasses import dataclass, field

import torch
from torch import nn

from leantrainer.config import LeanConfig
from leantrainer.estimation import adapters
from leantrainer.estimation.dataless import DatalessTensors
from leantrainer.estimation.dataless_copy import dataless_copy
from leantrainer.estimation.quantized import Quantization
from leantrainer.estimation.targets import Target

# name -> (autocast's dtype, the weights' dtype)
PRECISIONS = {
    "fp32": (None, torch.float32),
    "fp16": (torch.float16, None),
    "bf16": (torch.bfloat16, None),
    "pure-fp16": (None, torch.float16),
    "pure-bf16": (None, torch.bfloat16),
}


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """The checked arguments of one `estimate`. `model` may be the user's, and is never changed."""

    model: nn.Module
    task: str
    batch_size: int
    seq_len: int
    target: Target
    precision: str | None
    optimizer: str
    eval_rows: int
    lean: LeanConfig
    lora_rank: int | None
    quantization: Quantization | None  # that the model's layers do not have yet
    checkpointing: bool
    accumulation: int
    free_ram: int
    repeats_layers: bool | None = None  # whether a few may stand for the rest, once that is known
    # Shared with the variations on this experiment, since a large model takes a while to copy.
    _copies: dict[tuple[object, ...], nn.Module] = field(default_factory=dict)

    @property
    def dtypes(self) -> tuple[torch.dtype | None, torch.dtype | None]:
        return PRECISIONS[self.precision] if self.precision else (None, None)

    def model_to_train(self) -> nn.Module:
        """A copy without data. It is cast first, since new adapters stay in fp32."""
        key = self.dtypes[1], self.quantization, self.lora_rank
        if key not in self._copies:
            model = dataless_copy(self.model, DatalessTensors(), self.dtypes[1], ())
            if self.quantization:
                adapters.quantize(model, self.quantization)
            if self.lora_rank:
                adapters.add_lora(model, self.lora_rank)
            self._copies[key] = model
        return self._copies[key]
