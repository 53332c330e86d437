"""Private names and habits of transformers' `generate`."""

from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, GenerationMixin

from leantrainer.compat.features import Feature, private_name
from leantrainer.compat.pytorch import COMPILED_CALL, COMPILED_MODEL

_MIXIN = "transformers.GenerationMixin"
# Each decoding loop asks it before a step: (model, whether all rows have ended, ...) -> bool
GOES_ON = private_name(f"{_MIXIN}._has_unfinished_sequences", Feature.GENERATION)
_RESOLVE_CONFIG = private_name(f"{_MIXIN}._prepare_generation_config", Feature.GENERATION)
_LOOPS = [
    private_name(f"{_MIXIN}.{name}", Feature.GENERATION) for name in ("_sample", "_beam_search")
]
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")
MIX_ROWS_IN_DECODING = ("rwkv",)  # it broadcasts its state over the batch


def is_compiled(module: nn.Module) -> bool:
    """As a whole, in place, or by its `forward` alone."""
    own = vars(module)
    has_compiled_forward = hasattr(own.get("forward"), "get_compiler_config")
    is_wrapper = type(module).__module__.startswith("torch.") and hasattr(module, COMPILED_MODEL)
    return has_compiled_forward or is_wrapper or own.get(COMPILED_CALL) is not None


def resolved_config(model: nn.Module, options: dict[str, Any]) -> tuple[GenerationConfig, set[str]]:
    """The settings that `generate` would use, and the names of the options that are no settings."""
    config, others = getattr(model, _RESOLVE_CONFIG)(**{"generation_config": None} | options)
    return config, others.keys() & options.keys()


def has_stock_loops(model: nn.Module) -> bool:
    names = (*_LOOPS, GOES_ON)
    return all(getattr(type(model), name) is getattr(GenerationMixin, name) for name in names)


def fill_token(config: GenerationConfig) -> int:
    """What follows a row's end. Beam search takes a pad id of 0 for none."""
    pad, ends = config.pad_token_id, config.eos_token_id
    if ends is None:
        return -1
    end = int(torch.as_tensor(ends).flatten()[0])
    return end if pad is None or (config.num_beams > 1 and not pad) else int(pad)
